"""The decoder and its block. Activations are [tokens, dim], and a block has four matmuls."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from titanlite.config import Shape
from titanlite.config.roles import BALANCE_LOSS, table_role
from titanlite.config.shapes import width_problems
from titanlite.errors import ConfigError
from titanlite.models.attention import Attention
from titanlite.models.balancing import LOAD, Balancing, TokenSlice
from titanlite.models.context import Context, reach_mask
from titanlite.models.feed_forward import FeedForward
from titanlite.models.head import Head
from titanlite.models.layers import Embedding, RMSNorm
from titanlite.models.mixture import Mixture

Losses = dict[str, Tensor]


class Block(nn.Module):
    """One layer of the decoder. Subclass it, and name the subclass in `model.block`."""

    extra_losses: tuple[str, ...] = ()
    """The names of the losses that `forward` may return, as `x, {name: a value for each token}`."""

    def __init__(self, shape: Shape, index: int | None = None) -> None:
        super().__init__()
        self.attention_norm = RMSNorm(shape.dim, shape.norm_eps)
        self.attention = Attention(shape)
        self.ffn_norm = RMSNorm(shape.dim, shape.norm_eps)
        self.feed_forward = Mixture(shape) if shape.is_sparse(index) else FeedForward(shape)

    def forward(self, x: Tensor, context: Context) -> Any:
        x = x + self.attention(self.attention_norm(x), context)
        fed, losses = self.feed(self.ffn_norm(x), context)
        return (x + fed, losses) if isinstance(self.feed_forward, Mixture) else x + fed

    def feed(self, x: Tensor, context: Context) -> tuple[Tensor, Losses]:
        """Run `feed_forward`, dense or sparse. `forward` must return the losses that this gives."""
        if isinstance(self.feed_forward, Mixture):
            return self.feed_forward(x, context)
        return self.feed_forward(x), {}

    def initial_value(self, name: str, default: Tensor) -> Tensor:
        """Return the whole initial tensor of a parameter. `name` is relative to the block."""
        return default


class Decoder(nn.Module):
    """The whole model, or the `layers` of one pipeline stage. Names are the same in both."""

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
        if problems := list(width_problems(shape, str(dtype).removeprefix("torch."))):
            raise ConfigError(*problems)
        self.shape, self.compute_dtype, self.document_masking = shape, dtype, document_masking
        layers = range(shape.n_layers) if layers is None else layers
        first, last = layers.start == 0, layers.stop == shape.n_layers
        role = table_role(shape, head=False)
        self.embedding = Embedding(shape.vocab_size, shape.dim, role) if first else None
        self.layers = nn.ModuleDict({str(i): _build_block(block, shape, i) for i in layers})
        self.norm = RMSNorm(shape.dim, shape.norm_eps) if last else None
        self.head = Head(shape.dim, shape.vocab_size) if last else None
        self.tie()
        self.context_type: Any = Context  # context parallelism replaces it
        self.attention_backend = Context.backend
        self.windows = self.find_windows()
        self.extra_losses: Losses = {}  # summed over tokens, until the runner takes them
        self.expert_loads: dict[int, Tensor] = {}  # by layer, each expert's tokens; likewise
        self.weighs_extra_losses = False  # conversations set it: see `_extra_loss_weights`
        self.balance_weight = 0.0
        self.token_slice = TokenSlice()  # tensor and context parallelism replace it

    def tie(self) -> None:
        """Share the embedding with the head. Whatever replaces parameters must call it again."""
        if self.shape.tie_embeddings and self.head is not None and self.embedding is not None:
            self.head.weight = self.embedding.weight  # type: ignore[assignment]

    def find_windows(self) -> list[int]:
        """Return the sliding windows that the attention layers use."""
        layers = (each for each in self.modules() if isinstance(each, Attention))
        return sorted({each.window for each in layers if each.window})

    def forward(
        self, x: Tensor, positions: Tensor, labels: Tensor | None = None, *, per_token: bool = False
    ) -> Tensor:
        """Go from token ids and [batch, seq] positions to the cross-entropy, summed over tokens.

        Its gradient also trains the extra losses, whose values are added to `extra_losses`.
        `per_token` gives each label's log-probability instead, with no gradient. Without labels
        the result is the logits, [tokens, vocab]. Pipeline stages pass activations to each other.
        """
        mask = reach_mask(positions, sparse=positions.is_cuda) if self.document_masking else None
        context = self.context_type(self.shape, positions, mask, self.windows)
        context.backend = self.attention_backend
        if self.shape.n_experts and torch.is_grad_enabled():
            context.balancing = Balancing(positions, labels, self.balance_weight, self.token_slice)
        if self.embedding is not None:
            x = self.embedding(x.flatten()).to(self.compute_dtype)
        x, extra = self._run_blocks(x, context, self._extra_loss_weights(positions, labels))
        if self.head is None or self.norm is None:
            return x if extra is None else _AlsoTrains.apply(x, extra)
        if labels is None:
            return self.head(self.norm(x), None)
        if per_token:
            return self.head(self.norm(x), labels.flatten(), per_token=True)
        loss = self.head(self.norm(x), labels.flatten())
        if self.head.z_loss and torch.is_grad_enabled():
            self._record("z_loss", self.head.last_z_loss)
        return loss if extra is None else loss + (extra - extra.detach())

    def _extra_loss_weights(self, positions: Tensor, labels: Tensor | None) -> Tensor | None:
        """Return, for each token that the blocks see, the share of its conversation with a label.

        A step divides all losses by its number of labels. Weighed so, a block's extra loss is a
        mean over each conversation however few of its tokens have one, and padding adds nothing.
        """
        declared = any(getattr(block, "extra_losses", ()) for block in self.layers.values())
        if not (self.weighs_extra_losses and declared and torch.is_grad_enabled()):
            return None
        counted, mine = self.token_slice.counted(positions, labels)
        first = torch.arange(len(counted), device=counted.device) - positions.flatten()
        labelled = torch.zeros_like(first).scatter_add(0, first, counted)
        lengths = torch.zeros_like(first).scatter_add(0, first, torch.ones_like(first))
        return labelled[first[mine]] / lengths[first[mine]]

    def _run_blocks(
        self, x: Tensor, context: Context, weights: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """Return the last block's output, and the sum of the extra losses if there are any."""
        extra = None
        for index, block in self.layers.items():
            x = block(x, context)
            x, losses = x if isinstance(x, tuple) else (x, {})
            # In a dense model, a user's own losses may have these names.
            stock = {LOAD, BALANCE_LOSS} if context.balancing else set()
            if not stock <= losses.keys():
                _refuse_unbalanced(block)
            for name, values in losses.items() if torch.is_grad_enabled() else ():
                if name == LOAD and stock:
                    self.expert_loads[int(index)] = self.expert_loads.get(int(index), 0) + values
                    continue
                if name not in stock:  # the balancing loss has weighed itself
                    _check_loss(block, name, values, len(x))
                    values = values if weights is None else values * weights
                total = values.float().sum()
                self._record(name, total)
                extra = total if extra is None else extra + total
        return x, extra

    def _record(self, name: str, total: Tensor) -> None:
        self.extra_losses[name] = self.extra_losses.get(name, 0) + total.detach()


