"""Applies `[[optimizer.groups]]` to a model's parameters: their rates, decay and freezing."""

import functools
from dataclasses import replace
from fnmatch import fnmatchcase

from titanlite.config.roles import Inventory
from titanlite.config.training import Group
from titanlite.errors import ConfigError, did_you_mean


@functools.lru_cache(maxsize=16)  # the planner's search asks thousands of times
def apply_groups(inventory: Inventory, groups: tuple[Group, ...], decay: float) -> Inventory:
    """Give each parameter the settings of the first group that matches it."""
    weights, used = {}, set()
    for name, weight in inventory.weights.items():
        first = next((i for i, each in enumerate(groups) if fnmatchcase(name, each.match)), None)
        group = Group(match="*") if first is None else groups[first]
        used.add(first)
        default = decay if weight.role.decay else 0.0
        weights[name] = replace(
            weight,
            trainable=weight.trainable and not group.frozen,
            lr_scale=group.lr_scale,
            weight_decay=default if group.weight_decay is None else group.weight_decay,
        )
    idle = [_why_idle(each, list(weights)) for i, each in enumerate(groups) if i not in used]
    if idle:
        raise ConfigError(*idle)
    if not any(each.trainable for each in weights.values()):
        raise ConfigError("Every parameter is frozen. Leave one out of optimizer.groups.")
    return replace(inventory, weights=weights)


def _why_idle(group: Group, names: list[str]) -> str:
    start = f'optimizer.groups has match = "{group.match}", which'
    if any(fnmatchcase(name, group.match) for name in names):
        return f"{start} matches only parameters that earlier groups took. Move it before them."
    if fnmatchcase("head.weight", group.match):
        return f"{start} matches no parameter: a tied head is named embedding.weight."
    example = next(name for name in names if name.startswith("layers."))
    return (
        f"{start} matches no parameter.{did_you_mean(group.match, names)} A pattern must cover a "
        f"whole name, such as {example}; * stands for any text."
    )
