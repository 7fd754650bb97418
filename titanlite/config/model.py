"""Defines the keys that choose the model and its tokenizer."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from titanlite.config.section import Names, Numbers, Section

BALANCE_LOSS = 0.001  # the default of model.balance_loss


class Model(Section):
    """The architecture. Unset shape keys come from the flavor."""

    name: Literal["llama2", "llama3", "qwen2", "qwen3"] = "llama3"
    """The model family."""
    flavor: str = "debugmodel"
    """The preset size within the family, such as 8B."""
    tokenizer_path: str | None = None
    """bytes, a SentencePiece or tiktoken .model, a tokenizer.json, a folder or a Hub id. Unset:
    that of checkpoint.initial_load_path, or else bytes."""
    block: str | None = None
    """A block of your own, as module:Class, a subclass of titanlite.models.Block."""
    converters: Names = []
    """Changes made to the model before it is sharded: float8, or a function of your own as
    module:function."""
    print_after_conversion: bool = False
    """Log the model's modules."""
    document_masking: bool = False
    """No attention across packed documents; positions restart with each."""
    attention_backend: Literal["auto", "cudnn", "flash"] = "auto"
    """The attention kernel on a GPU. auto is cudnn on an H100 or newer, and flash before that."""
    dim: PositiveInt | None = None
    """Width of the residual stream."""
    n_layers: PositiveInt | None = None
    """Number of blocks."""
    n_heads: PositiveInt | None = None
    """Query heads."""
    n_kv_heads: PositiveInt | None = None
    """Key and value heads. A flavor without grouped queries keeps one per query head."""
    head_dim: PositiveInt | None = None
    """Width of a head: dim / n_heads, unless the flavor fixes it as Qwen3's do."""
    ffn_dim: PositiveInt | None = None
    """Hidden width of the feed-forward layer."""
    vocab_size: PositiveInt | None = None
    """Rows of the embedding; at least the tokenizer's size."""
    rope_theta: PositiveFloat | None = None
    """Base of the rotary frequencies."""
    rope_scaling_factor: Annotated[float, Field(ge=1)] | None = None
    """Llama 3's stretch of the low frequencies; 1 is none."""
    norm_eps: PositiveFloat | None = None
    """Epsilon of the RMS norms."""
    qk_norm: bool | None = None
    """Normalize each query and key head, as Qwen3 does."""
    qkv_bias: bool | None = None
    """Add a bias to queries, keys and values, as Qwen2 does."""
    tie_embeddings: bool | None = None
    """Share one matrix between the embedding and the head."""
    n_experts: NonNegativeInt | None = None
    """Experts in each block's feed-forward layer. 0 is a dense model."""
    experts_per_token: NonNegativeInt | None = None
    """How many of a block's experts each token is sent to."""
    expert_dim: NonNegativeInt | None = None
    """Hidden width of one expert."""
    renormalize_top_k: bool | None = None
    """Scale the weights of a token's experts to add up to 1, as the published models do."""
    dense_layers: Numbers | None = None
    """The blocks, counted from 0, that have a feed-forward layer of ffn_dim and no experts."""
    balance_loss: NonNegativeFloat | None = None
    """Weight of each layer's load-balancing loss, in a model with experts. Unset: 0.001."""

    @property
    def tokenizer(self) -> str:
        return self.tokenizer_path or "bytes"

    @property
    def balance_weight(self) -> float:
        return BALANCE_LOSS if self.balance_loss is None else self.balance_loss

    @property
    def custom(self) -> bool:
        """Whether the user's own code takes part in the model."""
        return bool(self.block or self.converters)
