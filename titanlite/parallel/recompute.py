"""Activation checkpointing. It replaces a block's forward, so no parameter's name changes.

Selective checkpointing keeps the results of attention, of collectives and of matmuls, and
recomputes the rest. A linear layer whose role says so has its matmul recomputed too.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.fx import traceback
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

from titanlite.config.roles import Role
from titanlite.models import Block, Context, Decoder
from titanlite.parallel.policy import Policy
from titanlite.shims.compiler import COSTLY_OPS, MATMULS

BlockForward = Callable[[Block, Tensor, Context], Any]
_MARK = "recomputed_by_titanlite"


def block_forwards(policy: Policy) -> list[BlockForward]:
    """Return a forward for each block. Those that recompute alike share one, and so one graph."""
    forwards = {"none": _plain, "op": _selective, "lean": _selective, "full": _full}
    return [forwards[mode] for mode in policy.recompute]


def mark_recomputed_layers(model: Decoder, policy: Policy) -> None:
    """Mark the matmuls of the linear layers whose outputs selective checkpointing does not keep."""
    for name, layer in model.named_modules():
        if weight := policy.inventory.block_linears.get(name):
            mode = policy.recompute[int(name.split(".")[1])]
            if mode in ("op", "lean") and not _is_kept(weight.role, mode, policy.layout.tensor):
                kind: Any = type(layer)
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


def _choose(context: Any, op: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
    marked = _MARK in traceback.get_current_meta().get("custom", ())
    kept = op in COSTLY_OPS or (op in MATMULS and not marked)
    return CheckpointPolicy.MUST_SAVE if kept else CheckpointPolicy.PREFER_RECOMPUTE


_contexts = functools.partial(create_selective_checkpoint_contexts, _choose)


def _plain(block: Block, x: Tensor, context: Context) -> Any:
    return type(block).forward(block, x, context)


def _selective(block: Block, x: Tensor, context: Context) -> Any:
    return checkpoint(
        lambda x: _plain(block, x, context), x, use_reentrant=False, context_fn=_contexts
    )


def _full(block: Block, x: Tensor, context: Context) -> Any:
    return checkpoint(lambda x: _plain(block, x, context), x, use_reentrant=False)
