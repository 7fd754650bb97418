"""Grouped-query attention. It is the only part of the model that sees the batch's shape."""

from torch import Tensor, nn

from titanlite.config import Shape
from titanlite.models.context import Context
from titanlite.models.layers import RMSNorm, stock_linear
from titanlite.models.rope import rotate


class Attention(nn.Module):
    """Projects to queries, keys and values in one matmul, attends, and projects back.

    The rows of `qkv` are grouped by KV head: its queries, its key, its value. So any
    tensor-parallel shard holds whole groups. With a `window`, a token sees at most that many.
    """

    def __init__(self, shape: Shape, window: int | None = None) -> None:
        super().__init__()
        self.window, self.head_dim = window, shape.head_dim
        self.queries_per_kv = shape.n_heads // shape.n_kv_heads
        self.qkv = stock_linear(shape, "attention.qkv")
        self.out = stock_linear(shape, "attention.out")
        self.q_norm = RMSNorm(shape.head_dim, shape.norm_eps) if shape.qk_norm else None
        self.k_norm = RMSNorm(shape.head_dim, shape.norm_eps) if shape.qk_norm else None

    def forward(self, x: Tensor, context: Context) -> Tensor:
        return self.out(self.attend(x, context))

    def attend(self, x: Tensor, context: Context) -> Tensor:
        """Return the heads' outputs, [tokens, heads * head_dim], before the last projection."""
        batch, seq = context.cos.shape[:2]
        groups = self.qkv(x).view(batch, seq, -1, self.queries_per_kv + 2, self.head_dim)
        q, k, v = (each.flatten(2, 3) for each in groups.split([self.queries_per_kv, 1, 1], dim=3))
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        q, k = rotate(q, context.cos, context.sin), rotate(k, context.cos, context.sin)
        # A copy of v lets the whole fused output go, and gives the kernels one layout for all.
        q, k, v = (each.transpose(1, 2) for each in (q, k, v.contiguous()))
        # A user's own context may have an `attend` that takes no window.
        heads = context.attend(q, k, v, self.window) if self.window else context.attend(q, k, v)
        return heads.transpose(1, 2).reshape(batch * seq, -1)
