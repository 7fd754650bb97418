"""Makes the optimizer that a config names as module:Class, and tries it out before training.

titanlite runs it on each rank's shards, and saves only its state and its groups. Small trials show
whether that gives the updates that it would give on whole matrices, in an unbroken run.
"""

import copy
import inspect
from typing import Any

import torch
from torch import Tensor

from titanlite.config.training import Optimizer as Settings
from titanlite.errors import ConfigError
from titanlite.log import logger
from titanlite.models.create import import_named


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
        groups = [
            {"params": [weight.requires_grad_()], "weight_decay": decay}
            for weight, decay in weights
        ]
        try:
            return self.kind(groups, lr=1e-2, **self.arguments)
        except (TypeError, ValueError, RuntimeError) as error:
            raise ConfigError(
                f"{self.name} refuses this model or optimizer.options: {error}"
            ) from None

    @torch.no_grad()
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

    @torch.no_grad()
    def step(self, optimizer: torch.optim.Optimizer, failure: type[Exception]) -> None:
        memories = [(p, p.data) for group in optimizer.param_groups for p in group["params"]]
        try:
            optimizer.step()
        except (TypeError, ValueError, RuntimeError) as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            raise failure(f"{self.name} cannot take a step: {error}") from error
        for weight, memory in memories:
            if weight.data_ptr() != memory.data_ptr():  # as after `p.data = p.data - ...`
                weight.data = memory.copy_(weight)

    def refuse_if_wrong(self, *, splits_weights: bool, splits_layers: bool) -> None:
        halves = (slice(0, 4), slice(4, 8))
        quarters = [(rows, columns) for rows in halves for columns in halves]
        together = self.trial([(slice(8), slice(8))] if splits_weights else quarters, apart=False)
        apart = self.trial(quarters, apart=True)
        if not together.any():
            raise ConfigError(f"{self.name} changed no weight in a trial of three steps.")
        if (splits_weights or splits_layers) and (apart - together).norm() > 1e-4 * together.norm():
            what = "a whole matrix" if splits_weights else "all the layers"
            raise ConfigError(
                f"{self.name} needs {what} on one rank: on pieces it gives another update. Use one "
                "process, or parallelism.data_parallel_replicate_degree alone."
            )

    @torch.no_grad()
    def refuse_if_unresumable(self) -> None:
        """Hand the state of three steps to a new optimizer, and see whether the two stay equal."""
        start, *gradients = torch.randn(13, 8, 8, generator=torch.Generator().manual_seed(0))
        weights, optimizers = [start], [self([(start, 0)])]
        for number, gradient in enumerate(gradients):
            if number == 3:
                weights.append(start.detach().clone())
                optimizers.append(resumed := self([(weights[1], 0)]))
                resumed.state[weights[1]] = copy.deepcopy(optimizers[0].state[start])
                group = {k: v for k, v in optimizers[0].param_groups[0].items() if k != "params"}
                resumed.param_groups[0].update(copy.deepcopy(group))
            for weight, optimizer in zip(weights, optimizers, strict=True):
                weight.grad = gradient.clone()
                with torch.random.fork_rng(devices=[]):  # both draw the same random numbers
                    self.step(optimizer, ConfigError)
        if not torch.allclose(*weights):
            raise ConfigError(
                f"{self.name} would not resume to the same run: it keeps something outside its "
                "state and its param_groups. Move that into its state, "
                "or turn checkpoint.enable off."
            )
