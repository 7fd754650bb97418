"""Runs the experts' grouped matmuls in float8, through torchao's rowwise kernels.

Those need each expert's rows in a multiple of 16, so rows of zeros are added first. Their total
does not depend on the routing, so one graph still serves and the host still does not wait.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from titanlite.float8.casts import cast, scale_for
from titanlite.models.experts import Experts
from titanlite.shims.functions import as_output
from titanlite.shims.grouped import float8_grouped_mm, grouped_mm

UNIT = 16


def convert_experts(layer: Experts, *, emulated: bool) -> None:
    kind: Any = type(layer)
    layer.__class__ = _in_float8(kind, emulated)


@functools.cache  # blocks share a compiled graph only if their modules have the same classes
def _in_float8(kind: type[Experts], emulated: bool) -> type:
    multiply = _Emulated.apply if emulated else float8_grouped_mm()

    def forward(experts: Experts, rows: Tensor, counts: Tensor, weights: Tensor) -> Tensor:
        counts, sources, places = _pad(counts, rows.shape[0])
        rows, weights = (_Take.apply(each, sources, places) for each in (rows, weights))
        return _Take.apply(kind.forward(experts, rows, counts, weights), places, sources)

    def project(experts: Experts, stack: str, rows: Tensor, ends: Tensor) -> Tensor:
        return multiply(rows, getattr(experts, stack).to(rows.dtype).mT, ends).to(rows.dtype)

    return type(kind.__name__, (kind,), {"forward": forward, "project": project})


def _pad(counts: Tensor, rows: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the padded counts, each padded row's source or -1, and each real row's place."""
    total = (rows // UNIT + len(counts)) * UNIT
    padded = (counts.clamp(min=1) + UNIT - 1) // UNIT * UNIT
    # The last expert takes the spare rows, since the kernels would leave them uninitialized.
    padded = torch.cat([padded[:-1], total - padded[:-1].sum(0, keepdim=True)])
    real, added = torch.arange(rows, device=counts.device), padded - counts
    places = real + (added.cumsum(0) - added)[_expert_of(real, counts.cumsum(0))]
    return padded, real.new_full((total,), -1).scatter(0, places, real), places


def _expert_of(rows: Tensor, ends: Tensor) -> Tensor:
    return torch.searchsorted(ends, rows, right=True)


class _Take(torch.autograd.Function):
    """Takes the rows at `index`, with zeros for -1. `inverse` undoes that, for the gradient."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, index: Tensor, inverse: Tensor) -> Tensor:
        ctx.save_for_backward(inverse)
        return _take(rows, index)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        return _take(upstream, *ctx.saved_tensors), None, None


def _take(rows: Tensor, index: Tensor) -> Tensor:
    real = index >= 0
    return torch.where(real if rows.ndim == 1 else real[:, None], rows[index], 0)


class _Emulated(torch.autograd.Function):
    """Rounds the operands as torchao's kernels do, and multiplies them in their own precision.

    A scale is constant along the dimension that its matmul sums over. For the weights' gradient,
    that is over one expert's rows.
    """

    @staticmethod
    def forward(ctx: Any, rows: Tensor, stack: Tensor, ends: Tensor) -> Tensor:
        ctx.save_for_backward(rows, stack, ends)
        return as_output(grouped_mm(_round_along(rows, 1), _round_along(stack, 1), ends))

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, None]:  # type: ignore[override]
        rows, stack, ends = ctx.saved_tensors
        of_rows = grouped_mm(_round_along(upstream, 1), _round_along(stack, 2).mT, ends)
        of_stack = grouped_mm(_round_by_expert(upstream, ends), _round_by_expert(rows, ends), ends)
        return of_rows, of_stack.mT, None


def _round_along(x: Tensor, dim: int) -> Tensor:
    return _round(x, x.abs().amax(dim, keepdim=True))


def _round_by_expert(x: Tensor, ends: Tensor) -> Tensor:
    experts = _expert_of(torch.arange(x.shape[0], device=x.device), ends.long())
    maxima = x.new_zeros(len(ends), x.shape[1])
    maxima = maxima.scatter_reduce(0, experts[:, None].expand_as(x), x.abs(), "amax")
    return _round(x, maxima[experts])


def _round(x: Tensor, maxima: Tensor) -> Tensor:
    """The scales are powers of two, so even bfloat16 holds the rounded values exactly."""
    scale = scale_for(maxima).log2().floor().exp2()
    return (cast(x, scale).float() / scale).to(x.dtype)
