"""Translates between a Shape and transformers' config.json, in both directions.

The keys are read here and not by transformers, whose import would add seconds to every launch. The
tests hold the two to the same logits.
"""

import json
import math
import re
from typing import Annotated, Any

from pydantic import BaseModel, Field, PositiveFloat, PositiveInt, ValidationError

from titanlite.config import Shape
from titanlite.config.limits import LIMITS
from titanlite.errors import ConfigError, either
from titanlite.huggingface.mixtures import MIXTURE, mixture_keys, mixture_table
from titanlite.models.rope import yarn_attention_factor

Table = dict[str, Any]
CLASSES = {"llama": "LlamaForCausalLM", "qwen2": "Qwen2ForCausalLM", "qwen3": "Qwen3ForCausalLM"}
CLASSES[MIXTURE] = "Qwen3MoeForCausalLM"
_Id = Annotated[int, Field(ge=-1, lt=2**31)]
_Factor = Annotated[float, Field(ge=1, allow_inf_nan=False)]

# What transformers takes for a key that the file leaves out.
_LLAMA: Table = {"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32}
_LLAMA |= {"intermediate_size": 11008, "vocab_size": 32000, "max_position_embeddings": 2048}
_QWEN = _LLAMA | {"intermediate_size": 22016, "vocab_size": 151936, "sliding_window": 4096}
_QWEN |= {"max_position_embeddings": 32768}
_DEFAULTS = {"llama": _LLAMA, "qwen2": _QWEN, "qwen3": _QWEN | {"head_dim": 128}}
_DEFAULTS[MIXTURE] = _QWEN | {"hidden_size": 2048, "intermediate_size": 6144}
_DEFAULTS[MIXTURE] |= {"num_hidden_layers": 24, "num_key_value_heads": 4}

# Settings that change the arithmetic, with the values that the decoder implements.
_IMPLEMENTED: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "is_causal": (True,),
    "rope_interleaved": (False,),
    "partial_rotary_factor": (1,),
    "rope_type": ("default", "linear", "dynamic", "llama3", "yarn"),
    "per_layer_config": ({},),
    "quantization_config": (),
}


class _Sizes(BaseModel, allow_inf_nan=False):
    """The keys that every class has. A field's name is ours, and its alias is transformers'."""

    dim: PositiveInt = Field(alias="hidden_size")
    n_layers: PositiveInt = Field(alias="num_hidden_layers")
    n_heads: PositiveInt = Field(alias="num_attention_heads")
    n_kv_heads: PositiveInt | None = Field(None, alias="num_key_value_heads")
    head_dim: PositiveInt | None = None
    ffn_dim: PositiveInt = Field(alias="intermediate_size")
    vocab_size: PositiveInt
    norm_eps: PositiveFloat = Field(1e-6, alias="rms_norm_eps")
    tie_embeddings: bool = Field(False, alias="tie_word_embeddings")
    rope_theta: float = Field(1e4, gt=1)
    # If RoPE's scaling has no length of its own, this carries the model's through to an export.
    rope_original_length: PositiveInt = Field(2048, alias="max_position_embeddings")


class _Options(BaseModel):
    """The keys that only some classes read."""

    attention_bias: bool = False
    mlp_bias: bool = False
    use_sliding_window: bool = False
    sliding_window: int | None = None
    max_window_layers: int = 28
    layer_types: list[str] | None = None
    architectures: list[str] = []
    auto_map: dict[str, Any] = {}


class _Scaling(BaseModel):
    rope_scaling_factor: _Factor = Field(alias="factor")


class _Llama3Scaling(_Scaling):
    rope_low_freq_factor: PositiveFloat = Field(alias="low_freq_factor")
    rope_high_freq_factor: PositiveFloat = Field(alias="high_freq_factor")
    rope_original_length: PositiveInt = Field(alias="original_max_position_embeddings")


class _YarnScaling(_Scaling):
    rope_original_length: PositiveInt = Field(alias="original_max_position_embeddings")
    rope_beta_fast: PositiveFloat = Field(32.0, alias="beta_fast")
    rope_beta_slow: PositiveFloat = Field(1.0, alias="beta_slow")
    rope_truncate: bool = Field(True, alias="truncate")
    rope_attention_factor: PositiveFloat | None = Field(None, alias="attention_factor")


class _YarnExtras(BaseModel):
    """The keys from which YaRN's factors follow, if they are not given."""

    original_max_position_embeddings: PositiveInt
    mscale: float = Field(0, ge=0)
    mscale_all_dim: float = Field(0, ge=0)


