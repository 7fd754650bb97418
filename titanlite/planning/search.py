"""The fastest settings that fit. It varies only what leaves the run's arithmetic alone."""

import bisect
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from titanlite.config import Config, Shape
from titanlite.config.devices import Device
from titanlite.config.roles import Inventory
from titanlite.config.shapes import divisors
from titanlite.errors import ConfigError
from titanlite.planning.changes import Changes, as_flags, vary
from titanlite.planning.memory import GIB, estimate_ranks, usable_gib
from titanlite.planning.speed import estimate_speed
from titanlite.planning.workload import Workload, plan_workload

MOST_RANKS = 16384
MOST_STAGES = 32
MOST_TOKENS = 2**17  # in a microbatch of several sequences
CHECKPOINTING: list[Changes] = [  # from the fastest to the leanest
    {"activation_checkpoint.mode": "none"},
    {"activation_checkpoint.mode": "selective", "activation_checkpoint.selective_ac_option": "op"},
    {"activation_checkpoint.mode": "selective", "activation_checkpoint.selective_ac_option": "2"},
    {
        "activation_checkpoint.mode": "selective",
        "activation_checkpoint.selective_ac_option": "lean",
    },
    {"activation_checkpoint.mode": "full"},
]


class Candidate(NamedTuple):
    work: Workload
    flags: list[str]  # to be added to the flags that were planned
    memory_gib: float
    fits: bool
    tps: float


class _Split(NamedTuple):
    """How one data-parallel rank's work is divided."""

    tensor: int
    context: int
    pipeline: int


