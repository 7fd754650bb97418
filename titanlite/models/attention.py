"""Grouped-query attention. It is the only part of the model that sees the batch's shape."""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

from titanlite.config import Shape
from titanlite.models.layers import Linear, RMSNorm
from titanlite.models.rope import rope_tables, rotate

# cuDNN comes first: on Hopper it is about twice as fast as the flash backend.
BACKENDS = [
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
]


class Context:
    """What every block's attention needs to know about one batch."""

    def __init__(
        self, shape: Shape, positions: Tensor, mask: Tensor | BlockMask | None = None
    ) -> None:
        self.cos, self.sin = rope_tables(shape, positions)
        self.mask = mask

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """All are [batch, heads, seq, head_dim]."""
        grouped = q.shape[1] != k.shape[1]
        if isinstance(self.mask, BlockMask):
            return flex_attention(q, k, v, block_mask=self.mask, enable_gqa=grouped)  # type: ignore[return-value]
        with sdpa_kernel(BACKENDS, set_priority=True):
            return F.scaled_dot_product_attention(
                q, k, v, self.mask, is_causal=self.mask is None, enable_gqa=grouped
            )


def document_mask(positions: Tensor, *, sparse: bool) -> Tensor | BlockMask:
    """A token sees the `position` tokens before it, and itself. No shape depends on the documents' lengths."""
    batch, seq = positions.shape
    positions = positions.contiguous()

    def visible(row: Tensor, head: Tensor | None, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (query - key <= positions[row, query])

    if sparse:
        return _compiled_block_mask()(visible, batch, None, seq, seq, device=positions.device)
    rows, tokens = (torch.arange(n, device=positions.device) for n in (batch, seq))
    return visible(rows[:, None, None, None], None, tokens[:, None], tokens)


@functools.cache
def _compiled_block_mask() -> Callable[..., BlockMask]:
    return torch.compile(
        create_block_mask, dynamic=False
    )  # uncompiled, it builds the dense mask first


class Attention(nn.Module):
    """The rows of `qkv` are grouped by KV head: its queries, its key, its value. Any shard holds whole groups."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.head_dim, self.queries_per_kv = shape.head_dim, shape.n_heads // shape.n_kv_heads
        self.qkv = Linear(shape.dim, shape.linears["attention.qkv"][0], bias=shape.qkv_bias)
        self.out = Linear(shape.n_heads * shape.head_dim, shape.dim, bias=False)
        self.q_norm = RMSNorm(shape.head_dim, shape.norm_eps) if shape.qk_norm else None
        self.k_norm = RMSNorm(shape.head_dim, shape.norm_eps) if shape.qk_norm else None

    def forward(self, x: Tensor, context: Context) -> Tensor:
        batch, seq = context.cos.shape[:2]
        groups = self.qkv(x).view(batch, seq, -1, self.queries_per_kv + 2, self.head_dim)
        q, k, v = (each.flatten(2, 3) for each in groups.split([self.queries_per_kv, 1, 1], dim=3))
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        q, k = rotate(q, context.cos, context.sin), rotate(k, context.cos, context.sin)
        # A copy of v lets the whole fused output go, and gives the kernels one layout for all three.
        heads = context.attend(q.transpose(1, 2), k.transpose(1, 2), v.contiguous().transpose(1, 2))
        return self.out(heads.transpose(1, 2).reshape(batch * seq, -1))
