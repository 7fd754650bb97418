"""Peak tensor memory, as the fullest of a few moments in a step. scripts/check_memory_model.py measures its error."""

from collections.abc import Iterator
from typing import NamedTuple

from titanlite.config.checks import ZERO_BUBBLE
from titanlite.planning import activations
from titanlite.planning.job import Job, Stage

GIB = 2**30
MUON_ROUND = 2**28  # as in optim/muon.py, which imports torch


class Estimate(NamedTuple):
    """What a rank holds at its fullest moment, in GiB. A part may be larger at another moment."""

    weights: float
    gradients: float
    optimizer: float
    activations: float
    loss: float
    buffers: float  # gathered weights, and whatever is on its way to other ranks

    @property
    def total(self) -> float:
        return sum(self)


class _Moment(NamedTuple):
    gradients: float
    activations: float = 0
    loss: float = 0
    buffers: float = 0
    update: float = 0


def usable_gib(capacity_gib: float) -> float:
    """What tensors may take, after an allowance for fragmentation and for CUDA's and NCCL's own memory."""
    return max(0, 0.95 * capacity_gib - 2)


def estimate_ranks(job: Job) -> list[Estimate]:
    """One for each pipeline rank."""
    saved = {
        mode: activations.kept(job, mode)
        for rank in job.ranks
        for stage in rank
        for mode in set(stage.blocks)
    }
    return [_estimate(job, rank, saved) for rank in range(job.layout.pipeline)]


def state_bytes(job: Job, stages: list[Stage]) -> tuple[float, float]:
    """This rank's shard of the weights, and of the optimizer's moments."""
    settings, (blocks, tables) = job.config.optimizer, job.holdings(stages)
    moments = blocks * job.block * (1 if settings.name == "Muon" else 2) + 2 * tables * job.table
    width = 4 if settings.moment_dtype == "float32" else 2
    return 4 * (blocks * job.block + tables * job.table) / job.shards, width * moments / job.shards


def _estimate(job: Job, rank: int, saved: dict[str, float]) -> Estimate:
    stages, resident = job.ranks[rank], not job.offloaded
    weights, moments = (resident * each for each in state_bytes(job, stages))
    passes = (
        _piped(job, rank, saved) if job.layout.pipeline > 1 else _unpiped(job, stages[0], saved)
    )
    # Each rank draws every tensor whole.
    drawing = (
        4 * max(job.holdings(stages)[1] and job.table, _largest_matrix(job)) * job.layout.tensor
    )
    others = [_Moment(0, buffers=drawing), _Moment(weights, update=_update_bytes(job, stages))]
    peak = max(*passes, *others, key=sum)
    parts = (
        weights,
        peak.gradients,
        moments + peak.update,
        peak.activations,
        peak.loss,
        peak.buffers,
    )
    return Estimate(*(each / GIB for each in parts))


def _unpiped(job: Job, stage: Stage, saved: dict[str, float]) -> Iterator[_Moment]:
    count, tied, width = len(stage.blocks), job.shape.tie_embeddings, job.width
    block, table, sharded = job.block, job.table, job.shards > 1
    everything = count * block + (2 - tied) * table
    stream, cached = job.tokens * width * job.shape.dim, job.config.training.gather_once_per_step

    def gradients(finished: float) -> float:
        """Once the gradients of so many parameters are formed."""
        if job.keeps_gradients:
            return 4 * everything
        held = not job.offloaded or (job.layout.replicate > 1 and job.layout.accumulation > 1)
        return held * 4 * (everything if job.layout.accumulation > 1 else finished) / job.shards

    def gathered(blocks: int) -> float:
        """While so many blocks await their backward."""
        if not job.fsdp:
            return cached * (
                (job.gathered_block < 4 * block) * count * job.gathered_block
                + (width == 2) * 2 * table
            )
        if job.keeps_weights:
            return count * job.gathered_block + (2 - tied) * width * table
        return (not job.regathers) * blocks * job.gathered_block + (
            tied or not job.regathers
        ) * width * table

    own = job.fsdp and not job.keeps_weights  # a unit's weights are gathered only while it runs
    head = (own and not tied) * width * table
    held = sum(saved[mode] for mode in stage.blocks)
    # In forward, FSDP holds a gather's output until the next. Without FSDP the head makes its own cast.
    staging = (
        (sharded and own and not tied) * width * table
        if job.fsdp
        else (width == 2 and not cached) * 2 * table
    )
    yield _Moment(gradients(0), held, activations.loss(job), gathered(count) + head + staging)

    # Reducing copies a unit's gradients into one float32 buffer, which lives until the next unit's is made.
    reduces = job.fsdp and not job.keeps_gradients
    pending = (
        tied * (width if job.fsdp else 4) * table
    )  # the head's gradient waits for the embedding's
    prefetched = (sharded and job.regathers) * job.gathered_block

    def reducing(size: float) -> float:
        return job.fsdp * size * (4 + max(width, 4 / job.shards + _replica_copy(job)))

    if not tied:
        yield _Moment(
            gradients(0), held + stream, 0, gathered(count) + prefetched + reducing(table)
        )
    for index in {count - 1, max(count - 2, 0), 0}:
        mode, finished = stage.blocks[index], (count - 1 - index) * block + (not tied) * table
        live = sum(saved[each] for each in stage.blocks[: index + 1])
        previous = reduces * 4 * (block if index < count - 1 else (not tied) * table)
        ahead = prefetched if index else (sharded and job.regathers and not tied) * width * table
        running = (job.regathers and job.fsdp) * job.gathered_block + ahead + previous
        grown, base = gradients(finished) + pending, gathered(index + 1)
        yield _Moment(
            grown + width * block / 4, live + activations.working(job, mode), 0, base + running
        )
        yield _Moment(grown + width * block, live - saved[mode] + 2 * stream, 0, base + running)
        yield _Moment(
            grown, live - saved[mode] + stream, 0, gathered(index) + ahead + reducing(block)
        )
    last = gradients(everything - table)
    fresh = (width if job.fsdp else 4) * table
    yield _Moment(
        last + fresh + 2 * pending,
        stream,
        0,
        gathered(0) + head * job.regathers + reduces * 4 * block,
    )
    yield _Moment(last, 0, 0, job.keeps_weights * gathered(0) + reducing(table))


