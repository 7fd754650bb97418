"""Translates the keys of config.json that describe a Qwen3 mixture of experts.

router_aux_loss_coef is not among them. It weighs one loss that transformers pools over all layers
and over the batch, so it is no value for model.balance_loss. An export passes it on unchanged.
"""

from typing import Any

from pydantic import AliasChoices, BaseModel, Field, NonNegativeInt, PositiveInt

from titanlite.config import Shape
from titanlite.config.limits import LIMITS
from titanlite.errors import ConfigError

MIXTURE = "qwen3_moe"  # the model_type
_COUNTS = ("num_experts", "num_local_experts")  # as transformers 4 and 5 name it


class _Keys(BaseModel):
    """The keys, with what transformers takes for one that the file leaves out."""

    num_experts: NonNegativeInt = Field(
        128, validation_alias=AliasChoices(*_COUNTS), le=LIMITS["model.n_experts"]
    )
    num_experts_per_tok: PositiveInt = 8
    moe_intermediate_size: PositiveInt = Field(768, le=LIMITS["model.expert_dim"])
    norm_topk_prob: bool = False
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: list[int] = []


def mixture_keys(table: dict[str, Any], n_layers: int, where: str) -> dict[str, Any]:
    """Return the fields of a Shape that describe the experts. It may raise a ValidationError."""
    keys = _Keys.model_validate(table)
    old, new = (table.get(each) for each in _COUNTS)
    if None not in (old, new) and old != new:
        raise ConfigError(
            f"{where} has num_experts = {old} and num_local_experts = {new}, which are two names "
            "for one number. Remove the wrong one."
        )
    listed, step = set(keys.mlp_only_layers), keys.decoder_sparse_step
    dense = tuple(each for each in range(n_layers) if each in listed or (each + 1) % step)
    if not keys.num_experts or len(dense) == n_layers:
        return {}  # no layer has experts, so this is a plain Qwen3
    if keys.num_experts_per_tok > keys.num_experts:
        raise ConfigError(
            f"{where} has num_experts_per_tok = {keys.num_experts_per_tok}, and only "
            f"{keys.num_experts} experts. Correct it."
        )
    return {
        "n_experts": keys.num_experts,
        "experts_per_token": keys.num_experts_per_tok,
        "expert_dim": keys.moe_intermediate_size,
        "renormalize_top_k": keys.norm_topk_prob,
        "dense_layers": dense,
    }


def mixture_table(shape: Shape) -> dict[str, Any]:
    """Undo `mixture_keys`, in the keys of transformers 4."""
    return {
        "num_experts": shape.n_experts,
        "num_experts_per_tok": shape.experts_per_token,
        "moe_intermediate_size": shape.expert_dim,
        "norm_topk_prob": shape.renormalize_top_k,
        "decoder_sparse_step": 1,
        "mlp_only_layers": list(shape.dense_layers),
    }
