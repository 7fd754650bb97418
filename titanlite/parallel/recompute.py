"""Activation checkpointing. It replaces a block's forward, so no parameter's name changes.

Selective checkpointing keeps the results of attention, of collectives and of matmuls, and
recomputes the rest. A linear layer whose role says so has its matmul recomputed too.

Every mode keeps a router's choice of experts. Recomputed scores may round differently, and a
different choice would give the gradient of another forward pass. The plan of an exchange is kept
too, since making it again would stop the host a second time.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import traceback
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

from titanlite.config.roles import Role
from titanlite.models import Block, Context, Decoder
from titanlite.models.experts import Experts
from titanlite.parallel.exchange import EXCHANGES, PLANNING
from titanlite.parallel.policy import Policy
from titanlite.shims.compiler import COSTLY_OPS, MATMULS
from titanlite.shims.grouped import GROUPED_MATMULS

BlockForward = Callable[[Block, Tensor, Context], Any]
_MARK = "recomputed_by_titanlite"
_ALWAYS_KEPT = {torch.ops.aten.topk.default, PLANNING}
_COSTLY = COSTLY_OPS | _ALWAYS_KEPT | EXCHANGES
_MATMULS = MATMULS | GROUPED_MATMULS


def block_forwards(policy: Policy) -> list[BlockForward]:
    """Return a forward for each block. Those that recompute alike share one, and so one graph."""
    full = _full_but_routing if policy.shape.n_experts else _full
    forwards = {"none": _plain, "op": _selective, "lean": _selective, "full": full}
    return [forwards[mode] for mode in policy.recompute]


def mark_recomputed_layers(model: Decoder, policy: Policy) -> None:
    """Mark the matmuls whose outputs selective checkpointing does not keep."""
    weights, degree = policy.inventory.weights, policy.layout.tensor
    for index, block in model.layers.items():
        if (mode := policy.recompute[int(index)]) not in ("op", "lean"):
            continue
        for name, layer in block.named_modules(prefix=f"layers.{index}"):
            kind: Any = type(layer)
            if isinstance(layer, Experts):
                own = (key for key, _ in layer.named_parameters(recurse=False))
                stacks = [x for x in own if not _is_kept(weights[f"{name}.{x}"].role, mode, degree)]
                layer.__class__ = _marking_stacks(kind, tuple(stacks))
            weight = policy.inventory.block_linears.get(name)
            if weight and not _is_kept(weight.role, mode, degree):
                layer.__class__ = _marking(kind)


def _is_kept(role: Role, mode: str, tensor_degree: int) -> bool:
    if role.split == "rows" and tensor_degree > 1:
        return False  # its reduce-scatter is kept, which is a fraction of its size
    return role.keep in ("always", mode)


@functools.cache  # blocks share a compiled graph only if their layers have the same classes
def _marking(kind: type[nn.Module]) -> type:
    def forward(layer: nn.Module, *inputs: Any, **options: Any) -> Tensor:
        # An annotation reaches `_choose` in compiled code too, where no state of ours would.
        with traceback.annotate({_MARK: True}):
            return kind.forward(layer, *inputs, **options)

    return type(kind.__name__, (kind,), {"forward": forward})


@functools.cache
def _marking_stacks(kind: type[Experts], stacks: tuple[str, ...]) -> type:
    def project(experts: Experts, stack: str, rows: Tensor, ends: Tensor) -> Tensor:
        with traceback.annotate({_MARK: True} if stack in stacks else {}):
            return kind.project(experts, stack, rows, ends)

    return type(kind.__name__, (kind,), {"project": project})


def _choose(context: Any, op: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
    marked = _MARK in traceback.get_current_meta().get("custom", ())
    kept = op in _COSTLY or (op in _MATMULS and not marked)
    return CheckpointPolicy.MUST_SAVE if kept else CheckpointPolicy.PREFER_RECOMPUTE


def _choose_routing(context: Any, op: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
    return CheckpointPolicy.MUST_SAVE if op in _ALWAYS_KEPT else CheckpointPolicy.PREFER_RECOMPUTE


_contexts = functools.partial(create_selective_checkpoint_contexts, _choose)
_routing_contexts = functools.partial(create_selective_checkpoint_contexts, _choose_routing)


def _plain(block: Block, x: Tensor, context: Context) -> Any:
    return type(block).forward(block, x, context)


def _selective(block: Block, x: Tensor, context: Context) -> Any:
    return checkpoint(
        lambda x: _plain(block, x, context), x, use_reentrant=False, context_fn=_contexts
    )


def _full(block: Block, x: Tensor, context: Context) -> Any:
    return checkpoint(lambda x: _plain(block, x, context), x, use_reentrant=False)


def _full_but_routing(block: Block, x: Tensor, context: Context) -> Any:
    return checkpoint(
        lambda x: _plain(block, x, context), x, use_reentrant=False, context_fn=_routing_contexts
    )
