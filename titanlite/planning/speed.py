"""Estimates the time of a step from assumed rates. The result is for comparing settings.

Matmuls and attention are timed by their FLOPs, and everything else by the bytes that it moves.
"""

import functools
from typing import NamedTuple

from titanlite.config.checks import ZERO_BUBBLE
from titanlite.config.devices import Device
from titanlite.config.roles import Role, count_model, expert_roles, linear_roles
from titanlite.planning import experts
from titanlite.planning.memory import state_bytes
from titanlite.planning.traffic import Traffic, fetches, forwards, reductions, traffic
from titanlite.planning.workload import FORWARD_ONLY, Stage, Workload

MEMORY = 0.8  # the share of the memory's bandwidth that a kernel reaches
# These three are shares of the rate that the device sustains in large matmuls.
ATTENTION = 0.7
GROUPED = 0.85  # the experts' grouped matmuls
FLOAT8 = {"tensorwise": 0.95, "rowwise": 0.85, "rowwise_with_gw_hp": 0.85}
FLOAT32 = 1 / 16  # the share of the bfloat16 rate that is left without tensor cores
# The host takes this long to launch a block's forward and backward.
COMPILED_LAUNCH_SECONDS = 2e-3
EAGER_LAUNCH_SECONDS = 4e-3
HIDDEN = 0.85  # the share of a collective that is hidden, if it has computation to overlap with
ASYNC_HIDDEN = 0.5  # the share of tensor parallelism's collectives that async TP hides
HOST_GBS = 20  # between a GPU and host memory, and in the host's optimizer

# The search asks for these thousands of times.
_linear_roles, _expert_roles = map(functools.lru_cache(maxsize=16), (linear_roles, expert_roles))


class Speed(NamedTuple):
    seconds: float  # of a step
    tps: float  # tokens per second, for each GPU
    mfu: float  # percent
    traffic: dict[str, Traffic]  # of the slowest rank


def estimate_speed(work: Workload, device: Device) -> Speed:
    """Return the speed of the run, which is that of its slowest pipeline rank."""
    blocks = {mode: _block_seconds(work, device, mode) for mode in set(work.modes)}
    distinct = dict.fromkeys(map(tuple, work.ranks))
    timed = [_rank_seconds(work, device, list(stages), blocks) for stages in distinct]
    seconds, sent = max(timed, key=lambda each: each[0])
    length = work.policy.seq_len
    tps = work.layout.global_batch * length / work.layout.world_size / seconds
    flops = count_model(work.policy.inventory, work.shape, length).flops_per_token
    return Speed(seconds, tps, 100 * tps * flops / (device.bf16_tflops * 1e12), sent)


def speed_limit(work: Workload, device: Device) -> float:
    """Return the tokens/s that no choice of replicas, schedule or smaller microbatch can beat.

    It counts only the blocks' own work, and the traffic that they wait for.
    """
    stages = [each for rank in work.ranks for each in rank]
    blocks = sum(work.modes.count(x) * _block_seconds(work, device, x) for x in set(work.modes))
    seconds = forwards(work) * blocks + _waiting_seconds(work, traffic(work, stages, device))
    tokens = work.layout.global_batch * work.policy.seq_len / work.layout.world_size
    return tokens / (seconds / work.layout.pipeline)


def _waiting_seconds(work: Workload, sent: dict[str, Traffic]) -> float:
    """Return the time of the collectives within blocks, which no other work can hide."""
    seconds = sent["tensor"].seconds * (1 - ASYNC_HIDDEN * work.policy.async_tp)
    return seconds + sum(sent[axis].seconds for axis in ("context", "expert") if axis in sent)


def _rank_seconds(
    work: Workload, device: Device, stages: list[Stage], blocks: dict[str, float]
) -> tuple[float, dict[str, Traffic]]:
    sent = traffic(work, stages, device)
    microbatch = sum(blocks[mode] for stage in stages for mode in stage.blocks)
    if any(stage.head for stage in stages):
        microbatch += _head_seconds(work, device)
    seconds = forwards(work) * microbatch + _moving(device, _copied_bytes(work, stages))
    seconds += _waiting_seconds(work, sent) + sent["pipeline"].seconds
    shard, replicate = sent["shard"].seconds, sent["replicate"].seconds
    if work.layout.pipeline > 1:
        # A rank idles for this many microbatches, while the pipeline fills and drains.
        bubble = (work.layout.pipeline - 1) / len(stages)
        if work.policy.schedule in ZERO_BUBBLE:
            bubble /= 3
        # A pass reduces its gradients when all else is over. Only repeated gathers can be hidden.
        hidden = HIDDEN * min(seconds, 0.9 * shard) if work.regathers else 0
        seconds *= 1 + bubble / work.microbatches
    else:
        # Gathers overlap with forward, a third of a microbatch, and reductions with backward.
        overlap = microbatch * (fetches(work) + 2 * reductions(work)) / 3
        hidden = HIDDEN * (min(shard, overlap) + min(replicate, 2 * microbatch / 3))
    return seconds + shard + replicate - hidden + _update_seconds(work, device, stages), sent


