"""The head's three matmuls: the logits, the gradient of its input, and that of its weight.

float8/head.py has the same in float8.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from titanlite.shims.tensors import large_matmul

# Compiles a function of tensors, or returns it as it is.
Fuse = Callable[..., Callable[..., Any]]


def unfused(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    return function


class Softmax(NamedTuple):
    """What turns a chunk's logits into their gradient. Each has one value for each token."""

    labels: Tensor
    normalizer: Tensor
    factor: Tensor | None  # multiplies the probabilities


def softmax_gradient(logits: Tensor, softmax: Softmax) -> Tensor:
    """Return the gradient of the loss with respect to the logits, in float32."""
    hit = softmax.labels[:, None] == torch.arange(logits.shape[1], device=logits.device)
    probabilities = (logits - softmax.normalizer[:, None]).exp_()
    if softmax.factor is not None:
        probabilities.mul_(softmax.factor[:, None])
    return probabilities.sub_(hit.float())


def _overwrite_with_gradient(logits: Tensor, softmax: Softmax, vocab: int) -> None:
    logits.copy_(without_padding(softmax_gradient(logits, softmax), vocab))


def without_padding(gradient: Tensor, vocab: int) -> Tensor:
    """Zero the columns that `aligned` added, which are no tokens."""
    if gradient.shape[1] == vocab:
        return gradient
    return gradient.masked_fill_(
        torch.arange(gradient.shape[1], device=gradient.device) >= vocab, 0
    )


def aligned(weight: Tensor, multiple: int = 8) -> Tensor:
    """Pad a vocabulary such as 50,257 with zero rows. cuBLAS is much slower on unaligned sizes."""
    return F.pad(weight, (0, 0, 0, -len(weight) % 64)) if len(weight) % multiple else weight


class Projection:
    """Serves one call of the loss. `learns` says whether the weight needs a gradient."""

    def __init__(self, hidden: Tensor, weight: Tensor, chunk: int, learns: bool, fuse: Fuse):
        self.vocab, self.dtype = len(weight), weight.dtype
        self.learns, self.fuse = learns, fuse
        self.total: Tensor | None = None  # the weight's gradient so far, in float32
        self._operands: Any = self._prepare(hidden, weight)

    def _prepare(self, hidden: Tensor, weight: Tensor) -> Any:
        return hidden, aligned(weight.to(hidden.dtype))

    def logits(self, rows: slice) -> Tensor:
        """Return these tokens' logits. Any columns beyond the vocabulary are padding."""
        hidden, weight = self._operands
        return large_matmul(hidden[rows], weight.T)

    def backproject(self, rows: slice, logits: Tensor, softmax: Softmax, out: Tensor) -> None:
        """Write these tokens' gradient to `out`, and add their share of the weight's gradient."""
        hidden, weight = self._operands
        self.fuse(_overwrite_with_gradient)(logits, softmax, self.vocab)
        out.copy_(large_matmul(logits, weight))
        if not self.learns:
            return
        # The first chunk overwrites the total, which spares a pass that fills it with zeros.
        beta, left, right = int(self.total is not None), logits.T, hidden[rows]
        if self.total is None:
            self.total = torch.empty_like(weight, dtype=torch.float32)
        if left.dtype == torch.float32 or left.is_cpu:  # a CPU has no matmul that widens
            self.total.addmm_(left.float(), right.float(), beta=beta)
        else:
            torch.addmm(self.total, left, right, beta=beta, out_dtype=torch.float32, out=self.total)

    def release(self) -> None:
        """Free what only the chunks needed."""
        self._operands = None

    def accumulated(self) -> Tensor:
        """Return the weight's gradient in float32, for another call to add to."""
        assert self.total is not None
        return self.total

    def weight_gradient(self, upstream: Tensor) -> Tensor:
        """Scale the weight's gradient and round it to the weight's precision, in one pass."""
        total, self.total = self.accumulated()[: self.vocab], None
        if total.dtype == self.dtype:
            return total.mul_(upstream)
        return torch.mul(total, upstream, out=torch.empty_like(total, dtype=self.dtype))
