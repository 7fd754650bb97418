"""Gated attention (Qiu et al., 2025), as docs/tutorial.md builds and tests it."""

from collections.abc import Mapping

from torch import Tensor

import titanlite
from titanlite.config import Shape
from titanlite.models import Attention, Block, Context, Linear, Role


class GatedAttention(Attention):
    """Multiplies each head's output by a gate that is computed from the layer's input."""

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        width = shape.n_heads * shape.head_dim
        self.gate = Linear(shape.dim, width, bias=False, role=Role(split="columns"))

    def forward(self, x: Tensor, context: Context) -> Tensor:
        return self.out(self.attend(x, context) * 2 * self.gate(x).sigmoid())


class GatedBlock(Block):
    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        self.attention = GatedAttention(shape)

    def initial_value(self, name: str, default: Tensor) -> Tensor:
        # At zero the gate is 1 everywhere, so the model starts as the baseline does.
        return default.zero_() if name == "attention.gate.weight" else default


class GateGradients(titanlite.Callback):
    """Logs the norm of the first gate's gradient."""

    def before_update(self, run: titanlite.Run, gradients: Mapping[str, Tensor]) -> None:
        if run.is_log_step:
            run.log({"gate_gradient": gradients["layers.0.attention.gate.weight"].norm()})
