"""How the two fused weights are made of logical matrices. Stored checkpoints depend on this layout."""

import torch
from torch import Tensor

from titanlite.config import Shape


def _runs(name: str, shape: Shape) -> list[int] | None:
    """The rows of a fused parameter repeat a pattern: a run from each of its logical matrices."""
    if ".qkv." in name:
        return [shape.n_heads // shape.n_kv_heads * shape.head_dim, shape.head_dim, shape.head_dim]
    return [shape.gate_run] * 2 if ".gate_up." in name else None


def split(name: str, tensor: Tensor, shape: Shape) -> list[Tensor]:
    """q, k and v; or gate and up; or any other parameter alone."""
    if (runs := _runs(name, shape)) is None:
        return [tensor]
    return [each.flatten(0, 1) for each in tensor.unflatten(0, (-1, sum(runs))).split(runs, dim=1)]


def fuse(name: str, pieces: list[Tensor], shape: Shape) -> Tensor:
    """The inverse of `split`."""
    if (runs := _runs(name, shape)) is None:
        return pieces[0]
    return torch.cat(
        [each.unflatten(0, (-1, run)) for each, run in zip(pieces, runs, strict=True)], 1
    ).flatten(0, 1)
