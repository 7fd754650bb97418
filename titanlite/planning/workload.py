"""Works out the sizes on one rank that follow from a run's policy. The estimates build on them."""

import functools
import math
from collections import Counter
from typing import NamedTuple

from titanlite.config import Config, Shape
from titanlite.config.devices import Device
from titanlite.config.roles import Inventory, stock_inventory
from titanlite.float8.recipe import Recipe, kind_of
from titanlite.parallel.layout import resolve_layout
from titanlite.parallel.policy import Machine, Policy, resolve_policy


class Stage(NamedTuple):
    """One pipeline stage, or without pipelining the whole model."""

    blocks: list[str]  # what each block recomputes: none, op, lean or full
    embedding: bool
    head: bool


class Workload:
    def __init__(self, config: Config, policy: Policy) -> None:
        shape, layout, sharding = policy.shape, policy.layout, policy.sharding
        self.config, self.policy, self.shape, self.layout = config, policy, shape, layout
        self.width = 2 if policy.dtype == "bfloat16" else 4  # the bytes of a number in compute
        self.compiled, self.fsdp = policy.compile_blocks, sharding is not None
        self.offloaded = policy.offload and policy.machine.gpu
        self.recipe = policy.float8.name if policy.float8 else None
        self.shards = layout.shard * layout.context
        self.tokens = layout.microbatch * policy.seq_len // layout.context  # the rows of a matmul
        self.microbatches = layout.local_batch // layout.microbatch  # in one pass of a pipeline

        # Each of these counts what one tensor-parallel rank has, before FSDP shards it.
        tp = layout.tensor
        self.linears, self.block, self.trainable_share = _sizes(shape, policy.inventory, tp)
        self.table = shape.vocab_size * shape.dim / tp
        self.queries = shape.n_heads * shape.head_dim // tp
        # Context parallelism copies KV heads until each rank has one.
        self.keys = math.lcm(shape.n_kv_heads // tp, layout.context) * shape.head_dim
        self.float8 = _converted_shares(shape, policy.float8)

        # torch's pipeline stages put off resharding and reducing until a pass ends.
        piped, accumulates = layout.pipeline > 1, layout.accumulation > 1
        self.regathers = bool(sharding and sharding.reshard_after_forward)
        self.gathers_once = sharding is None or sharding.gather_once
        self.keeps_weights = piped or bool(sharding and sharding.gather_once and accumulates)
        self.keeps_gradients = piped or bool(sharding and sharding.reduce_once and accumulates)

    @functools.cached_property
    def gathered_block(self) -> float:
        """The bytes of a block's weights, as its matmuls get them."""
        recipe = self.policy.float8
        narrow = bool(recipe and recipe.gathers_weights) or self.policy.early_float8_casts
        converted = sum(math.prod(size) * self.float8[kind] for kind, size in self.linears.items())
        return self.block * self.width - narrow * converted * (self.width - 1)

    @functools.cached_property
    def ranks(self) -> list[list[Stage]]:
        """The stages of each pipeline rank."""
        ranks: list[list[Stage]] = [[] for _ in range(self.layout.pipeline)]
        for layers, rank in zip(self.policy.stages, self.policy.stage_ranks, strict=True):
            modes = list(self.policy.recompute[layers.start : layers.stop])
            ranks[rank].append(Stage(modes, layers.start == 0, layers.stop == self.shape.n_layers))
        return ranks

    def blocks_and_tables(self, stages: list[Stage]) -> tuple[int, int]:
        """Count these stages' blocks, and their vocabulary tables (the embedding and the head)."""
        tables = sum(each.embedding + each.head for each in stages) - self.shape.tie_embeddings
        return sum(len(each.blocks) for each in stages), tables


def plan_workload(
    config: Config,
    shape: Shape,
    world_size: int,
    device: Device | None = None,
    inventory: Inventory | None = None,
) -> Workload:
    """Return the workload on such GPUs, or raise the error that training would raise."""
    machine = Machine(float8_matmul=device is None or device.float8_tflops is not None)
    layout, inventory = (
        resolve_layout(config, shape, world_size),
        inventory or stock_inventory(shape),
    )
    return Workload(config, resolve_policy(config, shape, inventory, layout, machine))


# The search builds thousands of workloads, which share these answers.
@functools.lru_cache(maxsize=64)
def _sizes(
    shape: Shape, inventory: Inventory, tp: int
) -> tuple[dict[str, tuple[int, ...]], float, float]:
    """Return the stock matmuls' sizes, a block's mean parameters, and the share that is trained."""
    stock = stock_inventory(shape).block_linears
    linears = {kind: stock[f"layers.0.{kind}"].split_size(tp) for kind in shape.linears}
    block = inventory.count("layers.") / shape.n_layers / tp
    return linears, block, inventory.count(trainable_only=True) / inventory.count()


@functools.lru_cache(maxsize=256)
def _converted_shares(shape: Shape, recipe: Recipe | None) -> dict[str, float]:
    """Return, for each of a block's matmuls, the share of the blocks in which it is float8."""
    converted = Counter(map(kind_of, recipe.layers if recipe else ()))
    return {kind: converted[kind] / shape.n_layers for kind in shape.linears}
