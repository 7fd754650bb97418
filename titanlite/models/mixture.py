"""A mixture of experts: a router sends each token to a few experts, and their outputs are summed.

No token is dropped. Each token is copied once for each of its experts, and the copies are sorted by
expert. So no size depends on the routing: one compiled graph serves, and the host never waits.
"""

from typing import Any

import torch
from torch import Tensor, nn

from titanlite.config import Shape
from titanlite.config.roles import ROUTER
from titanlite.errors import ConfigError
from titanlite.models.context import Context
from titanlite.models.experts import Experts
from titanlite.models.layers import Linear


class Mixture(nn.Module):
    """Takes the place of the feed-forward layer in a sparse block."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        if not shape.n_experts:
            raise ConfigError("model.block builds a Mixture, which needs model.n_experts. Set it.")
        self.n_experts, self.per_token = shape.n_experts, shape.experts_per_token
        self.renormalize = shape.renormalize_top_k
        self.forced_routing = False  # tokens go to the experts in turn, for measuring speed
        self.router = Linear(shape.dim, shape.n_experts, bias=False, role=ROUTER)
        self.experts = Experts(shape)

    def forward(
        self, x: Tensor, context: Context | None = None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the output, and the losses that the block must return along with its own."""
        if context is None:
            raise ConfigError(
                "model.block calls a mixture of experts as it would a dense layer. Write `y, "
                "losses = self.feed(x, context)`, and `return x + y, losses`."
            )
        probabilities = self.router(x.float()).softmax(1)
        chosen = self._choose(probabilities.detach())
        weights = probabilities.gather(1, chosen)
        if self.renormalize:
            weights = weights / weights.sum(1, keepdim=True)
        order, places, counts = _sort_by_expert(chosen, self.n_experts)
        rows = _Spread.apply(x, order // self.per_token, places)
        weights = _Spread.apply(weights.flatten(), order, places.view(-1, 1))
        mixed = _Collect.apply(self.experts(rows, counts, weights), order // self.per_token, places)
        return mixed, context.balancing.losses(probabilities, chosen) if context.balancing else {}

    def _choose(self, probabilities: Tensor) -> Tensor:
        """Return each token's experts, [tokens, experts_per_token]."""
        if self.forced_routing:
            turns = torch.arange(len(probabilities) * self.per_token, device=probabilities.device)
            return turns.view(-1, self.per_token) % self.n_experts
        return probabilities.topk(self.per_token).indices


def _sort_by_expert(chosen: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the assignments in sorted order, each one's place in it, and each expert's count."""
    ids, order = chosen.flatten().short().sort(stable=True)  # short keys need fewer passes
    rows = torch.arange(len(order), device=order.device)
    places = torch.empty_like(order).scatter(0, order, rows).view_as(chosen)
    # bincount would wait for the device, to learn the largest id.
    edges = torch.searchsorted(ids, torch.arange(experts + 1, dtype=ids.dtype, device=ids.device))
    return order, places, edges[1:] - edges[:-1]


class _Spread(torch.autograd.Function):
    """Copies each token to its `places` among the rows. `sources` has each row's token.

    This and `_Collect` are each other's gradient, and both only gather. Autograd's own gradient of
    a gather adds atomically, which is slower, and rounds differently from run to run.
    """

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, sources: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(places)
        return tokens.index_select(0, sources)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        return _sum_rows(upstream, *ctx.saved_tensors), None, None


class _Collect(torch.autograd.Function):
    """Gives each token the sum of the rows at its `places`."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, sources: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(sources)
        return _sum_rows(rows, places)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        return upstream.index_select(0, *ctx.saved_tensors), None, None


def _sum_rows(rows: Tensor, places: Tensor) -> Tensor:
    return rows.index_select(0, places.flatten()).unflatten(0, places.shape).sum(1)
