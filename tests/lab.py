"""Blocks as researchers write them, which the tests name in model.block."""

import torch
from torch import nn

from titanlite.models import Attention, Block, Linear, Role

SHARED = Role(split="replicated")


class GatedAttention(Attention):
    roles = {"temperature": Role(split="columns")}

    def __init__(self, shape, window):
        super().__init__(shape, window)
        self.gate = Linear(
            shape.dim, shape.n_heads * shape.head_dim, role=Role(split="columns", float8=True)
        )
        self.temperature = nn.Parameter(torch.linspace(0.5, 1.5, shape.n_heads))

    def forward(self, x, context):
        heads = self.attend(x, context) * self.gate(x).sigmoid()
        return self.out(
            (heads.unflatten(1, (-1, self.head_dim)) * self.temperature[:, None]).flatten(1)
        )


class LabBlock(Block):
    """It has one of everything: a window, a gate, a scalar, a 3-D weight, a zero layer and a loss."""

    extra_losses = ("energy",)
    roles = {"mixers": SHARED, "layer_scale": SHARED, "adapter.weight": SHARED}

    def __init__(self, shape, index):
        super().__init__(shape, index)
        self.reports = index != 1
        self.attention = GatedAttention(shape, window=8 if index % 2 else None)
        self.gain = nn.Parameter(torch.tensor(1.0))
        self.layer_scale = nn.Parameter(torch.full((shape.dim,), 0.5))
        self.mixers = nn.Parameter(torch.randn(3, shape.dim, shape.dim) * 0.05)
        self.adapter = nn.Linear(shape.dim, shape.dim, bias=False)
        nn.init.zeros_(self.adapter.weight)

    def initial_value(self, name, default):
        return default + 0.1 * torch.randn_like(default) if name == "ffn_norm.weight" else default

    def forward(self, x, context):
        x = x + self.gain * self.attention(self.attention_norm(x), context)
        y = self.ffn_norm(x)
        x = (
            x
            + self.layer_scale * self.feed_forward(y)
            + self.adapter(y)
            + (y @ self.mixers).tanh().mean(0)
        )
        return (x, {"energy": 0.1 * x.float().square().mean(1)}) if self.reports else x


class SometimesBlock(Block):
    """Whether it uses its layers depends on the data, so ranks and microbatches differ."""

    def __init__(self, shape):
        super().__init__(shape)
        self.first, self.second = (Linear(shape.dim, shape.dim, role=SHARED) for _ in range(2))

    def forward(self, x, context):
        chosen = x[:, 0] > 0.03  # a few tokens, and on some ranks none
        if chosen.any():
            x = x + chosen[:, None] * self.first(x)
        x = x + self.second(x)
        return super().forward(x, context)


class UndeclaredBlock(Block):
    """Its layer has no role, so tensor parallelism cannot split it."""

    def __init__(self, shape):
        super().__init__(shape)
        self.first = Linear(shape.dim, shape.dim)

    def forward(self, x, context):
        return super().forward(x + self.first(x), context)
