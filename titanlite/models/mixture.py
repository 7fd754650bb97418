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
from titanlite.shims.functions import as_output


class Router(Linear):
    """Scores the experts in float32, since rounding would change which of them are chosen."""

    def forward(self, x: Tensor) -> Tensor:
        return _WideScores.apply(x, self.weight)


class _WideScores(torch.autograd.Function):
    """A linear layer in float32, whose backward has the input's precision, as any layer's has.

    A float32 matmul cannot use a GPU's tensor cores, and would keep a float32 copy of its input.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return x.float() @ weight.float().T

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        x, weight = ctx.saved_tensors
        upstream = upstream.to(x.dtype)
        of_weight = (upstream.T @ x).to(weight.dtype) if ctx.needs_input_grad[1] else None
        return upstream @ weight.to(x.dtype), of_weight


class Mixture(nn.Module):
    """Takes the place of the feed-forward layer in a sparse block."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        if not shape.n_experts:
            raise ConfigError("model.block builds a Mixture, which needs model.n_experts. Set it.")
        self.n_experts, self.per_token = shape.n_experts, shape.experts_per_token
        self.renormalize = shape.renormalize_top_k
        self.forced_routing = False  # tokens go to the experts in turn, for measuring speed
        self.router = Router(shape.dim, shape.n_experts, bias=False, role=ROUTER)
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
        probabilities = self.router(x).softmax(1)
        chosen = self._choose(probabilities.detach())
        weights = probabilities.gather(1, chosen)
        if self.renormalize:
            weights = weights / weights.sum(1, keepdim=True)
        places, counts = _sort_by_expert(chosen, self.n_experts)
        rows, weights = (
            _Spread.apply(x, places),
            _Spread.apply(weights.flatten(), places.view(-1, 1)),
        )
        mixed = _Collect.apply(self.experts(rows, counts, weights), places)
        return mixed, context.balancing.losses(probabilities, chosen) if context.balancing else {}

    def _choose(self, probabilities: Tensor) -> Tensor:
        """Return each token's experts, [tokens, experts_per_token]."""
        chosen = probabilities.topk(self.per_token).indices
        if not self.forced_routing:
            return chosen
        turns = torch.arange(chosen.numel(), device=chosen.device).view_as(chosen)
        # The zeros keep the compiler from dropping the top-k, whose time a benchmark must include.
        return turns % self.n_experts + chosen.clamp(max=0)


def _sort_by_expert(chosen: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """Return each assignment's place once all are sorted by expert, and each expert's count."""
    ids, order = chosen.flatten().short().sort(stable=True)  # short keys need fewer passes
    rows = torch.arange(len(order), device=order.device)
    places = torch.empty_like(order).scatter(0, order, rows).view_as(chosen)
    # bincount would wait for the device, to learn the largest id.
    edges = torch.searchsorted(ids, torch.arange(experts + 1, dtype=ids.dtype, device=ids.device))
    return places, edges[1:] - edges[:-1]


class _Spread(torch.autograd.Function):
    """Copies each token to its `places` among the rows.

    This and `_Collect` are each other's gradient. Both pass over memory once, and neither adds
    atomically, as autograd's own gradient would. That is slower, and rounds anew in every run.
    """

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(places)
        return as_output(_copy_to_rows(tokens, places))

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return _sum_rows(upstream, *ctx.saved_tensors), None


class _Collect(torch.autograd.Function):
    """Gives each token the sum of the rows at its `places`."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(places)
        return as_output(_sum_rows(rows, places))

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return _copy_to_rows(upstream, *ctx.saved_tensors), None


def _copy_to_rows(tokens: Tensor, places: Tensor) -> Tensor:
    rows = tokens.new_empty(places.numel(), *tokens.shape[1:])
    return rows.index_put_((places,), tokens.unsqueeze(1))


def _sum_rows(rows: Tensor, places: Tensor) -> Tensor:
    if torch.compiler.is_compiling():  # the compiler fuses separate terms with what follows
        return sum(rows[each].float() for each in places.unbind(1)).to(rows.dtype)  # type: ignore[union-attr]
    return rows.index_select(0, places.flatten()).unflatten(0, places.shape).sum(1)
