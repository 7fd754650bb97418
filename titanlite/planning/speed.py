"""The time of a step, from assumed rates. It is for comparing settings; no GPU has checked it."""

from typing import NamedTuple

from titanlite.config.checks import ZERO_BUBBLE
from titanlite.config.devices import Device
from titanlite.config.roles import count_model
from titanlite.planning.memory import state_bytes
from titanlite.planning.traffic import Traffic, fetches, reductions, traffic
from titanlite.planning.workload import Stage, Workload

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


def estimate_speed(work: Workload, device: Device) -> Speed:
    blocks = {
        mode: _block_seconds(work, device, mode)
        for rank in work.ranks
        for s in rank
        for mode in set(s.blocks)
    }
    distinct = {repr(stages): stages for stages in work.ranks}.values()
    seconds, sent = max(
        (_rank_seconds(work, device, stages, blocks) for stages in distinct),
        key=lambda each: each[0],
    )
    length = work.policy.seq_len
    tps = work.layout.global_batch * length / work.layout.world_size / seconds
    flops = count_model(work.policy.inventory, work.shape, length).flops_per_token
    return Speed(seconds, tps, tps * flops / device.bf16_tflops / 1e10, sent)


def _rank_seconds(
    work: Workload, device: Device, stages: list[Stage], blocks: dict[str, float]
) -> tuple[float, dict[str, Traffic]]:
    layout, sent = work.layout, traffic(work, stages, device)
    forwards, (weights, moments) = (
        layout.accumulation * work.microbatches,
        state_bytes(work, stages),
    )
    microbatch = sum(
        sum(blocks[mode] for mode in stage.blocks) + stage.head * _head_seconds(work, device)
        for stage in stages
    )
    # Weights are cast and copied out of a gather; gradients are widened, and copied or added.
    parameters = weights / 4 * work.shards
    copying = _moving(
        device, parameters * (fetches(work) * 3 * work.width + forwards * (8 + work.width))
    )
    tensor = sent["tensor"].seconds * (1 - ASYNC_HIDDEN * work.policy.async_tp)
    busy = (
        forwards * microbatch
        + copying
        + tensor
        + sent["context"].seconds
        + sent["pipeline"].seconds
    )
    if layout.pipeline > 1:
        idle = (
            (layout.pipeline - 1) / len(stages) / (3 if work.policy.schedule in ZERO_BUBBLE else 1)
        )
        # A pass reduces its gradients when all else is over.
        again = work.regathers * HIDDEN * min(busy, 0.9 * sent["shard"].seconds)
        busy = (
            busy * (1 + idle / work.microbatches)
            + sent["shard"].seconds
            - again
            + sent["replicate"].seconds
        )
    else:
        cover = microbatch * (
            fetches(work) / 3 + reductions(work) * 2 / 3
        )  # the passes that communicate
        for axis, window in (("shard", cover), ("replicate", microbatch * 2 / 3)):
            busy += sent[axis].seconds - HIDDEN * min(sent[axis].seconds, window)
    update = 4 * weights + 2 * moments
    if work.offloaded:
        busy += (
            update + weights * (fetches(work) + work.regathers * forwards + reductions(work))
        ) / (HOST_GBS * 1e9)
    if (
        work.config.optimizer.name == "Muon"
    ):  # five rounds of three matmuls, spread over the ranks of a replica
        sizes = [sorted(size) for size in work.shape.linears.values()]
        flops = work.blocks_and_tables(stages)[0] * sum(
            10 * short * short * (2 * long + short) for short, long in sizes
        )
        busy += flops / (work.shards * layout.tensor) / _rate(work, device)
    return busy + _moving(device, update), sent


def _block_seconds(work: Workload, device: Device, mode: str) -> float:
    """Forward and backward, for one microbatch."""
    recipe, seconds = work.recipe, 0.0
    for kind, (rows, columns) in work.linears.items():
        redone = kind in RECOMPUTED[mode]
        narrow = work.float8[kind] * (2 + (recipe != "rowwise_with_gw_hp") + redone)
        seconds += (3 + redone - narrow) * _matmul_seconds(work, device, rows, columns)
        if narrow:
            seconds += narrow * _float8_seconds(work, device, rows, columns, str(recipe))
    # A causal mask halves the work, and backward takes two and a half forwards.
    attention = 2 * work.tokens * work.queries * work.policy.seq_len * (3.5 + (mode == "full"))
    # Norms, residuals, RoPE and the gate only move memory, several times over when they are not fused.
    columns = (
        8 * work.shape.dim // work.layout.tensor
        + 2 * work.queries
        + 3 * work.linears["feed_forward.down"][1]
    )
    pointwise = (
        work.tokens * work.width * columns * (3 + (mode != "none")) * (1 if work.compiled else 3)
    )
    seconds += attention / (ATTENTION * _rate(work, device)) + _moving(device, pointwise)
    return max(seconds, LAUNCH_SECONDS[work.compiled])


def _head_seconds(work: Workload, device: Device) -> float:
    rows, dim = work.shape.vocab_size // work.layout.tensor, work.shape.dim
    narrow = work.policy.float8 and work.policy.float8.head
    one = (
        _float8_seconds(work, device, rows, dim, "tensorwise")
        if narrow
        else _matmul_seconds(work, device, rows, dim)
    )
    return 3 * one + _moving(
        device, work.tokens * rows * (3 * work.width if work.policy.compile_loss else 64)
    )


def _matmul_seconds(work: Workload, device: Device, rows: int, columns: int) -> float:
    operands = work.tokens * (rows + columns) + rows * columns
    return 2 * work.tokens * rows * columns / _rate(work, device) + _moving(
        device, work.width * operands
    )


def _float8_seconds(work: Workload, device: Device, rows: int, columns: int, recipe: str) -> float:
    """With a third of the casts: each operand is read for its scale, read again, and written in two layouts."""
    emulated = work.policy.float8 and work.policy.float8.emulated
    peak = (
        FLOAT32 * device.bf16_tflops if emulated else FLOAT8[recipe] * (device.float8_tflops or 0)
    )
    rate = device.sustained * peak * 1e12
    casts = (6 if recipe == "tensorwise" else 8) * (1 if work.compiled else 8)
    operands = work.tokens * (rows + columns) + rows * columns
    return 2 * work.tokens * rows * columns / rate + _moving(device, (4 + casts) / 3 * operands)


def _rate(work: Workload, device: Device) -> float:
    return device.sustained * device.bf16_tflops * 1e12 * (1 if work.width == 2 else FLOAT32)


def _moving(device: Device, size: float) -> float:
    return size / (MEMORY * device.memory_gbs * 1e9)
