"""The output projection and the cross-entropy loss, a chunk of tokens at a time.

Each chunk's gradients are formed while its logits exist, so nothing is recomputed and the full logits never exist.
For Llama 3 at 8,192 tokens they would take 3.9 GiB in float32, and their gradient as much again.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from titanlite.config.shapes import IGNORE


class Kernels:
    """The arithmetic of a chunk. float8/ replaces the matmuls, and compile replaces the methods in `fusable`."""

    fusable: tuple[str, ...] = ("statistics", "softmax_gradient")

    def prepare(self, weight: Tensor, dtype: torch.dtype) -> Any:
        return weight.to(dtype)

    def project(self, hidden: Tensor, weight: Any, out: Tensor) -> Tensor:
        return torch.mm(hidden, weight.T, out=out)

    def statistics(self, logits: Tensor, labels: Tensor) -> Tensor:
        """[2, tokens]: the log-sum-exp, and the label's logit (0 if the label lies in another shard)."""
        here = (labels >= 0) & (labels < logits.shape[1])
        picked = logits.gather(1, torch.where(here, labels, 0)[:, None])[:, 0]
        return torch.stack([logits.float().logsumexp(1), torch.where(here, picked.float(), 0)])

    def softmax_gradient(self, logits: Tensor, labels: Tensor, normalizer: Tensor) -> None:
        """Overwrite the logits with their gradient."""
        hit = labels[:, None] == torch.arange(logits.shape[1], device=logits.device)
        probabilities = (logits - normalizer[:, None]).exp_()
        logits.copy_(probabilities.sub_(hit.float()))

    def backproject(self, gradient: Tensor, hidden: Tensor, weight: Any, total: Tensor) -> Tensor:
        """Add the weight's gradient to the float32 `total`, and return that of `hidden`."""
        if gradient.dtype == total.dtype:
            total.addmm_(gradient.T, hidden)
        elif total.is_cpu:  # it has no matmul from bfloat16 into float32
            total.addmm_(gradient.T.float(), hidden.float())
        else:
            torch.addmm(total, gradient.T, hidden, out_dtype=total.dtype, out=total)
        return gradient @ weight


class _KnownGradient(torch.autograd.Function):
    """Zero, with a gradient that was worked out beforehand."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gradient: Tensor) -> Tensor:
        ctx.save_for_backward(gradient)
        return x.new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return ctx.saved_tensors[0].mul_(
            upstream
        ), None  # in place: it can be the size of the embedding


class Head(nn.Module):
    def __init__(self, dim: int, vocab_size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(vocab_size, dim))
        self.kernels = Kernels()
        self.chunk_tokens: int | None = None

    def forward(self, hidden: Tensor, labels: Tensor | None = None) -> Tensor:
        """The loss summed over tokens; without labels, the logits."""
        if labels is None:
            return hidden @ self.weight.to(hidden.dtype).T
        return self.loss(hidden, self.weight, labels)

    def loss(
        self,
        hidden: Tensor,
        weight: Tensor,
        labels: Tensor,
        first_id: int = 0,
        merge: Callable[[Tensor], Tensor] = lambda statistics: statistics,
    ) -> Tensor:
        """`weight` may be the shard of the vocabulary that starts at `first_id`, if `merge` joins the statistics."""
        training, kernels = torch.is_grad_enabled(), self.kernels
        size = chunk_size(len(hidden), self.chunk_tokens or (512 if hidden.is_cpu else 2048))
        with torch.no_grad():
            # Shifting the ids out here keeps the rank out of the compiled kernels, whose cache the ranks share.
            counted, labels = (
                labels != IGNORE,
                torch.where(labels == IGNORE, IGNORE, labels - first_id),
            )
            prepared, buffer = (
                kernels.prepare(weight.detach(), hidden.dtype),
                hidden.new_empty(size, len(weight)),
            )
            losses = torch.empty(len(hidden), dtype=torch.float32, device=hidden.device)
            if training:
                hidden_grad = torch.empty_like(hidden)
                weight_grad = torch.zeros(weight.shape, dtype=torch.float32, device=weight.device)
            for start in range(0, len(hidden), size):
                rows = slice(start, start + size)
                chunk, ids = (
                    hidden[rows].detach(),
                    labels[rows].clone(),
                )  # a clone is aligned, as kernels prefer
                logits = kernels.project(chunk, prepared, buffer[: len(chunk)])
                normalizer, picked = merge(kernels.statistics(logits, ids))
                losses[rows] = normalizer - picked
                if training:
                    # An infinite normalizer zeroes the row of an ignored token.
                    kernels.softmax_gradient(
                        logits, ids, torch.where(counted[rows], normalizer, torch.inf)
                    )
                    hidden_grad[rows] = kernels.backproject(logits, chunk, prepared, weight_grad)
            total = torch.where(counted, losses, 0).sum()
        if not training:
            return total
        return (
            total
            + _KnownGradient.apply(hidden, hidden_grad)
            + _KnownGradient.apply(weight, weight_grad)
        )


def chunk_size(tokens: int, limit: int) -> int:
    """Near-equal chunks, rounded up to the multiple of 16 that float8 needs."""
    size = -(-tokens // -(-tokens // limit))
    return min(tokens, size + -size % 16)
