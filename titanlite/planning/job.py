"""A config, a shape and a layout, and the sizes on one rank that follow from them."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import cached_property
from operator import attrgetter
from typing import Any, NamedTuple

from titanlite.config import Config, Shape
from titanlite.float8.selection import choose_layers, local_size
from titanlite.parallel.layout import Layout, resolve_layout, stage_layers, stage_ranks


class Stage(NamedTuple):
    """The whole model, without pipelining."""

    blocks: list[str]  # what each recomputes: none, op, lean or full
    embedding: bool
    head: bool


class Job:
    def __init__(
        self, config: Config, shape: Shape, layout: Layout, *, on_gpu: bool = True
    ) -> None:
        self.config, self.shape, self.layout, self.on_gpu = config, shape, layout, on_gpu
        training, tp = config.training, layout.tensor
        precision = training.mixed_precision_param
        self.width = (
            2 if precision == "bfloat16" or (precision == "auto" and on_gpu) else 4
        )  # bytes of a number
        self.compiled = config.compile.covers("model")
        self.fsdp = layout.world_size > 1 or training.enable_cpu_offload
        recompute = config.activation_checkpoint
        self.checkpointing = (
            recompute.selective_ac_option if recompute.mode == "selective" else recompute.mode
        )
        self.offloaded = training.enable_cpu_offload and on_gpu
        self.shards = layout.shard * layout.context
        self.tokens = layout.microbatch * training.seq_len // layout.context  # rows of a matmul
        self.microbatches = layout.local_batch // layout.microbatch  # in one pass of the pipeline
        # Each of these counts what one tensor-parallel rank has, before FSDP shards it.
        self.linears = {kind: local_size(shape, kind, tp) for kind in shape.linears}
        self.block, self.table = shape.block_parameters / tp, shape.vocab_size * shape.dim / tp
        self.queries = shape.n_heads * shape.head_dim // tp
        self.keys = (
            math.lcm(shape.n_kv_heads // tp, layout.context) * shape.head_dim
        )  # copied until each rank has one

        choice = config.parallelism.fsdp_reshard_after_forward
        piped, accumulates = layout.pipeline > 1, layout.accumulation > 1
        self.regathers = not training.gather_once_per_step and (
            choice == "always" or (choice == "default" and not piped)
        )
        # torch's pipeline stages put off resharding and reducing until a pass ends.
        self.keeps_weights = piped or (training.gather_once_per_step and accumulates)
        self.keeps_gradients = piped or (
            training.reduce_once_per_step and accumulates and self.fsdp
        )

    @cached_property
    def float8(self) -> dict[str, float]:
        """For each of a block's matrices, the share of the blocks in which it is converted."""

        def shares() -> dict[str, float]:
            reasons = choose_layers(self.config, self.shape, self.layout)
            converted = Counter(
                name.split(".", 2)[2] for name, reason in reasons.items() if reason is None
            )
            return {kind: converted[kind] / self.shape.n_layers for kind in self.linears}

        if not self.config.float8.enable:
            return dict.fromkeys(self.linears, 0)
        return _once(
            (self.shape, repr(self.config.float8), self.layout.tensor, self.shards), shares
        )

    @cached_property
    def gathered_block(self) -> float:
        """The bytes of a block's weights, as its matmuls get them."""
        float8, cached = (
            self.config.float8,
            not self.fsdp and self.config.training.gather_once_per_step,
        )
        narrow = (
            float8.enable_fsdp_float8_all_gather
            if self.fsdp
            else cached and float8.recipe_name == "tensorwise"
        )
        converted = sum(math.prod(size) * self.float8[kind] for kind, size in self.linears.items())
        return self.block * self.width - narrow * converted * (self.width - 1)

    @cached_property
    def ranks(self) -> list[list[Stage]]:
        """The stages of each pipeline rank."""
        option, count = self.checkpointing, self.shape.n_layers
        modes = [option] * count
        if option.isdecimal():
            modes = ["none" if (index + 1) % int(option) else "full" for index in range(count)]
        ranks: list[list[Stage]] = [[] for _ in range(self.layout.pipeline)]
        owners = stage_ranks(self.config)
        key = (self.shape, self.config.training.seq_len, *owners)
        for layers, rank in zip(
            _once(key, lambda: stage_layers(self.config, self.shape)), owners, strict=True
        ):
            ranks[rank].append(
                Stage(modes[layers.start : layers.stop], layers.start == 0, layers.stop == count)
            )
        return ranks

    def holdings(self, stages: list[Stage]) -> tuple[int, int]:
        """How many blocks, and how many vocabulary tables."""
        tables = sum(each.embedding + each.head for each in stages)
        return sum(len(each.blocks) for each in stages), tables - self.shape.tie_embeddings


def make_job(config: Config, shape: Shape, world_size: int) -> Job:
    """The job, or the error that the trainer would give."""
    job = Job(config, shape, resolve_layout(config, shape, world_size))
    _ = job.float8
    return job


def vary(config: Config, changes: dict[str, object]) -> Config:
    """As Config.replace, for values known to be valid: a search has no time to check every key again."""
    sections: dict[str, dict[str, object]] = defaultdict(dict)
    for dotted, value in changes.items():
        section, key = dotted.split(".")
        sections[section][key] = value
    return config.model_copy(
        update={
            name: getattr(config, name).model_copy(update=new) for name, new in sections.items()
        }
    )


def as_flags(config: Config, changes: dict[str, object]) -> list[str]:
    """The flags that make these changes to this config."""

    def word(value: object) -> str:
        text = ",".join(value) if isinstance(value, list) else str(value)
        return text.lower() if isinstance(value, bool) else text

    news = {key: value for key, value in changes.items() if value != attrgetter(key)(config)}
    return [each for key, value in news.items() for each in (f"--{key}", word(value))]


_ANSWERS: dict[tuple[object, ...], Any] = {}


def _once(key: tuple[object, ...], compute: Callable[[], Any]) -> Any:
    """A search asks the same question thousands of times, and a Config cannot be a key for functools.cache."""
    if key not in _ANSWERS:
        _ANSWERS[key] = compute()
    return _ANSWERS[key]