def _copied_bytes(work: Workload, stages: list[Stage]) -> float:
    """Return the bytes that a step reads and writes to cast weights and to collect gradients."""
    weights = work.parameters(stages) + sum(stage.experts for stage in stages)
    if work.fsdp:
        # A rank casts its own shard. Only under offloading is a gather's result copied again.
        copied = fetches(work) * (4 + work.width) * work.stored(stages)
        copied += fetches(work) * 2 * work.width * work.policy.offload * weights
    elif work.width == 2:  # a compiled update writes the bfloat16 copy along with the weight
        copied = (2 if work.policy.compile_update else 6) * weights
    else:
        copied = 0
    # Each microbatch's gradients are widened, and then added up or packed for a reduction.
    per_gradient = 0 if work.policy.narrow_gradients else forwards(work) * (work.width + 8)
    trained = work.trained(stages) + sum(stage.trained_experts for stage in stages)
    return copied + per_gradient * trained


def _update_seconds(work: Workload, device: Device, stages: list[Stage]) -> float:
    # The update reads and writes the weights and the moments. It reads the gradients twice, the
    # first time for their norm.
    state = state_bytes(work, stages)
    moved = 2 * (4 * work.stored_trained(stages) + state.gradients + state.optimizer)
    seconds = _moving(device, moved)
    if work.offloaded:
        uploads = state.weights * (fetches(work) + work.regathers * forwards(work))
        seconds += (moved + uploads + state.gradients * reductions(work)) / (HOST_GBS * 1e9)
    if work.config.optimizer.name == "Muon":
        # Each matrix takes five rounds of three matmuls, on one of the ranks that shard it.
        shape, dense = work.shape, 1 - work.sparse_share
        flops = sum(
            _orthogonalizing(*size) * (dense if kind.startswith("feed_forward") else 1)
            for kind, size in shape.linears.items()
        )
        blocks = sum(stage.trained_in_blocks for stage in stages) / work.block
        flops *= blocks / (work.shards * work.layout.tensor)
        if stored := work.shard_of(0, sum(stage.trained_experts for stage in stages)):
            matrices = stored / (shape.dim * shape.expert_dim)
            flops += matrices * _orthogonalizing(shape.dim, shape.expert_dim)
        seconds += flops / _rate(work, device)
    return seconds


def _orthogonalizing(*size: int) -> int:
    """Count Muon's FLOPs for one matrix."""
    short, long = sorted(size)
    return 10 * short * short * (2 * long + short)


def _block_seconds(work: Workload, device: Device, mode: str) -> float:
    """Return the time of a block's forward and backward, for one microbatch."""
    if mode == FORWARD_ONLY:  # forward is one of the two or three matmuls of each layer
        return _block_seconds(work, device, "none") / (2 + work.trained_share)
    roles, seconds = _linear_roles(work.shape), _mixture_seconds(work, device, mode)
    for kind, (rows, columns) in work.linears.items():
        # A layer multiplies for its output, its input's gradient and its weight's gradient.
        matmuls = 2 + work.trained_share + _is_recomputed(roles[kind], mode)
        wide = work.trained_share if work.recipe == "rowwise_with_gw_hp" else 0
        narrow = work.float8[kind] * (matmuls - wide)
        seconds += (matmuls - narrow) * _matmul_seconds(work, device, rows, columns)
        if narrow:
            seconds += narrow * _float8_seconds(work, device, rows, columns, str(work.recipe))
    # Attention's forward is two matmuls, and its backward takes two and a half forwards.
    attention = 4 * work.tokens * work.queries * _keys_seen(work) * (3.5 + (mode == "full"))
    seconds += attention / (ATTENTION * _rate(work, device))
    # Norms, residuals, RoPE and the gate only move memory, three times as much if not fused.
    hidden = work.linears["feed_forward.down"][1]
    columns = 8 * work.shape.dim // work.layout.tensor + 2 * work.queries + 3 * hidden
    passes = (3 if mode == "none" else 4) * (1 if work.compiled else 3)
    seconds += _moving(device, passes * work.tokens * work.width * columns)
    return max(seconds, COMPILED_LAUNCH_SECONDS if work.compiled else EAGER_LAUNCH_SECONDS)


