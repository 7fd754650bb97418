"""Measures what each float8 layer loses in its casts: values that become zero, and relative error.

As backward reaches a block, the block runs once more on the side, uncompiled and with hooks. So
measuring changes neither the compiled graphs nor the training, and needs memory for one block.
"""

import contextlib
import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from titanlite.float8.convert import is_float8
from titanlite.float8.recipe import Recipe
from titanlite.log import logger
from titanlite.models import Block, Context, Decoder
from titanlite.shims.tensors import local

ROLES = ("input", "weight", "grad_output")
MEASURES = ("underflow", "error")


@contextlib.contextmanager
def measuring_health(
    parts: list[Decoder], recipe: Recipe, device: torch.device, worst_of: Callable[[Tensor], Tensor]
) -> Iterator[dict[str, float]]:
    """Wrap a step, and measure its first microbatch. On exit the dict holds TensorBoard tags.

    `worst_of` is the collective that takes the maximum over the ranks.
    """
    names = list(recipe.reasons)
    table = torch.full((len(names), len(ROLES), len(MEASURES)), -1.0, device=device)
    tags: dict[str, float] = {}
    with contextlib.ExitStack() as hooks:
        for index, block in (each for part in parts for each in part.layers.items()):
            named = block.named_modules(prefix=f"layers.{index}")
            rows = {layer: table[names.index(name)] for name, layer in named if is_float8(layer)}
            for layer, row in rows.items():
                _record(layer, row, "weight", local(layer.weight))
            hooks.enter_context(block.register_forward_hook(partial(_await_gradient, [rows])))
        yield tags
    for name, row in zip(names, worst_of(table).tolist(), strict=True):
        for role, values in zip(ROLES, row, strict=True):
            tags |= {
                f"float8_{what}/{name}.{role}": x
                for what, x in zip(MEASURES, values, strict=True)
                if not x < 0
            }
    worst = [
        max((tag for tag in tags if what in tag), key=tags.__getitem__, default=None)
        for what in MEASURES
    ]
    found = [
        f"{tags[tag]:.2%} {tag.removeprefix('float8_').replace('/', ' in ')}"
        for tag in worst
        if tag
    ]
    logger.info("Float8 health, at worst: %s.", "; ".join(found) or "no block has a float8 layer")


def cast_losses(exact: Tensor, rounded: Tensor) -> Tensor:
    """Return the share of the non-zero values that became zero, and the relative error."""
    present = exact != 0
    underflow = (present & (rounded == 0)).sum() / present.sum().clamp(min=1)
    return torch.stack(
        [underflow, (rounded - exact).norm() / exact.float().norm().clamp(min=1e-30)]
    )


def _record(layer: nn.Module, row: Tensor, role: str, tensor: Tensor) -> None:
    from titanlite.shims.float8 import round_trip

    if tensor.numel():
        row[ROLES.index(role)] = cast_losses(
            tensor.detach(), round_trip(tensor.detach(), layer, role)
        )


def _await_gradient(
    pending: list[dict[nn.Module, Tensor]], block: Block, inputs: Any, output: Any
) -> None:
    # FSDP's hook came first, so the weights are gathered when this one runs.
    if pending and _activations(output).requires_grad:
        _activations(output).register_hook(
            partial(_replay, block, pending.pop(), inputs[0].detach(), inputs[1])
        )


def _replay(
    block: Block, rows: dict[nn.Module, Tensor], x: Tensor, context: Context, gradient: Tensor
) -> None:
    def before(layer: nn.Module, inputs: Any) -> None:
        _record(layer, rows[layer], "input", inputs[0])

    def after(layer: nn.Module, inputs: Any, output: Tensor) -> None:
        output.register_hook(partial(_record, layer, rows[layer], "grad_output"))

    if x.is_cuda:  # uncompiled, a block-sparse mask would take every score's memory
        context = copy.copy(context)
        context.mask, context.window_masks = None, dict.fromkeys(context.window_masks)
    with contextlib.ExitStack() as hooks, torch.enable_grad():
        for layer in rows:
            hooks.enter_context(layer.register_forward_pre_hook(before, prepend=True))
            hooks.enter_context(layer.register_forward_hook(after))
        output = type(block).forward(block, x.requires_grad_(), context)
        torch.autograd.grad(_activations(output), x, gradient)


def _activations(output: Any) -> Tensor:
    return output[0] if isinstance(output, tuple) else output  # a block may return losses too