_SCALINGS: dict[str, type[_Scaling]] = {"linear": _Scaling, "dynamic": _Scaling}
_SCALINGS |= {"llama3": _Llama3Scaling, "yarn": _YarnScaling}


class Generation(BaseModel):
    """The keys of generation_config.json that sampling follows."""

    eos_token_id: _Id | list[_Id] = []
    repetition_penalty: float = Field(1.0, gt=0, allow_inf_nan=False)

    @property
    def stop_ids(self) -> list[int]:
        return self.eos_token_id if isinstance(self.eos_token_id, list) else [self.eos_token_id]


def shape_from_json(table: Table, where: str) -> Shape:
    """Return the shape that a config.json describes. `where` names the file in messages."""
    kind = str(table.get("model_type"))
    if kind not in CLASSES:
        raise ConfigError(
            f'{where} has model_type = "{kind}", which is not implemented. Use a '
            f"{either(CLASSES.values())}."
        )
    table = _flattened(_DEFAULTS[kind] | table, where)
    refused = [
        key for key, known in _IMPLEMENTED.items() if key in table and table[key] not in known
    ]
    try:
        options = _Options.model_validate(table)
        if _is_another_class(options, kind):
            refused.append("architectures")
        if refused:
            named = ", ".join(f"{key} = {json.dumps(table[key])}" for key in refused)
            raise ConfigError(
                f"{where} has {named}, which is not implemented. Use a model without it."
            )
        keys = _Sizes.model_validate(table).model_dump()
        _check_limits(keys, where)
        keys |= _scaling_keys(table, keys["rope_original_length"])
        if kind == MIXTURE:
            keys |= mixture_keys(table, keys["n_layers"], where)
            # This class has its sliding window in every layer or in none.
            options.layer_types, options.max_window_layers = None, 0
    except ValidationError as error:
        raise _invalid(error, where) from None
    keys["n_kv_heads"] = keys["n_kv_heads"] or keys["n_heads"]
    keys["head_dim"] = keys["head_dim"] or keys["dim"] // keys["n_heads"]
    if keys["n_heads"] % keys["n_kv_heads"]:
        raise ConfigError(
            f"{where} has num_key_value_heads = {keys['n_kv_heads']}, which must divide the heads."
        )
    if keys["head_dim"] % 2 or not keys["head_dim"]:
        raise ConfigError(f"{where} has head_dim = {keys['head_dim']}, and RoPE rotates pairs.")
    if kind != "llama":
        keys |= _window_keys(options, keys["n_layers"], where)
    return Shape(
        **keys,
        qk_norm=kind in ("qwen3", MIXTURE),
        qkv_bias=kind == "qwen2" or options.attention_bias,
        out_bias=kind != "qwen2" and options.attention_bias,
        ffn_bias=kind == "llama" and options.mlp_bias,
    )


def generation_from_json(table: Table, where: str) -> Generation:
    try:
        return Generation.model_validate({k: v for k, v in table.items() if v is not None})
    except ValidationError as error:
        raise _invalid(error, where) from None


def _invalid(error: ValidationError, where: str) -> ConfigError:
    faults = "; ".join(f"{each['loc'][0]}: {each['msg'].lower()}" for each in error.errors())
    return ConfigError(f"{where} is not valid ({faults}). Correct it, or download it again.")


def _check_limits(keys: Table, where: str) -> None:
    for key, field in _Sizes.model_fields.items():
        if (keys[key] or 0) > (most := LIMITS.get(f"model.{key}", math.inf)):
            raise ConfigError(
                f"{where} has {field.alias or key} = {keys[key]}. The limit is {most:,}."
            )


def _flattened(table: Table, where: str) -> Table:
    """Merge in transformers 4's rope_scaling or 5's rope_parameters, and leave out the nulls."""
    rope = table.get("rope_scaling") or table.get("rope_parameters") or {}
    if isinstance(rope, dict) and "full_attention" in rope:
        if any(each != rope["full_attention"] for each in rope.values()):
            raise ConfigError(
                f"{where} has rope_parameters that differ between layers, which is not "
                "implemented. Use a model without them."
            )
        rope = rope["full_attention"]
    if not isinstance(rope, dict):
        raise ConfigError(
            f"{where} has a rope_scaling or rope_parameters that is not a table. Correct it."
        )
    merged = table | {"rope_type": rope.get("type")} | rope
    if length := table.get("original_max_position_embeddings"):  # this one outranks the table's
        merged["original_max_position_embeddings"] = length
    return {key: value for key, value in merged.items() if value is not None}


