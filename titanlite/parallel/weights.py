"""Gives a sharded model on the meta device its memory and its initial values."""

from collections.abc import Collection

import torch
from torch import Tensor

from titanlite.models import Decoder
from titanlite.models.initialize import InitialValues
from titanlite.shims.tensors import local, local_ranges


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
