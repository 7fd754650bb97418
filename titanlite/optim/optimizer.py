"""One optimizer step: one all-reduce for the loss, the token count and the gradient norm, then the updates."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from titanlite.config import Config
from titanlite.optim.guard import Guard
from titanlite.parallel.world import World
from titanlite.shims.tensors import local, plain


class Rule(Protocol):
    moments: tuple[str, ...]

    def update(
        self, state: dict[str, list[Tensor]], lr: float, step: Tensor, divisor: Tensor, skip: Tensor
    ) -> None: ...


class StepResult(NamedTuple):
    """Still on the device."""

    loss: Tensor
    grad_norm: Tensor  # before clipping
    local_loss: Tensor


class Optimizer:
    def __init__(
        self, groups: list[tuple[Rule, dict[str, Tensor]]], config: Config, world: World
    ) -> None:
        self.max_norm, self.world = config.training.max_norm, world
        self.parameters = {name: each for _, group in groups for name, each in group.items()}
        dtype = getattr(torch, config.optimizer.moment_dtype)
        self._groups = [
            (
                rule,
                {
                    name: [p, *(torch.zeros_like(plain(p), dtype=dtype) for _ in rule.moments)]
                    for name, p in group.items()
                },
            )
            for rule, group in groups
        ]
        self._counted = [each for each in self.parameters.values() if _is_first_copy(each)]
        # Offloaded weights are updated on the host.
        self.updates = torch.zeros((), device=local(next(iter(self.parameters.values()))).device)
        self.guard = Guard(config.training, world.device)

    def state(self) -> dict[str, Tensor]:
        """Everything that a checkpoint must hold, by name. Loading into these tensors restores the optimizer."""
        moments = {
            f"{name}.{key}": moment
            for rule, group in self._groups
            for name, tensors in group.items()
            for key, moment in zip(rule.moments, tensors[1:], strict=True)
        }
        return moments | {"updates": self.updates, "bad_steps": self.guard.bad_steps}

    @torch.no_grad()
    def step(self, step: int, lr: float, share: Tensor) -> StepResult:
        """`share` is this rank's (summed loss, tokens), and the gradients are those of the summed loss."""
        loss_sum, tokens, squares = self.world.sum(
            torch.cat([share, self._squares().to(share.device)[None]])
        )
        tokens = tokens.clamp(min=1)
        loss, grad_norm = loss_sum / tokens, squares.sqrt() / tokens
        skip = self.guard.must_skip(step, loss, grad_norm).to(self.updates)
        # Averaging and clipping are one division, which the update makes as it reads each gradient.
        divisor = (
            tokens * ((grad_norm + 1e-6) / self.max_norm).clamp(min=1) if self.max_norm else tokens
        ).to(skip)
        self.updates += 1 - skip
        for rule, group in self._groups:
            rule.update(group, lr, self.updates, divisor, skip)
        for parameter in self.parameters.values():
            parameter.grad = None
        return StepResult(loss, grad_norm, share[0] / share[1].clamp(min=1))

    def _squares(self) -> Tensor:
        # Row by row: one float32 sum over a whole embedding loses digits on the CPU.
        gradients = [local(each.grad) for each in self._counted if each.grad is not None]
        rows = [torch.linalg.vector_norm(each, dim=-1).view(-1) for each in gradients]
        return torch.cat([*rows, self.updates.new_zeros(1)]).double().square().sum()


def _is_first_copy(parameter: Tensor) -> bool:
    """Of the ranks that hold the same values, only one counts them in the norm."""
    if not isinstance(parameter, DTensor):
        return True
    mesh = parameter.device_mesh
    return all(
        mesh.get_local_rank(axis) == 0
        for axis, each in enumerate(parameter.placements)
        if each.is_replicate()
    )