def _build_block(kind: type[Block], shape: Shape, index: int) -> Block:
    signature = inspect.signature(kind)
    rest = list(signature.parameters.values())[1:]
    if any(each.name == "index" or each.kind == each.VAR_KEYWORD for each in rest):
        block = kind(shape, index=index)
    elif any(each.default is each.empty and each.kind != each.VAR_POSITIONAL for each in rest):
        raise ConfigError(
            f"model.block has the constructor {kind.__name__}{signature}. It must take (shape) or "
            "(shape, index)."
        )
    else:
        block = kind(shape)
    if index in shape.dense_layers and isinstance(block.feed_forward, Mixture):
        raise ConfigError(
            f"model.dense_layers has {index}, and model.block gives that layer experts. Have its "
            "constructor take (shape, index), and pass both on to Block's."
        )
    # It is set here, so that a block that is not told its index has the model's windows too.
    for layer in block.modules() if index in shape.windowed_layers else ():
        if isinstance(layer, Attention) and layer.window is None:
            layer.window = shape.sliding_window
    return block


def _refuse_unbalanced(block: nn.Module) -> None:
    if any(isinstance(each, Mixture) for each in block.modules()):
        raise ConfigError(
            "model.block did not return the losses of its mixture of experts, so nothing would "
            "balance them. Write `y, losses = self.feed(x, context)`, and `return x + y, losses`."
        )


def _check_loss(block: Any, name: str, values: Tensor, tokens: int) -> None:
    if name not in getattr(block, "extra_losses", ()):
        raise ConfigError(f'model.block returned the loss "{name}". Add it to its extra_losses.')
    if values.shape != (tokens,):
        raise ConfigError(
            f'model.block returned the loss "{name}" with the size {list(values.shape)}. Give one '
            f"value for each of its {tokens} tokens: a mean would depend on how the batch is split."
        )


class _AlsoTrains(torch.autograd.Function):
    """Passes activations on, and starts backward from `loss` when their gradient arrives.

    A pipeline stage without the head has no other loss to add it to.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, loss: Tensor) -> Tensor:
        return x.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        return upstream, upstream.new_ones((), dtype=torch.float32)
