"""Works out how the ranks share a run: the degrees, the batch sizes and the pipeline's stages.

This file does not import torch, so the planner can use it too.
"""

import functools
import math
from dataclasses import dataclass

from titanlite.config import Config, Shape
from titanlite.config.checks import shape_problems, stages_per_rank
from titanlite.config.shapes import divisors
from titanlite.errors import ConfigError, either


@dataclass(frozen=True)
class Layout:
    """The degree of each kind of parallelism, and the batch sizes that follow.

    Ranks are numbered with the degrees in this order, the last varying fastest. For a mixture's
    experts, a stage's ranks are counted again, as expert_replicate x expert_shard x expert.
    """

    pipeline: int
    replicate: int
    shard: int
    context: int
    tensor: int
    global_batch: int  # sequences per optimizer step
    local_batch: int  # sequences per pass of one data-parallel rank
    microbatch: int  # sequences per forward; less than local_batch only under pipelining
    expert: int = 1  # ranks that run different experts, and exchange tokens
    expert_shard: int = 1  # ranks over which FSDP shards the experts that they all run

    @property
    def data(self) -> int:
        """The number of data-parallel ranks, each of which reads its own sequences."""
        return self.replicate * self.shard

    @property
    def world_size(self) -> int:
        return self.pipeline * self.data * self.context * self.tensor

    @property
    def expert_replicate(self) -> int:
        """The number of copies of each expert."""
        return self.world_size // (self.pipeline * self.expert * self.expert_shard)

    def separates_experts(self, shape: Shape) -> bool:
        """Tell whether the model has experts that are spread unlike its other weights."""
        alike = self.expert == self.tensor == 1 and self.expert_shard == self.shard * self.context
        return shape.n_experts > 0 and not alike

    @property
    def accumulation(self) -> int:
        """The number of passes whose gradients add up to one optimizer step."""
        return self.global_batch // (self.data * self.local_batch)

    def __str__(self) -> str:
        names = ("pipeline", "replicate", "shard", "context", "tensor")
        used = [f"{name} {n}" for name in names if (n := getattr(self, name)) > 1]
        borrowed = f", expert {self.expert}" if self.expert > 1 else ""
        return (" x ".join(used) or "one process") + borrowed


