"""Turns on async tensor parallelism, which is a pass of inductor, and lets it run on a CPU too.

The fused operators move data through symmetric memory, which only GPUs have. On a CPU the pass and
the operators are still torch's own, and gloo collectives replace their two transports. torch's test
mode would replace the operators too, and so hide their faults.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symmetric
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from titanlite.shims.distributed import all_gather_bytes, resolve_group
from titanlite.shims.patching import patch, patched

INDUCTOR_OPTIONS = {"_micro_pipeline_tp": True}
FUSED_OPS = (
    "fused_all_gather_matmul",
    "fused_all_gather_scaled_matmul",
    "fused_matmul_reduce_scatter",
    "fused_scaled_matmul_reduce_scatter",
)


def enable(mesh: DeviceMesh) -> None:
    """Let the pass fuse the collectives of this mesh."""
    if mesh.device_type == "cpu":
        _emulate()
    else:  # deprecated, yet in torch 2.13 the pass fuses nothing without it
        symmetric.enable_symm_mem_for_group(mesh.get_group().group_name)


@contextlib.contextmanager
def count_fused_calls() -> Iterator[list[str]]:
    """Collect the fused operators that run. The pass cannot tell, as a warm cache skips it."""
    calls: list[str] = []

    def counting(name: str) -> Any:
        transport = getattr(symmetric, name)

        def run(*args: Any, **kwargs: Any) -> Any:
            calls.append(name)
            return transport(*args, **kwargs)

        return patched(symmetric, name, run)

    with contextlib.ExitStack() as stack:
        for name in _IMPLEMENTATIONS:
            stack.enter_context(counting(name))
        yield calls


# Every fused operator ends in exactly one of these.
_IMPLEMENTATIONS = (
    "_fused_all_gather_matmul_impl",
    "_fused_all_gather_matmul_native",
    "_multimem_all_gather_matmul",
    "_fused_matmul_reduce_scatter_impl",
    "_fused_scaled_matmul_reduce_scatter_impl",
)


def _gather_and_consume(
    shards: list[Tensor],
    consume: Callable[[list[Tensor], int], None],
    outs: list[Tensor],
    group: str,
    *_: Any,
) -> None:
    ranks = resolve_group(group).size()
    pieces = [
        all_gather_bytes(out, shard, group).chunk(ranks)
        for shard, out in zip(shards, outs, strict=True)
    ]
    for rank in range(ranks):
        consume([each[rank] for each in pieces], rank)


def _produce_and_exchange(
    produce: Callable[[int, Tensor], None], out: Tensor, group: str, out_chunk_dim: int = 0
) -> None:
    mine = torch.empty_like(out)
    for rank, piece in enumerate(mine.chunk(resolve_group(group).size(), out_chunk_dim)):
        produce(rank, piece)
    dist.all_to_all_single(out, mine, group=resolve_group(group))


@functools.cache  # the cache keeps the registrations alive
def _emulate() -> torch.library.Library:
    replacements: dict[str, Any] = {
        "_pipelined_multi_all_gather_and_consume": _gather_and_consume,
        "_pipelined_produce_and_all2all": _produce_and_exchange,
        "is_symm_mem_enabled_for_group": lambda _: True,
        "_should_use_fused_all_gather_matmul_native": lambda *_: False,
        "_should_use_multimem_all_gather_matmul": lambda *_: False,
    }
    for name, replacement in replacements.items():
        patch(symmetric, name, replacement)
    # The pass returns early on a build without NCCL.
    from torch._inductor.fx_passes import post_grad

    with_nccl = patched(dist, "is_nccl_available", lambda: True)
    patch(post_grad, "micro_pipeline_tp_pass", with_nccl(post_grad.micro_pipeline_tp_pass))
    library = torch.library.Library("symm_mem", "IMPL")
    for name in FUSED_OPS:
        library.impl(name, getattr(symmetric, f"_{name}"), "CPU")
    return library
