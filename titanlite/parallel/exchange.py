"""Sends rows to the ranks that run their experts, and brings the results back.

How many rows a rank receives depends on the routing, and the host must know it to allocate them.
`plan_exchange` waits for that number once. Everything else, in forward, in recomputation and in
backward, reads its result.

The three steps are custom operators. So the compiler sees one size that it does not know in
advance, whatever the degree, and checkpointing can keep a step's result by naming it.
"""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from titanlite.shims.distributed import resolve_group
from titanlite.shims.tensors import unknown_size


class Route(NamedTuple):
    """Where one layer's rows go. Rows arrive sorted by sender, and are needed sorted by expert.

    A rank adds one row of zeros to what it receives, and gives it to its last expert. It changes
    no result, and no kernel ever meets an empty tensor.
    """

    counts: Tensor  # the rows for each of this rank's experts
    orders: Tensor  # [2, rows]: the indices that sort the rows by expert, and those that undo it
    sizes: Tensor  # [2, ranks], on the host: the rows sent to each rank, and received from it


@torch.library.custom_op("titanlite::plan_exchange", mutates_args=())
def plan_exchange(
    counts: Tensor, rows: int, group: str, ranks: int, even: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Return a `Route`, given how many of this rank's `rows` each of the model's experts gets.

    `even` promises that every rank sends every rank the same number.
    """
    outgoing = counts.contiguous().view(ranks, -1)
    incoming = torch.empty_like(outgoing)  # [sender, this rank's expert]
    dist.all_to_all_single(incoming, outgoing, group=resolve_group(group))
    sizes = torch.stack([outgoing, incoming]).sum(2)
    incoming[-1, -1:] += 1  # the row of zeros, which is the last in both orders
    by_sender, by_expert = incoming.flatten(), incoming.T.flatten()
    # The rows from one sender for one expert stay together, so they all move by one distance.
    moves = by_sender.cumsum(0).view(ranks, -1) - by_expert.cumsum(0).view(-1, ranks).T
    sorting, undoing, own_counts = moves.T.flatten(), -moves.flatten(), incoming.sum(0)

    sizes = sizes.cpu()  # the layer's one wait; the device idles until the next launch
    if even:
        sizes.fill_(rows // ranks)
    total = int(sizes[1].sum()) + 1
    distances = torch.cat([sorting, undoing]).repeat_interleave(
        torch.cat([by_expert, by_sender]), output_size=2 * total
    )
    return own_counts, distances.view(2, total) + torch.arange(total, device=counts.device), sizes


@plan_exchange.register_fake
def _(counts: Tensor, rows: int, group: str, ranks: int, even: bool) -> tuple[Tensor, ...]:
    total = unknown_size(counts, typical=rows + 1)
    sizes = counts.new_empty(2, ranks, device="cpu")
    return counts.new_empty(len(counts) // ranks), counts.new_empty(2, total), sizes


@torch.library.custom_op("titanlite::dispatch", mutates_args=())
def dispatch(tensors: list[Tensor], orders: Tensor, sizes: Tensor, group: str) -> list[Tensor]:
    """Trade this rank's rows, sorted by expert, for every rank's rows for this rank's experts.

    All tensors of a layer go in one call. The compiler could reorder separate calls, and ranks do
    not always run the same graph: in a validation, only some may have conversations to mask.
    """
    (sent, received), results = sizes.tolist(), []
    for rows in map(Tensor.contiguous, tensors):
        arrived = rows.new_empty(orders.shape[1], *rows.shape[1:])
        dist.all_to_all_single(arrived[:-1], rows, received, sent, resolve_group(group))
        arrived[-1].zero_()
        results.append(arrived.index_select(0, orders[0]))
    return results


@dispatch.register_fake
def _(tensors: list[Tensor], orders: Tensor, sizes: Tensor, group: str) -> list[Tensor]:
    return [each.new_empty(orders.shape[1], *each.shape[1:]) for each in tensors]


@torch.library.custom_op("titanlite::combine", mutates_args=())
def combine(
    tensors: list[Tensor], orders: Tensor, sizes: Tensor, group: str, rows: int
) -> list[Tensor]:
    """Undo `dispatch`: return the results of this rank's own `rows` rows, in their order."""
    sent, received = sizes.tolist()
    results = [each.new_empty(rows, *each.shape[1:]) for each in tensors]
    for each, returned in zip(tensors, results, strict=True):
        leaving = each.index_select(0, orders[1, :-1])
        dist.all_to_all_single(returned, leaving, sent, received, resolve_group(group))
    return results


@combine.register_fake
def _(tensors: list[Tensor], orders: Tensor, sizes: Tensor, group: str, rows: int) -> list[Tensor]:
    return [each.new_empty(rows, *each.shape[1:]) for each in tensors]


# Both only move rows, so each is the other's gradient.
def _remember(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    tensors, orders, sizes, ctx.group = inputs[:4]
    ctx.rows = tensors[0].shape[0]
    ctx.save_for_backward(orders, sizes)


def _dispatch_backward(ctx: Any, upstream: list[Tensor]) -> tuple[Any, ...]:
    return combine(upstream, *ctx.saved_tensors, ctx.group, ctx.rows), None, None, None


def _combine_backward(ctx: Any, upstream: list[Tensor]) -> tuple[Any, ...]:
    return dispatch(upstream, *ctx.saved_tensors, ctx.group), None, None, None, None


dispatch.register_autograd(_dispatch_backward, setup_context=_remember)
combine.register_autograd(_combine_backward, setup_context=_remember)

# The operators, as a checkpointing policy sees them.
PLANNING = torch.ops.titanlite.plan_exchange.default
EXCHANGES = {torch.ops.titanlite.dispatch.default, torch.ops.titanlite.combine.default}
