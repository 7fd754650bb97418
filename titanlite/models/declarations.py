"""Collects what a model's layers declare about their parameters into an `Inventory`."""

from dataclasses import replace

from torch import nn

from titanlite.config import Shape
from titanlite.config.model import Model
from titanlite.config.roles import (
    BALANCE_LOSS,
    Inventory,
    Role,
    bias_role,
    describe_weight,
    linear_roles,
    stock_inventory,
)
from titanlite.errors import ConfigError
from titanlite.models.create import create_model
from titanlite.models.decoder import Decoder
from titanlite.models.faults import (
    expert_parallel_obstacle,
    refuse_untrainable,
    tensor_parallel_obstacle,
)
from titanlite.models.layers import Linear

# These are the keys of a row of metrics.jsonl, where extra losses are logged too.
_TAKEN = ("step", "loss", "z_loss", "grad_norm", "lr", "tokens_seen", "tps", "tflops", "mfu")
_TAKEN_BY_EXPERTS = (BALANCE_LOSS, "expert_load", "idle_experts")


def model_inventory(settings: Model, shape: Shape) -> Inventory:
    """Return the declarations of the whole model that a config names."""
    return (
        read_inventory(create_model(settings, shape)) if settings.custom else stock_inventory(shape)
    )


def read_inventory(model: Decoder) -> Inventory:
    refuse_untrainable(model)
    roles, weights = declared_roles(model), {}
    for name, parameter in model.named_parameters():
        path, _, key = name.rpartition(".")
        layer, role = model.get_submodule(path), roles.get(name)
        linear = isinstance(layer, nn.Linear)
        if role is None and linear and key in ("weight", "bias"):
            role = roles.get(f"{path}.weight") or _namesake_role(path, layer, model.shape)
            role = bias_role(role) if key == "bias" else role
        role = role or Role(start="zeros" if key == "bias" else None)
        if role.float8 and type(layer).forward not in (Linear.forward, nn.Linear.forward):
            role = replace(role, float8=False)  # torchao's layer would replace its forward
        weights[name] = describe_weight(
            name,
            tuple(parameter.shape),
            role,
            linear=linear and key == "weight",
            trainable=parameter.requires_grad,
        )
    obstacles = tensor_parallel_obstacle(model, weights), expert_parallel_obstacle(model, weights)
    return Inventory(weights, frozenset(model.windows), _extra_losses(model), *obstacles)


def declared_roles(model: Decoder) -> dict[str, Role]:
    """Gather every module's `roles`. A module's declaration overrules its submodules'."""
    roles: dict[str, Role] = {}
    for path, module in model.named_modules():
        declared = getattr(module, "roles", None)
        own = dict(module.named_parameters(remove_duplicate=False))
        for key, role in declared.items() if isinstance(declared, dict) else ():
            name = f"{path}.{key}".lstrip(".")
            if key == "weight" and key not in own:
                continue  # a stock layer's role, whose weight a parametrization has replaced
            if key not in own or not isinstance(role, Role):
                raise ConfigError(
                    f'{type(module).__name__}.roles has "{key}". It must map the names of the '
                    f"module's parameters ({', '.join(own)}) to Role objects."
                )
            roles.setdefault(name, role)
    return roles


def _namesake_role(path: str, layer: nn.Module, shape: Shape) -> Role:
    """An undeclared linear layer with a stock layer's name stands in for it, and takes its role."""
    for kind, role in linear_roles(shape).items():
        if path.endswith(kind[kind.index(".") :]):
            stock_size = layer.weight.shape == shape.linears[kind]
            matrices = role.matrices if stock_size else ()
            return replace(role, matrices=matrices, float8=path.endswith(kind))
    return Role()


def _extra_losses(model: Decoder) -> tuple[str, ...]:
    names: set[str] = set()
    sparse = model.shape.n_experts > 0
    for block in model.layers.values():
        declared = getattr(block, "extra_losses", ())  # a converter may have wrapped it
        names.update([declared] if isinstance(declared, str) else declared)
    if taken := sorted(names.intersection(_TAKEN + _TAKEN_BY_EXPERTS * sparse)):
        raise ConfigError(
            f'model.block has the extra loss "{taken[0]}", a metric\'s name. Rename it.'
        )
    return tuple(sorted(names | {BALANCE_LOSS} if sparse else names))