class Search:
    def __init__(
        self, config: Config, shape: Shape, device: Device, inventory: Inventory | None = None
    ) -> None:
        self.inventory = inventory
        self.config, self.shape, self.device, self.room = (
            config,
            shape,
            device,
            usable_gib(device.memory_gib),
        )
        self.splits = [
            _Split(tp, cp, pp)
            for tp in divisors(shape.n_kv_heads)
            for cp in divisors(shape.n_heads // tp)
            for pp in range(1, 2 if shape.tie_embeddings else min(shape.n_layers, MOST_STAGES) + 1)
            if tp <= device.per_host
        ]

    def best(self, world_size: int, count: int = 5) -> list[Candidate]:
        """Fastest first, each with its own layout or checkpointing. If none fits, the one that comes closest."""
        bounds = []
        for split in self.splits:
            for base in self._layouts(world_size, split):
                if work := self._workload(
                    world_size, base | CHECKPOINTING[0] | _fsdp_choices(base)[-1]
                ):
                    bounds.append((estimate_speed(work, self.device).tps, base))
        found: dict[object, Candidate] = {}
        ranked: list[Candidate] = []
        for bound, base in sorted(bounds, key=lambda each: -each[0]):
            if len(ranked) == count and bound <= ranked[-1].tps:
                break  # even with nothing recomputed and everything held, the rest are slower
            lean = self._rate(world_size, base | CHECKPOINTING[-1] | _fsdp_choices(base)[0])
            for checkpointing, choice in (
                itertools.product(CHECKPOINTING, _fsdp_choices(base)) if lean and lean.fits else ()
            ):
                if (each := self._rate(world_size, base | checkpointing | choice)) and each.fits:
                    key = (str(each.work.layout), *checkpointing.values())
                    found[key] = max(
                        found.get(key, each), each, key=lambda candidate: candidate.tps
                    )
            ranked = sorted(found.values(), key=lambda each: (-each.tps, each.memory_gib))[:count]
        if ranked:
            return ranked
        leanest = filter(None, (self._leanest(world_size, split) for split in self.splits))
        return sorted(leanest, key=lambda each: each.memory_gib)[:1]

    def smallest_world(self) -> int | None:
        """Beyond one host it counts whole hosts."""
        host, smallest = self.device.per_host, None
        for split in self.splits:

            def fits(size: int, split: _Split = split) -> bool:
                leanest = self._leanest(size, split)
                return leanest is not None and leanest.fits

            sizes = range(math.prod(split), smallest or MOST_RANKS + 1, math.prod(split))
            possible = [
                size
                for size in sizes
                if (size < host or size % host == 0) and self._share(size, split)
            ]
            # More ranks never hold more each, so one look at the largest can rule a split out.
            if possible and fits(possible[-1]):
                smallest = possible[bisect.bisect_left(possible, True, key=fits)]
        return smallest

    def global_batch(self, world_size: int) -> int:
        """The config's, which unless it is named grows with the ranks."""
        training, p = self.config.training, self.config.parallelism
        if training.global_batch_size > 0:
            return training.global_batch_size
        others = p.tensor_parallel_degree * p.context_parallel_degree * p.pipeline_parallel_degree
        return max(1, training.local_batch_size * world_size // others)

    def _share(self, world_size: int, split: _Split) -> int:
        """A data-parallel rank's sequences in a step; 0 if the split cannot work."""
        data, spare = divmod(world_size, math.prod(split))
        share, left = (0, 0) if spare else divmod(self.global_batch(world_size), data)
        return 0 if left or share < split.pipeline else share

    def _layouts(self, world_size: int, split: _Split) -> Iterator[Changes]:
        """The first is the leanest."""
        if not (share := self._share(world_size, split)):
            return
        data, training, pp = world_size // math.prod(split), self.config.training, split.pipeline
        overlapped = self.config.parallelism.enable_async_tensor_parallel and split.tensor > 1
        sizes = [
            n
            for n in divisors(share)
            if n == 1 or n * training.seq_len <= MOST_TOKENS * split.context
        ]
        copies = [
            n for n in divisors(data) if n == 1 or (data // n).bit_count() == 1
        ]  # replicas of 2, 4, 8... shards
        schedules = ["1F1B", "Interleaved1F1B"] if pp > 1 else [None]
        for replicate, size, schedule in itertools.product(copies, sizes, schedules):
            least = (
                8 * self.shape.parameters * replicate / world_size
            )  # weights and gradients alone
            if replicate > 1 and least / GIB > self.room and not training.enable_cpu_offload:
                return
            changes: Changes = {
                "training.global_batch_size": share * data,
                "training.local_batch_size": size,
                "parallelism.data_parallel_replicate_degree": replicate,
                "parallelism.data_parallel_shard_degree": -1,
                "parallelism.tensor_parallel_degree": split.tensor,
                "parallelism.context_parallel_degree": split.context,
                "parallelism.pipeline_parallel_degree": pp,
                "parallelism.enable_async_tensor_parallel": overlapped,
            }
            if schedule:
                # A longer pass shrinks the bubble, but each microbatch has buffers of its own.
                counts = [
                    n
                    for n in divisors(share // size)
                    if n >= pp and (schedule == "1F1B" or n % pp == 0)
                ]
                count = max((n for n in counts if n <= 16 * pp), default=min(counts, default=1))
                changes["training.local_batch_size"] = size * count
                changes["parallelism.pipeline_parallel_microbatch_size"] = size
                changes["parallelism.pipeline_parallel_schedule"] = schedule
            yield changes

    def _leanest(self, world_size: int, split: _Split) -> Candidate | None:
        bases = self._layouts(world_size, split)
        return next(
            filter(
                None,
                (
                    self._rate(world_size, b | CHECKPOINTING[-1] | _fsdp_choices(b)[0])
                    for b in bases
                ),
            ),
            None,
        )

    def _workload(self, world_size: int, changes: Changes) -> Workload | None:
        config = vary(self.config, changes)
        try:
            return plan_workload(config, self.shape, world_size, self.device, self.inventory)
        except ConfigError:
            return None

    def _rate(self, world_size: int, changes: Changes) -> Candidate | None:
        if (work := self._workload(world_size, changes)) is None:
            return None
        memory = max(each.total for each in estimate_ranks(work))
        tps = estimate_speed(work, self.device).tps
        return Candidate(work, as_flags(self.config, changes), memory, memory <= self.room, tps)


def _fsdp_choices(layout: Changes) -> list[Changes]:
    """Ways to trade memory for traffic, from the leanest to the fastest. A pipeline holds everything anyway."""
    keys = (
        "parallelism.fsdp_reshard_after_forward",
        "training.gather_once_per_step",
        "training.reduce_once_per_step",
    )
    ways = [
        ("default", False, False),
        ("never", False, False),
        ("default", True, False),
        ("default", True, True),
    ]
    return [
        dict(zip(keys, way, strict=True))
        for way in ways[: 4 if layout["parallelism.pipeline_parallel_degree"] == 1 else 1]
    ]
