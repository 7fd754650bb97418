"""Finds what a user's block or converter has done that training would get wrong without a sign."""

from collections import defaultdict
from collections.abc import Collection

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from titanlite.config.roles import SPLIT_DIMS, Weight
from titanlite.errors import ConfigError
from titanlite.models.decoder import Decoder
from titanlite.models.experts import Experts
from titanlite.models.head import Head
from titanlite.models.layers import is_plain_embedding
from titanlite.models.mixture import Mixture

_TORCHS_ATTRIBUTES = vars(nn.Module()).keys()


def refuse_untrainable(model: Decoder) -> None:
    """Raise a ConfigError that names the first thing that no layout could train rightly."""
    names: dict[nn.Parameter, list[str]] = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names[parameter].append(name)
    for parameter, own_names in names.items():
        if parameter.dtype != torch.float32:
            raise ConfigError(
                f"{own_names[0]} is a parameter of {parameter.dtype}. Make it float32: "
                "training.mixed_precision_param sets the precision of compute."
            )
        _refuse_sharing(model, own_names)
    for path, module in model.named_modules():
        _refuse_hidden_tensors(path, module, names)
        if isinstance(module, Mixture):
            _refuse_other_routing(path, module, model)
    for index, block in model.layers.items():
        if "forward" in vars(block):  # checkpointing and compile would replace it
            raise ConfigError(
                f"layers.{index}.forward has been assigned. Define it in a subclass of Block, or "
                "register a forward hook."
            )
    tables = [getattr(each, "weight", None) for each in (model.embedding, model.head)]
    if model.shape.tie_embeddings and tables[0] is not tables[1]:
        raise ConfigError(
            "model.tie_embeddings is on, but model.converters gives the embedding and the head "
            "different weights. Turn it off, or have the converter call model.tie()."
        )


def _refuse_sharing(model: Decoder, names: list[str]) -> None:
    paths = {name.rpartition(".")[0] for name in names}
    if model.shape.tie_embeddings and paths == {"embedding", "head"}:
        return
    # Giving the model its memory separates what two layers share, and FSDP what two blocks do.
    layers = {model.get_submodule(each) for each in paths}
    blocks = {tuple(name.split(".")[:2]) for name in names}
    if max(len(layers), len(blocks)) > 1:
        raise ConfigError(
            f"{names[0]} and {names[1]} are one parameter, which would be trained as two. Share a "
            "whole layer within a block, or set model.tie_embeddings."
        )


def _refuse_other_routing(path: str, mixture: Mixture, model: Decoder) -> None:
    """Balancing, sharding and the count of active parameters all read the model's own keys."""
    for key, own in (("n_experts", mixture.n_experts), ("experts_per_token", mixture.per_token)):
        if own != getattr(model.shape, key):
            raise ConfigError(
                f"{path} is a Mixture with {key} = {own}, and model.{key} is "
                f"{getattr(model.shape, key)}. Set that key, and build it from the model's shape."
            )


def _refuse_hidden_tensors(path: str, module: nn.Module, known: Collection[Tensor]) -> None:
    """What torch does not see as a parameter would stay on the meta device, with no values."""
    for key in vars(module).keys() - _TORCHS_ATTRIBUTES:
        if hasattr(module, f"{key}_v") or hasattr(module, f"{key}_orig"):
            continue  # torch's weight_norm and its kin compute it before each forward
        value = vars(module)[key]
        for item in tree_leaves(value):
            tensors = list(item.parameters()) if isinstance(item, nn.Module) else [item]
            if any(isinstance(x, Tensor) and x.is_meta and x not in known for x in tensors):
                raise ConfigError(
                    f"{path}.{key} is a plain {type(value).__name__}, so it would be neither "
                    "initialized, trained nor saved. Use nn.Parameter, nn.ParameterList or "
                    "nn.ModuleList, or compute a constant in forward."
                )


def tensor_parallel_obstacle(model: Decoder, weights: dict[str, Weight]) -> str | None:
    """Name what tensor parallelism would replace or split wrongly, if there is any such thing."""
    if not is_plain_embedding(model.embedding):
        return "an embedding with a forward or options of its own; use a forward hook"
    if getattr(getattr(model.head, "forward", None), "__func__", None) is not Head.forward:
        return "a head with a forward of its own"
    for name, weight in weights.items():
        if weight.linear and weight.role.split in SPLIT_DIMS:
            path = name.removesuffix(".weight")
            own = dict(model.get_submodule(path).named_parameters())
            if extra := sorted(own.keys() - {"weight", "bias"}):
                return f"{path}.{extra[0]} inside a split linear layer; put it beside that layer"
    return None


def expert_parallel_obstacle(model: Decoder, weights: dict[str, Weight]) -> str | None:
    """Name a parameter that would meet the wrong rows if each rank ran only some experts."""
    count = model.shape.n_experts
    layers = tuple(f"{path}." for path, each in model.named_modules() if isinstance(each, Experts))
    for name, weight in weights.items():
        stacked, inside = weight.size[:1] == (count,), name.startswith(layers)
        if weight.role.experts and not (stacked and inside):
            return (
                f"{name}, whose Role has experts = True. It must belong to an Experts layer, and "
                f"have model.n_experts = {count} as its first size"
            )
        if stacked and inside and not weight.role.experts:
            return f"{name}, which has a row for each expert. Give it a Role with experts = True"
    return None
