"""Searches for the fastest settings that fit. It varies only what leaves a run's results alone."""

import bisect
import heapq
import itertools
import math
from collections.abc import Iterator
from operator import itemgetter
from typing import Any, NamedTuple

from titanlite.config import Config, Shape
from titanlite.config.devices import Device
from titanlite.config.roles import Inventory
from titanlite.config.shapes import divisors
from titanlite.errors import ConfigError
from titanlite.planning.changes import Changes, as_flags, vary
from titanlite.planning.memory import GIB, MARGIN, estimate_ranks, least_gib, usable_gib
from titanlite.planning.speed import estimate_speed, speed_limit
from titanlite.planning.workload import Workload, check_with_torch, plan_workload

MOST_RANKS = 16384
MOST_STAGES = 32
MOST_TOKENS = 2**17  # in a microbatch of several sequences
_MODE, _OPTION = "activation_checkpoint.mode", "activation_checkpoint.selective_ac_option"
_REPLICAS = "parallelism.data_parallel_replicate_degree"
CHECKPOINTING: list[Changes] = [  # from the fastest to the leanest
    {_MODE: "none"},
    {_MODE: "selective", _OPTION: "op"},
    {_MODE: "selective", _OPTION: "2"},
    {_MODE: "selective", _OPTION: "lean"},
    {_MODE: "full"},
]
FSDP_CHOICES: list[Changes] = [  # from the leanest to the fastest
    {
        "parallelism.fsdp_reshard_after_forward": reshard,
        "training.gather_once_per_step": gather_once,
        "training.reduce_once_per_step": reduce_once,
    }
    for reshard, gather_once, reduce_once in (
        ("default", False, False),
        ("never", False, False),
        ("default", True, False),
        ("default", True, True),
    )
]
LEANEST = CHECKPOINTING[-1] | FSDP_CHOICES[0]


class Candidate(NamedTuple):
    work: Workload
    flags: list[str]  # to be added to the flags that were planned
    memory_gib: float
    fits: bool
    tps: float


class _Split(NamedTuple):
    """The degrees that divide one data-parallel rank's work, and that which borrows its ranks."""

    tensor: int
    context: int
    pipeline: int
    expert: int

    @property
    def ranks(self) -> int:
        """The number of ranks that read the same sequences."""
        return self.tensor * self.context * self.pipeline

    @property
    def unit(self) -> int:
        """The number of which the world's size must be a multiple."""
        return math.lcm(self.tensor * self.context, self.expert) * self.pipeline


