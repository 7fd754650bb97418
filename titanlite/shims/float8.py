"""The parts of torchao.float8 below its public surface, and a float8 matmul for the CPU."""

import functools
from typing import Any

import torch
from torch import Tensor
from torchao.float8.config import e4m3_dtype, e5m2_dtype
from torchao.float8.float8_scaling_utils import hp_tensor_to_float8_dynamic
from torchao.float8.float8_training_tensor import GemmInputRole, LinearMMConfig, ScaledMMConfig


def matmul_config(emulate: bool) -> LinearMMConfig:
    """As a tensorwise linear layer has it: fast accumulation in forward only."""
    return LinearMMConfig(
        ScaledMMConfig(emulate, True), ScaledMMConfig(emulate), ScaledMMConfig(emulate)
    )


def to_float8(tensor: Tensor, role: str, config: LinearMMConfig) -> Tensor:
    """With one scale. `role` is input, weight or grad_output."""
    dtype = e5m2_dtype if role == "grad_output" else e4m3_dtype
    return hp_tensor_to_float8_dynamic(tensor, dtype, config, gemm_input_role=GemmInputRole(role))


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

    def scaled_mm(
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
        library.impl(name, scaled_mm, "CPU")
    return library
