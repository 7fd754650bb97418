"""One rank of a GPU cluster that is not there: tensors have shapes and no values, and collectives do nothing."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch._inductor.compile_fx  # it fills extern_kernels
import torch._inductor.config
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.select_algorithm import extern_kernels
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.distributed.pipelining import PipelineStage
from torch.testing._internal.distributed.fake_pg import FakeStore


@contextlib.contextmanager
def fake_group(rank: int, size: int) -> Iterator[None]:
    dist.init_process_group("fake", rank=rank, world_size=size, store=FakeStore())
    try:
        # Stages vote on whether all their shapes were stated. Ours are, but no answer would come.
        with mock.patch.object(
            PipelineStage, "_warmup_backward_result", return_value=np.ones(1), create=True
        ):
            yield
    finally:
        dist.destroy_process_group()


@contextlib.contextmanager
def fake_tensors() -> Iterator[None]:
    """Inductor's code allocates and frees as it would, but its kernels are never built, and do nothing.

    Python keeps that code loaded, so the process cannot run the same graphs for real afterwards.
    """
    rms_norm, addmm = F.rms_norm, torch.addmm

    def fused_norm(x: Tensor, shape: Any, weight: Tensor, eps: float) -> Tensor:
        # A GPU's kernel keeps only its input, as this product does. The CPU's keeps float32 copies too.
        return rms_norm(x, shape, weight, eps) if torch.compiler.is_compiling() else x * weight

    def widening_addmm(
        *args: Any, **kwargs: Any
    ) -> Tensor:  # on 2.11 its fake form mistakes out_dtype for beta
        return kwargs["out"] if {"out", "out_dtype"} <= kwargs.keys() else addmm(*args, **kwargs)

    def reinterpret(x: Tensor, size: Any, stride: Any, offset: int = 0) -> Tensor:
        return x.as_strided(size, stride, x.storage_offset() + offset).detach()

    with (
        mock.patch.object(F, "rms_norm", fused_norm),
        mock.patch.object(FakeTensor, "is_cpu", False),  # the head then takes a GPU's path
        mock.patch.object(torch, "addmm", widening_addmm),
        mock.patch.object(AsyncCompile, "cpp_pybinding", lambda *_: lambda *_: None),
        mock.patch.object(
            extern_kernels, "_scaled_mm", lambda *_, out, **__: out
        ),  # it has no fake form
        mock.patch.object(torch._C._dynamo.guards, "_reinterpret_tensor", reinterpret),
        torch._inductor.config.patch(
            {"cpp.vec_isa_ok": False, "alignment_asserts": False, "compile_threads": 1}
        ),
        FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False),
    ):
        yield
