"""Draws initial weights. An element's value depends on the seed, the name and its index alone.

Each index is hashed, and 16 bits of the hash pick a quantile of the normal distribution. Integer
arithmetic and a table give the same bits on every device, which random generators do not. A rank
can also make its own slice of a parameter without making the rest.
"""

import functools
import hashlib
import math
from collections.abc import Sequence
from statistics import NormalDist

import torch
from torch import Tensor

from titanlite.config import Shape
from titanlite.config.roles import Weight

STD = 0.02
CUTOFF = 3  # in standard deviations
# SplitMix64's constants (Steele, Lea and Flood), as signed integers.
_STRIDE = 0x9E3779B97F4A7C15 - 2**64
_ROUNDS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64))


def name_seed(seed: int, name: str) -> int:
    return int.from_bytes(hashlib.sha256(f"{seed}/{name}".encode()).digest()[:7])


def draw(
    out: Tensor, ranges: Sequence[range], name: str, weight: Weight, shape: Shape, seed: int
) -> Tensor:
    """Fill `out` with the slice of a parameter that has these indices along each dimension."""
    if weight.role.start in ("ones", "zeros") or not out.numel():
        return out.fill_(weight.role.start == "ones")
    table = (_quantiles() * _deviation(weight, shape)).float().to(out.device)
    counters = []  # an element's counter is the sum of one from each dimension
    for dim, indices in enumerate(ranges):
        steps = torch.arange(indices.start, indices.stop, device=out.device)
        steps = steps * math.prod(weight.size[dim + 1 :]) * _STRIDE
        counters.append(steps.view(-1, *[1] * (out.ndim - dim - 1)))
    within_row = sum(counters[1:], name_seed(seed, name))
    # A CPU is fastest on pieces that fit its cache, and a GPU on few launches.
    rows = max(1, (2**16 if out.is_cpu else 2**24) // out[0].numel())
    for piece, first in zip(out.split(rows), counters[0].split(rows), strict=True):
        piece.copy_(table.take(_hash(first + within_row)))
    return out


def _deviation(weight: Weight, shape: Shape) -> float:
    if weight.role.start == "residual":
        # Every block adds to the stream twice. This keeps the sum's variance the same at any depth.
        return STD / math.sqrt(2 * shape.n_layers)
    if weight.role.start == "logits":  # they start with a variance of at most 1
        return min(STD, shape.dim**-0.5)
    return STD


def _hash(state: Tensor) -> Tensor:
    """Return the top 16 bits of SplitMix64's output, which its last step does not change."""
    for shift, multiplier in _ROUNDS:
        state ^= (state >> shift).bitwise_and_(2 ** (64 - shift) - 1)  # >> copies the sign bit
        state *= multiplier
    return state.bitwise_right_shift_(48).bitwise_and_(2**16 - 1)


@functools.cache
def _quantiles() -> Tensor:
    normal = NormalDist()
    low, high = normal.cdf(-CUTOFF), normal.cdf(CUTOFF)
    values = [normal.inv_cdf(low + (high - low) * (i + 0.5) / 2**16) for i in range(2**16)]
    # Rounding to float32 hides the last digits, in which math libraries differ.
    return torch.tensor(values, dtype=torch.float32, device="cpu").double()
