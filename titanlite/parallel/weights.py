"""Gives a sharded model its memory and its initial values, and keeps forward from changing them."""

from collections.abc import Collection
from functools import partial

import torch
from torch import Tensor, nn

from titanlite.errors import RunError
from titanlite.models import Decoder
from titanlite.models.initialize import InitialValues
from titanlite.shims.tensors import local, local_ranges, write_count


def materialize(model: Decoder, device: torch.device) -> None:
    model.to_empty(device=device)
    model.tie()  # to_empty unties


def initialize(
    weights: dict[str, Tensor], values: InitialValues, names: Collection[str] | None = None
) -> None:
    """Fill this rank's slice of each weight, or of those named."""
    for name, weight in weights.items():
        if names is None or name in names:
            values.fill(name, local(weight), local_ranges(weight))


def refuse_writes_in_forward(model: Decoder) -> None:
    """Stop a run whose forward writes to a weight, of which it sees only a passing copy."""
    counts: dict[str, int] = {}

    def before(prefix: str, block: nn.Module, inputs: object) -> None:
        counts.update({name: write_count(x) for name, x in block.named_parameters(prefix)})

    def after(prefix: str, block: nn.Module, inputs: object, output: object) -> None:
        for name, parameter in block.named_parameters(prefix):
            if write_count(parameter) != counts[name]:
                raise RunError(
                    f"model.block writes to {name} in forward. With mixed precision or several "
                    "ranks that changes only a copy. Have an optimizer of your own update it."
                )

    for prefix, block in model.layers.named_children():
        block.register_forward_pre_hook(partial(before, f"layers.{prefix}"))
        block.register_forward_hook(partial(after, f"layers.{prefix}"), prepend=True)
