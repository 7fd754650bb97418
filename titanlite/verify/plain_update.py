"""Applies a run's own gradients with plain torch optimizers, to whole tensors on the CPU.

Comparing a layout with one process cannot show a fault that both share. This can, for the update.
"""

import torch
from torch import Tensor

from titanlite.config import Config
from titanlite.config.roles import Role
from titanlite.models.fusion import fuse_runs, split_runs
from titanlite.optim.factory import Factory
from titanlite.parallel.policy import Policy


class PlainUpdate:
    def __init__(self, config: Config, policy: Policy, initial: dict[str, Tensor]) -> None:
        settings, self.max_norm = config.optimizer, config.training.max_norm
        self.roles: dict[str, Role] = {}
        self.pieces: dict[str, list[Tensor]] = {}  # Muon takes each logical matrix by itself
        groups: dict[bool, list[dict]] = {True: [], False: []}
        for name, weight in initial.items():
            declared = policy.inventory.weights[name]
            muon = settings.name == "Muon" and bool(declared.role.muon)
            self.roles[name] = role = declared.role if muon else Role()
            self.pieces[name] = [x.clone().requires_grad_() for x in _split(weight, role)]
            if declared.trainable:
                rate, decay = settings.lr * declared.lr_scale, declared.weight_decay
                groups[muon].append(
                    {"params": self.pieces[name], "lr": rate, "weight_decay": decay}
                )
        self.optimizers: list[torch.optim.Optimizer] = []
        if groups[True]:
            options = {"momentum": settings.muon_momentum, "adjust_lr_fn": "match_rms_adamw"}
            self.optimizers.append(torch.optim.Muon(groups[True], **options))  # type: ignore[arg-type]
        if groups[False] and ":" in settings.name:
            factory = Factory(settings, decays=False)
            self.optimizers.append(factory.kind(groups[False], lr=settings.lr, **factory.arguments))
        elif groups[False]:
            betas = (settings.beta1, settings.beta2)
            self.optimizers.append(torch.optim.AdamW(groups[False], betas=betas, eps=settings.eps))

    @torch.no_grad()
    def step(self, gradients: dict[str, Tensor], tokens: float, norm: float) -> None:
        """Take a step on the summed loss's gradients. `norm` is over all pipeline stages."""
        clipping = min(1, self.max_norm / (norm + 1e-6)) if self.max_norm else 1
        for name, gradient in gradients.items():
            parts = _split(gradient / max(tokens, 1) * clipping, self.roles[name])
            for piece, part in zip(self.pieces[name], parts, strict=True):
                piece.grad = part.contiguous()
        for optimizer in self.optimizers:
            optimizer.step()

    def weights(self) -> dict[str, Tensor]:
        return {name: _join(each, self.roles[name]).detach() for name, each in self.pieces.items()}


def _split(tensor: Tensor, role: Role) -> list[Tensor]:
    """Return a weight's logical matrices, expert by expert if it is a stack."""
    fused = tensor.unbind() if role.experts else [tensor]
    return [matrix for each in fused for matrix in split_runs(each, role.matrices)]


def _join(pieces: list[Tensor], role: Role) -> Tensor:
    count = len(role.matrices) or 1
    fused = [fuse_runs(pieces[i : i + count], role.matrices) for i in range(0, len(pieces), count)]
    return torch.stack(fused) if role.experts else fused[0]