class Search:
    """Tries layouts, checkpointing modes and FSDP's options for one job on one kind of device."""

    def __init__(
        self, config: Config, shape: Shape, device: Device, inventory: Inventory | None = None
    ) -> None:
        self.config, self.shape, self.device, self.inventory = config, shape, device, inventory
        self.room = usable_gib(device.memory_gib)
        most_stages = 1 if shape.tie_embeddings else min(shape.n_layers, MOST_STAGES)
        self.splits = [
            _Split(tp, cp, pp, ep)
            for tp in divisors(shape.n_kv_heads)
            for cp in divisors(shape.n_heads // tp)
            for pp in range(1, most_stages + 1)
            for ep in divisors(shape.n_experts or 1)
            if tp <= device.per_host
        ]
        self._accepted: dict[tuple[bool, bool], bool] = {}

    def best(self, world_size: int, count: int = 5) -> list[Candidate]:
        """Return the fastest settings that fit, or if none does, the one that comes closest.

        Each differs from the others in its layout or its checkpointing. Settings that fit with no
        margin are offered only if no others fit.
        """
        for room in (self.room * (1 - MARGIN), self.room):
            if ranked := self._fastest(world_size, count, room):
                return ranked
        closest = filter(None, (self._leanest(world_size, split) for split in self.splits))
        return sorted(closest, key=lambda each: each.memory_gib)[:1]

    def _fastest(self, world_size: int, count: int, room: float) -> list[Candidate]:
        """Return the fastest settings that need at most `room` GiB."""
        found: dict[object, Candidate] = {}
        ranked: list[Candidate] = []
        for bound, layout in self._layouts_by_speed(world_size, room):
            if len(ranked) == count and bound <= ranked[-1].tps:
                break  # even at their best, the remaining layouts are slower
            leanest = self._rate(world_size, layout | LEANEST)
            if leanest is None or leanest.memory_gib > room:
                continue
            for checkpointing, choice in itertools.product(CHECKPOINTING, _fsdp_choices(layout)):
                each = self._rate(world_size, layout | checkpointing | choice)
                if each is None or each.memory_gib > room:
                    continue
                key = (str(each.work.layout), *checkpointing.values())
                if key not in found or each.tps > found[key].tps:
                    found[key] = each
            ranked = sorted(found.values(), key=lambda each: (-each.tps, each.memory_gib))[:count]
        return ranked

    def smallest_world(self) -> int | None:
        """Return the fewest GPUs on which the job fits. Beyond one host, it counts whole hosts."""
        host, smallest = self.device.per_host, None
        for split in self.splits:

            def fits(size: int, split: _Split = split) -> bool:
                leanest = self._leanest(size, split)
                return leanest is not None and leanest.fits

            sizes = range(split.unit, smallest or MOST_RANKS + 1, split.unit)
            possible = [n for n in sizes if (n < host or n % host == 0) and self._share(n, split)]
            # More ranks never hold more each, so one look at the largest can rule a split out.
            # Beyond a rank for each expert that may fail, but the answer is still one that fits.
            if possible and fits(possible[-1]):
                smallest = possible[bisect.bisect_left(possible, True, key=fits)]
        return smallest

    def global_batch(self, world_size: int) -> int:
        """Return the config's global batch, which grows with the ranks unless it is set."""
        training, p = self.config.training, self.config.parallelism
        if training.global_batch_size > 0:
            return training.global_batch_size
        others = p.tensor_parallel_degree * p.context_parallel_degree * p.pipeline_parallel_degree
        return max(1, training.local_batch_size * world_size // others)

    def _layouts_by_speed(self, world_size: int, room: float) -> Iterator[tuple[float, Changes]]:
        """Yield layouts with the speed that they have if memory is no object, fastest first.

        A split's layouts are estimated only once the search has come down to its speed limit.
        """
        queue: list[tuple[float, int, int, Changes]] = []  # the numbers settle ties
        for number, split in enumerate(self.splits):
            by_size = sorted(self._layouts(world_size, split), key=_microbatch, reverse=True)
            works = (self._workload(world_size, each | CHECKPOINTING[0]) for each in by_size)
            if work := next(filter(None, works), None):
                heapq.heappush(queue, (-speed_limit(work, self.device), number, -1, {}))
        while queue:
            slowness, number, _, layout = heapq.heappop(queue)
            if layout:
                yield -slowness, layout
                continue
            bounds = self._bounds(world_size, self.splits[number], room)
            for place, (tps, each) in enumerate(bounds):
                heapq.heappush(queue, (-tps, number, place, each))

    def _bounds(
        self, world_size: int, split: _Split, room: float
    ) -> Iterator[tuple[float, Changes]]:
        """Yield a split's layouts with their best speed, but none whose state cannot fit."""
        for _, alike in itertools.groupby(self._layouts(world_size, split), itemgetter(_REPLICAS)):
            for layout in alike:
                fastest = layout | CHECKPOINTING[0] | _fsdp_choices(layout)[-1]
                if work := self._workload(world_size, fastest):
                    if least_gib(work) > room:
                        break
                    yield estimate_speed(work, self.device).tps, layout

    def _share(self, world_size: int, split: _Split) -> int:
        """Count a data-parallel rank's sequences in a step, or return 0 if the split is invalid."""
        if world_size % split.unit:
            return 0
        share, left = divmod(self.global_batch(world_size), world_size // split.ranks)
        return 0 if left or share < split.pipeline else share

    def _layouts(self, world_size: int, split: _Split) -> Iterator[Changes]:
        """Yield the choices of replicas, microbatch and schedule for a split, the leanest first."""
        if not (share := self._share(world_size, split)):
            return
        data, training = world_size // split.ranks, self.config.training
        overlapped = self.config.parallelism.enable_async_tensor_parallel and split.tensor > 1
        largest = max(1, MOST_TOKENS * split.context // training.seq_len)
        sizes = [n for n in divisors(share) if n <= largest]
        # With several replicas, each has a power of two of shards.
        replicas = [n for n in divisors(data) if n == 1 or (data // n).bit_count() == 1]
        for replicate, size in itertools.product(replicas, sizes):
            # Expert parallelism may spread the experts over the replicas too.
            copies = min(replicate, world_size // (split.pipeline * split.expert))
            weights_and_gradients = 8 * self.shape.parameters * copies / world_size / GIB
            hopeless = weights_and_gradients > self.room and not training.enable_cpu_offload
            if replicate > 1 and hopeless:
                return
            changes: Changes = {
                "training.global_batch_size": share * data,
                "training.local_batch_size": size,
                _REPLICAS: replicate,
                "parallelism.data_parallel_shard_degree": -1,
                "parallelism.tensor_parallel_degree": split.tensor,
                "parallelism.context_parallel_degree": split.context,
                "parallelism.pipeline_parallel_degree": split.pipeline,
                "parallelism.expert_parallel_degree": split.expert,
                "parallelism.enable_async_tensor_parallel": overlapped,
            }
            if split.pipeline == 1:
                yield changes
            else:
                yield from (changes | each for each in _schedules(split.pipeline, size, share))

    def _leanest(self, world_size: int, split: _Split) -> Candidate | None:
        for layout in self._layouts(world_size, split):
            if candidate := self._rate(world_size, layout | LEANEST):
                return candidate
        return None

    def _workload(self, world_size: int, changes: Changes) -> Workload | None:
        """Return the workload with these changes, or None if training would refuse it."""
        config = vary(self.config, changes)
        try:
            work = plan_workload(config, self.shape, world_size, self.device, self.inventory)
        except ConfigError:
            return None
        # Trying a user's optimizer takes time, and its verdict depends only on what is split.
        layout = work.layout
        kind = (work.shards * layout.tensor * layout.expert > 1, layout.pipeline > 1)
        if kind not in self._accepted:
            try:
                check_with_torch(work)
                self._accepted[kind] = True
            except ConfigError:
                self._accepted[kind] = False
        return work if self._accepted[kind] else None

    def _rate(self, world_size: int, changes: Changes) -> Candidate | None:
        if (work := self._workload(world_size, changes)) is None:
            return None
        memory = max(each.total for each in estimate_ranks(work))
        tps = estimate_speed(work, self.device).tps
        return Candidate(work, as_flags(self.config, changes), memory, memory <= self.room, tps)


def _schedules(degree: int, microbatch: int, share: int) -> Iterator[Changes]:
    """Yield each pipeline schedule, with as many microbatches in a pass as suit it."""
    for schedule, multiple in (("1F1B", 1), ("Interleaved1F1B", degree)):
        counts = [n for n in divisors(share // microbatch) if n >= degree and n % multiple == 0]
        # A longer pass shrinks the bubble, but each microbatch has buffers of its own.
        count = max((n for n in counts if n <= 16 * degree), default=min(counts, default=1))
        yield {
            "training.local_batch_size": microbatch * count,
            "parallelism.pipeline_parallel_microbatch_size": microbatch,
            "parallelism.pipeline_parallel_schedule": schedule,
        }


def _microbatch(layout: Changes) -> Any:
    key = "parallelism.pipeline_parallel_microbatch_size"
    return layout.get(key, layout["training.local_batch_size"])


def _fsdp_choices(layout: Changes) -> list[Changes]:
    """Return FSDP's ways to trade memory for traffic. A pipeline holds everything anyway."""
    return FSDP_CHOICES if layout["parallelism.pipeline_parallel_degree"] == 1 else FSDP_CHOICES[:1]
