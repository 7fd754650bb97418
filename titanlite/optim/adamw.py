"""AdamW on each rank's own shards, with the gradient's scaling and the skip folded into it.

There are two kernels for the same arithmetic. Without compile, torch's fused one runs. With it,
`update_rows` runs, which reads bfloat16 gradients, never writes them back, and writes the
weight's low-precision copy in the same pass.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from titanlite.config.training import Optimizer as Settings
from titanlite.models.projection import Fuse
from titanlite.optim.rule import Step, Trainable
from titanlite.parallel.policy import torch_release
from titanlite.shims.tensors import fused_adamw, local

WIDTH = 128  # of the rows in which the compiled kernel sees any weight


def update_rows(
    weight: Tensor,
    gradient: Tensor,
    mean: Tensor,
    square: Tensor,
    copy: Tensor | None,
    scalars: Tensor,
    find_maxima: bool,
) -> Tensor | None:
    """Update in float32 arithmetic. On request, return the largest magnitude in each new row."""
    beta1, beta2, eps, shrink, step_size, correction, scale, skip = scalars.unbind()
    gradient = gradient.float() * scale
    new_mean = beta1 * mean.float() + (1 - beta1) * gradient
    new_square = beta2 * square.float() + (1 - beta2) * gradient * gradient
    moved = weight * shrink - step_size * new_mean / (new_square.sqrt() * correction + eps)
    new_weight = torch.where(skip > 0, weight, moved)
    mean.copy_(torch.where(skip > 0, mean, new_mean))
    square.copy_(torch.where(skip > 0, square, new_square))
    weight.copy_(new_weight)
    if copy is not None:
        copy.copy_(new_weight)
    return new_weight.abs().amax(1) if find_maxima else None


def _update_any_size(weight: Tensor, *rest: object) -> Tensor | None:
    # One kernel serves all sizes. Knowing the width lets it load whole vectors without masks.
    assert weight.shape[1] == WIDTH
    return update_rows(weight, *rest)  # type: ignore[arg-type]


class AdamW:
    def __init__(self, trainables: list[Trainable], settings: Settings, fuse: Fuse | None) -> None:
        self.settings = settings
        self.compiled = fuse(_update_any_size, dynamic=True) if fuse else None
        self.moments = {
            each.name: [each.new_moment(settings.moment_dtype) for _ in range(2)]
            for each in trainables
        }
        self.groups: dict[tuple[float, float], list[Trainable]] = defaultdict(list)
        for each in trainables:
            if each.weight.numel():  # a rank's shard may be empty
                self.groups[each.declared.lr_scale, each.declared.weight_decay].append(each)

    def state(self) -> dict[str, Tensor]:
        return {
            f"{name}.{key}": moment
            for name, moments in self.moments.items()
            for key, moment in zip(("exp_avg", "exp_avg_sq"), moments, strict=True)
        }

    def update(self, step: Step) -> None:
        for (lr_scale, decay), group in self.groups.items():
            lr = step.lr * lr_scale
            if fused := [each for each in group if self._suits_torch(each)]:
                self._update_with_torch(fused, step, lr, decay)
            if own := [each for each in group if not self._suits_torch(each)]:
                scalars = self._scalars(step, lr, decay)
                for each in own:
                    self._update_one(each, scalars)

    def _compiles(self, each: Trainable) -> bool:
        return self.compiled is not None and each.weight.numel() % WIDTH == 0

    def _suits_torch(self, each: Trainable) -> bool:
        # torch's kernel takes bfloat16 moments on CUDA from 2.13 on, and never on a CPU.
        takes_narrow = each.weight.is_cuda and torch_release() >= (2, 13)
        return not self._compiles(each) and (
            self.settings.moment_dtype == "float32" or takes_narrow
        )

    def _update_with_torch(
        self, group: list[Trainable], step: Step, lr: float, decay: float
    ) -> None:
        tensors = [
            (each.weight, each.gradient.float(), *map(local, self.moments[each.name]))
            for each in group
        ]
        options = self.settings.model_dump(include={"beta1", "beta2", "eps"})
        fused_adamw(tensors, *step[1:], lr=lr, weight_decay=decay, **options)
        for each in group:
            if each.copy:
                each.copy.outdate()

    def _scalars(self, step: Step, lr: float, decay: float) -> Tensor:
        """Return the step's constants as one tensor, so that a new rate compiles nothing anew."""
        settings = self.settings
        constants = (settings.beta1, settings.beta2, settings.eps, 1 - lr * decay)
        beta1, beta2, eps, shrink = (step.number.new_full((), each) for each in constants)
        step_size, correction = lr / (1 - beta1**step.number), (1 - beta2**step.number).rsqrt()
        scale = step.divisor.reciprocal()
        return torch.stack([beta1, beta2, eps, shrink, step_size, correction, scale, step.skip])

    def _update_one(self, each: Trainable, scalars: Tensor) -> None:
        kernel, width = update_rows, each.weight.numel()
        if self.compiled and self._compiles(each):
            kernel, width = self.compiled, WIDTH
        buffer = each.copy.buffer if each.copy else None
        tensors = [each.weight, each.gradient, *map(local, self.moments[each.name]), buffer]
        rows: list[Any] = [x if x is None else x.view(-1, width).detach() for x in tensors]
        maxima = kernel(*rows, scalars, each.copy is not None and buffer is None)  # type: ignore[call-arg]
        if each.copy:
            each.copy.updated(maxima)
