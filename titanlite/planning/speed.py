"""The time of a step, from assumed rates. It is for comparing settings; no GPU has checked it."""

from typing import NamedTuple

from titanlite.config.checks import ZERO_BUBBLE
from titanlite.config.devices import Device
from titanlite.planning.job import Job, Stage
from titanlite.planning.memory import state_bytes
from titanlite.planning.traffic import Traffic, fetches, reductions, traffic

MEMORY = 0.8  # of the memory's bandwidth
# Shares of the rate that the device sustains in large matmuls.
ATTENTION = 0.7
FLOAT8 = {"tensorwise": 0.95, "rowwise": 0.85, "rowwise_with_gw_hp": 0.85}
FLOAT32 = 1 / 16  # of the bfloat16 rate, without tensor cores
LAUNCH_SECONDS = {
    True: 2e-3,
    False: 4e-3,
}  # the host's time for a block's forward and backward, if compiled or not
HIDDEN = 0.85  # of a collective that has computation to overlap with
ASYNC_HIDDEN = 0.5  # of tensor parallelism's collectives, under async TP
HOST_GBS = 20  # between a GPU and host memory, and in the host's optimizer
RECOMPUTED = {
    "none": (),
    "op": (),
    "lean": ("feed_forward.gate_up",),
    "full": ("attention.qkv", "attention.out", "feed_forward.gate_up"),
}


class Speed(NamedTuple):
    seconds: float  # of a step
    tps: float  # for each GPU
    mfu: float  # percent
    traffic: dict[str, Traffic]  # of the slowest rank


def estimate_speed(job: Job, device: Device) -> Speed:
    blocks = {
        mode: _block_seconds(job, device, mode)
        for rank in job.ranks
        for s in rank
        for mode in set(s.blocks)
    }
    distinct = {repr(stages): stages for stages in job.ranks}.values()
    seconds, sent = max(
        (_rank_seconds(job, device, stages, blocks) for stages in distinct),
        key=lambda each: each[0],
    )
    length = job.config.training.seq_len
    tps = job.layout.global_batch * length / job.layout.world_size / seconds
    return Speed(
        seconds, tps, tps * job.shape.flops_per_token(length) / device.bf16_tflops / 1e10, sent
    )


def _rank_seconds(
    job: Job, device: Device, stages: list[Stage], blocks: dict[str, float]
) -> tuple[float, dict[str, Traffic]]:
    layout, parallelism, sent = job.layout, job.config.parallelism, traffic(job, stages, device)
    forwards, (weights, moments) = layout.accumulation * job.microbatches, state_bytes(job, stages)
    microbatch = sum(
        sum(blocks[mode] for mode in stage.blocks) + stage.head * _head_seconds(job, device)
        for stage in stages
    )
    # Weights are cast and copied out of a gather; gradients are widened, and copied or added.
    parameters = weights / 4 * job.shards
    copying = _moving(
        device, parameters * (fetches(job) * 3 * job.width + forwards * (8 + job.width))
    )
    tensor = sent["tensor"].seconds * (1 - ASYNC_HIDDEN * parallelism.enable_async_tensor_parallel)
    busy = (
        forwards * microbatch
        + copying
        + tensor
        + sent["context"].seconds
        + sent["pipeline"].seconds
    )
    if layout.pipeline > 1:
        idle = (
            (layout.pipeline - 1)
            / len(stages)
            / (3 if parallelism.pipeline_parallel_schedule in ZERO_BUBBLE else 1)
        )
        # A pass reduces its gradients when all else is over.
        again = job.regathers * HIDDEN * min(busy, 0.9 * sent["shard"].seconds)
        busy = (
            busy * (1 + idle / job.microbatches)
            + sent["shard"].seconds
            - again
            + sent["replicate"].seconds
        )
    else:
        cover = microbatch * (
            fetches(job) / 3 + reductions(job) * 2 / 3
        )  # the passes that communicate
        for axis, window in (("shard", cover), ("replicate", microbatch * 2 / 3)):
            busy += sent[axis].seconds - HIDDEN * min(sent[axis].seconds, window)
    update = 4 * weights + 2 * moments
    if job.offloaded:
        busy += (update + weights * (fetches(job) + job.regathers * forwards + reductions(job))) / (
            HOST_GBS * 1e9
        )
    if (
        job.config.optimizer.name == "Muon"
    ):  # five rounds of three matmuls, spread over the ranks of a replica
        sizes = [sorted(size) for size in job.shape.linears.values()]
        flops = job.holdings(stages)[0] * sum(
            10 * short * short * (2 * long + short) for short, long in sizes
        )
        busy += flops / (job.shards * layout.tensor) / _rate(job, device)
    return busy + _moving(device, update), sent


