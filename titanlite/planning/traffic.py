"""What a rank sends along each axis of the layout in one step, and how long that takes."""

from typing import NamedTuple

from titanlite.config.devices import Device
from titanlite.planning.workload import Stage, Workload

LINK = 0.75  # of a link's bandwidth
HOP_SECONDS = 3e-6  # a collective takes this long for each rank in it, however small it is


class Traffic(NamedTuple):
    sent: float  # bytes, with collectives counted as rings
    seconds: float


def traffic(work: Workload, stages: list[Stage], device: Device) -> dict[str, Traffic]:
    """By axis, for the rank that runs these stages."""
    layout, (blocks, tables) = work.layout, work.blocks_and_tables(stages)
    modes = [mode for stage in stages for mode in stage.blocks]
    passes, forwards = layout.accumulation, layout.accumulation * work.microbatches
    redone, wholly = blocks - modes.count("none"), modes.count("full")
    ends = sum(stage.embedding + stage.head for stage in stages)
    stream = work.tokens * work.shape.dim

    # A block gathers and scatters its stream four times each. Recomputing gathers twice more; `full` scatters once.
    narrow = (work.recipe == "tensorwise") * sum(work.float8.values()) / len(work.float8)
    gathers, scatters = 4 * blocks + 2 * redone, 4 * blocks + wholly + 2 * ends
    tensor = stream * (gathers * (work.width - narrow * (work.width - 1)) + scatters * work.width)
    exchanges = 2 * blocks + wholly
    context = exchanges * work.tokens * work.width * 2 * (work.queries + work.keys)

    parameters = blocks * work.block + tables * work.table
    gathered = fetches(work) * (blocks * work.gathered_block + tables * work.width * work.table)
    if work.regathers:  # for backward too; the head, or a table that it shares, has stayed
        embedding = any(stage.embedding for stage in stages) and not work.shape.tie_embeddings
        gathered += forwards * (blocks * work.gathered_block + embedding * work.width * work.table)
    shard = gathered + reductions(work) * 4 * parameters
    if work.config.optimizer.name == "Muon":  # each matrix goes to its owner and back
        shard += 2 * work.width * blocks * work.block / work.shards
    all_reduces = passes if layout.pipeline > 1 else 1
    sends = forwards * (2 * len(stages) - ends)

    def along(ranks: int, stride: int, size: float, calls: float, *, ring: bool = True) -> Traffic:
        # A ring enters a host through the network cards of all its members there.
        members = max(1, device.per_host // stride) if ring else 1
        inside = layout.world_size <= device.per_host or device.per_host % (ranks * stride) == 0
        rate = device.link_gbs if inside else min(device.link_gbs, members * device.network_gbs)
        sent = size * (ranks - 1) / ranks
        return Traffic(sent, sent / (LINK * rate * 1e9) + calls * (ranks - 1) * HOP_SECONDS)

    tp, copy = layout.tensor, layout.tensor * work.shards
    units = (blocks + tables) * (fetches(work) + work.regathers * forwards + reductions(work))
    return {
        "tensor": along(tp, 1, forwards * tensor, forwards * (gathers + scatters)),
        "context": along(
            layout.context, tp, forwards * context, forwards * 2 * exchanges, ring=False
        ),
        "shard": along(work.shards, tp, shard, units),
        "replicate": along(
            layout.replicate,
            copy,
            all_reduces * 8 * parameters / work.shards,
            2 * all_reduces * blocks,
        ),
        "pipeline": along(
            min(layout.pipeline, 2),
            copy * layout.replicate,
            2 * sends * stream * work.width / tp,
            sends,
            ring=False,
        ),
    }


def fetches(work: Workload) -> int:
    """How often a step gathers the weights for a forward."""
    if work.layout.pipeline > 1:
        return work.layout.accumulation
    return 1 if work.gathers_once else work.layout.accumulation


def reductions(work: Workload) -> int:
    return 1 if work.keeps_gradients and work.layout.pipeline == 1 else work.layout.accumulation