def _mixture_seconds(work: Workload, device: Device, mode: str) -> float:
    """Return the time that the mean block spends in its router and its experts."""
    if not work.sparse_share:
        return 0
    shape, flops, operands = work.shape, 0.0, 0.0
    runs_to_the_end = mode != "none" and not work.compiled
    for key, role in _expert_roles(shape).items():
        _, rows, columns = shape.expert_sizes[key]
        # Uncompiled, recomputing goes on past the last matmul, to the sum of its results.
        again = _is_recomputed(role, mode) or (role.keep == "never" and runs_to_the_end)
        matmuls = 2 + bool(work.trained_experts) + again
        flops += matmuls * 2 * work.routed_rows * rows * columns / GROUPED
        operands += matmuls * work.routed_rows * (rows + columns)
        operands += matmuls * work.own_experts * rows * columns
    seconds = flops / _rate(work, device) + _moving(device, work.width * operands)
    if converted := work.policy.float8 and work.policy.float8.experts:
        # Forward and backward each copy the rows into padded runs, and the results out of them.
        narrow = _moving(device, 8 * experts.routed(work).rows)
        narrow += _casts_and_matmul_seconds(work, device, flops, operands, "rowwise")
        seconds += (narrow - seconds) * len(converted) / (work.sparse_share * shape.n_layers)
    # The router's forward multiplies in float32.
    router = 2 * work.tokens / work.layout.tensor * shape.n_experts * shape.dim
    forward = (1 + (mode == "full")) / (FLOAT32 if work.width == 2 else 1)
    seconds += (forward + 1 + work.trained_share) * router / _rate(work, device)
    return work.sparse_share * (seconds + _moving(device, experts.moved(work, mode)))


def _is_recomputed(role: Role, mode: str) -> bool:
    """Return whether backward repeats this layer's forward matmul."""
    if mode == "none" or role.keep == "never":  # backward does not read such a layer's output
        return False
    return mode == "full" or role.keep not in ("always", mode)


def _keys_seen(work: Workload) -> float:
    """Return how many keys a query attends to, as a mean over the tokens and the layers."""
    shape, length = work.shape, work.policy.seq_len
    window = min(shape.sliding_window or length, length)
    windowed = len(shape.windowed_layers) / shape.n_layers
    return (1 - windowed) * length / 2 + windowed * window * (1 - window / length / 2)


def _head_seconds(work: Workload, device: Device) -> float:
    rows, dim = work.shape.vocab_size // work.layout.tensor, work.shape.dim
    if work.policy.float8 and work.policy.float8.head:
        matmul = _float8_seconds(work, device, rows, dim, "tensorwise")
    else:
        matmul = _matmul_seconds(work, device, rows, dim)
    softmax = work.tokens * rows * (3 * work.width if work.policy.compile_loss else 64)
    return (3 if work.trained_head else 2) * matmul + _moving(device, softmax)


def _matmul_seconds(work: Workload, device: Device, rows: int, columns: int) -> float:
    flops = 2 * work.tokens * rows * columns
    operands = work.tokens * (rows + columns) + rows * columns
    return flops / _rate(work, device) + _moving(device, work.width * operands)


def _float8_seconds(work: Workload, device: Device, rows: int, columns: int, recipe: str) -> float:
    """Return the time of one of a layer's three float8 matmuls, with a third of its casts."""
    flops = 2 * work.tokens * rows * columns
    operands = work.tokens * (rows + columns) + rows * columns
    return _casts_and_matmul_seconds(work, device, flops, operands, recipe)


def _casts_and_matmul_seconds(
    work: Workload, device: Device, flops: float, operands: float, recipe: str
) -> float:
    if work.policy.float8 and work.policy.float8.emulated:
        peak = FLOAT32 * device.bf16_tflops
    else:
        peak = FLOAT8[recipe] * (device.float8_tflops or 0)
    # A cast reads its operand for the scale, reads it again, and writes it in two layouts.
    casts = (6 if recipe == "tensorwise" else 8) * (1 if work.compiled else 8)
    return flops / (device.sustained * peak * 1e12) + _moving(device, (4 + casts) / 3 * operands)


def _rate(work: Workload, device: Device) -> float:
    """Return the FLOPs that large matmuls do in a second."""
    return device.sustained * device.bf16_tflops * 1e12 * (1 if work.width == 2 else FLOAT32)


def _moving(device: Device, size: float) -> float:
    """Return the time that it takes to read or write this many bytes."""
    return size / (MEMORY * device.memory_gbs * 1e9)
