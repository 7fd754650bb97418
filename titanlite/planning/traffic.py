"""What a rank sends along each axis of the layout in one step, and how long that takes."""

from typing import NamedTuple

from titanlite.config.devices import Device
from titanlite.planning.job import Job, Stage

LINK = 0.75  # of a link's bandwidth
HOP_SECONDS = 3e-6  # a collective takes this long for each rank in it, however small it is


class Traffic(NamedTuple):
    sent: float  # bytes, with collectives counted as rings
    seconds: float


def traffic(job: Job, stages: list[Stage], device: Device) -> dict[str, Traffic]:
    """By axis, for the rank that runs these stages."""
    layout, (blocks, tables) = job.layout, job.holdings(stages)
    modes = [mode for stage in stages for mode in stage.blocks]
    passes, forwards = layout.accumulation, layout.accumulation * job.microbatches
    redone, wholly = blocks - modes.count("none"), modes.count("full")
    ends = sum(stage.embedding + stage.head for stage in stages)
    stream = job.tokens * job.shape.dim

    # A block gathers and scatters its stream four times each. Recomputing gathers twice more; `full` scatters once.
    narrow = (
        (job.config.float8.recipe_name == "tensorwise") * sum(job.float8.values()) / len(job.float8)
    )
    gathers, scatters = 4 * blocks + 2 * redone, 4 * blocks + wholly + 2 * ends
    tensor = stream * (gathers * (job.width - narrow * (job.width - 1)) + scatters * job.width)
    exchanges = 2 * blocks + wholly
    context = exchanges * job.tokens * job.width * 2 * (job.queries + job.keys)

    parameters = blocks * job.block + tables * job.table
    gathered = fetches(job) * (blocks * job.gathered_block + tables * job.width * job.table)
    if job.regathers:  # for backward too; the head, or a table that it shares, has stayed
        embedding = any(stage.embedding for stage in stages) and not job.shape.tie_embeddings
        gathered += forwards * (blocks * job.gathered_block + embedding * job.width * job.table)
    shard = gathered + reductions(job) * 4 * parameters
    if job.config.optimizer.name == "Muon":  # each matrix goes to its owner and back
        shard += 2 * job.width * blocks * job.block / job.shards
    all_reduces = passes if layout.pipeline > 1 else 1
    sends = forwards * (2 * len(stages) - ends)

    def along(ranks: int, stride: int, size: float, calls: float, *, ring: bool = True) -> Traffic:
        # A ring enters a host through the network cards of all its members there.
        members = max(1, device.per_host // stride) if ring else 1
        inside = layout.world_size <= device.per_host or device.per_host % (ranks * stride) == 0
        rate = device.link_gbs if inside else min(device.link_gbs, members * device.network_gbs)
        sent = size * (ranks - 1) / ranks
        return Traffic(sent, sent / (LINK * rate * 1e9) + calls * (ranks - 1) * HOP_SECONDS)

    tp, copy = layout.tensor, layout.tensor * job.shards
    units = (blocks + tables) * (fetches(job) + job.regathers * forwards + reductions(job))
    return {
        "tensor": along(tp, 1, forwards * tensor, forwards * (gathers + scatters)),
        "context": along(
            layout.context, tp, forwards * context, forwards * 2 * exchanges, ring=False
        ),
        "shard": along(job.shards, tp, shard, units),
        "replicate": along(
            layout.replicate,
            copy,
            all_reduces * 8 * parameters / job.shards,
            2 * all_reduces * blocks,
        ),
        "pipeline": along(
            min(layout.pipeline, 2),
            copy * layout.replicate,
            2 * sends * stream * job.width / tp,
            sends,
            ring=False,
        ),
    }


def fetches(job: Job) -> int:
    """How often a step gathers the weights for a forward."""
    if job.layout.pipeline > 1:
        return job.layout.accumulation
    return 1 if job.config.training.gather_once_per_step else job.layout.accumulation


def reductions(job: Job) -> int:
    return 1 if job.keeps_gradients and job.layout.pipeline == 1 else job.layout.accumulation
