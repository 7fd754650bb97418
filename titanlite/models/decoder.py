"""The decoder. Activations are [tokens, dim], and a block has four matmuls."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from titanlite.config import Shape
from titanlite.models.attention import Attention, Context, document_mask
from titanlite.models.head import Head
from titanlite.models.layers import Linear, RMSNorm


class FeedForward(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.run = shape.gate_run
        self.gate_up = Linear(shape.dim, 2 * shape.ffn_dim, bias=False)
        self.down = Linear(shape.ffn_dim, shape.dim, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.gate_up(x).unflatten(1, (-1, 2, self.run)).unbind(2)
        return self.down((F.silu(gate) * up).flatten(1))


class Block(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.attention_norm = RMSNorm(shape.dim, shape.norm_eps)
        self.attention = Attention(shape)
        self.ffn_norm = RMSNorm(shape.dim, shape.norm_eps)
        self.feed_forward = FeedForward(shape)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        x = x + self.attention(self.attention_norm(x), context)
        return x + self.feed_forward(self.ffn_norm(x))


class Decoder(nn.Module):
    """The whole model, or the run of `layers` that makes one pipeline stage. Names are the same in both."""

    def __init__(
        self,
        shape: Shape,
        layers: range | None = None,
        *,
        dtype: torch.dtype = torch.float32,
        document_masking: bool = False,
        block: type[Block] = Block,
    ) -> None:
        super().__init__()
        self.shape, self.compute_dtype, self.document_masking = shape, dtype, document_masking
        layers = range(shape.n_layers) if layers is None else layers
        first, last = layers.start == 0, layers.stop == shape.n_layers
        self.embedding = nn.Embedding(shape.vocab_size, shape.dim) if first else None
        self.layers = nn.ModuleDict({str(index): block(shape) for index in layers})
        self.norm = RMSNorm(shape.dim, shape.norm_eps) if last else None
        self.head = Head(shape.dim, shape.vocab_size) if last else None
        self.tie()

    def tie(self) -> None:
        """To be called again by whatever replaces parameters."""
        if self.shape.tie_embeddings and self.head is not None and self.embedding is not None:
            self.head.weight = self.embedding.weight  # type: ignore[assignment]

    def forward(self, x: Tensor, positions: Tensor, labels: Tensor | None = None) -> Tensor:
        """From token ids (or the last stage's output) and [batch, seq] positions to the summed loss.

        Without labels it gives the logits, [tokens, vocab]. A stage without the head gives its activations.
        """
        mask = document_mask(positions, sparse=positions.is_cuda) if self.document_masking else None
        context = Context(self.shape, positions, mask)
        if self.embedding is not None:
            x = self.embedding(x.flatten()).to(self.compute_dtype)
        for block in self.layers.values():
            x = block(x, context)
        if self.head is None or self.norm is None:
            return x
        return self.head(self.norm(x), None if labels is None else labels.flatten())
