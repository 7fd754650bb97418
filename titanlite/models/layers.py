"""The basic layers. They compute in their input's precision, so mixed precision needs no autocast.

A module declares how its parameters are trained in `roles`, a dict from name to `Role`.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from titanlite.config import Shape
from titanlite.config.roles import NORM, Role, linear_roles

# While this is set, a new layer is handed to it in place of torch's own initialization. That is
# how initialize.py tells the values that a user's code sets from those that it leaves.
initializer: ContextVar[Callable[[nn.Module], None] | None] = ContextVar("init", default=None)


class _Deferring(nn.Module):
    def reset_parameters(self) -> None:
        if (initialize := initializer.get()) is None:
            super().reset_parameters()  # type: ignore[misc]
        else:
            initialize(self)


class Linear(_Deferring, nn.Linear):
    """torch's linear layer, with a `role` for its weight. The bias follows the weight."""

    def __init__(self, *args: Any, role: Role | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.roles = {"weight": role} if role else {}

    def forward(self, x: Tensor) -> Tensor:
        # The bias is added apart: async TP and selective checkpointing look for a plain matmul.
        y = F.linear(x, self.weight.to(x.dtype))
        return y if self.bias is None else y + self.bias.to(x.dtype)


class Embedding(_Deferring, nn.Embedding):
    def __init__(self, vocab_size: int, dim: int, role: Role) -> None:
        super().__init__(vocab_size, dim)
        self.roles = {"weight": role}


def is_plain_embedding(layer: Any) -> bool:
    """Say whether no converter has given it a forward or an option of its own."""
    if getattr(layer.forward, "__func__", None) is not nn.Embedding.forward:
        return False
    return layer.padding_idx is None and not (layer.max_norm or layer.scale_grad_by_freq)


class RMSNorm(_Deferring, nn.RMSNorm):
    roles = {"weight": NORM}

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.normalized_shape, self.weight.to(x.dtype), self.eps)


def stock_linear(shape: Shape, kind: str) -> Linear:
    """Build one of the stock block's four linear layers, such as attention.qkv."""
    outputs, inputs = shape.linears[kind]
    return Linear(inputs, outputs, bias=kind in shape.biased, role=linear_roles(shape)[kind])
