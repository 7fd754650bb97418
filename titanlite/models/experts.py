"""A block's experts: gated feed-forward layers, which all run in two grouped matmuls."""

import torch
from torch import Tensor, nn

from titanlite.config import Shape
from titanlite.config.roles import expert_roles
from titanlite.models.feed_forward import swiglu
from titanlite.shims.grouped import grouped_mm


class Experts(nn.Module):
    """Holds a stack of matrices for each projection. An expert's gate rows precede its up rows."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.roles, self.width = expert_roles(shape), shape.expert_dim
        self.gate_up = nn.Parameter(torch.empty(shape.expert_sizes["gate_up"]))
        self.down = nn.Parameter(torch.empty(shape.expert_sizes["down"]))

    def forward(self, rows: Tensor, counts: Tensor, weights: Tensor) -> Tensor:
        """Pass each row through its expert, and scale it by its weight.

        `rows` is sorted by expert, and `counts` says how many rows each expert has.
        """
        ends = counts.cumsum(0, dtype=torch.int32)
        hidden = swiglu(self.project("gate_up", rows, ends), self.width)
        # Scaling here, and not after `down`, spares backward from keeping the wider outputs.
        hidden = (hidden * weights[:, None]).to(rows.dtype)
        return self.project("down", hidden, ends)

    def project(self, stack: str, rows: Tensor, ends: Tensor) -> Tensor:
        """Apply each [outputs, inputs] matrix of the named stack to its run of rows."""
        return grouped_mm(rows, getattr(self, stack).to(rows.dtype).mT, ends)
