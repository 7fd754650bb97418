"""Defines a model's shape and the preset shapes, and counts what follows from a shape."""

import math
from collections.abc import Iterator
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
    n_experts: int = 0  # in each sparse block; a dense model has none
    experts_per_token: int = 0
    expert_dim: int = 0
    renormalize_top_k: bool = True  # the weights of a token's experts add up to 1
    dense_layers: tuple[int, ...] = ()  # in a model with experts, the layers that have none

    def __post_init__(self) -> None:
        # A checkpoint stores the shape as JSON, which gives a list back.
        object.__setattr__(self, "windowed_layers", tuple(self.windowed_layers))
        object.__setattr__(self, "dense_layers", tuple(sorted(set(self.dense_layers))))

    def is_sparse(self, layer: int | None) -> bool:
        """Tell whether a layer has a mixture of experts in place of a feed-forward layer."""
        return self.n_experts > 0 and layer not in self.dense_layers

    @property
    def sparse_layers(self) -> list[int]:
        return [layer for layer in range(self.n_layers) if self.is_sparse(layer)]

    @property
    def linears(self) -> dict[str, tuple[int, int]]:
        """A dense block's four matrices, as (out features, in features)."""
        return {
            "attention.qkv": ((self.n_heads + 2 * self.n_kv_heads) * self.head_dim, self.dim),
            "attention.out": (self.dim, self.n_heads * self.head_dim),
            "feed_forward.gate_up": (2 * self.ffn_dim, self.dim),
            "feed_forward.down": (self.dim, self.ffn_dim),
        }

    @property
    def expert_sizes(self) -> dict[str, tuple[int, int, int]]:
        """A sparse block's two stacks of matrices, as (experts, out features, in features)."""
        return {
            "gate_up": (self.n_experts, 2 * self.expert_dim, self.dim),
            "down": (self.n_experts, self.dim, self.expert_dim),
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
        """The parameters of one block. Where some are dense and some sparse, it is their mean."""
        return self._in_blocks(self.n_experts) // self.n_layers

    @property
    def parameters(self) -> int:
        return self._in_blocks(self.n_experts) + self._outside_blocks

    @property
    def active_parameters(self) -> int:
        """The parameters without the experts that a token is not sent to."""
        return self._in_blocks(self.experts_per_token) + self._outside_blocks

    @property
    def _outside_blocks(self) -> int:
        return self.dim + (1 if self.tie_embeddings else 2) * self.vocab_size * self.dim

    def _in_blocks(self, experts: int) -> int:
        """Count the parameters of all blocks, with this many experts in each sparse one."""
        attention, feed_forward = (
            sum(
                rows * (columns + (kind in self.biased))
                for kind, (rows, columns) in self.linears.items()
                if kind.startswith(layer)
            )
            for layer in ("attention", "feed_forward")
        )
        norms = 2 * self.dim + self.qk_norm * 2 * self.head_dim
        mixture = self.dim * (self.n_experts + 3 * experts * self.expert_dim)
        sparse = self.n_layers - len(self.dense_layers) if self.n_experts else 0
        dense = self.n_layers - sparse
        return self.n_layers * (attention + norms) + sparse * mixture + dense * feed_forward

    def block_flops(self, seq_len: int) -> int:
        """Count the FLOPs of a mean block's forward and backward, for one token."""
        active = self._in_blocks(self.experts_per_token)
        return 6 * active // self.n_layers + 12 * self.n_heads * self.head_dim * seq_len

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
_SPARSE: dict[str, Any] = {"n_experts": 128, "experts_per_token": 8}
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
            "30B-A3B": (2048, 48, 32, 4, 6144, _SPARSE | {"expert_dim": 768}),
            "235B-A22B": (4096, 94, 64, 4, 12288, _SPARSE | {"expert_dim": 1536}),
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
    if model.n_experts == 0:  # the flavor's dense twin
        preset = preset | {"experts_per_token": 0, "expert_dim": 0}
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
    shape = Shape(**keys)
    if problems := list(expert_problems(shape)):
        raise ConfigError(*problems)
    return shape


def expert_problems(shape: Shape) -> Iterator[str]:
    """Yield each reason why the shape's keys do not describe a mixture of experts, or its lack."""
    if not shape.n_experts:
        for key in ("experts_per_token", "expert_dim", "renormalize_top_k", "dense_layers"):
            if getattr(shape, key) != getattr(Shape, key):
                yield needs_experts(f"model.{key}")
        return
    for key in ("experts_per_token", "expert_dim"):
        if not getattr(shape, key):
            yield f"model.n_experts = {shape.n_experts} needs model.{key}. Set it to 1 or more."
    if shape.experts_per_token > shape.n_experts:
        yield (
            f"model.experts_per_token = {shape.experts_per_token} is more than model.n_experts = "
            f"{shape.n_experts}. Lower it."
        )
    if shape.dense_layers and shape.dense_layers[-1] >= shape.n_layers:
        yield (
            f"model.dense_layers has {shape.dense_layers[-1]}, and the model's layers are 0 to "
            f"{shape.n_layers - 1}. Remove it."
        )
    elif len(shape.dense_layers) == shape.n_layers:
        yield "model.dense_layers has every layer, so none has experts. Remove one from it."


def width_problems(shape: Shape, dtype: str) -> Iterator[str]:
    """Yield each width that the experts' matmul refuses: a row must be a multiple of 16 bytes."""
    unit = 4 if dtype == "float32" else 8
    for key in ("dim", "expert_dim") if shape.n_experts else ():
        if (width := getattr(shape, key)) % unit:
            yield (
                f"model.{key} = {width} is not a multiple of {unit}, which the experts' grouped "
                f"matmul needs in {dtype}. Use {width + -width % unit}."
            )


def needs_experts(key: str) -> str:
    return f"{key} is for a model with experts. Set model.n_experts, or remove the key."


def model_title(model: Model) -> str:
    """Name the model for a reader. The flavor is left out if the model's size differs from it."""
    shape = model_shape(model)
    if shape.parameters == model_shape(Model(name=model.name, flavor=model.flavor)).parameters:
        return f"{model.name} {model.flavor}"
    experts = f" of {shape.n_experts} experts" if shape.n_experts else ""
    return f"{model.name} with dim {shape.dim} and {shape.n_layers} layers{experts}"


def divisors(number: int) -> list[int]:
    small = [each for each in range(1, math.isqrt(number) + 1) if number % each == 0]
    return sorted({*small, *(number // each for each in small)})
