"""A block's experts: gated feed-forward layers, which all run in two grouped matmuls."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from titanlite.config import Shape
from titanlite.config.roles import expert_roles
from titanlite.shims.functions import as_output
from titanlite.shims.grouped import grouped_mm


class Experts(nn.Module):
    """Holds a stack of matrices for each projection. An expert's gate rows precede its up rows."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.roles = expert_roles(shape)
        self.gate_up = nn.Parameter(torch.empty(shape.expert_sizes["gate_up"]))
        self.down = nn.Parameter(torch.empty(shape.expert_sizes["down"]))

    def forward(self, rows: Tensor, counts: Tensor, weights: Tensor) -> Tensor:
        """Pass each row through its expert, and scale it by its weight.

        `rows` is sorted by expert, and `counts` says how many rows each expert has.
        """
        ends = counts.cumsum(0, dtype=torch.int32)
        gate_up = self.project("gate_up", rows, ends)
        # Scaling here, and not after `down`, spares backward from keeping the wider outputs.
        gate = _FusableGate.apply if torch.compiler.is_compiling() else _weighted_gate
        return self.project("down", gate(gate_up, weights), ends)

    def project(self, stack: str, rows: Tensor, ends: Tensor) -> Tensor:
        """Apply each [outputs, inputs] matrix of the named stack to its run of rows."""
        return grouped_mm(rows, getattr(self, stack).to(rows.dtype).mT, ends)


def _weighted_gate(gate_up: Tensor, weights: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=1)
    return (F.silu(gate) * up * weights[:, None]).to(gate_up.dtype)


class _FusableGate(torch.autograd.Function):
    """`_weighted_gate`, with both its gradients written so that one pass over memory gives them."""

    @staticmethod
    def forward(ctx: Any, gate_up: Tensor, weights: Tensor) -> Tensor:
        ctx.save_for_backward(gate_up, weights)
        return as_output(_weighted_gate(gate_up, weights))

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        gate_up, weights = ctx.saved_tensors
        gate, up = gate_up.float().unflatten(1, (2, -1)).split(1, dim=1)
        sigmoid = gate.sigmoid()
        in_gate_half = torch.arange(2, device=gate.device).view(2, 1) == 0
        slope = torch.where(in_gate_half, up * (1 + gate - gate * sigmoid), gate) * sigmoid
        slope = slope * upstream.unsqueeze(1)
        # The output is its slope in `up`, times `up`.
        of_weights = torch.where(in_gate_half, 0, slope * up).flatten(1).sum(1)
        return (slope.flatten(1) * weights[:, None]).to(gate_up.dtype), of_weights
