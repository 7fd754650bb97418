"""Knows which of transformers' tensors make each of our parameters.

A layer's experts are stored in one of two forms. The usual one has a key for each matrix of each
expert. transformers 5 can also store them fused, in the two tensors that titanlite has too.
"""

from torch import Tensor

from titanlite.config import Shape
from titanlite.models.fusion import split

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
    "feed_forward.router": ["mlp.gate"],
}
# The matrices of one expert, in the order in which our parameter stacks their rows.
_EXPERTS = {
    "feed_forward.experts.gate_up": ["gate_proj", "up_proj"],
    "feed_forward.experts.down": ["down_proj"],
}


def their_names(name: str, shape: Shape) -> list[str]:
    """Return the tensors that make one of our parameters. A user's own parameter has none."""
    prefix, inner = _layer_and_rest(name)
    if inner in _EXPERTS:
        return [
            f"{prefix}mlp.experts.{expert}.{matrix}.weight"
            for expert in range(shape.n_experts)
            for matrix in _EXPERTS[inner]
        ]
    module, _, kind = inner.rpartition(".")
    return [f"{prefix}{each}.{kind}" for each in _MODULES.get(module, [])]


def fused_name(name: str) -> str | None:
    """Return the one tensor that holds a parameter of the experts in the fused form."""
    prefix, inner = _layer_and_rest(name)
    return f"{prefix}mlp.experts.{inner.rpartition('.')[2]}_proj" if inner in _EXPERTS else None


def their_pieces(name: str, tensor: Tensor, shape: Shape) -> list[Tensor]:
    """Cut one of our parameters into the tensors that `their_names` names."""
    if matrices := _EXPERTS.get(_layer_and_rest(name)[1]):
        return list(tensor.unflatten(1, (len(matrices), -1)).flatten(0, 1))
    return split(name, tensor, shape)


def _layer_and_rest(name: str) -> tuple[str, str]:
    """Return transformers' prefix for a parameter's layer, and our name within that layer."""
    if not name.startswith("layers."):
        return "", name
    _, index, rest = name.split(".", 2)
    return f"model.layers.{index}.", rest
