"""Estimates what a rank sends along each axis of the layout in a step, and how long that takes."""

import operator
from typing import NamedTuple

from titanlite.config.devices import Device
from titanlite.planning.experts import routed
from titanlite.planning.workload import FORWARD_ONLY, Stage, Workload

LINK = 0.75  # the share of a link's bandwidth that a collective reaches
HOP_SECONDS = 3e-6  # a collective takes this long for each rank in it, however small it is
WAIT_SECONDS = 1e-4  # the device idles this long while the host learns how many rows will arrive


class Traffic(NamedTuple):
    sent: float  # bytes, with collectives counted as rings
    seconds: float


class _Collectives(NamedTuple):
    """A step's communication along one axis."""

    ranks: int
    stride: int  # the difference between the numbers of neighbouring ranks
    size: float  # the bytes of the whole tensors, of which a rank sends all but its own part
    calls: float
    ring: bool = True


def traffic(work: Workload, stages: list[Stage], device: Device) -> dict[str, Traffic]:
    """Return the traffic along each axis, for the rank that runs these stages."""
    axes = {
        "tensor": _tensor,
        "context": _context,
        "shard": _shard,
        "replicate": _replicate,
        "pipeline": _pipeline,
    }
    sent = {name: _cost(count(work, stages), work, device) for name, count in axes.items()}
    if not work.shape.n_experts:
        return sent
    for name, count in (("shard", _shard_experts), ("replicate", _replicate_experts)):
        of_experts = _cost(count(work, stages), work, device)
        sent[name] = Traffic(*map(operator.add, sent[name], of_experts))
    return sent | {"expert": _exchanges(work, stages, device)}


def forwards(work: Workload) -> int:
    """Count the microbatches of a step."""
    return work.layout.accumulation * work.microbatches


def fetches(work: Workload) -> int:
    """Count how often a step gathers the weights for a forward."""
    return 1 if work.gathers_once and work.layout.pipeline == 1 else work.layout.accumulation


def reductions(work: Workload) -> int:
    """Count how often a step reduces the gradients over the shards."""
    return 1 if work.keeps_gradients and work.layout.pipeline == 1 else work.layout.accumulation


