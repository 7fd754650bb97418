"""Peak tensor memory, as the fullest of a few moments in a step. scripts/check_memory_model.py measures its error."""

from collections.abc import Iterator
from typing import NamedTuple

from titanlite.config.checks import ZERO_BUBBLE
from titanlite.parallel.policy import MUON_ROUND
from titanlite.planning import activations
from titanlite.planning.workload import Stage, Workload

GIB = 2**30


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


def estimate_ranks(work: Workload) -> list[Estimate]:
    """One for each pipeline rank."""
    saved = {
        mode: activations.kept(work, mode)
        for rank in work.ranks
        for stage in rank
        for mode in set(stage.blocks)
    }
    return [_estimate(work, rank, saved) for rank in range(work.layout.pipeline)]


def state_bytes(work: Workload, stages: list[Stage]) -> tuple[float, float]:
    """This rank's shard of the weights, and of the optimizer's moments."""
    settings, (blocks, tables) = work.config.optimizer, work.blocks_and_tables(stages)
    moments = blocks * work.block * (1 if settings.name == "Muon" else 2) + 2 * tables * work.table
    width = (4 if settings.moment_dtype == "float32" else 2) * work.trainable_share
    return 4 * (
        blocks * work.block + tables * work.table
    ) / work.shards, width * moments / work.shards


def _estimate(work: Workload, rank: int, saved: dict[str, float]) -> Estimate:
    stages, resident = work.ranks[rank], not work.offloaded
    weights, moments = (resident * each for each in state_bytes(work, stages))
    passes = (
        _piped(work, rank, saved) if work.layout.pipeline > 1 else _unpiped(work, stages[0], saved)
    )
    peak = max(*passes, _update_moment(work, stages), key=sum)
    parts = (
        weights,
        peak.gradients,
        moments + peak.update,
        peak.activations,
        peak.loss,
        peak.buffers,
    )
    return Estimate(*(each / GIB for each in parts))


def _gradient_width(work: Workload) -> float:
    """Return the bytes of the stored gradients for each parameter, the frozen ones included."""
    return (work.width if work.policy.narrow_gradients else 4) * work.trainable_share


def _copies(work: Workload) -> float:
    """Return the bytes of the low-precision weights that one device keeps."""
    if work.fsdp:
        return 0
    # In float32 only the float8 layers have a copy, which takes 1 byte in the place of 4.
    block = work.gathered_block if work.width == 2 else (4 * work.block - work.gathered_block) / 3
    return work.shape.n_layers * block + (work.width == 2) * 2 * work.table


def _update_moment(work: Workload, stages: list[Stage]) -> _Moment:
    weights = (not work.offloaded) * state_bytes(work, stages)[0]
    gradients = weights / 4 * _gradient_width(work)
    return _Moment(gradients, buffers=_copies(work), update=_update_bytes(work, stages))


def _unpiped(work: Workload, stage: Stage, saved: dict[str, float]) -> Iterator[_Moment]:
    count, tied, width = len(stage.blocks), work.shape.tie_embeddings, work.width
    block, table, sharded = work.block, work.table, work.shards > 1
    everything = count * block + (2 - tied) * table
    stream = work.tokens * width * work.shape.dim

    def gradients(finished: float) -> float:
        """Once the gradients of so many parameters are formed."""
        if work.keeps_gradients:
            return 4 * everything
        held = not work.offloaded or (work.layout.replicate > 1 and work.layout.accumulation > 1)
        return (
            held
            * _gradient_width(work)
            * (everything if work.layout.accumulation > 1 else finished)
            / work.shards
        )

    def gathered(blocks: int) -> float:
        """While so many blocks await their backward."""
        if not work.fsdp:
            return _copies(work)
        if work.keeps_weights:
            return count * work.gathered_block + (2 - tied) * width * table
        return (not work.regathers) * blocks * work.gathered_block + (
            tied or not work.regathers
        ) * width * table

    own = work.fsdp and not work.keeps_weights  # a unit's weights are gathered only while it runs
    head = (own and not tied) * width * table
    held = sum(saved[mode] for mode in stage.blocks)
    # Only under offloading does FSDP gather into a buffer, which it holds until the next gather.
    staging = (work.policy.offload and sharded and own and not tied) * width * table
    yield _Moment(gradients(0), held, activations.loss(work), gathered(count) + head + staging)

    # Reducing copies a unit's gradients into one float32 buffer, which lives until the next unit's is made.
    reduces = work.fsdp and not work.keeps_gradients
    pending = tied * width * table  # the head's gradient waits for the embedding's
    prefetched = (sharded and work.regathers) * work.gathered_block

    def reducing(size: float) -> float:
        return work.fsdp * size * (4 + max(width, 4 / work.shards + _replica_copy(work)))

    if not tied:
        yield _Moment(
            gradients(0), held + stream, 0, gathered(count) + prefetched + reducing(table)
        )
    for index in {count - 1, max(count - 2, 0), 0}:
        mode, finished = stage.blocks[index], (count - 1 - index) * block + (not tied) * table
        live = sum(saved[each] for each in stage.blocks[: index + 1])
        previous = reduces * 4 * (block if index < count - 1 else (not tied) * table)
        ahead = prefetched if index else (sharded and work.regathers and not tied) * width * table
        running = (work.regathers and work.fsdp) * work.gathered_block + ahead + previous
        grown, base = gradients(finished) + pending, gathered(index + 1)
        yield _Moment(
            grown + width * block / 4, live + activations.working(work, mode), 0, base + running
        )
        yield _Moment(grown + width * block, live - saved[mode] + 2 * stream, 0, base + running)
        yield _Moment(
            grown, live - saved[mode] + stream, 0, gathered(index) + ahead + reducing(block)
        )
    last = gradients(everything - table)
    fresh = width * table
    yield _Moment(
        last + fresh + 2 * pending,
        stream,
        0,
        gathered(0) + head * work.regathers + reduces * 4 * block,
    )
    yield _Moment(last, 0, 0, work.keeps_weights * gathered(0) + reducing(table))


