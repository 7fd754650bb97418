"""The gated feed-forward layer (SwiGLU), with its gate and up projections in one matmul."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from titanlite.config import Shape
from titanlite.models.layers import stock_linear


class FeedForward(nn.Module):
    """The rows of `gate_up` alternate between runs of gate rows and runs of up rows."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.run = shape.gate_run
        self.gate_up = stock_linear(shape, "feed_forward.gate_up")
        self.down = stock_linear(shape, "feed_forward.down")

    def forward(self, x: Tensor) -> Tensor:
        return self.down(self.activate(x))

    def activate(self, x: Tensor) -> Tensor:
        """Return the hidden activations, [tokens, ffn_dim], before the last projection."""
        pairs = self.gate_up(x).unflatten(1, (-1, 2, self.run))
        gated = _FusableGate.apply(pairs) if torch.compiler.is_compiling() else _gate(pairs)
        return gated.flatten(1)


def _gate(pairs: Tensor) -> Tensor:
    gate, up = pairs.unbind(2)
    return F.silu(gate) * up


class _FusableGate(torch.autograd.Function):
    """`_gate`, with its gradient written as one elementwise expression.

    Autograd's own gradient stacks two halves. The compiler writes that stack to memory, where it
    could fuse an elementwise expression into the float8 cast that follows.
    """

    @staticmethod
    def forward(ctx: Any, pairs: Tensor) -> Tensor:
        ctx.save_for_backward(pairs)
        return _gate(pairs)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Tensor:  # type: ignore[override]
        (pairs,) = ctx.saved_tensors
        gate, up = pairs.float().split(1, dim=2)
        sigmoid = gate.sigmoid()
        in_gate_half = torch.arange(2, device=pairs.device).view(2, 1) == 0
        slope = torch.where(in_gate_half, up * (1 + gate - gate * sigmoid), gate) * sigmoid
        return (slope * upstream.unsqueeze(2)).to(pairs.dtype)
