"""Turns a model's linear layers into torchao's float8 ones, as a `Recipe` says."""

import dataclasses
from functools import partial
from typing import Any

import torch
from torch import nn

from titanlite.float8.casts import cast
from titanlite.float8.experts import convert_experts
from titanlite.float8.recipe import Recipe
from titanlite.models import Decoder
from titanlite.models.experts import Experts
from titanlite.models.projection import Fuse


def apply_float8(model: Decoder, recipe: Recipe, device: torch.device, fuse: Fuse) -> None:
    from torchao.float8 import Float8LinearConfig

    from titanlite.float8.head import Float8Projection
    from titanlite.shims import float8 as shims

    if device.type == "cpu":  # it then runs the same graphs as an H100
        shims.provide_cpu_matmul()
    if recipe.gathers_weights:
        shims.fuse_casts_before_gathers(fuse(cast))
    config = dataclasses.replace(
        Float8LinearConfig.from_recipe_name(recipe.name),
        emulate=recipe.emulated,
        enable_fsdp_float8_all_gather=recipe.gathers_weights,
    )
    native = device.type == "cuda" and not recipe.emulated
    for name, layer in model.named_modules():
        if name in recipe.layers:
            shims.convert_in_place(layer, config)
        elif name in recipe.experts and isinstance(layer, Experts):
            convert_experts(layer, emulated=not native)
    if recipe.head and model.head is not None:
        model.head.projection = partial(Float8Projection, emulated=recipe.emulated)


def is_float8(module: nn.Module) -> bool:
    return hasattr(module, "linear_mm_config")


def float8_styles() -> tuple[Any, Any]:
    """Return the column and row styles of tensor parallelism that gather activations in float8."""
    from torchao.float8.float8_tensor_parallel import Float8ColwiseParallel, Float8RowwiseParallel

    return Float8ColwiseParallel, Float8RowwiseParallel


def refresh_scales(model: nn.Module) -> None:
    """Precompute the scales for the float8 all-gather. They go stale when the weights change."""
    from torchao.float8 import precompute_float8_dynamic_scale_for_fsdp

    precompute_float8_dynamic_scale_for_fsdp(model)