def _piped(work: Workload, rank: int, saved: dict[str, float]) -> Iterator[_Moment]:
    """A stage holds its gathered weights and whole float32 gradients for all of a pass."""
    stages, count, width = work.ranks[rank], work.microbatches, work.width
    blocks, tables = work.blocks_and_tables(stages)
    whole = 4 * (blocks * work.block + tables * work.table)
    shards = (work.layout.accumulation > 1 and not work.offloaded) * whole / work.shards
    stream = work.tokens * width * work.shape.dim / work.layout.tensor
    # torch gives every microbatch its own buffers to receive into.
    receiving = count * stream * sum(2 - each.embedding - each.head for each in stages)
    buffers = blocks * work.gathered_block + tables * width * work.table + receiving
    chunks = _chunks_in_flight(work, rank)
    each = [
        sum(saved[mode] for mode in stage.blocks) + stream * stage.embedding for stage in stages
    ]
    # The head has formed its gradients in forward, so they wait with the activations.
    waiting = [stage.head * (4 * work.table + stream * work.layout.tensor) for stage in stages]
    held, losses = (
        sum(n * size for n, size in zip(chunks, sizes, strict=True)) for sizes in (each, waiting)
    )
    scratch = (
        max(activations.working(work, stage.blocks[-1]) for stage in stages)
        + width * work.block / 4
    )
    if work.policy.schedule in ZERO_BUBBLE:
        # Each matmul's output gradient waits too, for the half of backward that forms the weights' gradients.
        outputs = sum(rows for rows, _ in work.linears.values())
        held += work.layout.pipeline / 2 * blocks / len(stages) * work.tokens * width * outputs
    # Unless every forward comes before the first backward, the gradients are there all along.
    steady = sum(chunks) < count * len(stages)
    first = (
        whole
        if steady
        else 4 * (len(stages[-1].blocks) * work.block + stages[-1].head * work.table)
    )
    if any(stage.head for stage in stages):
        yield _Moment(
            shards + steady * whole, held, losses - max(waiting) + activations.loss(work), buffers
        )
    unit, others = max(work.block, bool(tables) * work.table), losses - max(waiting)
    yield _Moment(shards + steady * whole, held + scratch, others, buffers)
    yield _Moment(shards + first, held - each[-1] + scratch, others, buffers)
    yield _Moment(
        shards + whole + width * unit,
        (held if steady else chunks[0] * each[0]) - each[0],
        others,
        buffers,
    )
    yield _Moment(shards + whole, 0, 0, buffers + unit * (4 - width + _replica_copy(work)))


def _chunks_in_flight(work: Workload, rank: int) -> list[int]:
    """For each of the rank's stages, the microbatches that await their backward when the rank is fullest."""
    ranks, count = work.layout.pipeline, work.microbatches
    match work.policy.schedule:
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


def _replica_copy(work: Workload) -> int:
    """Bytes a parameter: with replicas and no shards, FSDP copies the gradients once more to divide them."""
    return 4 * (work.shards == 1 and work.layout.replicate > 1)


def _largest_matrix(work: Workload) -> int:
    return max(rows * columns for rows, columns in work.linears.values())


def _update_bytes(work: Workload, stages: list[Stage]) -> float:
    """The optimizer's temporary tensors. Fused AdamW has none."""
    settings, (blocks, tables), matrix = (
        work.config.optimizer,
        work.blocks_and_tables(stages),
        _largest_matrix(work),
    )
    needs = [0.0]
    if (
        settings.moment_dtype == "bfloat16"
        and not work.policy.compile_update
        and not work.policy.machine.gpu
    ):
        needs.append(28 * max(matrix, bool(tables) * work.table) / work.shards)
    if settings.name == "Muon":
        whole = matrix * work.layout.tensor
        owned = max(whole, min(MUON_ROUND, blocks * work.block / work.shards))
        copies = (
            2 if work.shards * work.layout.tensor == 1 else 4
        )  # shards and wholes, then both sides of an exchange
        needs.append(work.width * (copies * owned + whole) + 8 * matrix / work.shards)
    return max(needs)
