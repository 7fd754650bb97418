"""The output projection and the cross-entropy loss, computed a chunk of tokens at a time.

Each chunk's gradients are formed while its logits exist, so nothing is recomputed and the full
logits never exist. For Llama 3 at 8,192 tokens they would take 3.9 GiB in float32, and their
gradient as much again.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from titanlite.config.roles import Role
from titanlite.config.shapes import IGNORE
from titanlite.models.projection import Fuse, Projection, Softmax, unfused


class Head(nn.Module):
    roles = {"weight": Role(split="columns", start="logits")}

    def __init__(self, dim: int, vocab_size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(vocab_size, dim))
        self.chunk_tokens = 512
        self.z_loss = 0.0
        self.last_z_loss: Any = None  # the weighted sum over the last call's tokens
        self.projection: Callable[..., Projection] = Projection  # float8 replaces it
        self.fuse: Fuse = unfused  # compile replaces it
        # A pipeline runs several forwards before a backward. With this set they all add to one
        # weight gradient, which the next backward takes. The loss must not be scaled then.
        self.pools_gradients = False
        self._pool: list[Projection] = []

    def forward(
        self, hidden: Tensor, labels: Tensor | None = None, per_token: bool = False
    ) -> Tensor:
        """Return the loss summed over tokens, or without labels the logits."""
        if labels is None:
            return hidden @ self.weight.to(hidden.dtype).T
        return self.loss(hidden, self.weight, labels, per_token=per_token)

    def loss(
        self,
        hidden: Tensor,
        weight: Tensor,
        labels: Tensor,
        first_id: int = 0,
        merge: Callable[[Tensor], Tensor] = lambda statistics: statistics,
        *,
        per_token: bool = False,
    ) -> Tensor:
        """Return the summed loss, or with `per_token` each label's log-probability.

        `weight` may be the shard of the vocabulary that starts at `first_id`. Then `merge` has to
        join the shards' statistics.
        """
        training = torch.is_grad_enabled() and not per_token
        learns = training and weight.requires_grad
        size = chunk_size(len(hidden), self.chunk_tokens)
        with torch.no_grad():
            projection = self.projection(hidden.detach(), weight.detach(), size, learns, self.fuse)
            if learns and self._pool:
                projection.total = self._pool.pop().accumulated()
            # Shifting the ids here keeps the rank out of the kernels, whose cache the ranks share.
            counted = labels != IGNORE
            labels = torch.where(counted, labels - first_id, IGNORE)
            hidden_grad = torch.empty_like(hidden) if training else None
            chunks = []
            for start in range(0, len(hidden), size):
                rows = slice(start, start + size)
                ids = labels[rows].clone()  # a clone is aligned, as kernels prefer
                logits = projection.logits(rows)
                chunks.append(merge(self.fuse(statistics)(logits[:, : len(weight)], ids)))
                if hidden_grad is not None:
                    softmax = self._softmax(ids, chunks[-1][0], counted[rows])
                    projection.backproject(rows, logits, softmax, hidden_grad[rows])
                del logits
            projection.release()
            normalizers, picked = torch.where(counted, torch.cat(chunks, dim=1), 0)
            if per_token:
                return picked - normalizers
            total = (normalizers - picked).sum()
            if self.z_loss:
                self.last_z_loss = self.z_loss * normalizers.square().sum()
        if hidden_grad is not None:
            total = total + _KnownGradient.apply(hidden, hidden_grad.mul_)
        if learns and self.pools_gradients:
            self._pool.append(projection)
            return total + _KnownGradient.apply(weight, self._take_pool)
        return total + _KnownGradient.apply(weight, projection.weight_gradient) if learns else total

    def _softmax(self, labels: Tensor, normalizer: Tensor, counted: Tensor) -> Softmax:
        # The z-loss's gradient is a multiple of the probabilities, so it needs no pass of its own.
        factor = 1 + 2 * self.z_loss * normalizer if self.z_loss else None
        # An infinite normalizer zeroes the row of an ignored token.
        return Softmax(labels, torch.where(counted, normalizer, torch.inf), factor)

    def _take_pool(self, upstream: Tensor) -> Tensor | None:
        return self._pool.pop().weight_gradient(upstream) if self._pool else None


def statistics(logits: Tensor, labels: Tensor) -> Tensor:
    """Return [2, tokens]: the log-sum-exp, and the label's logit (0 if it is in another shard)."""
    here = (labels >= 0) & (labels < logits.shape[1])
    picked = logits.gather(1, torch.where(here, labels, 0)[:, None])[:, 0]
    return torch.stack([logits.float().logsumexp(1), torch.where(here, picked.float(), 0)])


def chunk_size(tokens: int, limit: int) -> int:
    """Return the size of near-equal chunks, rounded up to the multiple of 16 that float8 needs."""
    size = -(-tokens // -(-tokens // limit))
    return min(tokens, size + -size % 16)


class _KnownGradient(torch.autograd.Function):
    """Returns zero. In backward, `finish(upstream)` gives the gradient that forward worked out."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, finish: Callable[[Tensor], Tensor | None]) -> Tensor:
        ctx.finish = finish
        return x.new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, None]:  # type: ignore[override]
        # The graph outlives this call, and must not keep a tensor of the embedding's size.
        finish, ctx.finish = ctx.finish, None
        return finish(upstream), None
