"""What a layer declares about its weights, and the declarations of the stock model.

The optimizer, tensor parallelism, activation checkpointing, initialization, float8 and the planner
all read these declarations. This file does not import torch, so the planner can start at once.
"""

import functools
import math
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, get_args

from titanlite.config.shapes import Shape
from titanlite.errors import ConfigError, either

Split = Literal["columns", "rows", "replicated"]
Start = Literal["normal", "residual", "logits", "ones", "zeros"]
Keep = Literal["always", "op", "never"]


@dataclass(frozen=True, kw_only=True)
class Role:
    """How training treats one parameter. docs/extending.md describes each field in full."""

    split: Split | None = None
    """How tensor parallelism divides it. Without one, tensor parallelism refuses it."""
    matrices: tuple[int, ...] = ()
    """For a fused weight: its rows repeat this pattern, a run from each logical matrix."""
    start: Start | None = None
    """Its initial values, unless the constructor sets them."""
    decay: bool | None = None
    """Whether weight decay applies. By default it does to all but vectors and scalars."""
    muon: bool | None = None
    """Whether Muon may update it. By default it may update any matrix in a block."""
    float8: bool = False
    """Whether this linear layer's matmuls run in float8 when float8 is on."""
    keep: Keep = "always"
    """Whether selective checkpointing keeps this linear layer's output, or recomputes it."""
    experts: bool = False
    """Whether dimension 0 counts experts. The other fields then describe each expert's matrix."""
    float32: bool = False
    """Whether forward sees it in float32, whatever the precision of compute."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "matrices", tuple(self.matrices))
        for key, kind in (("split", Split), ("start", Start), ("keep", Keep)):
            if (value := getattr(self, key)) not in (None, *get_args(kind)):
                raise ConfigError(f'A Role has {key} = "{value}". Use {either(get_args(kind))}.')


@dataclass(frozen=True)
class Weight:
    """One parameter of a model: its whole size, its role, and how the optimizer treats it."""

    size: tuple[int, ...]
    role: Role
    linear: bool = False  # it is the weight of a linear layer
    trainable: bool = True
    lr_scale: float = 1.0
    weight_decay: float = 0.0

    @property
    def numel(self) -> int:
        return math.prod(self.size)

    def active(self, shape: Shape) -> int:
        """Count the elements that one token uses."""
        if self.role.experts and shape.n_experts:
            return self.numel // shape.n_experts * shape.experts_per_token
        return self.numel

    def split_size(self, tensor_degree: int) -> tuple[int, ...]:
        """Return the size of one tensor-parallel rank's share."""
        dim = SPLIT_DIMS.get(self.role.split)
        return tuple(n // tensor_degree if i == dim else n for i, n in enumerate(self.size))


# A linear layer stores its weight transposed, so its output's columns are dimension 0.
SPLIT_DIMS: dict[Split | None, int] = {"columns": 0, "rows": 1}


@dataclass(frozen=True, eq=False)
class Inventory:
    """Everything that the whole model declares, whichever part of it a rank holds."""

    weights: dict[str, Weight]
    windows: frozenset[int] = frozenset()  # the sliding windows of its attention layers
    extra_losses: tuple[str, ...] = ()  # the names of the losses that its blocks report
    tensor_parallel_obstacle: str | None = None  # what keeps it from being split, for an error
    expert_parallel_obstacle: str | None = None

    @functools.cached_property
    def block_linears(self) -> dict[str, Weight]:
        """The weights of the blocks' linear layers, by the layer's name."""
        return {
            name.removesuffix(".weight"): each
            for name, each in self.weights.items()
            if each.linear and name.startswith("layers.")
        }

    def count(self, prefix: str = "", *, trainable_only: bool = False) -> int:
        """Count the parameters whose names begin with `prefix`."""
        return sum(
            each.numel
            for name, each in self.weights.items()
            if name.startswith(prefix) and (each.trainable or not trainable_only)
        )


class Counts(NamedTuple):
    parameters: int
    trainable: int
    flops_per_token: int  # forward and backward; masking and recomputation do not count


@functools.lru_cache(maxsize=16)
def count_model(inventory: Inventory, shape: Shape, seq_len: int) -> Counts:
    """Count the model as it is built. An untied embedding is a lookup, and costs no FLOPs."""
    flops = 12 * shape.n_layers * shape.n_heads * shape.head_dim * seq_len
    for name, each in inventory.weights.items():
        if name != "embedding.weight" or shape.tie_embeddings:
            # A frozen weight needs no gradient.
            flops += each.active(shape) * (6 if each.trainable else 4)
    return Counts(inventory.count(), inventory.count(trainable_only=True), flops)


NORM = Role(split="replicated", start="ones")
# Rounding a router's weight would change which experts are chosen. Like the head, it is a
# classifier, which Muon leaves to AdamW.
ROUTER = Role(split="replicated", float32=True, muon=False)
BALANCE_LOSS = "balance_loss"  # the name of a sparse block's extra loss


def table_role(shape: Shape, *, head: bool) -> Role:
    """Return the role of the embedding or the head. Tensor parallelism splits their vocabulary."""
    return Role(split="columns", start="logits" if head or shape.tie_embeddings else "normal")


def linear_roles(shape: Shape) -> dict[str, Role]:
    """Return the roles of the stock block's four linear layers."""
    queries = shape.n_heads // shape.n_kv_heads * shape.head_dim
    columns = Role(split="columns", float8=True)
    rows = Role(split="rows", start="residual", float8=True)
    return {
        "attention.qkv": replace(columns, matrices=(queries, shape.head_dim, shape.head_dim)),
        "attention.out": rows,
        # Its output is the largest, so it is the first to go when memory is short.
        "feed_forward.gate_up": replace(columns, matrices=(shape.gate_run,) * 2, keep="op"),
        # Its output is only added to the residual stream, so backward never reads it.
        "feed_forward.down": replace(rows, keep="never"),
    }


def expert_roles(shape: Shape) -> dict[str, Role]:
    """Return the roles of a sparse block's two stacks of matrices."""
    stack = Role(split="replicated", experts=True)
    return {
        "gate_up": replace(stack, matrices=(shape.expert_dim,) * 2, keep="op"),
        "down": replace(stack, start="residual", keep="never"),
    }


def bias_role(weight: Role) -> Role:
    """Return the role of the bias beside a linear layer's weight."""
    if weight.split == "rows":  # the outputs are whole on every rank
        return Role(split="replicated", start="zeros")
    return Role(split=weight.split, matrices=weight.matrices, start="zeros")


def describe_weight(
    name: str, size: tuple[int, ...], role: Role, *, linear: bool = False, trainable: bool = True
) -> Weight:
    """Return a parameter's entry, with the defaults filled in for what its role leaves open."""
    own = size[1:] if role.experts else size  # of one expert
    vector = len(own) < 2
    role = replace(
        role,
        split=role.split or ("replicated" if math.prod(size) == 1 else None),
        start=role.start or ("ones" if vector else "normal"),
        decay=not vector if role.decay is None else role.decay,
        muon=len(own) == 2 and name.startswith("layers.") if role.muon is None else role.muon,
    )
    if role.muon and len(own) != 2:
        raise ConfigError(f"{name} has a Role with muon = True, and is not a matrix: {size}.")
    if role.matrices and own[0] % sum(role.matrices):
        raise ConfigError(
            f"{name} has a Role with matrices = {role.matrices}, whose sum does not divide its "
            f"{own[0]} rows."
        )
    return Weight(size, role, linear, trainable)


def _stock_block(shape: Shape, *, sparse: bool) -> dict[str, tuple[tuple[int, ...], Role]]:
    block: dict[str, tuple[tuple[int, ...], Role]] = {}
    for kind, role in linear_roles(shape).items():
        if sparse and kind.startswith("feed_forward."):
            continue
        block[f"{kind}.weight"] = shape.linears[kind], role
        if kind in shape.biased:
            block[f"{kind}.bias"] = shape.linears[kind][:1], bias_role(role)
    if sparse:
        block["feed_forward.router.weight"] = (shape.n_experts, shape.dim), ROUTER
        for key, role in expert_roles(shape).items():
            block[f"feed_forward.experts.{key}"] = shape.expert_sizes[key], role
    block |= dict.fromkeys(["attention_norm.weight", "ffn_norm.weight"], ((shape.dim,), NORM))
    if shape.qk_norm:
        block |= {f"attention.{each}_norm.weight": ((shape.head_dim,), NORM) for each in "qk"}
    return block


@functools.lru_cache(maxsize=16)
def stock_inventory(shape: Shape) -> Inventory:
    """Return what the stock model declares, without building it."""
    blocks = {sparse: _stock_block(shape, sparse=sparse) for sparse in (False, True)}
    table = (shape.vocab_size, shape.dim)
    model = {"embedding.weight": (table, table_role(shape, head=False))} | {
        f"layers.{index}.{name}": each
        for index in range(shape.n_layers)
        for name, each in blocks[shape.is_sparse(index)].items()
    }
    model["norm.weight"] = (shape.dim,), NORM
    if not shape.tie_embeddings:
        model["head.weight"] = table, table_role(shape, head=True)
    weights = {
        name: describe_weight(name, size, role, linear=role.float8 or role is ROUTER)
        for name, (size, role) in model.items()
    }
    windowed = shape.sliding_window and shape.windowed_layers
    windows = frozenset([shape.sliding_window or 0] if windowed else [])
    return Inventory(weights, windows, (BALANCE_LOSS,) if shape.n_experts else ())
