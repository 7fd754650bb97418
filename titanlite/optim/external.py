"""Runs any torch.optim.Optimizer, named as module:Class, on this rank's shards.

That is right for an optimizer that treats each element by itself. A trial at start-up finds out
whether it does, and a layout that would split what it needs whole is refused.
"""

import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor

from titanlite.config.training import Optimizer as Settings
from titanlite.errors import ConfigError, RunError
from titanlite.log import logger
from titanlite.models.create import import_named
from titanlite.optim.rule import Step, Trainable
from titanlite.shims.tensors import local, sharded_like

_NUMBERS = {bool: torch.bool, int: torch.int64, float: torch.float64}


class Factory:
    """Makes the user's optimizer from the config, or says what the class cannot take."""

    def __init__(self, settings: Settings, decays: bool) -> None:
        self.name, self.kind = settings.name, import_named("optimizer.name", settings.name)
        if not (isinstance(self.kind, type) and issubclass(self.kind, torch.optim.Optimizer)):
            raise ConfigError(f'optimizer.name = "{self.name}" is not a torch.optim.Optimizer.')
        accepted = inspect.signature(self.kind).parameters
        open_ended = any(each.kind == each.VAR_KEYWORD for each in accepted.values())
        usual, betas = Settings(), (settings.beta1, settings.beta2)
        # AdamW's keys are passed on once they are changed. Otherwise the class's defaults hold.
        wanted: dict[str, tuple[str, Any]] = {}
        if betas != (usual.beta1, usual.beta2):
            wanted["betas"] = "optimizer.beta1 and beta2", betas
        if settings.eps != usual.eps:
            wanted["eps"] = "optimizer.eps", settings.eps
        for key, (source, _) in wanted.items():
            if key in settings.options or not (key in accepted or open_ended):
                raise ConfigError(f"{self.name} cannot use {source}. Use optimizer.options alone.")
        self.arguments = {key: value for key, (_, value) in wanted.items()} | {
            key: tuple(value) if isinstance(value, list) else value
            for key, value in settings.options.items()
        }
        defaults = self([(torch.ones(2, 2), 0)]).defaults
        if decays and "weight_decay" not in defaults:
            raise ConfigError(f"{self.name} has no weight decay. Set optimizer.weight_decay = 0.")
        shown = [f"{k} = {v}" for k, v in defaults.items() if v and k not in ("lr", "weight_decay")]
        logger.info("Optimizer: %s, with %s.", self.name, ", ".join(shown) or "no options")

    def __call__(self, weights: list[tuple[Tensor, float]]) -> torch.optim.Optimizer:
        """Make it for (weight, decay) pairs, with a group for each. The caller sets the rates."""
        groups = [{"params": [weight], "weight_decay": decay} for weight, decay in weights]
        try:
            return self.kind(groups, lr=1e-2, **self.arguments)
        except (TypeError, ValueError, RuntimeError) as error:
            raise ConfigError(
                f"{self.name} refuses this model or optimizer.options: {error}"
            ) from None

    def trial(self, pieces: list[Any], *, apart: bool) -> Tensor:
        """Return a matrix after three steps on its pieces, in one optimizer or each in its own."""
        generator = torch.Generator().manual_seed(0)
        start, *gradients = torch.randn(4, 8, 8, generator=generator) * torch.arange(1.0, 9.0)
        weights = [start[each].clone() for each in pieces]
        pairs = [(each, 0.0) for each in weights]
        optimizers = [self([each]) for each in pairs] if apart else [self(pairs)]
        for gradient in gradients:
            for weight, each in zip(weights, pieces, strict=True):
                weight.grad = gradient[each].clone()
            for optimizer in optimizers:
                self.step(optimizer, ConfigError)
        for weight, each in zip(weights, pieces, strict=True):
            start[each] -= weight
        return start

    def step(self, optimizer: torch.optim.Optimizer, failure: type[Exception]) -> None:
        try:
            optimizer.step()
        except (TypeError, ValueError, RuntimeError) as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            raise failure(f"{self.name} cannot take a step: {error}") from error

    def refuse_if_wrong(self, *, splits_weights: bool, splits_layers: bool) -> None:
        halves = (slice(0, 4), slice(4, 8))
        quarters = [(rows, columns) for rows in halves for columns in halves]
        together = self.trial([(slice(8), slice(8))] if splits_weights else quarters, apart=False)
        apart = self.trial(quarters, apart=True)
        if (splits_weights or splits_layers) and (apart - together).norm() > 1e-4 * together.norm():
            what = "a whole matrix" if splits_weights else "all the layers"
            raise ConfigError(
                f"{self.name} needs {what} on one rank: on pieces it gives another update. Use one "
                "process, or parallelism.data_parallel_replicate_degree alone."
            )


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
            return sharded_like(value, each.parameter)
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
