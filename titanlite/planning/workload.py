"""Works out the sizes on one rank that follow from a run's policy. The estimates build on them."""

import functools
import itertools
import math
import operator
from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from titanlite.config import Config, Shape
from titanlite.config.devices import Device
from titanlite.config.length import with_steps
from titanlite.config.roles import Inventory, Weight, linear_roles, stock_inventory
from titanlite.float8.recipe import Recipe, kind_of
from titanlite.parallel.layout import resolve_layout
from titanlite.parallel.policy import Machine, Policy, resolve_policy

FORWARD_ONLY = "forward only"  # the mode of a frozen block with nothing to train before it


class Stage(NamedTuple):
    """One pipeline stage, or without pipelining the whole model."""

    blocks: tuple[str, ...]  # each block's entry in Workload.modes
    embedding: bool
    head: bool
    trained_in_blocks: float  # its blocks' parameters that are not frozen, apart from experts
    experts: float  # the parameters of the experts that a rank runs in its blocks
    trained_experts: float
    remote_neighbours: int  # how many of the stages before and after it are on another rank


class Workload:
    """The sizes on one rank. A table is the embedding's or the head's matrix.

    Parameters are counted for one tensor-parallel and expert-parallel rank, before FSDP shards
    them. If only some blocks have experts, a block's activations and its time are their mean.
    """

    def __init__(self, config: Config, policy: Policy) -> None:
        shape, layout, sharding = policy.shape, policy.layout, policy.sharding
        self.config, self.policy, self.shape, self.layout = config, policy, shape, layout
        self.width = 2 if policy.dtype == "bfloat16" else 4  # the bytes of a number in compute
        self.gradient_width = self.width if policy.narrow_gradients else 4  # as the update reads it
        self.compiled = policy.compile_blocks
        self.fsdp = sharding is not None
        self.offloaded = policy.offload and policy.machine.gpu
        self.recipe = policy.float8.name if policy.float8 else None
        self.shards = layout.shard * layout.context
        self.tokens = layout.microbatch * policy.seq_len // layout.context  # the rows of a matmul
        self.microbatches = layout.local_batch // layout.microbatch  # in one pass of a pipeline

        tp = layout.tensor
        self.linears = _matrix_sizes(shape, tp)
        self.float8 = _converted_shares(shape, policy.float8)
        self._counts = _count_parameters(policy.inventory, shape)
        # These are the mean block's parameters, apart from its experts.
        self.block = self._counts.in_blocks / shape.n_layers / tp
        self.table = shape.vocab_size * shape.dim / tp
        self.trained_embedding = self.table * self._counts.trains_embedding
        self.trained_head = self.table * self._counts.trains_head
        # This is the share that is not frozen, of the blocks that have a backward.
        self.backward_blocks = shape.n_layers - self.modes.count(FORWARD_ONLY)
        trained = sum(self._counts.trained_by_block) / tp
        self.trained_share = trained / self.block / max(1, self.backward_blocks)

        self.sparse_share = self._counts.sparse_blocks / shape.n_layers
        self.routed_rows = self.tokens * shape.experts_per_token / tp  # one for each assignment
        # FSDP shards whole experts, and pads those that a rank runs to a multiple of its ranks.
        stored = math.ceil(shape.n_experts / layout.expert / layout.expert_shard)
        self.own_experts = stored * layout.expert_shard
        self._own_share = self.own_experts / max(1, shape.n_experts)
        # These are the parameters of the experts that a rank runs in one sparse block.
        self.experts = self._own_share * max(self._counts.experts_by_block)
        self.trained_experts = self._own_share * max(self._counts.trained_experts_by_block)

        # These are the columns of the queries and of the keys. Context parallelism copies KV heads
        # until each rank has one.
        self.queries = shape.n_heads * shape.head_dim // tp
        self.keys = math.lcm(shape.n_kv_heads // tp, layout.context) * shape.head_dim

        # torch's pipeline stages put off resharding and reducing until a pass ends.
        piped, accumulates = layout.pipeline > 1, layout.accumulation > 1
        self.regathers = bool(sharding and sharding.reshard_after_forward)
        self.gathers_once = sharding is None or sharding.gather_once
        self.keeps_weights = piped or bool(sharding and sharding.gather_once and accumulates)
        self.keeps_gradients = piped or bool(sharding and sharding.reduce_once and accumulates)

    @functools.cached_property
    def gathered_block(self) -> float:
        """The bytes of a block's weights, as its matmuls get them, apart from its experts."""
        recipe = self.policy.float8
        narrow = bool(recipe and recipe.gathers_weights) or self.policy.early_float8_casts
        converted = sum(math.prod(size) * self.float8[kind] for kind, size in self.linears.items())
        return self.block * self.width - narrow * converted * (self.width - 1)

    @functools.cached_property
    def modes(self) -> tuple[str, ...]:
        """Each block's checkpointing mode, or FORWARD_ONLY if backward never reaches it."""
        frozen = 0
        if not self.trained_embedding and self.layout.pipeline == 1:
            counts = self._counts.trained_by_block, self._counts.trained_experts_by_block
            frozen = len(list(itertools.takewhile(operator.not_, map(operator.add, *counts))))
        return (FORWARD_ONLY,) * frozen + self.policy.recompute[frozen:]

    @functools.cached_property
    def ranks(self) -> list[list[Stage]]:
        """The stages of each pipeline rank."""
        ranks: list[list[Stage]] = [[] for _ in range(self.layout.pipeline)]
        owners = self.policy.stage_ranks
        for index, (layers, rank) in enumerate(zip(self.policy.stages, owners, strict=True)):
            own, nearby = slice(layers.start, layers.stop), owners[max(index - 1, 0) : index + 2]
            stage = Stage(
                blocks=self.modes[own],
                embedding=layers.start == 0,
                head=layers.stop == self.shape.n_layers,
                trained_in_blocks=sum(self._counts.trained_by_block[own]) / self.layout.tensor,
                experts=self._own_share * sum(self._counts.experts_by_block[own]),
                trained_experts=self._own_share * sum(self._counts.trained_experts_by_block[own]),
                remote_neighbours=sum(other != rank for other in nearby),
            )
            ranks[rank].append(stage)
        return ranks

    def blocks_and_tables(self, stages: list[Stage]) -> tuple[int, int]:
        """Count these stages' blocks and tables."""
        tables = sum(each.embedding + each.head for each in stages) - self.shape.tie_embeddings
        return sum(len(each.blocks) for each in stages), tables

    def parameters(self, stages: list[Stage]) -> float:
        """Count these stages' parameters, apart from experts."""
        blocks, tables = self.blocks_and_tables(stages)
        return blocks * self.block + tables * self.table

    def trained(self, stages: list[Stage]) -> float:
        """Count these stages' parameters that are not frozen, apart from experts."""
        head = 0 if self.shape.tie_embeddings else self.trained_head
        return sum(
            each.trained_in_blocks + each.embedding * self.trained_embedding + each.head * head
            for each in stages
        )

    def stored(self, stages: list[Stage]) -> float:
        """Count the parameters in a rank's shard of these stages, with the experts."""
        return self.shard_of(self.parameters(stages), sum(each.experts for each in stages))

    def stored_trained(self, stages: list[Stage]) -> float:
        """Count those of them that are not frozen."""
        return self.shard_of(self.trained(stages), sum(each.trained_experts for each in stages))

    def shard_of(self, parameters: float, experts: float) -> float:
        """Return a rank's share of some parameters and some experts, which FSDP divides apart."""
        return parameters / self.shards + experts / self.layout.expert_shard


def plan_workload(
    config: Config,
    shape: Shape,
    world_size: int,
    device: Device | None = None,
    inventory: Inventory | None = None,
    *,
    conversations: bool = False,
) -> Workload:
    """Return the workload on such GPUs, or raise the error that training would raise."""
    machine = Machine()
    if device is not None:
        # A device that is described only by its figures is taken to be like an H100.
        hopper = not device.words or device.words[0] in ("h100", "h200")
        machine = Machine(float8_matmul=device.float8_tflops is not None, float8_experts=hopper)
    layout = resolve_layout(config, shape, world_size)
    inventory = inventory or stock_inventory(shape)
    policy = resolve_policy(config, shape, inventory, layout, machine, conversations=conversations)
    return Workload(with_steps(config, layout.global_batch), policy)


def check_with_torch(work: Workload) -> None:
    """Raise training's error for the settings that only torch can judge, if there are any."""
    policy = work.policy
    if policy.backend != "inductor" and (policy.compile_blocks or policy.compile_loss):
        from titanlite.parallel.compile import compiler

        compiler(policy.backend)
    if ":" in work.config.optimizer.name:
        from titanlite.build import external_optimizer

        external_optimizer(work.config, policy)


class _Counts(NamedTuple):
    in_blocks: int  # this and the next leave out the experts
    trained_by_block: tuple[int, ...]
    experts_by_block: tuple[int, ...]
    trained_experts_by_block: tuple[int, ...]
    sparse_blocks: int
    trains_embedding: bool
    trains_head: bool


# The search builds thousands of workloads, which share the answers of these three functions.
@functools.lru_cache(maxsize=16)
def _count_parameters(inventory: Inventory, shape: Shape) -> _Counts:
    trained, experts, trained_experts = ([0] * shape.n_layers for _ in range(3))
    for name, each in inventory.weights.items():
        if name.startswith("layers."):
            block = int(name.split(".")[1])
            # In a dense model, a stack in the user's own block is sharded as any weight is.
            if each.role.experts and shape.n_experts:
                experts[block] += each.numel
                trained_experts[block] += each.numel * each.trainable
            else:
                trained[block] += each.numel * each.trainable
    embedding = inventory.count("embedding.", trainable_only=True) > 0
    head = embedding if shape.tie_embeddings else inventory.count("head.", trainable_only=True) > 0
    return _Counts(
        in_blocks=inventory.count("layers.") - sum(experts),
        trained_by_block=tuple(trained),
        experts_by_block=tuple(experts),
        trained_experts_by_block=tuple(trained_experts),
        sparse_blocks=len(shape.sparse_layers),
        trains_embedding=embedding,
        trains_head=head,
    )


@functools.lru_cache(maxsize=64)
def _matrix_sizes(shape: Shape, tp: int) -> dict[str, tuple[int, ...]]:
    """Return the size of each of the mean block's matrices, on one tensor-parallel rank."""
    if shape.n_experts:  # the few dense layers count as a narrower one in every block
        width = shape.ffn_dim * len(shape.dense_layers) // shape.n_layers
        sizes = _matrix_sizes(replace(shape, n_experts=0, ffn_dim=width), tp)
        return {kind: size if all(size) else (0, 0) for kind, size in sizes.items()}
    roles = linear_roles(shape)
    return {kind: Weight(size, roles[kind]).split_size(tp) for kind, size in shape.linears.items()}


@functools.lru_cache(maxsize=256)
def _converted_shares(shape: Shape, recipe: Recipe | None) -> dict[str, float]:
    """Return, for each of a block's matmuls, the share of such layers that are float8."""
    converted = Counter(map(kind_of, recipe.layers if recipe else ()))
    layers = Counter(map(kind_of, stock_inventory(shape).block_linears))
    return {kind: converted[kind] / max(1, layers[kind]) for kind in shape.linears}
