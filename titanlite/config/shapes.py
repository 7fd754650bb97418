"""Defines a model's shape and the preset shapes, and counts what follows from a shape."""

import math
from dataclasses import dataclass, fields
from typing import Any

from titanlite.config.model import Model
from titanlite.errors import ConfigError, did_you_mean, either

IGNORE = -1  # the label of a token that carries no loss


@dataclass(frozen=True)
class Shape:
    """The sizes and options that define a model's architecture."""

    dim: int
    n_layers: int
    n_heads: int
    n_kv_heads: int
    head_dim: int
    ffn_dim: int
    vocab_size: int
    rope_theta: float
    rope_scaling_factor: float = 1.0
    rope_low_freq_factor: float = 1.0
    rope_high_freq_factor: float = 4.0
    rope_original_length: int = 8192
    norm_eps: float = 1e-5
    qk_norm: bool = False
    qkv_bias: bool = False
    tie_embeddings: bool = False
    out_bias: bool = False  # on attention's output projection
    ffn_bias: bool = False  # on all of the feed-forward layer's projections
    sliding_window: int | None = None  # how many tokens, itself included, a windowed token sees
    windowed_layers: tuple[int, ...] = ()  # the layers that use that window
    rope_type: str = "llama3"  # how rope_scaling_factor is applied: llama3, linear or yarn
    rope_beta_fast: float = 32.0  # this and the next three are YaRN's
    rope_beta_slow: float = 1.0
    rope_truncate: bool = True
    rope_attention_factor: float = 1.0  # multiplies the cosines and the sines

    def __post_init__(self) -> None:
        # A checkpoint stores the shape as JSON, which gives a list back.
        object.__setattr__(self, "windowed_layers", tuple(self.windowed_layers))

    @property
    def linears(self) -> dict[str, tuple[int, int]]:
        """A block's four matrices, as (out features, in features)."""
        return {
            "attention.qkv": ((self.n_heads + 2 * self.n_kv_heads) * self.head_dim, self.dim),
            "attention.out": (self.dim, self.n_heads * self.head_dim),
            "feed_forward.gate_up": (2 * self.ffn_dim, self.dim),
            "feed_forward.down": (self.dim, self.ffn_dim),
        }

    @property
    def gate_run(self) -> int:
        """The number of gate rows, and then of up rows, that alternate in the gate_up matrix.

        Such runs let the activation load whole vectors. They divide any shard of the width, for up
        to 16 shards.
        """
        return max(1, min(64, (self.ffn_dim & -self.ffn_dim) // 16))

    @property
    def biased(self) -> set[str]:
        """Those of `linears` that add a bias."""
        flags = (self.qkv_bias, self.out_bias, self.ffn_bias, self.ffn_bias)
        return {kind for kind, flag in zip(self.linears, flags, strict=True) if flag}

    @property
    def block_parameters(self) -> int:
        norms = 2 * self.dim + self.qk_norm * 2 * self.head_dim
        biases = sum(self.linears[kind][0] for kind in self.biased)
        return sum(rows * columns for rows, columns in self.linears.values()) + norms + biases

    @property
    def parameters(self) -> int:
        tables = 1 if self.tie_embeddings else 2
        blocks = self.n_layers * self.block_parameters
        return blocks + self.dim + tables * self.vocab_size * self.dim

    def block_flops(self, seq_len: int) -> int:
        """Count the FLOPs of a block's forward and backward, for one token."""
        return 6 * self.block_parameters + 12 * self.n_heads * self.head_dim * seq_len

    def flops_per_token(self, seq_len: int) -> int:
        """Count the FLOPs of forward and backward, for one token.

        The head counts, whether or not it is tied. Masking and recomputation do not.
        """
        return self.n_layers * self.block_flops(seq_len) + 6 * (self.vocab_size + 1) * self.dim


def _family(
    common: dict[str, Any], flavors: dict[str, tuple[Any, ...]]
) -> dict[str, dict[str, Any]]:
    columns = ("dim", "n_layers", "n_heads", "n_kv_heads", "ffn_dim")
    return {
        name: common | dict(zip(columns, row[:5], strict=True)) | row[5]
        for name, row in flavors.items()
    }


_TIED: dict[str, Any] = {"tie_embeddings": True}
# A row has the width, the layers, the heads, the KV heads (None for as many as heads), the
# feed-forward width, and any other keys.
PRESETS = {
    "llama2": _family(
        {"vocab_size": 32000, "rope_theta": 1e4},
        {
            "debugmodel": (256, 6, 16, None, 768, {"vocab_size": 2048}),
            "7B": (4096, 32, 32, None, 11008, {}),
            "13B": (5120, 40, 40, None, 13824, {}),
            "70B": (8192, 80, 64, 8, 28672, {}),
        },
    ),
    "llama3": _family(
        {"vocab_size": 128256, "rope_theta": 5e5, "rope_scaling_factor": 8.0},
        {
            "debugmodel": (256, 6, 16, None, 768, {"vocab_size": 2048}),
            "1B": (2048, 16, 32, 8, 8192, _TIED | {"rope_scaling_factor": 32.0}),
            "3B": (3072, 28, 24, 8, 8192, _TIED | {"rope_scaling_factor": 32.0}),
            "8B": (4096, 32, 32, 8, 14336, {}),
            "70B": (8192, 80, 64, 8, 28672, {}),
            "405B": (16384, 126, 128, 8, 53248, {}),
        },
    ),
    "qwen2": _family(
        {"vocab_size": 151936, "rope_theta": 1e6, "norm_eps": 1e-6, "qkv_bias": True},
        {
            "debugmodel": (256, 6, 8, 4, 768, _TIED | {"vocab_size": 2048}),
            "0.5B": (896, 24, 14, 2, 4864, _TIED),
            "1.5B": (1536, 28, 12, 2, 8960, _TIED),
            "3B": (2048, 36, 16, 2, 11008, _TIED),
            "7B": (3584, 28, 28, 4, 18944, {"vocab_size": 152064}),
        },
    ),
    "qwen3": _family(
        {
            "vocab_size": 151936,
            "rope_theta": 1e6,
            "norm_eps": 1e-6,
            "qk_norm": True,
            "head_dim": 128,
        },
        {
            "debugmodel": (256, 4, 8, 4, 768, _TIED | {"vocab_size": 2048, "head_dim": 64}),
            "0.6B": (1024, 28, 16, 8, 3072, _TIED),
            "1.7B": (2048, 28, 16, 8, 6144, _TIED),
            "4B": (2560, 36, 32, 8, 9728, _TIED),
            "8B": (4096, 36, 32, 8, 12288, {}),
            "14B": (5120, 40, 40, 8, 17408, {}),
            "32B": (5120, 64, 64, 8, 25600, {}),
        },
    ),
}


def shape_overrides(model: Model) -> dict[str, Any]:
    """Return the shape keys that the config sets."""
    return {
        each.name: value
        for each in fields(Shape)
        if (value := getattr(model, each.name, None)) is not None
    }


def model_shape(model: Model) -> Shape:
    """Return the flavor's shape, with the changes that the config makes to it."""
    flavors = PRESETS[model.name]
    preset = {name.lower(): each for name, each in flavors.items()}.get(model.flavor.lower())
    if preset is None:
        raise ConfigError(
            f'model.flavor = "{model.flavor}" is not a {model.name} '
            f"flavor.{did_you_mean(model.flavor, flavors)} Use {either(flavors)}."
        )
    keys = preset | shape_overrides(model)
    dim, heads = keys["dim"], keys["n_heads"]
    problems = []
    if "head_dim" not in keys and dim % heads:
        problems.append(
            f"model.n_heads = {heads} does not divide model.dim = {dim}. Change one, or set "
            "model.head_dim."
        )
    elif keys.setdefault("head_dim", dim // heads) % 2:
        problems.append(
            f"model.head_dim = {keys['head_dim']} is odd, and RoPE rotates pairs. Use an even "
            "width."
        )
    kv_heads = keys["n_kv_heads"] = keys["n_kv_heads"] or heads
    if heads % kv_heads:
        fitting = either(divisors(heads))
        problems.append(
            f"model.n_kv_heads = {kv_heads} does not divide model.n_heads = {heads}. Use {fitting}."
        )
    if problems:
        raise ConfigError(*problems)
    return Shape(**keys)


def model_title(model: Model) -> str:
    """Name the model for a reader. The flavor is left out if the model's size differs from it."""
    shape = model_shape(model)
    if shape.parameters == model_shape(Model(name=model.name, flavor=model.flavor)).parameters:
        return f"{model.name} {model.flavor}"
    return f"{model.name} with dim {shape.dim} and {shape.n_layers} layers"


def divisors(number: int) -> list[int]:
    small = [each for each in range(1, math.isqrt(number) + 1) if number % each == 0]
    return sorted({*small, *(number // each for each in small)})
