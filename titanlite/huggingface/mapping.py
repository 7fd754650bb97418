"""Hugging Face's names for a shape and its weights, in both directions."""

import json
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, PositiveFloat, PositiveInt, ValidationError

from titanlite.config import Shape
from titanlite.errors import ConfigError, either

CLASSES = {"llama": "LlamaForCausalLM", "qwen2": "Qwen2ForCausalLM", "qwen3": "Qwen3ForCausalLM"}
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"

_MODULES = {
    "embedding": ["model.embed_tokens"],
    "norm": ["model.norm"],
    "head": ["lm_head"],
    "attention_norm": ["input_layernorm"],
    "attention.qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "attention.out": ["self_attn.o_proj"],
    "attention.q_norm": ["self_attn.q_norm"],
    "attention.k_norm": ["self_attn.k_norm"],
    "ffn_norm": ["post_attention_layernorm"],
    "feed_forward.gate_up": ["mlp.gate_proj", "mlp.up_proj"],
    "feed_forward.down": ["mlp.down_proj"],
}
# Settings that change the arithmetic, with the values that the decoder implements.
_IMPLEMENTED: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "attention_bias": (False,),
    "mlp_bias": (False,),
    "attention_dropout": (0,),
    "use_sliding_window": (False,),
    "rope_interleaved": (False,),
    "partial_rotary_factor": (1,),
    "rope_type": ("default", "llama3"),
    "quantization_config": (),
}


class _Settings(BaseModel):
    """config.json, with the RoPE table merged in. The defaults are transformers'."""

    dim: PositiveInt = Field(alias="hidden_size")
    n_layers: PositiveInt = Field(alias="num_hidden_layers")
    n_heads: PositiveInt = Field(alias="num_attention_heads")
    n_kv_heads: PositiveInt | None = Field(None, alias="num_key_value_heads")
    head_dim: PositiveInt | None = None
    ffn_dim: PositiveInt = Field(alias="intermediate_size")
    vocab_size: PositiveInt
    norm_eps: PositiveFloat = Field(1e-6, alias="rms_norm_eps")
    tie_embeddings: bool = Field(False, alias="tie_word_embeddings")
    rope_theta: PositiveFloat = 1e4
    # Without scaling it has no effect, and carries the model's length through to an export.
    rope_original_length: PositiveInt = Field(2048, alias="max_position_embeddings")


class _Scaling(BaseModel):
    rope_scaling_factor: Annotated[float, Field(ge=1, alias="factor")]
    rope_low_freq_factor: PositiveFloat = Field(alias="low_freq_factor")
    rope_high_freq_factor: PositiveFloat = Field(alias="high_freq_factor")
    rope_original_length: PositiveInt = Field(alias="original_max_position_embeddings")


def their_names(name: str) -> list[str]:
    """The tensors that make one of our parameters, in the order of `fusion.split`. None, for a user's own."""
    module, _, kind = name.rpartition(".")
    prefix = ""
    if module.startswith("layers."):
        index, _, module = module.removeprefix("layers.").partition(".")
        prefix = f"model.layers.{index}."
    return [f"{prefix}{each}.{kind}" for each in _MODULES.get(module, [])]


def read_json(path: Path) -> dict[str, Any]:
    try:
        table = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ConfigError(
            f"{path} cannot be read as JSON ({error}). Copy or download it again."
        ) from None
    if not isinstance(table, dict):
        raise ConfigError(f"{path} does not hold a JSON object. Copy or download it again.")
    return table


def shape_from_json(table: dict[str, Any], where: str) -> Shape:
    """It reads both transformers 4's rope_scaling and 5's rope_parameters."""
    kind = str(table.get("model_type"))
    if kind not in CLASSES or table.get("architectures") not in (None, [CLASSES[kind]]):
        raise ConfigError(
            f'{where} has model_type = "{kind}" and architectures = {json.dumps(table.get("architectures"))}, which '
            f"is not implemented. Use a {either(CLASSES.values())}."
        )
    rope = table.get("rope_scaling") or table.get("rope_parameters") or {}
    if not isinstance(rope, dict):
        raise ConfigError(
            f"{where} has a rope_scaling or rope_parameters that is not a table. Correct it."
        )
    rope = rope.get("full_attention", rope)
    table = table | {"rope_type": rope.get("type")} | rope
    table = {key: value for key, value in table.items() if value is not None}
    refused = [
        key for key, values in _IMPLEMENTED.items() if key in table and table[key] not in values
    ]
    if set(table.get("layer_types", [])) - {"full_attention"}:
        refused.append("layer_types")
    if refused:
        named = ", ".join(f"{key} = {json.dumps(table[key])}" for key in refused)
        raise ConfigError(f"{where} has {named}, which is not implemented. Use a model without it.")
    try:
        keys = _Settings.model_validate(table).model_dump()
        if table.get("rope_type") == "llama3":
            length = {"original_max_position_embeddings": keys["rope_original_length"]}
            keys |= _Scaling.model_validate(length | table).model_dump()
    except ValidationError as error:
        faults = "; ".join(f"{each['loc'][0]}: {each['msg'].lower()}" for each in error.errors())
        raise ConfigError(
            f"{where} is not valid ({faults}). Correct it, or download it again."
        ) from None
    keys["n_kv_heads"] = keys["n_kv_heads"] or keys["n_heads"]
    if keys["n_heads"] % keys["n_kv_heads"]:
        raise ConfigError(
            f"{where} has num_key_value_heads = {keys['n_kv_heads']}, which must divide the heads."
        )
    keys["head_dim"] = keys["head_dim"] or (
        128 if kind == "qwen3" else keys["dim"] // keys["n_heads"]
    )
    return Shape(**keys, qkv_bias=kind == "qwen2", qk_norm=kind == "qwen3")


def model_type(shape: Shape) -> str:
    return "qwen3" if shape.qk_norm else "qwen2" if shape.qkv_bias else "llama"


def shape_to_json(shape: Shape, seq_len: int) -> dict[str, Any]:
    """In the keys of transformers 4, which 5 and the inference servers also read."""

    def aliased(keys: type[BaseModel]) -> dict[str, Any]:
        return {
            field.alias or name: getattr(shape, name) for name, field in keys.model_fields.items()
        }

    scaled, kind = shape.rope_scaling_factor != 1, model_type(shape)
    return {
        "architectures": [CLASSES[kind]],
        "model_type": kind,
        "hidden_act": "silu",
        **aliased(_Settings),
        # Llama 3.1 and 3.2 state 16 times their original length.
        "max_position_embeddings": max(seq_len, shape.rope_original_length * (16 if scaled else 1)),
        "rope_scaling": {"rope_type": "llama3", **aliased(_Scaling)} if scaled else None,
    }
