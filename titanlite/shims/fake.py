"""Stands in for one rank of a GPU cluster, so that a dry run needs no GPU and no other process.

Tensors have shapes but no values, and collectives return at once.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch._inductor.compile_fx  # importing it fills extern_kernels
import torch._inductor.config
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch._C._distributed_c10d import FakeWork
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.select_algorithm import extern_kernels
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.distributed.pipelining import PipelineStage
from torch.testing._internal.distributed.fake_pg import FakeStore

from titanlite.shims.patching import patched

_INDUCTOR_OPTIONS = {"cpp.vec_isa_ok": False, "alignment_asserts": False, "compile_threads": 1}


@contextlib.contextmanager
def fake_group(rank: int, size: int) -> Iterator[None]:
    """Make this process one rank of a default process group whose other ranks do not exist."""
    with contextlib.ExitStack() as stack:
        dist.init_process_group("fake", rank=rank, world_size=size, store=FakeStore())
        stack.callback(dist.destroy_process_group)
        # From torch 2.13, stages vote on whether all their shapes were stated. Ours are, but no
        # answer would come.
        if hasattr(PipelineStage, "_warmup_backward_result"):
            agree = lambda *_, **__: np.ones(1)  # noqa: E731
            stack.enter_context(patched(PipelineStage, "_warmup_backward_result", agree))
        yield


@contextlib.contextmanager
def fake_tensors() -> Iterator[None]:
    """Make every new tensor a fake one, which takes the paths that a GPU's tensor would.

    Inductor's code allocates and frees as usual, but its kernels are never built and do nothing.
    Python keeps that code loaded, so the process cannot run the same graphs for real afterwards.
    """
    rms_norm, addmm = F.rms_norm, torch.addmm

    def fused_norm(x: Tensor, shape: Any, weight: Tensor, eps: float) -> Tensor:
        # A GPU's kernel keeps only its input, as this product does. The CPU's keeps float32 copies.
        return rms_norm(x, shape, weight, eps) if torch.compiler.is_compiling() else x * weight

    def widening_addmm(*args: Any, **kwargs: Any) -> Tensor:
        # On torch 2.11 its fake form mistakes out_dtype for beta.
        return kwargs["out"] if {"out", "out_dtype"} <= kwargs.keys() else addmm(*args, **kwargs)

    def reinterpret(x: Tensor, size: Any, stride: Any, offset: int = 0) -> Tensor:
        return x.as_strided(size, stride, x.storage_offset() + offset).detach()

    _allow_coalesced_gathers()
    with (
        patched(F, "rms_norm", fused_norm),
        patched(FakeTensor, "is_cpu", False),  # the head then takes a GPU's path
        patched(torch, "addmm", widening_addmm),
        patched(AsyncCompile, "cpp_pybinding", lambda *_: lambda *_: None),
        patched(extern_kernels, "_scaled_mm", lambda *_, out, **__: out),  # it has no fake form
        patched(torch._C._dynamo.guards, "_reinterpret_tensor", reinterpret),
        torch._inductor.config.patch(_INDUCTOR_OPTIONS),
        FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False),
    ):
        yield


@functools.cache  # the cache keeps the registration alive
def _allow_coalesced_gathers() -> torch.library.Library:
    """Give FSDP's in-place gather the fake form that torch gives the other collectives."""
    library = torch.library.Library("c10d", "IMPL")
    library.impl("allgather_into_tensor_coalesced_", lambda *_: FakeWork().boxed(), "Meta")
    return library
