"""This module records the bytes and FLOPs of every kernel that a trainer launches.

ATen's operators are seen through a dispatch mode, and Inductor's Triton kernels through the object
that launches them. benchmarks/pricing.py turns the records into time.
"""

import contextlib
import functools
import inspect
import os
import re
import subprocess
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch._inductor.config
from torch import Tensor
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.pricing import Kernel

# For each matmul, this is the position of the first of its two operands. A grouped matmul's
# FLOPs follow from its sizes alone. Pricing it as one matmul assumes that its groups are even.
MATMULS = {
    **dict.fromkeys(["mm", "bmm", "_scaled_mm", "_scaled_mm_v2", "grouped_mm"], 0),
    "_scaled_grouped_mm": 0,
    **dict.fromkeys(["addmm", "addmm_", "baddbmm", "baddbmm_"], 1),
}


def have_inductor_count_bytes() -> None:
    """Make Inductor note each kernel's bytes. This has to come before anything is compiled."""
    torch._inductor.config.benchmark_kernel = True


class Meter(TorchDispatchMode):
    """Inside `watching()`, this adds a Kernel to `kernels` for each call that launches something.

    `run` makes a call, and returns its result and its number of launches.
    """

    supports_higher_order_operators = True

    def __init__(
        self, run: Callable[[Callable[[], Any]], tuple[Any, int]], device: str = "cuda"
    ) -> None:
        super().__init__()
        self.kernels: list[Kernel] = []
        self._run, self._device, self._inside_a_call = run, device, False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Compiled code stays compiled under this mode."""
        return True

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        launch = CachingAutotuner.run

        def recorded(kernel: Any, *args: Any, **kwargs: Any) -> Any:
            call = functools.partial(launch, kernel, *args, **kwargs)
            return self._record(call, lambda _: self._triton_kernel(kernel, args))

        with mock.patch.object(CachingAutotuner, "run", recorded), self:
            yield

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not set(types) <= {Tensor, torch.nn.Parameter}:
            return NotImplemented  # a DTensor or a float8 tensor first turns it into plain calls
        name, kwargs = op.__name__.partition(".")[0], kwargs or {}
        call = functools.partial(op, *args, **kwargs)
        return self._record(call, lambda result: self._operator(name, args, kwargs, result))

    def _record(self, call: Callable[[], Any], describe: Callable[[Any], Kernel]) -> Any:
        if self._inside_a_call:  # whatever it launches counts toward the outer call
            return call()
        self._inside_a_call = True
        try:
            result, launches = self._run(call)
            if launches:
                self.kernels.append(
                    replace(describe(result), launches=launches, callers=_callers())
                )
        finally:
            self._inside_a_call = False
        return result

    def _bytes(self, values: Any) -> int:
        """Add up the device's tensors among `values`. One that is broadcast counts only once."""
        tensors = [each for each in _tensors(values) if each.device.type == self._device]
        return sum(min(each.nbytes, each.untyped_storage().nbytes()) for each in tensors)

    def _operator(self, name: str, args: Any, kwargs: dict[str, Any], result: Any) -> Kernel:
        """Describe an ATen call. Most read each argument once, and write each result once."""
        moved = self._bytes(args) + self._bytes(result)
        if name in MATMULS:
            left, right = args[MATMULS[name] :][:2]
            (rows, inner), columns = left.shape[-2:], right.shape[-1]
            label = f"{name} {rows}x{inner}x{columns} {str(left.dtype).removeprefix('torch.')}"
            kind = {1: "float8 matmul", 2: "matmul", 4: "float32 matmul"}[left.itemsize]
            return Kernel(kind, label, moved, flops=2 * left.numel() * columns)
        if "attention" in name:
            # Forward is two matmuls, of which the causal mask skips half. Backward is five.
            query, matmuls = (args[1], 5) if "backward" in name else (args[0], 2)
            return Kernel("attention", name, moved, flops=matmuls * query.numel() * query.shape[2])

        if name == "_fused_adamw_":
            # It reads weights, gradients and two moments, and writes all but the gradients. Given
            # a scale, it writes the scaled gradients too.
            moved = self._bytes(args[0]) * (7 if kwargs.get("grad_scale") is None else 8)
        elif name in ("copy_", "fill_", "zero_") or name.endswith(("_like", "zeros", "new_full")):
            moved -= self._bytes(args[0])  # the first argument is not read
        elif name == "all_gather_copy_in":  # it fills only this rank's part of the output
            moved = 2 * self._bytes(args[0])
        elif name == "embedding":  # it reads only the rows that it returns
            moved = 2 * self._bytes(result)
        elif name.startswith("_foreach") and name.endswith("_"):  # it writes, but returns nothing
            moved += self._bytes(args[0])
        if moved > 1e7:  # large calls are listed by shape, and small ones together
            name = f"{name} {list(_tensors((result, args))[0].shape)}"
        return Kernel("aten", name, moved)

    def _triton_kernel(self, kernel: Any, args: Any) -> Kernel:
        # Inductor counts a tensor once for each way that it is indexed, though the repeats hit the
        # cache. So its count is capped at one pass over each, or two if it is updated in place.
        tensors = _tensors(args)
        in_place = sum(name.startswith("in_out") for name in kernel.fn.arg_names)
        moved: float = self._bytes(tensors) + self._bytes(tensors[:in_place])
        # For a kernel that serves any size, Inductor's count is of the size that it saw first.
        fixed_size = re.search(r"^ +xnumel = \d", kernel.fn.src, re.MULTILINE)
        # It also misses reads, where a kernel gathers from one tensor with several indices.
        gathered = re.findall(r"tl\.load\((\w+) \+ \([^,]*tmp\d", kernel.fn.src)
        counted = fixed_size and len(gathered) == len(set(gathered))
        if counted and (gigabytes := kernel.inductor_meta.get("kernel_num_gb")):
            moved = min(moved, gigabytes * 1e9)
        name = kernel.inductor_meta["kernel_name"] + _resources(kernel.launchers[0].cache_hash)
        return Kernel("triton", name, moved)


def _tensors(values: Any) -> list[Tensor]:
    return [each for each in tree_leaves(values) if isinstance(each, Tensor)]


def _callers() -> str:
    """Name the trainer's modules on the call stack. Most of backward runs outside any of them."""
    modules, frame = [], inspect.currentframe()
    while frame:
        module = frame.f_globals.get("__name__", "")
        if module.startswith(("titanlite.", "torchtitan.")):
            modules.append(module.partition(".")[2])
        frame = frame.f_back
    return " ".join(reversed(dict.fromkeys(modules)))


@functools.cache
def _resources(cache_hash: str) -> str:
    """Say what ptxas made of a Triton kernel. The model does not price registers that spill."""
    from triton import knobs

    for binary in Path(os.environ.get("TRITON_CACHE_DIR", ""), cache_hash).glob("*.cubin"):
        usage = subprocess.check_output([knobs.nvidia.cuobjdump.path, "-res-usage", binary])
        if found := re.search(rb"REG:(\d+) STACK:(\d+)", usage):
            registers, spilled = map(int, found.groups())
            return f" ({registers} registers{f', {spilled} bytes spilled' * bool(spilled)})"
    return ""
