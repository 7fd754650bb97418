"""Judges what `measure` recorded, against one process and against torch's optimizers."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from titanlite.build import compute_dtype
from titanlite.config import Config
from titanlite.verify.measure import LOADS, WITH_IDLE_EXPERTS, Measures

AGAINST_TORCH = "updates, against torch.optim"


@dataclass(frozen=True)
class Deviation:
    """The norm of the difference over the norm of the reference, for the worst tensor and rank."""

    kind: str
    name: str
    value: float
    limit: float

    @property
    def passed(self) -> bool:
        return self.value <= self.limit


def limits(config: Config, device: torch.device) -> dict[str, float]:
    """Return the limit of each kind of deviation.

    Rounding stays well below them. A lost reduction or a misplaced row moves a gradient by 0.4.
    """
    if config.float8.enable:
        loss, gradients = 5e-3, 0.3
    elif compute_dtype(config, device) == torch.bfloat16:
        loss, gradients = 2e-3, 0.05
    else:
        loss, gradients = 1e-5, 1e-5
    settings = config.optimizer
    update = 5e-3 if settings.moment_dtype == "bfloat16" else 1e-3
    allowed = {
        "initial weights": 0,
        "validation loss": loss,
        "loss": loss,
        "gradient norm": gradients,
        "gradients": gradients,
        LOADS: gradients,
        WITH_IDLE_EXPERTS: gradients,
        "two updates": max(gradients, update),
        # torch's Muon orthogonalizes in bfloat16.
        AGAINST_TORCH: 0.15 if settings.name == "Muon" else update,
    }
    if settings.name == "Muon" and gradients >= 0.05:
        # It magnifies a gradient's weakest directions, where rounding counts the most.
        allowed["two updates"] += 0.25
    if ":" in settings.name:  # it may follow a gradient's sign, which rounding can flip
        del allowed["two updates"]
    return allowed


def compare(
    ranks: list[Measures], reference: Measures, allowed: dict[str, float]
) -> list[Deviation]:
    deviations = []
    for kind, limit in allowed.items():
        if kind in (LOADS, WITH_IDLE_EXPERTS) and not reference.get(kind):
            continue  # the model has no experts, or none that are trained
        own = kind == AGAINST_TORCH  # each rank has applied its own gradients with torch
        ours, theirs = ("two updates", "torch's updates") if own else (kind, kind)
        worst = {
            name: max(
                (
                    _distance(rank[ours][name], (rank if own else reference)[theirs][name])
                    for rank in ranks
                    if name in rank[ours]  # pipeline ranks hold different names
                ),
                default=math.inf,
            )
            for name in reference[ours]
        }
        for name, expected in reference[ours].items():
            if limit >= 0.05 and worst[name] < math.inf and _drowns_in_rounding(ours, expected):
                worst[name] = 0
            elif kind == "gradients" and expected.numel() < 16:
                worst[name] /= 100  # such a sum may cancel enough to lose float32's digits too
        name = max(worst, key=worst.__getitem__)
        deviations.append(Deviation(kind, name, worst[name], limit))
    return deviations


def may_be_a_tie(ranks: list[Measures], reference: Measures, limit: float) -> bool:
    """Tell whether the first difference is that a few tokens chose another expert.

    Where a token's scores for two experts nearly tie, float32's rounding decides between them.
    """
    for step, expected in reference.get(LOADS, {}).items():
        if moved := (ranks[0][LOADS][step] - expected).abs().sum() / 2:
            return bool(moved <= 0.01 * expected.sum())
        if not compare(ranks, reference, {"gradients": limit})[0].passed:
            break
    return False


def idle_reference(reference: Measures) -> str | None:
    """Say why the reference proves nothing, if it is so. Two runs that compute nothing agree."""
    loss, norm = reference["loss"]["loss of step 1"], reference["gradient norm"]["step 1"]
    if not all(each.isfinite() and each != 0 for each in (loss, norm)):
        return f"its loss is {loss:.3g} and its gradient norm is {norm:.3g}"
    for name in reference["gradients"]:
        change = reference["two updates"][name]
        if not (change.isfinite().all() and change.any() and reference["reached"][name]):
            return f"two steps did not train {name}; if forward never uses it, remove or freeze it"
    return None


def _drowns_in_rounding(kind: str, tensor: Tensor) -> bool:
    """Say whether a tensor is too small to be judged where one side computes in low precision.

    A scalar's gradient is a long sum that may nearly cancel. The gradient of a thin matrix, such as
    a router, may lack a direction, which Muon then fills with rounding errors.
    """
    thin = kind == "two updates" and tensor.ndim == 2 and min(tensor.shape) < 48
    return thin or (tensor.ndim > 0 and tensor.numel() < 16)


def _distance(found: Tensor, expected: Tensor) -> float:
    difference = (found.double() - expected).norm() / expected.double().norm().clamp(min=1e-30)
    return math.inf if difference.isnan() else difference.item()
