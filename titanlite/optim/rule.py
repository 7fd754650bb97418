"""What every update rule is given, and what it must offer."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from titanlite.config.roles import Weight
from titanlite.parallel.copies import Copy
from titanlite.shims.tensors import local, plain


class Trainable(NamedTuple):
    """A parameter that this rank updates, which may be sharded."""

    name: str
    parameter: Tensor
    declared: Weight
    copy: Copy | None  # its low-precision copy, on one device

    @property
    def weight(self) -> Tensor:
        return local(self.parameter)

    @property
    def gradient(self) -> Tensor:
        assert self.parameter.grad is not None
        return local(self.parameter.grad)

    def new_moment(self, dtype: str) -> Tensor:
        return torch.zeros_like(plain(self.parameter), dtype=getattr(torch, dtype))


class Step(NamedTuple):
    """The tensors stay on the device, so that the host never waits to learn their values."""

    lr: float
    number: Tensor  # of the updates made so far, this one included
    divisor: Tensor  # divides each gradient: it averages over the tokens, and clips
    skip: Tensor  # 1 if the step must change nothing


class Rule(Protocol):
    def state(self) -> dict[str, Tensor]:
        """Return what a checkpoint must hold. Loading into these tensors restores the rule."""

    def update(self, step: Step) -> None:
        """Update the weights from their gradients."""
