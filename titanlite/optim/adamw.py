"""AdamW on each rank's own shards, with the gradient's scaling and the skip folded into the update."""

from collections.abc import Callable

import torch
from torch import Tensor

from titanlite.config.schema import Optimizer as Settings
from titanlite.shims.tensors import fused_adamw, local


def narrow_update(
    weight: Tensor, gradient: Tensor, mean: Tensor, square: Tensor, scalars: Tensor
) -> None:
    """AdamW for bfloat16 moments, which torch's fused kernel does not take. The arithmetic is float32."""
    lr, beta1, beta2, eps, decay, step, divisor, skip = scalars.unbind()
    gradient = gradient / divisor
    new_mean = beta1 * mean.float() + (1 - beta1) * gradient
    new_square = beta2 * square.float() + (1 - beta2) * gradient * gradient
    direction = new_mean / (1 - beta1**step) / ((new_square / (1 - beta2**step)).sqrt() + eps)
    for old, new in (
        (weight, weight * (1 - lr * decay) - lr * direction),
        (mean, new_mean),
        (square, new_square),
    ):
        old.copy_(torch.where(skip > 0, old, new))


class AdamW:
    moments: tuple[str, ...] = ("exp_avg", "exp_avg_sq")

    def __init__(self, settings: Settings, narrow: Callable[..., None] = narrow_update) -> None:
        self.settings, self.narrow = settings, narrow

    def update(
        self, state: dict[str, list[Tensor]], lr: float, step: Tensor, divisor: Tensor, skip: Tensor
    ) -> None:
        """`state` has each parameter, followed by its moments."""
        s = self.settings
        for decay, ndim in ((s.weight_decay, 2), (0.0, 1)):  # norms and biases do not decay
            group = [
                (local(weight), local(weight.grad), local(mean), local(square))  # type: ignore[arg-type]
                for weight, mean, square in state.values()
                if weight.ndim == ndim and local(weight).numel()
            ]
            if group and s.moment_dtype == "float32":
                fused_adamw(
                    group,
                    step,
                    divisor,
                    skip,
                    lr=lr,
                    beta1=s.beta1,
                    beta2=s.beta2,
                    eps=s.eps,
                    weight_decay=decay,
                )
            elif group:
                constants = [
                    step.new_full((), each) for each in (lr, s.beta1, s.beta2, s.eps, decay)
                ]
                scalars = torch.stack([*constants, step, divisor, skip])
                for tensors in group:
                    self.narrow(*(each.view(-1).detach() for each in tensors), scalars)
