"""Swapping linear layers for torchao's, and what the other parts need to know about the result."""

import dataclasses
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from titanlite.config.schema import Float8
from titanlite.models import Decoder
from titanlite.shims.distributed import allow_float8_over_gloo


def has_float8_matmul(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9)


def apply_float8(
    model: Decoder, settings: Float8, layers: Collection[str], device: torch.device, *, fsdp: bool
) -> None:
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    from titanlite.float8.head import Float8Kernels
    from titanlite.shims.float8 import provide_cpu_matmul

    # A CPU runs the same graphs as an H100, on a stand-in kernel. An older GPU takes torchao's emulation.
    if device.type == "cpu":
        provide_cpu_matmul()
    emulate = settings.emulate or (device.type == "cuda" and not has_float8_matmul(device))
    recipe = dataclasses.replace(
        Float8LinearConfig.from_recipe_name(settings.recipe_name),
        emulate=emulate,
        enable_fsdp_float8_all_gather=settings.enable_fsdp_float8_all_gather and fsdp,
    )
    convert_to_float8_training(
        model, config=recipe, module_filter_fn=lambda _, name: name in layers
    )
    if settings.head and model.head is not None:
        model.head.kernels = Float8Kernels(emulate)


def is_float8(module: nn.Module) -> bool:
    return hasattr(module, "linear_mm_config")


def communicates_in_float8(module: Any) -> bool:
    """One scale for a whole tensor serves every matmul that uses it, so only tensorwise layers can cast early."""
    return (
        is_float8(module)
        and module.config.cast_config_weight.scaling_granularity.value == "tensorwise"
    )


def float8_styles(mesh: DeviceMesh) -> tuple[Any, Any]:
    """The column and row styles of tensor parallelism that gather activations in float8."""
    from torchao.float8.float8_tensor_parallel import Float8ColwiseParallel, Float8RowwiseParallel

    if mesh.device_type == "cpu":
        allow_float8_over_gloo()
    return Float8ColwiseParallel, Float8RowwiseParallel


def cast_weight(module: Any, weight: Tensor) -> Tensor:
    """The weight in float8 if the module can take it so, and otherwise as it is."""
    if not communicates_in_float8(module):
        return weight
    from titanlite.shims.float8 import to_float8

    return to_float8(weight, "weight", module.linear_mm_config)


def refresh_scales(model: nn.Module) -> None:
    """Precompute the scales for the float8 all-gather. They go stale whenever the weights change."""
    from torchao.float8 import precompute_float8_dynamic_scale_for_fsdp

    precompute_float8_dynamic_scale_for_fsdp(model)