def _piped(job: Job, rank: int, saved: dict[str, float]) -> Iterator[_Moment]:
    """A stage holds its gathered weights and whole float32 gradients for all of a pass."""
    stages, count, width = job.ranks[rank], job.microbatches, job.width
    blocks, tables = job.holdings(stages)
    whole = 4 * (blocks * job.block + tables * job.table)
    shards = (job.layout.accumulation > 1 and not job.offloaded) * whole / job.shards
    stream = job.tokens * width * job.shape.dim / job.layout.tensor
    # torch gives every microbatch its own buffers to receive into.
    receiving = count * stream * sum(2 - each.embedding - each.head for each in stages)
    buffers = blocks * job.gathered_block + tables * width * job.table + receiving
    chunks = _chunks_in_flight(job, rank)
    each = [
        sum(saved[mode] for mode in stage.blocks) + stream * stage.embedding for stage in stages
    ]
    # The head has formed its gradients in forward, so they wait with the activations.
    waiting = [stage.head * (4 * job.table + stream * job.layout.tensor) for stage in stages]
    held, losses = (
        sum(n * size for n, size in zip(chunks, sizes, strict=True)) for sizes in (each, waiting)
    )
    scratch = (
        max(activations.working(job, stage.blocks[-1]) for stage in stages) + width * job.block / 4
    )
    if job.config.parallelism.pipeline_parallel_schedule in ZERO_BUBBLE:
        # Each matmul's output gradient waits too, for the half of backward that forms the weights' gradients.
        outputs = sum(rows for rows, _ in job.linears.values())
        held += job.layout.pipeline / 2 * blocks / len(stages) * job.tokens * width * outputs
    # Unless every forward comes before the first backward, the gradients are there all along.
    steady = sum(chunks) < count * len(stages)
    first = (
        whole if steady else 4 * (len(stages[-1].blocks) * job.block + stages[-1].head * job.table)
    )
    if any(stage.head for stage in stages):
        yield _Moment(
            shards + steady * whole, held, losses - max(waiting) + activations.loss(job), buffers
        )
    unit, others = max(job.block, bool(tables) * job.table), losses - max(waiting)
    yield _Moment(shards + steady * whole, held + scratch, others, buffers)
    yield _Moment(shards + first, held - each[-1] + scratch, others, buffers)
    yield _Moment(
        shards + whole + width * unit,
        (held if steady else chunks[0] * each[0]) - each[0],
        others,
        buffers,
    )
    yield _Moment(shards + whole, 0, 0, buffers + unit * (4 - width + _replica_copy(job)))


def _chunks_in_flight(job: Job, rank: int) -> list[int]:
    """For each of the rank's stages, the microbatches that await their backward when the rank is fullest."""
    ranks, count = job.layout.pipeline, job.microbatches
    match job.config.parallelism.pipeline_parallel_schedule:
        case "GPipe":
            return [count]
        case "1F1B":
            return [min(count, ranks - rank)]
        case "Interleaved1F1B":
            total = 3 * ranks - 2 * rank - 1
            first = min(count, max(ranks, total - 1 if total <= 2 * ranks else 2 * ranks))
            return [first, min(count, total - first)]
        case _:  # the zero-bubble schedules fill every rank as 1F1B does its first
            return [min(count, ranks)] * 2


def _replica_copy(job: Job) -> int:
    """Bytes a parameter: with replicas and no shards, FSDP copies the gradients once more to divide them."""
    return 4 * (job.shards == 1 and job.layout.replicate > 1)


def _largest_matrix(job: Job) -> int:
    return max(rows * columns for rows, columns in job.linears.values())


def _update_bytes(job: Job, stages: list[Stage]) -> float:
    """The optimizer's temporary tensors. Fused AdamW has none."""
    settings, (blocks, tables), matrix = (
        job.config.optimizer,
        job.holdings(stages),
        _largest_matrix(job),
    )
    needs = [0.0]
    if settings.moment_dtype == "bfloat16" and not job.config.compile.enable and not job.offloaded:
        needs.append(28 * max(matrix, bool(tables) * job.table) / job.shards)
    if settings.name == "Muon":
        whole = matrix * job.layout.tensor
        owned = max(whole, min(MUON_ROUND, blocks * job.block / job.shards))
        copies = (
            2 if job.shards * job.layout.tensor == 1 else 4
        )  # shards and wholes, then both sides of an exchange
        needs.append(job.width * (copies * owned + whole) + 8 * matrix / job.shards)
    return max(needs)
