"""The parts of torchao.float8 below its public surface, and a float8 matmul for the CPU."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torchao.float8 import fsdp_utils
from torchao.float8.float8_linear import Float8Linear
from torchao.float8.float8_scaling_utils import hp_tensor_to_float8_dynamic
from torchao.float8.float8_training_tensor import Float8TrainingTensor, GemmInputRole

from titanlite.shims.patching import patch


def convert_in_place(layer: Any, config: Any) -> None:
    """Make a linear layer a float8 one. torchao would swap in a new layer, and lose its hooks."""
    converted = Float8Linear.from_float(layer, config)
    vars(layer).update({k: v for k, v in vars(converted).items() if k not in vars(layer)})
    layer.__class__, layer.weight = Float8Linear, converted.weight


def as_weight(values: Tensor, scale: Tensor, dtype: torch.dtype, config: Any) -> Tensor:
    """Wrap float8 values so that a layer takes them as its weight, with gradients in `dtype`."""
    return Float8TrainingTensor(values, scale, dtype, config, GemmInputRole.WEIGHT)


def scaled_mm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    dtype: torch.dtype,
    *,
    fast: bool = False,
) -> Tensor:
    return torch._scaled_mm(a, b, scale_a, scale_b, out_dtype=dtype, use_fast_accum=fast)


def fuse_casts_before_gathers(cast: Callable[[Tensor, Tensor, torch.dtype], Tensor]) -> None:
    """Use this `cast`. torchao casts a shard outside compiled code, in three passes over memory."""

    def replacement(
        shard: Tensor, scale: Tensor, dtype: torch.dtype, config: Any, _: Any
    ) -> Tensor:
        return as_weight(cast(shard.detach(), scale, dtype), scale, shard.dtype, config)

    patch(fsdp_utils, "hp_tensor_and_scale_to_float8", replacement)


def round_trip(tensor: Tensor, layer: Any, role: str) -> Tensor:
    """The values that the layer's matmul sees in place of this operand."""
    cast = getattr(layer.config, f"cast_config_{role}")
    by_row = cast.scaling_granularity.value == "axiswise"
    return hp_tensor_to_float8_dynamic(
        tensor.float(),
        cast.target_dtype,
        layer.linear_mm_config,
        scaling_granularity=cast.scaling_granularity,
        axiswise_dim=-1 if by_row else None,
        round_scales_to_power_of_2=layer.config.round_scales_to_power_of_2,
    ).to_original_precision()


@functools.cache
def provide_cpu_matmul() -> torch.library.Library:
    """torch's own takes no rowwise scales before 2.13, and is slower than float32.

    The cache keeps the registration alive.
    """
    tables = {
        dtype: torch.arange(256, dtype=torch.uint8).view(dtype).float()
        for dtype in (torch.float8_e4m3fn, torch.float8_e5m2)
    }

    def widen(x: Tensor) -> Tensor:
        if not x.is_contiguous() and x.T.is_contiguous():
            return widen(x.T).T
        return tables[x.dtype].index_select(0, x.reshape(-1).view(torch.uint8).int()).view(x.shape)

    def multiply(
        a: Tensor,
        b: Tensor,
        scale_a: Tensor,
        scale_b: Tensor,
        bias: Tensor | None = None,
        scale_result: Tensor | None = None,
        out_dtype: torch.dtype | None = None,
        use_fast_accum: bool = False,
        *,
        out: Tensor | None = None,
    ) -> Tensor:
        assert bias is None and scale_result is None, "torchao passes neither"
        product = (widen(a) @ widen(b)).mul_(scale_a).mul_(scale_b)
        return product.to(out_dtype or a.dtype) if out is None else out.copy_(product)

    library = torch.library.Library("aten", "IMPL")
    for name in ("_scaled_mm", "_scaled_mm.out"):
        library.impl(name, multiply, "CPU")
    return library
