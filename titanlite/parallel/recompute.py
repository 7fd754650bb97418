"""Activation checkpointing. It replaces a block's forward rather than wrapping the block, so no name changes."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

from titanlite.config.schema import ActivationCheckpoint
from titanlite.models import Block
from titanlite.models.attention import Context
from titanlite.shims.compiler import COSTLY_OPS

BlockForward = Callable[[Block, Tensor, Context], Tensor]
QKV, OUT, GATE_UP, DOWN = range(4)  # a block's matmuls, in the order that they run


def _contexts(saved: tuple[int, ...]) -> Any:
    seen: Counter[bool] = Counter()

    def policy(context: Any, op: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
        save = op in COSTLY_OPS
        if op is torch.ops.aten.mm.default:
            save = seen[context.is_recompute] in saved
            seen[context.is_recompute] += 1
        return CheckpointPolicy.MUST_SAVE if save else CheckpointPolicy.PREFER_RECOMPUTE

    return create_selective_checkpoint_contexts(policy)


def plain(block: Block, x: Tensor, context: Context) -> Tensor:
    return type(block).forward(block, x, context)


def _recomputing(saved: tuple[int, ...] | None) -> BlockForward:
    options: dict[str, Any] = {} if saved is None else {"context_fn": partial(_contexts, saved)}

    def forward(block: Block, x: Tensor, context: Context) -> Tensor:
        return checkpoint(lambda x: plain(block, x, context), x, use_reentrant=False, **options)

    return forward


def block_forwards(
    settings: ActivationCheckpoint, n_layers: int, *, reduced_outputs: bool
) -> list[BlockForward]:
    """Each block's forward. Blocks that recompute alike share one function, and so one compiled graph.

    With `reduced_outputs`, what is saved of `out` is its reduce-scatter, a fraction of the matmul's own output.
    """
    option = settings.selective_ac_option
    if settings.mode == "none":
        return [plain] * n_layers
    if settings.mode == "selective" and option in ("op", "lean"):
        # Backward never needs the output of `down`.
        saved = [QKV, *([] if reduced_outputs else [OUT]), *([GATE_UP] if option == "op" else [])]
        return [_recomputing(tuple(saved))] * n_layers
    every, full = 1 if settings.mode == "full" else int(option), _recomputing(None)
    return [full if (index + 1) % every == 0 else plain for index in range(n_layers)]
