"""Runs any torch.optim.Optimizer on this rank's shards, as an update rule."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from titanlite.errors import ConfigError, RunError
from titanlite.optim.factory import Factory
from titanlite.optim.rule import Step, Trainable
from titanlite.shims.tensors import local, sharded_like

_NUMBERS = {bool: torch.bool, int: torch.int64, float: torch.float64}


class External:
    """Keeps the optimizer's state where a checkpoint can save and load it.

    An optimizer makes its state in its first step, and a resume has to load that state before.
    So a step on zeros shows what the state looks like. A resumed run then starts from what was
    loaded into that, and a fresh run throws it away.
    """

    def __init__(self, trainables: list[Trainable], factory: Factory) -> None:
        self.trainables, self.factory = trainables, factory
        self.optimizer: Any = None  # made at the first update, when the weights have their values
        self._stored: dict[str, Tensor] = {}
        self._places: dict[str, _Place] = {}
        for index, each in enumerate(trainables):
            self._discover(index, each)

    def _discover(self, index: int, each: Trainable) -> None:
        weight = torch.zeros_like(each.weight)
        weight.grad = torch.ones_like(weight)
        sketch = self.factory([(weight, each.declared.weight_decay)])
        (group,) = sketch.param_groups
        settings = dict(group)
        for _ in range(3):
            self.factory.step(sketch, ConfigError)
        # Some optimizers keep counters in their groups too.
        changed = {k: v for k, v in group.items() if k != "lr" and v is not settings.get(k)}
        if set(sketch.state) - {weight}:
            raise ConfigError(
                f"{self.factory.name} has state of no parameter, which cannot be saved."
            )
        for in_group, table in ((False, sketch.state[weight]), (True, changed)):
            for key, value in table.items():
                name = f"{each.name}.{'group.' * in_group}{key}"
                self._places[name] = _Place(index, in_group, key, type(value))
                self._stored[name] = self._storable(value, name, each)

    def _storable(self, value: Any, name: str, each: Trainable) -> Tensor:
        if type(value) in _NUMBERS:
            return torch.tensor(value, dtype=_NUMBERS[type(value)])
        if isinstance(value, Tensor) and value.shape == each.weight.shape:
            return sharded_like(value.detach(), each.parameter)
        whole = each.weight.shape == each.parameter.shape
        if isinstance(value, Tensor) and (whole or value.ndim == 0):
            return value
        raise ConfigError(
            f"{self.factory.name} keeps {name} as a {type(value).__name__} that cannot be saved. "
            "Its state must be numbers, or tensors of a parameter's size."
        )

    def _table(self, place: "_Place") -> dict[str, Any]:
        group = self.optimizer.param_groups[place.number]
        return group if place.in_group else self.optimizer.state[group["params"][0]]

    def state(self) -> dict[str, Tensor]:
        if self.optimizer is None:
            return self._stored
        found = {
            f"{each.name}.{key}"
            for each, group in zip(self.trainables, self.optimizer.param_groups, strict=True)
            for key in self.optimizer.state[group["params"][0]]
        }
        if late := sorted(found - self._places.keys()):
            raise RunError(
                f"{self.factory.name} made {late[0]} after its first step. It cannot be saved."
            )
        return {
            name: self._storable(self._table(place)[place.key], name, self.trainables[place.number])
            for name, place in self._places.items()
        }

    def update(self, step: Step) -> None:
        if not self.trainables or step.skip:  # only the host can skip here, so this waits
            return
        if self.optimizer is None:
            self._start(resumed=bool(step.number > 1))
        for each, group in zip(self.trainables, self.optimizer.param_groups, strict=True):
            group["lr"] = step.lr * each.declared.lr_scale
            group["params"][0].grad = each.gradient.float().div_(step.divisor)
        self.factory.step(self.optimizer, RunError)
        self.optimizer.zero_grad()
        for each in self.trainables:
            if each.copy:
                each.copy.outdate()

    def _start(self, *, resumed: bool) -> None:
        stored, self._stored = self._stored, {}
        pairs = [(each.weight, each.declared.weight_decay) for each in self.trainables]
        self.optimizer = self.factory(pairs)
        for name, place in self._places.items() if resumed else ():
            value = local(stored[name])
            self._table(place)[place.key] = value.item() if place.kind in _NUMBERS else value


class _Place(NamedTuple):
    """Where the optimizer keeps one piece of its state."""

    number: int  # of the parameter
    in_group: bool
    key: str
    kind: type