def _block_seconds(job: Job, device: Device, mode: str) -> float:
    """Forward and backward, for one microbatch."""
    recipe, seconds = job.config.float8.recipe_name, 0.0
    for kind, (rows, columns) in job.linears.items():
        redone = kind in RECOMPUTED[mode]
        narrow = job.float8[kind] * (2 + (recipe != "rowwise_with_gw_hp") + redone)
        seconds += (3 + redone - narrow) * _matmul_seconds(job, device, rows, columns)
        if narrow:
            seconds += narrow * _float8_seconds(job, device, rows, columns, str(recipe))
    # A causal mask halves the work, and backward takes two and a half forwards.
    attention = (
        2 * job.tokens * job.queries * job.config.training.seq_len * (3.5 + (mode == "full"))
    )
    # Norms, residuals, RoPE and the gate only move memory, several times over when they are not fused.
    columns = (
        8 * job.shape.dim // job.layout.tensor
        + 2 * job.queries
        + 3 * job.linears["feed_forward.down"][1]
    )
    pointwise = (
        job.tokens * job.width * columns * (3 + (mode != "none")) * (1 if job.compiled else 3)
    )
    seconds += attention / (ATTENTION * _rate(job, device)) + _moving(device, pointwise)
    return max(seconds, LAUNCH_SECONDS[job.compiled])


def _head_seconds(job: Job, device: Device) -> float:
    rows, dim = job.shape.vocab_size // job.layout.tensor, job.shape.dim
    narrow = job.config.float8.enable and job.config.float8.head
    one = (
        _float8_seconds(job, device, rows, dim, "tensorwise")
        if narrow
        else _matmul_seconds(job, device, rows, dim)
    )
    return 3 * one + _moving(
        device, job.tokens * rows * (3 * job.width if job.config.compile.covers("loss") else 64)
    )


def _matmul_seconds(job: Job, device: Device, rows: int, columns: int) -> float:
    operands = job.tokens * (rows + columns) + rows * columns
    return 2 * job.tokens * rows * columns / _rate(job, device) + _moving(
        device, job.width * operands
    )


def _float8_seconds(job: Job, device: Device, rows: int, columns: int, recipe: str) -> float:
    """With a third of the casts: each operand is read for its scale, read again, and written in two layouts."""
    emulated = device.float8_tflops is None or job.config.float8.emulate
    peak = (
        FLOAT32 * device.bf16_tflops if emulated else FLOAT8[recipe] * (device.float8_tflops or 0)
    )
    rate = device.sustained * peak * 1e12
    casts = (6 if recipe == "tensorwise" else 8) * (1 if job.compiled else 8)
    operands = job.tokens * (rows + columns) + rows * columns
    return 2 * job.tokens * rows * columns / rate + _moving(device, (4 + casts) / 3 * operands)


def _rate(job: Job, device: Device) -> float:
    return device.sustained * device.bf16_tflops * 1e12 * (1 if job.width == 2 else FLOAT32)


def _moving(device: Device, size: float) -> float:
    return size / (MEMORY * device.memory_gbs * 1e9)
