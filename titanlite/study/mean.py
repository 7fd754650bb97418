"""Computes the mean of one weight over several checkpoints, a band of rows at a time.

The checkpoints may have been cut into pieces in different ways. A piece can only be read whole,
because its checksum covers all of it, so a band is as tall as the tallest stored piece. Memory then
depends on that piece, and neither on the size of the model nor on the number of checkpoints.

Sums are kept in float64. So the mean is rounded once, and a weight that is the same in all the
checkpoints stays exactly as it is.
"""

import math
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from titanlite.checkpoint.format import Saved

PIECE_ELEMENTS = 1 << 22  # the result is stored in small pieces, so that any layout loads it fast


@dataclass
class Likeness:
    """Measures how alike the checkpoints' matrices are, from the sums that the mean needs."""

    count: int
    own_squares: float = 0.0  # each checkpoint's squared norm, added up
    sum_squares: float = 0.0  # the squared norm of the checkpoints' sum

    @property
    def cosine(self) -> float:
        """Return about the mean cosine of a pair: 1 for equal weights, and 0 for unrelated ones."""
        pairs = self.sum_squares - self.own_squares
        return pairs / (self.own_squares * (self.count - 1)) if self.own_squares else 1.0


def piece_rows(size: torch.Size) -> int:
    """Return the number of rows in each piece of the result."""
    return max(1, PIECE_ELEMENTS // max(1, math.prod(size[1:])))


def mean_pieces(
    sources: Sequence[Saved], name: str, size: torch.Size, likeness: Likeness
) -> Generator[Tensor, None, None]:
    """Yield the mean of the stored tensor `name` in float32, as pieces of `piece_rows` rows."""
    rows = piece_rows(size)
    heights = [_box(each)[0] for saved in sources for each in _stored_pieces(saved, name)]
    tallest = max((each.stop - each.start for each in heights), default=1)
    band = math.ceil(tallest / rows) * rows
    for start in range(0, max(size[0], 1), band):
        total = torch.zeros(min(band, size[0] - start), *size[1:], dtype=torch.float64)
        squares = sum(_add(total, start, saved, name) for saved in sources)
        if len(size) > 1:  # a norm's weights stay near 1 in any model
            likeness.own_squares += squares
            likeness.sum_squares += torch.linalg.vector_norm(total).item() ** 2
        for each in total.div_(len(sources)).split(rows):
            yield each.float()
        del total, each  # before the next band is made


def _add(total: Tensor, first_row: int, saved: Saved, name: str) -> float:
    """Add a checkpoint's values to the band from `first_row` on, and return their squared norm."""
    # Only a few rows at a time are widened to float64, so that the copies stay small.
    squares, rows = 0.0, max(1, piece_rows(total.shape) // 32)
    for stored in _stored_pieces(saved, name):
        own, *others = _box(stored)
        low, high = max(own.start, first_row), min(own.stop, first_row + len(total))
        if low >= high:
            continue
        piece = torch.atleast_1d(saved.piece(name, stored.offsets))
        targets = total[low - first_row : high - first_row, *others].split(rows)
        values = piece[low - own.start : high - own.start].split(rows)
        for target, each in zip(targets, values, strict=True):
            target += (wide := each.double())
            squares += torch.linalg.vector_norm(wide).item() ** 2
        del piece, values, each  # before the next one is read
    return squares


def _stored_pieces(saved: Saved, name: str) -> list[Any]:
    """Return the places of a tensor's pieces, without the empty ones of ranks that held nothing."""
    stored: Any = saved.metadata.state_dict_metadata[name]
    return [each for each in stored.chunks if math.prod(each.sizes)]


def _box(stored: Any) -> list[slice]:
    """Return where a piece lies. Format 1 stores a scalar with no dimension, and we with one."""
    spans = zip(stored.offsets, stored.sizes, strict=True)
    return [slice(start, start + length) for start, length in spans] or [slice(0, 1)]