def resolve_layout(
    config: Config, shape: Shape, world_size: int, saved_global_batch: int | None = None
) -> Layout:
    """Return the layout, or raise a ConfigError with every reason why it cannot run.

    A resumed run passes the global batch that it had, which it keeps unless the config names one.
    """
    p = config.parallelism
    replicate, shard = p.data_parallel_replicate_degree, p.data_parallel_shard_degree
    pp, cp, tp = p.pipeline_parallel_degree, p.context_parallel_degree, p.tensor_parallel_degree
    others = pp * replicate * cp * tp
    problems = list(shape_problems(config, shape))
    if world_size % others or shard not in (-1, world_size // others):
        degrees = {key: n for key, n in p.model_dump().items() if key.endswith("_degree") and n > 0}
        del degrees["expert_parallel_degree"]  # it borrows its ranks
        named = " x ".join(
            f"parallelism.{key} = {n}" for key, n in degrees.items() if n > 1 or "shard" in key
        )
        needed = f"a multiple of {others}" if shard == -1 else others * shard
        problem = (
            f"{named} needs {needed} ranks, and there are {world_size}. Change NGPU or the degrees."
        )
        raise ConfigError(problem, *problems)
    shard = world_size // others
    try:
        total, local = _batches(config, replicate * shard, saved_global_batch)
    except ConfigError as error:
        raise ConfigError(*error.problems, *problems) from None
    micro = p.pipeline_parallel_microbatch_size if pp > 1 else local
    ep, stage = p.expert_parallel_degree, world_size // pp
    expert_shard = _expert_shard(shape.n_experts, ep, stage, stage // replicate)
    layout = Layout(pp, replicate, shard, cp, tp, total, local, micro, ep, expert_shard)
    problems += _expert_problems(layout, shape)
    problems += _token_problems(config, layout) + _pipeline_problems(config, layout)
    if problems:
        raise ConfigError(*problems)
    return layout


def _expert_shard(experts: int, degree: int, stage: int, sharing: int) -> int:
    """Return the number of ranks over which FSDP shards the experts that a rank runs.

    Of a stage's ranks, `sharing` hold one copy of the other weights. Experts are spread as widely,
    except that a rank stores whole ones. So ranks beyond the number of experts hold copies.
    """
    most = max(1, min(sharing, experts) // degree)
    return next(n for n in range(most, 0, -1) if stage // degree % n == 0)


def _expert_problems(layout: Layout, shape: Shape) -> list[str]:
    stage, degree = layout.world_size // layout.pipeline, layout.expert
    if not shape.n_experts or (stage % degree == 0 and shape.n_experts % degree == 0):
        return []
    ranks = f"{stage} rank{'s' * (stage > 1)}" + " of a pipeline stage" * (layout.pipeline > 1)
    experts = f"model's {shape.n_experts} experts"
    undivided = [name for name, n in ((experts, shape.n_experts), (ranks, stage)) if n % degree]
    return [
        f"parallelism.expert_parallel_degree = {degree} does not divide the "
        f"{' or the '.join(undivided)}. For {shape.n_experts} experts on {ranks}, use "
        f"{either(divisors(math.gcd(stage, shape.n_experts)))}."
    ]


def _batches(config: Config, ranks: int, saved: int | None) -> tuple[int, int]:
    """Return the global batch, and the largest local batch that suits it and the config."""
    total, local = config.training.global_batch_size, config.training.local_batch_size
    named = f"training.global_batch_size = {total}"
    if inherited := total == -1:
        total, named = saved or local * ranks, f"The checkpoint's global batch of {saved}"
    if total % ranks:
        raise ConfigError(
            f"{named} cannot be shared by {ranks} data-parallel ranks. Use a number of ranks that "
            f"divides it, or training.global_batch_size = {total + -total % ranks}."
        )
    share = total // ranks
    fitting = [size for size in range(1, min(local, share) + 1) if share % size == 0]
    if share > local and share % local and not inherited:
        raise ConfigError(
            f"{named} is not a multiple of training.local_batch_size = {local} x {ranks} "
            f"data-parallel ranks. Use a local batch of {either(fitting)}, or a global batch of "
            f"{total + -total % (local * ranks)}."
        )
    return total, fitting[-1]


def _token_problems(config: Config, layout: Layout) -> list[str]:
    batches = {"training": (layout.microbatch, config.training.seq_len)}
    if (validation := config.validation).enable:
        rows = validation.local_batch_size or config.training.local_batch_size
        batches["validation"] = (rows, validation.seq_len or config.training.seq_len)
    pieces = layout.tensor * layout.context
    needs = {"parallelism.tensor_parallel_degree x context_parallel_degree": pieces}
    if config.float8.enable:
        needs["float8"] = 16 * layout.context
    return [
        f"A {section} microbatch of {rows} x {section}.seq_len = {length} has {rows * length} "
        f"tokens, and {who} needs a multiple of {multiple}. Change the batch size or the length."
        for section, (rows, length) in batches.items()
        for who, multiple in needs.items()
        if rows * length % multiple
    ]


def _pipeline_problems(config: Config, layout: Layout) -> list[str]:
    if layout.pipeline == 1:
        return []
    size, schedule = layout.microbatch, config.parallelism.pipeline_parallel_schedule
    key = "parallelism.pipeline_parallel_microbatch_size"
    start = f"A local batch of {layout.local_batch} and {key} = {size}"
    count = layout.local_batch // size
    if layout.local_batch % size:
        return [f"{start} do not divide. Change one."]
    too_few = count < layout.pipeline and schedule != "GPipe"
    if too_few or (stages_per_rank(config) > 1 and count % layout.pipeline):
        needed = "at least" if stages_per_rank(config) == 1 else "a multiple of"
        return [
            f"{start} give {count} microbatches, and {schedule} needs {needed} {layout.pipeline}. "
            f"Set training.local_batch_size = {size * (count + -count % layout.pipeline)}."
        ]
    return []


def stage_layers(config: Config, shape: Shape) -> list[range]:
    """Return the blocks of each pipeline stage, so that the busiest stage does the least."""
    stages = config.parallelism.pipeline_parallel_degree * stages_per_rank(config)
    head = 6 * shape.vocab_size * shape.dim / shape.block_flops(config.training.seq_len)
    return _balance(shape.n_layers, stages, head)


@functools.lru_cache(maxsize=256)  # the planner's search asks thousands of times
def _balance(layers: int, stages: int, head: float) -> list[range]:
    """Deal the layers out to the stages. `head` is the head's work, counted in blocks."""
    counts = [1] * stages
    for _ in range(layers - stages):
        # Ties go to later stages, which hold fewer microbatches at once.
        counts[min(range(stages), key=lambda s: (counts[s] + head * (s == stages - 1), -s))] += 1
    return [range(sum(counts[:stage]), sum(counts[: stage + 1])) for stage in range(stages)]


def stage_ranks(config: Config) -> list[int]:
    """Return the pipeline rank that runs each stage."""
    ranks = list(range(config.parallelism.pipeline_parallel_degree))
    if stages_per_rank(config) == 1:
        return ranks
    turns_back = config.parallelism.pipeline_parallel_schedule == "ZBVZeroBubble"
    return ranks + (ranks[::-1] if turns_back else ranks)
