"""Defines the order of the data as pure functions of integers, so that resuming replays nothing.

Checkpoints depend on these results. They use no random number library, whose sequences may change
between releases.
"""

import hashlib
import json
import math
from collections.abc import Sequence
from fractions import Fraction

_MASK = 2**64 - 1


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


def mix(key: int, value: int) -> int:
    """Hash two integers to 64 bits, with SplitMix64's constants."""
    x = (key + (value + 1) * 0x9E3779B97F4A7C15) & _MASK
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    x = (x ^ x >> 27) * 0x94D049BB133111EB & _MASK
    return x ^ x >> 31


def permute(index: int, size: int, key: int) -> int:
    """Return entry `index` of a shuffle of range(size).

    A Feistel network shuffles the next square number, and is repeated until it lands in the range.
    """
    side = math.isqrt(size - 1) + 1
    while True:
        left, right = divmod(index, side)
        for turn in range(4):
            left, right = right, (left + mix(key, 4 * right + turn)) % side
        index = left * side + right
        if index < size:
            return index


def visit(number: int, size: int, key: int | None) -> int:
    """Return which of `size` items has this place in endless epochs, which a key shuffles."""
    epoch, index = divmod(number, size)
    return index if key is None else permute(index, size, mix(key, epoch))


def deal(entry: int, lane: int, lanes: int, files: int) -> tuple[int, int, int, int]:
    """Return what a lane of a stream reads as its `entry`-th file.

    That is the epoch, the file's place in that epoch, and which of how many parts of the file.
    """
    whole, left_over = divmod(files, lanes)
    epoch, turn = divmod(entry, whole + left_over)
    slot = (lane + epoch) % lanes  # so that no lane is left with the short or empty files for ever
    if turn < whole:
        return epoch, turn * lanes + slot, 0, 1
    extra = (turn + slot) % left_over
    return epoch, whole * lanes + extra, (slot + extra) % lanes, lanes


class Mixture:
    """Interleaves sources evenly. Each takes its share of the places that earlier ones left."""

    def __init__(self, weights: Sequence[float]) -> None:
        exact = [Fraction(str(weight)) for weight in weights]
        self._shares = [
            (weight / sum(exact[i:])).as_integer_ratio() for i, weight in enumerate(exact)
        ]

    def counts(self, samples: int) -> list[int]:
        """Return how many of the first `samples` come from each source."""
        counts = []
        for part, whole in self._shares:
            counts.append((samples * part + whole // 2) // whole)
            samples -= counts[-1]
        return counts

    def locate(self, number: int) -> tuple[int, int]:
        """Return the source of a sample, and how many that source gave before it."""
        for source, (part, whole) in enumerate(self._shares):
            before, remainder = divmod(number * part + whole // 2, whole)
            if remainder + part >= whole:
                return source, before
            number -= before
        raise AssertionError("the last source takes every place that is left")
