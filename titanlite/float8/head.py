"""The head's three matmuls in float8. The softmax stays in float32.

The logits' gradient lies between -1 and 1, so its scale is a constant and needs no pass to find.
That also lets several chunks share one matmul for the weight's gradient. Adding up a matmul for
each chunk would cost a pass over the whole gradient every time.
"""

from typing import Any

import torch
from torch import Tensor

from titanlite.float8.casts import E5M2, cast, cast_whole
from titanlite.float8.recipe import FLOAT8_HEAD_SPAN
from titanlite.models.projection import (
    Fuse,
    Projection,
    Softmax,
    aligned,
    softmax_gradient,
    without_padding,
)
from titanlite.shims.float8 import scaled_mm

GRADIENT_SCALE = torch.finfo(E5M2).max / 4  # a z-loss can carry the gradient beyond 1


def _cast_both_ways(x: Tensor, padded: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Return the values, their transpose and the inverse scale.

    A float8 matmul needs both operands contiguous along the dimension that it sums over.
    """
    values, scale = cast_whole(aligned(x, 16) if padded else x)
    return values, values.T.contiguous(), scale.reciprocal()


def _cast_gradient(logits: Tensor, softmax: Softmax, vocab: int, kept: Tensor | None) -> Tensor:
    values = cast(without_padding(softmax_gradient(logits, softmax), vocab), GRADIENT_SCALE, E5M2)
    if kept is not None:
        kept.copy_(values.T)
    return values


class Float8Projection(Projection):
    def __init__(
        self, hidden: Tensor, weight: Tensor, chunk: int, learns: bool, fuse: Fuse, emulated: bool
    ) -> None:
        self.emulated, self.compute_dtype = emulated, hidden.dtype
        self.span = FLOAT8_HEAD_SPAN * chunk
        self._waiting: Any = None  # the operands of the matmul that is still to come
        self._gradient_scale = hidden.new_full((), 1 / GRADIENT_SCALE, dtype=torch.float32)
        super().__init__(hidden, weight, chunk, learns, fuse)

    def _prepare(self, hidden: Tensor, weight: Tensor) -> Any:
        both_ways = self.fuse(_cast_both_ways)
        return both_ways(hidden, False), both_ways(weight, True)

    def logits(self, rows: slice) -> Tensor:
        (hidden, _, hidden_scale), (weight, _, weight_scale) = self._operands
        return self._product(hidden[rows], weight, hidden_scale, weight_scale, fast=True)

    def backproject(self, rows: slice, logits: Tensor, softmax: Softmax, out: Tensor) -> None:
        _, (_, transposed, weight_scale) = self._operands
        kept = self._room_for(rows.start, logits) if self.learns else None
        gradient = self.fuse(_cast_gradient)(logits, softmax, self.vocab, kept)
        out.copy_(self._product(gradient, transposed, self._gradient_scale, weight_scale))

    def _room_for(self, start: int, logits: Tensor) -> Tensor:
        """Return where this chunk's transposed gradient is to wait."""
        if (offset := start % self.span) == 0:
            if self._waiting:
                self.accumulated()
            _, transposed, scale = self._operands[0]
            inputs = transposed[:, start : start + self.span].contiguous()
            gradients = logits.new_empty(logits.shape[1], inputs.shape[1], dtype=E5M2)
            self._waiting = gradients, inputs, self._gradient_scale, scale
        return self._waiting[0][:, offset : offset + len(logits)]

    def accumulated(self) -> Tensor:
        if self._waiting:
            share, self._waiting = self._product(*self._waiting), None
            self.total = share.float() if self.total is None else self.total.add_(share)
        return super().accumulated()

    def weight_gradient(self, upstream: Tensor) -> Tensor:
        if self.total is not None:
            return super().weight_gradient(upstream)
        (gradients, inputs, first, second), self._waiting = self._waiting, None
        return self._product(gradients, inputs, first * upstream, second)[: self.vocab].to(
            self.dtype
        )

    def _product(
        self, a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, *, fast: bool = False
    ) -> Tensor:
        """Return `a @ b.T`, scaled back. As in torchao's layers, only forward accumulates fast."""
        if self.emulated:
            return ((a.float() * scale_a) @ (b.float() * scale_b).T).to(self.compute_dtype)
        return scaled_mm(a, b.T, scale_a, scale_b, self.compute_dtype, fast=fast)
