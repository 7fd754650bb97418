"""Takes an optimizer step: one all-reduce of losses, tokens and norm, and then the updates."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from titanlite.config.training import Training
from titanlite.log import logger
from titanlite.optim.guard import Guard
from titanlite.optim.rule import Rule, Step, Trainable
from titanlite.parallel.policy import Policy
from titanlite.parallel.world import World
from titanlite.shims.tensors import norms, zero_gradient

WATCHED_STEPS = 3  # a layer that starts at zero keeps the gradient from others for a step or two


class StepResult(NamedTuple):
    """A step's figures. They are still on the device, and reading one waits for it."""

    loss: Tensor
    grad_norm: Tensor  # before clipping
    local_loss: Tensor
    extras: Mapping[str, Tensor] = {}  # the extra losses, as means over the tokens
    expert_loads: Tensor | None = None  # [layers, experts]: how many of this rank's tokens each got


class Optimizer:
    def __init__(
        self,
        trainables: list[Trainable],
        rules: list[Rule],
        settings: Training,
        policy: Policy,
        world: World,
    ) -> None:
        self.trainables, self.rules, self.world = trainables, rules, world
        self.parameters = {each.name: each.parameter for each in trainables}
        self.max_norm, self.extra_losses = settings.max_norm, policy.extra_losses
        self._counted = [each for each in trainables if _is_first_copy(each.parameter)]
        # Offloaded weights are updated on the host.
        self.updates = torch.zeros((), device="cpu" if policy.offload else world.device)
        self.guard = Guard(settings, world.device)
        self._idle: dict[str, Tensor | None] = {}
        self._steps_watched = 0

    def watch_for_idle_parameters(self, names: list[str]) -> None:
        """Have the first steps warn of any of the whole model's parameters that get no gradient."""
        self._idle = dict.fromkeys(names)

    def state(self) -> dict[str, Tensor]:
        """Return what a checkpoint must hold. Loading into these tensors restores the optimizer."""
        moments = {name: each for rule in self.rules for name, each in rule.state().items()}
        return moments | {"updates": self.updates, "bad_steps": self.guard.bad_steps}

    def fill_gradients(self) -> None:
        """Give each unused parameter a zero gradient, as it would get on one rank of several."""
        for parameter in self.parameters.values():
            if parameter.grad is None:
                parameter.grad = zero_gradient(parameter)

    @torch.no_grad()
    def step(self, step: int, lr: float, share: Tensor) -> StepResult:
        """Update the weights, from the runner's share and the gradients of the summed loss."""
        self.fill_gradients()
        if self._idle:
            self._watch()
        totals = self.world.sum(torch.cat([self._squares().to(share.device)[None], share]))
        squares, loss_sum, tokens, *extra_sums = totals
        tokens = tokens.clamp(min=1)
        loss, grad_norm = loss_sum / tokens, squares.sqrt() / tokens
        skip = self.guard.must_skip(step, loss, grad_norm).to(self.updates)
        # Averaging and clipping are one division, which the update makes as it reads a gradient.
        excess = ((grad_norm + 1e-6) / self.max_norm).clamp(min=1) if self.max_norm else 1
        self.updates += 1 - skip
        for rule in self.rules:
            rule.update(Step(lr, self.updates, (tokens * excess).to(skip), skip))
        for parameter in self.parameters.values():
            parameter.grad = None
        extras = {name: x / tokens for name, x in zip(self.extra_losses, extra_sums, strict=True)}
        return StepResult(loss, grad_norm, share[0] / share[1].clamp(min=1), extras)

    def _squares(self) -> Tensor:
        """Return this rank's share of the squared gradient norm."""
        gradients = [each.gradient for each in self._counted if each.gradient.numel()]
        if not gradients:
            return self.updates.new_zeros((), dtype=torch.float64)
        if self.updates.is_cuda:
            return torch.stack(norms(gradients)).double().square().sum()
        # Row by row, since one float32 sum over a whole embedding loses digits on a CPU.
        rows = [torch.linalg.vector_norm(x, dim=-1, dtype=torch.float32) for x in gradients]
        return torch.cat([each.view(-1) for each in rows]).double().square().sum()

    def _watch(self) -> None:
        for each in self.trainables:
            before, now = self._idle[each.name], each.gradient.any().to(self.world.device)
            self._idle[each.name] = now if before is None else before | now
        self._steps_watched += 1
        if self._steps_watched < WATCHED_STEPS:
            return
        seen, self._idle = self._idle, {}
        absent = torch.zeros((), dtype=torch.bool, device=self.world.device)
        reached = torch.stack([absent if each is None else each for each in seen.values()]).float()
        flags = self.world.max(reached).tolist()
        if idle := [name for name, flag in zip(seen, flags, strict=True) if not flag]:
            logger.warning(
                "No gradient has reached %s in %d steps. If forward never uses it, remove or "
                "freeze it.",
                idle[0] + (f" or {len(idle) - 1} other parameters" if idle[1:] else ""),
                WATCHED_STEPS,
            )


def _is_first_copy(parameter: Tensor) -> bool:
    """Of the ranks that hold the same values, only one counts them in the norm."""
    if not isinstance(parameter, DTensor):
        return True
    axes = [axis for axis, each in enumerate(parameter.placements) if each.is_replicate()]
    return all(parameter.device_mesh.get_local_rank(axis) == 0 for axis in axes)
