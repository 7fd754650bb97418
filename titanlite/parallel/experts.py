"""Spreads a mixture of experts over the ranks.

Every rank routes the tokens that it holds, also under tensor and context parallelism. With expert
parallelism it runs only some of the experts, so rows travel to their experts and back. Gradients
are sums over tokens wherever those were computed, so none needs a scale factor.
"""

import functools
from functools import partial
from typing import Any

from torch import Tensor, nn

from titanlite.models import Decoder
from titanlite.models.balancing import TokenSlice
from titanlite.models.experts import Experts
from titanlite.parallel.exchange import Route, combine, dispatch, plan_exchange
from titanlite.parallel.policy import Policy
from titanlite.parallel.tensor import spread_parameters
from titanlite.parallel.world import World
from titanlite.shims.distributed import total


def set_token_slice(model: Decoder, world: World) -> None:
    """Tell the model which of a microbatch's tokens its blocks see, if that is not all of them."""
    if (slices := world.layout.context * world.layout.tensor) > 1:
        add_up = partial(total, mesh=world.microbatch_mesh())
        model.token_slice = TokenSlice(world.rank % slices, slices, add_up)


def apply_expert_parallel(model: Decoder, policy: Policy, world: World) -> None:
    """Give this rank its experts, before tensor parallelism places every other parameter."""
    layout = world.layout
    if not layout.separates_experts(model.shape):
        return
    mesh = world.expert_mesh()["expert"]
    declared = {name for name, each in policy.inventory.weights.items() if each.role.experts}
    for path, module in model.named_modules():
        own = module.named_parameters(path, recurse=False)
        if stacks := [name.rpartition(".")[2] for name, _ in own if name in declared]:
            spread_parameters(module, mesh, dict.fromkeys(stacks, 0))
        if isinstance(module, Experts) and layout.expert > 1:
            kind: Any = type(module)
            group = mesh.get_group().group_name
            module.__class__ = _exchanging(kind, group, layout.expert, policy.forced_routing)


@functools.cache  # blocks share a compiled graph only if their modules have the same classes
def _exchanging(kind: type[nn.Module], group: str, ranks: int, forced_routing: bool) -> type:
    """Return a subclass that is called as if it held all the experts."""

    def forward(experts: nn.Module, rows: Tensor, counts: Tensor, weights: Tensor) -> Tensor:
        # Only in training are all the ranks sure to hold as many tokens.
        even = forced_routing and experts.training and len(rows) % len(counts) == 0
        route = Route(*plan_exchange(counts, len(rows), group, ranks, even))
        way = route.orders, route.sizes, group
        arrived, their_weights = dispatch([rows, weights], *way)
        results = kind.forward(experts, arrived, route.counts, their_weights)
        return combine([results], *way, len(rows))[0]

    return type(kind.__name__, (kind,), {"forward": forward})