def _is_another_class(options: _Options, kind: str) -> bool:
    """Tell whether the model has another task's head, or is a class from its own code.

    Other names are harmless: trainers save "FSDPLlamaForCausalLM" or "LLaMAForCausalLM".
    """
    others = [each for each in options.architectures if each != CLASSES[kind]]
    has_code = "AutoModelForCausalLM" in options.auto_map
    return any(has_code or re.search("For(?!CausalLM)[A-Z]", each) for each in others)


def _scaling_keys(table: Table, length: int) -> Table:
    kind = table.get("rope_type", "default")
    if kind == "default":
        return {}
    table = {"original_max_position_embeddings": length} | table
    if kind != "yarn":
        return _SCALINGS[kind].model_validate(table).model_dump() | {"rope_type": kind}
    extras = _YarnExtras.model_validate(table)
    table = {"factor": length / extras.original_max_position_embeddings} | table
    keys = _YarnScaling.model_validate(table).model_dump() | {"rope_type": kind}
    if keys["rope_attention_factor"] is None:
        both = extras.mscale and extras.mscale_all_dim
        above, below = (
            yarn_attention_factor(keys["rope_scaling_factor"], weight)
            for weight in ((extras.mscale, extras.mscale_all_dim) if both else (1, 0))
        )
        keys["rope_attention_factor"] = above / below
    return keys


def _window_keys(options: _Options, n_layers: int, where: str) -> Table:
    window = options.sliding_window if options.use_sliding_window else None
    kinds = options.layer_types or _layer_types(
        n_layers, range(options.max_window_layers, n_layers) if window is not None else ()
    )
    layers = tuple(index for index, kind in enumerate(kinds) if kind == "sliding_attention")
    if kinds != _layer_types(n_layers, layers) or (layers and (window or 0) < 1):
        raise ConfigError(
            f"{where} has layer_types = {json.dumps(kinds)}. It needs full_attention or "
            f"sliding_attention for each of the {n_layers} layers, and for the latter "
            "use_sliding_window = true and a sliding_window of at least 1. Correct it."
        )
    return {"sliding_window": window, "windowed_layers": layers} if layers else {}


def _layer_types(n_layers: int, windowed: range | tuple[int, ...]) -> list[str]:
    return ["sliding_attention" if n in windowed else "full_attention" for n in range(n_layers)]


def model_type(shape: Shape) -> str:
    """Return the nearest of the classes. It may lack some of the shape's options."""
    if shape.n_experts:
        return MIXTURE
    if shape.qk_norm:
        return "qwen3"
    return "qwen2" if shape.qkv_bias and not shape.out_bias else "llama"


def shape_to_json(shape: Shape) -> Table:
    """Return a config.json in the keys of transformers 4, which 5 and inference servers read."""

    def aliased(keys: type[BaseModel]) -> Table:
        fields = keys.model_fields.items()
        return {field.alias or name: getattr(shape, name) for name, field in fields}

    kind, rope, length = model_type(shape), shape.rope_type, shape.rope_original_length
    table: Table = {"architectures": [CLASSES[kind]], "model_type": kind, "hidden_act": "silu"}
    table |= aliased(_Sizes) | {"rope_scaling": None}
    if shape.rope_scaling_factor != 1 or rope != "llama3":
        table["rope_scaling"] = {"rope_type": rope, **aliased(_SCALINGS[rope])}
        # Llama 3.1 and 3.2 state 16 times their original length.
        stretch = {"llama3": 16, "yarn": shape.rope_scaling_factor}.get(rope, 1)
        table["max_position_embeddings"] = round(length * stretch)
    if kind != "qwen2":
        table["attention_bias"] = shape.out_bias
    if kind == "llama":
        table["mlp_bias"] = shape.ffn_bias
    else:
        table["use_sliding_window"] = bool(shape.windowed_layers)
        table["sliding_window"] = shape.sliding_window
    if kind == MIXTURE:
        table |= mixture_table(shape)
    elif kind != "llama":
        table["max_window_layers"] = min(shape.windowed_layers, default=shape.n_layers)
        table["layer_types"] = _layer_types(shape.n_layers, shape.windowed_layers)
    return table


def context_length(table: Table) -> int:
    key = "max_position_embeddings"
    return int(table.get(key) or _DEFAULTS[table["model_type"]][key])


def unsupported_fields(shape: Shape) -> list[str]:
    """Return the shape's fields whose values its nearest class cannot have. All have our RoPE."""
    read = vars(shape_from_json(shape_to_json(shape), "config.json"))
    different = (name for name, value in vars(shape).items() if read[name] != value)
    return [name for name in different if not name.startswith("rope_")]
