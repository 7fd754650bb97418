"""A model and a converter from outside titanlite. docs/extending.md shows how to run them."""

from torch import Tensor

from titanlite.config import Shape
from titanlite.models import Block, Context, Decoder, RMSNorm


class SandwichBlock(Block):
    """It normalizes what each half adds to the residual stream, too."""

    def __init__(self, shape: Shape, index: int | None = None) -> None:
        super().__init__(shape, index)
        self.after_attention = RMSNorm(shape.dim, shape.norm_eps)
        self.after_ffn = RMSNorm(shape.dim, shape.norm_eps)

    def forward(self, x: Tensor, context: Context) -> tuple[Tensor, dict[str, Tensor]]:
        x = x + self.after_attention(self.attention(self.attention_norm(x), context))
        fed, losses = self.feed(self.ffn_norm(x), context)  # experts have a balancing loss
        return x + self.after_ffn(fed), losses


def scale_embeddings(model: Decoder) -> None:
    if model.embedding is not None:  # a pipeline stage may lack it
        model.embedding.register_forward_hook(
            lambda module, inputs, output: output * model.shape.dim**0.5
        )