def _cost(axis: _Collectives, work: Workload, device: Device) -> Traffic:
    one_host = work.layout.world_size <= device.per_host
    rate = device.link_gbs
    if not one_host and device.per_host % (axis.ranks * axis.stride):
        # A ring enters a host through the network cards of all its members there.
        cards = max(1, device.per_host // axis.stride) if axis.ring else 1
        rate = min(rate, cards * device.network_gbs)
    sent = axis.size * (axis.ranks - 1) / axis.ranks
    return Traffic(sent, sent / (LINK * rate * 1e9) + axis.calls * (axis.ranks - 1) * HOP_SECONDS)


def _count(stages: list[Stage], *modes: str) -> int:
    return sum(stage.blocks.count(mode) for stage in stages for mode in modes)


def _runs(stages: list[Stage]) -> int:
    """Count the forwards and the backwards that these stages' blocks make for one microbatch."""
    return 2 * sum(len(stage.blocks) for stage in stages) - _count(stages, FORWARD_ONLY)


def _tensor(work: Workload, stages: list[Stage]) -> _Collectives:
    # A block's forward or backward gathers the residual stream twice, and scatters it twice.
    # Recomputing gathers twice more, and full checkpointing also scatters once more. Each table
    # moves the stream twice. Experts work on a rank's own tokens, so only attention moves any.
    layers = 2 - work.sparse_share
    tables = sum(stage.embedding + stage.head for stage in stages)
    gathers = layers * (_runs(stages) + _count(stages, "op", "lean", "full"))
    scatters = layers * _runs(stages) + _count(stages, "full") + 2 * tables
    # With tensorwise scales, a gather moves float8.
    shares = [share for kind, share in work.float8.items() if all(work.linears[kind])]
    narrow = sum(shares) / len(shares) if work.recipe == "tensorwise" else 0
    per_number = gathers * (work.width - narrow * (work.width - 1)) + scatters * work.width
    size = forwards(work) * work.tokens * work.shape.dim * per_number
    return _Collectives(work.layout.tensor, 1, size, forwards(work) * (gathers + scatters))


def _context(work: Workload, stages: list[Stage]) -> _Collectives:
    # Each run of attention exchanges its queries, keys and values, and then its output.
    runs = forwards(work) * (_runs(stages) + _count(stages, "full"))
    size = runs * work.tokens * work.width * 2 * (work.queries + work.keys)
    return _Collectives(work.layout.context, work.layout.tensor, size, 2 * runs, ring=False)


def _shard(work: Workload, stages: list[Stage]) -> _Collectives:
    blocks, tables = work.blocks_and_tables(stages)
    table = work.width * work.table
    size = fetches(work) * (blocks * work.gathered_block + tables * table)
    if work.regathers:  # backward gathers again, except for the head or a table that it shares
        embedding = stages[0].embedding and not work.shape.tie_embeddings
        again = blocks
        if frozen := _count(stages, FORWARD_ONLY):  # FSDP prefetches the last of these in vain
            again, embedding = blocks - frozen + 1, False
        size += forwards(work) * (again * work.gathered_block + embedding * table)
    size += reductions(work) * 4 * work.trained(stages)
    if work.config.optimizer.name == "Muon":  # each matrix goes to its owner and back
        size += 2 * work.width * sum(stage.trained_in_blocks for stage in stages) / work.shards
    rounds = fetches(work) + work.regathers * forwards(work) + reductions(work)
    return _Collectives(work.shards, work.layout.tensor, size, rounds * (blocks + tables))


def _all_reduce_rounds(work: Workload) -> int:
    # An all-reduce goes round the ring twice. A pipeline makes one after every pass.
    return 2 * (work.layout.accumulation if work.layout.pipeline > 1 else 1)


def _replicate(work: Workload, stages: list[Stage]) -> _Collectives:
    layout, rounds = work.layout, _all_reduce_rounds(work)
    size = rounds * 4 * work.trained(stages) / work.shards
    calls = rounds * work.blocks_and_tables(stages)[0]
    return _Collectives(layout.replicate, layout.tensor * work.shards, size, calls)


def _shard_experts(work: Workload, stages: list[Stage]) -> _Collectives:
    layout, blocks = work.layout, work.blocks_and_tables(stages)[0]
    with_backward = min(1, 1 - (_count(stages, FORWARD_ONLY) - 1) / blocks)  # as in `_shard`
    gathers = fetches(work) + work.regathers * forwards(work) * with_backward
    size = gathers * work.width * sum(stage.experts for stage in stages)
    size += reductions(work) * 4 * sum(stage.trained_experts for stage in stages)
    calls = (gathers + reductions(work)) * blocks * work.sparse_share
    return _Collectives(layout.expert_shard, layout.expert, size, calls)


def _replicate_experts(work: Workload, stages: list[Stage]) -> _Collectives:
    layout, calls = work.layout, _replicate(work, stages).calls
    stored = work.shard_of(0, sum(stage.trained_experts for stage in stages))
    stride = layout.expert * layout.expert_shard
    size = _all_reduce_rounds(work) * 4 * stored
    return _Collectives(layout.expert_replicate, stride, size, calls * work.sparse_share)


def _exchanges(work: Workload, stages: list[Stage], device: Device) -> Traffic:
    """Return the traffic of expert parallelism's all-to-alls, if the routing is balanced."""
    # Each run of a mixture sends its rows and their weights, and gets the results back. Full
    # checkpointing sends them again. Only the compiler knows that it needs no results.
    ranks, size, again = work.layout.expert, routed(work), _count(stages, "full")
    each = forwards(work) * work.sparse_share
    there = each * (_runs(stages) + again)
    back = each * _runs(stages) if work.compiled else there
    whole = (there + back) * size.rows + there * work.routed_rows * 4
    sent = whole * (ranks - 1) / ranks
    seconds = sent / (LINK * device.link_gbs * 1e9)
    if work.layout.world_size > device.per_host and device.per_host % ranks:
        # Only the rows for other hosts take the network, while the rest take the host's links.
        remote = whole * max(1 / 2 if ranks < device.per_host else 0, 1 - device.per_host / ranks)
        seconds = max(seconds, remote / (LINK * device.network_gbs * 1e9))
    layers = each * work.blocks_and_tables(stages)[0]
    seconds += (2 * there + back + layers) * (ranks - 1) * HOP_SECONDS
    return Traffic(sent, seconds + layers * WAIT_SECONDS * (ranks > 1))


def _pipeline(work: Workload, stages: list[Stage]) -> _Collectives:
    # A send is counted as a collective of two ranks, in which each sends half.
    layout = work.layout
    sends = forwards(work) * sum(stage.remote_neighbours for stage in stages)
    size = 2 * sends * work.tokens * work.shape.dim * work.width / layout.tensor
    stride = layout.world_size // layout.pipeline
    return _Collectives(min(layout.pipeline, 2), stride, size, sends, ring=False)
