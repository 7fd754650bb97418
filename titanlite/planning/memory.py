"""Estimates the peak of the memory that a rank's tensors take in a training step.

The weights and the optimizer's moments are there throughout. Everything else comes and goes:
activations grow in forward and shrink in backward, while gradients grow. So the estimate adds up
what is held at each of the few moments at which the peak can lie, and takes the largest sum.
moments.py names those moments, and pipeline_moments.py does so for a pipeline.

scripts/check_memory_model.py measures the estimate's error.
"""

from typing import NamedTuple

from titanlite.parallel.policy import MUON_ROUND
from titanlite.planning import activations
from titanlite.planning.moments import Moment, Pass, working_copies
from titanlite.planning.pipeline_moments import PipelinePass
from titanlite.planning.workload import Stage, Workload

GIB = 2**30
MARGIN = 0.05  # the share of usable memory that the search leaves free, for the estimate's error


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


class State(NamedTuple):
    """The bytes of a rank's shard of the training state. Offloading moves them to the host."""

    weights: float
    gradients: float
    optimizer: float


def usable_gib(capacity_gib: float) -> float:
    """Return what tensors may take. The rest is for fragmentation, and for CUDA and NCCL."""
    return max(0, 0.95 * capacity_gib - 2)


def estimate_ranks(work: Workload) -> list[Estimate]:
    """Return the estimate for each pipeline rank."""
    kept = {mode: activations.kept(work, mode) for mode in set(work.modes)}
    return [_estimate(work, rank, kept) for rank in range(work.layout.pipeline)]


def state_bytes(work: Workload, stages: list[Stage]) -> State:
    """Return the state of the rank that runs these stages. A frozen weight has only itself."""
    settings, trained = work.config.optimizer, work.stored_trained(stages)
    numbers = 2 * trained  # AdamW keeps two for each parameter, and Muon one
    if settings.name == "Muon":
        numbers -= sum(work.shard_of(x.trained_in_blocks, x.trained_experts) for x in stages)
    return State(
        weights=4 * work.stored(stages),
        gradients=work.gradient_width * trained,
        optimizer=(4 if settings.moment_dtype == "float32" else 2) * numbers,
    )


def least_gib(work: Workload) -> float:
    """Return what the mean rank holds at least, with any microbatch, schedule or checkpointing."""
    stages = [each for rank in work.ranks for each in rank]
    state = State(0, 0, 0) if work.offloaded else state_bytes(work, stages)
    gradients = 2 * work.stored_trained(stages) * (not work.offloaded)
    if work.layout.pipeline > 1:  # a pass ends with whole gradients, and with gathered experts
        gradients = 4 * (work.trained(stages) + sum(each.trained_experts for each in stages))
        gradients += work.width * sum(each.experts for each in stages)
    return (state.weights + state.optimizer + gradients) / work.layout.pipeline / GIB


def checkpoint_bytes(work: Workload) -> int:
    """Return the size of one checkpoint's tensors: float32 weights and the optimizer's moments."""
    settings = work.config.optimizer
    moment, total = 4 if settings.moment_dtype == "float32" else 2, 0
    for each in work.policy.inventory.weights.values():
        moments = 1 if settings.name == "Muon" and each.role.muon else 2
        total += each.numel * (4 + each.trainable * moments * moment)
    return total


def _estimate(work: Workload, rank: int, kept: dict[str, float]) -> Estimate:
    stages = work.ranks[rank]
    state = State(0, 0, 0) if work.offloaded else state_bytes(work, stages)
    one_pass = PipelinePass(work, rank, kept) if work.layout.pipeline > 1 else Pass(work, kept)
    # The step's last moment is the update, when every gradient exists and no activation does.
    update = Moment(
        gradients=state.gradients,
        buffers=working_copies(work),
        update=max(
            _adamw_temporaries(work, stages),
            _muon_temporaries(work, stages),
            _muon_temporaries_of_experts(work),
        ),
    )
    peak = max(*one_pass.moments(), update, key=sum)
    return Estimate(
        weights=state.weights / GIB,
        gradients=peak.gradients / GIB,
        optimizer=(state.optimizer + peak.update) / GIB,
        activations=peak.activations / GIB,
        loss=peak.loss / GIB,
        buffers=peak.buffers / GIB,
    )


def _largest_matrix(work: Workload) -> int:
    return max(rows * columns for rows, columns in work.linears.values())


def _adamw_temporaries(work: Workload, stages: list[Stage]) -> float:
    """Return 0 for a fused update. An unfused one makes seven float32 tensors for each weight."""
    fused = work.policy.compile_update or work.policy.machine.gpu
    if fused or work.config.optimizer.moment_dtype == "float32":
        return 0
    table = work.table if work.blocks_and_tables(stages)[1] else 0
    stack = work.shard_of(0, work.trained_experts * 2 / 3)  # gate_up is the larger of the two
    return 7 * 4 * max(max(_largest_matrix(work), table) / work.shards, stack)


def _muon_temporaries(work: Workload, stages: list[Stage]) -> float:
    """Return the bytes of the matrices that Muon is orthogonalizing at one time."""
    trained = sum(each.trained_in_blocks for each in stages)
    if work.config.optimizer.name != "Muon" or not trained:
        return 0
    matrix = _largest_matrix(work)
    whole = matrix * work.layout.tensor
    if work.shards * work.layout.tensor == 1 and not work.offloaded:
        # It goes matrix by matrix, and holds the direction, that normalized, and the result.
        return matrix * (3 * work.width + (work.width if work.policy.compile_update else 12))
    # Ranks exchange matrices in rounds. A rank holds a round's shards, its own whole matrices, and
    # both ends of the exchange between them.
    owned = max(whole, min(MUON_ROUND, trained / work.shards))
    copies = 2 if work.shards * work.layout.tensor == 1 else 4
    return work.width * (copies * owned + whole) + 8 * matrix / work.shards


def _muon_temporaries_of_experts(work: Workload) -> float:
    """Return the same for experts, of which a rank orthogonalizes its own, a round at a time."""
    if work.config.optimizer.name != "Muon":
        return 0
    batch = min(MUON_ROUND, work.shard_of(0, work.trained_experts * 2 / 3))
    return batch * (3 * work.width + (work.width if work.policy.compile_update else 12))
