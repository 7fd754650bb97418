"""Cuts a fused weight into its logical matrices, and joins them again.

A fused weight's rows repeat a pattern: a run of rows from each matrix, as its `Role` declares.
Stored checkpoints depend on this layout.
"""

import torch
from torch import Tensor

from titanlite.config import Shape
from titanlite.config.roles import stock_inventory


def split_runs(tensor: Tensor, runs: tuple[int, ...]) -> list[Tensor]:
    """Return the logical matrices. Without runs there is just one."""
    if not runs:
        return [tensor]
    return [each.flatten(0, 1) for each in tensor.unflatten(0, (-1, sum(runs))).split(runs, dim=1)]


def fuse_runs(pieces: list[Tensor], runs: tuple[int, ...]) -> Tensor:
    """Undo `split_runs`."""
    if not runs:
        return pieces[0]
    grouped = [each.unflatten(0, (-1, run)) for each, run in zip(pieces, runs, strict=True)]
    return torch.cat(grouped, dim=1).flatten(0, 1)


def split(name: str, tensor: Tensor, shape: Shape) -> list[Tensor]:
    """Return q, k and v, or gate and up, or any other parameter of the stock model alone."""
    return split_runs(tensor, _stock_runs(name, shape))


def fuse(name: str, pieces: list[Tensor], shape: Shape) -> Tensor:
    """Undo `split`."""
    return fuse_runs(pieces, _stock_runs(name, shape))


def _stock_runs(name: str, shape: Shape) -> tuple[int, ...]:
    weight = stock_inventory(shape).weights.get(name)
    return weight.role.matrices if weight else ()
