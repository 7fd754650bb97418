"""Two steps in a layout, the same two in one plain process, and how far apart they end."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from titanlite.build import build_engine, compute_dtype
from titanlite.config import Config, model_shape
from titanlite.config.schema import Parallelism
from titanlite.data import Batch, make_batch
from titanlite.parallel.layout import resolve_layout
from titanlite.parallel.world import World, local_device
from titanlite.shims.distributed import forget_meshes
from titanlite.shims.tensors import whole

SEPARATOR = 1
Measures = dict[str, dict[str, Tensor]]  # by kind, then by name


@dataclass(frozen=True)
class Deviation:
    """Of the worst tensor on the worst rank: the norm of the difference over the norm of the reference."""

    kind: str
    name: str
    value: float
    limit: float

    @property
    def passed(self) -> bool:
        return self.value <= self.limit


def limits(config: Config, device: torch.device) -> dict[str, float]:
    """Rounding stays well below these. A lost reduction or a misplaced row moves a gradient by 0.4 or more."""
    if config.float8.enable:
        loss, gradients = 5e-3, 0.3
    elif compute_dtype(config, device) == torch.bfloat16:
        loss, gradients = 2e-3, 0.05
    else:
        loss, gradients = 1e-5, 1e-5
    narrow = config.optimizer.moment_dtype == "bfloat16"
    return {
        "initial weights": 0,
        "validation loss": loss,
        "loss": loss,
        "gradient norm": gradients,
        "gradients": gradients,
        # Muon amplifies rounding in a gradient's weak directions.
        "two updates": max(gradients, 5e-3 if narrow else 1e-3),
    }


def measure(config: Config, world_size: int) -> Measures:
    """Runs on every rank, or alone."""
    torch.compiler.reset()
    forget_meshes()
    shape = model_shape(config.model)
    meshed = world_size > 1 or config.training.enable_cpu_offload
    world = World(resolve_layout(config, shape, world_size), local_device(), meshed=meshed)
    engine = build_engine(config, shape, world, SEPARATOR)
    engine.initialize()

    def gathered(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return {name: whole(each.to(world.device)).cpu().clone() for name, each in tensors.items()}

    def rows(seed: int) -> np.ndarray:
        random, size = (
            np.random.default_rng(seed),
            (world.layout.global_batch, config.training.seq_len + 1),
        )
        ids = np.where(
            random.random(size) < 0.1, SEPARATOR, random.integers(shape.vocab_size, size=size)
        )
        for row in ids:  # unequal counts of labels expose a mean of means
            row[random.integers(len(row) // 2, len(row) + 1) :] = -1
        return np.split(ids, world.layout.data)[world.data_rank]

    def batch(rows: np.ndarray) -> Batch:
        return make_batch(rows, SEPARATOR if config.model.document_masking else None)

    initial = gathered(engine.weights())
    share = engine.runner.train(batch(rows(1)))
    gradients = gathered({name: each.grad for name, each in engine.optimizer.parameters.items()})  # type: ignore[misc]
    first = engine.optimizer.step(1, config.optimizer.lr, share)
    engine.weights_changed()
    # Validation sits between the steps, where it could leave outdated weights gathered.
    batches = np.split(rows(2), world.layout.accumulation)
    loss, tokens = world.sum(
        torch.stack([engine.runner.evaluate(batch(each)) for each in batches]).sum(0)
    )
    second = engine.optimizer.step(2, config.optimizer.lr, engine.runner.train(batch(rows(3))))
    final = gathered(engine.weights())
    world.sum(torch.zeros(1))  # no rank is still using a group
    world.close()
    return {
        "initial weights": initial,
        "loss": {"step 1": first.loss.cpu(), "step 2": second.loss.cpu()},
        "validation loss": {"step 1": (loss / tokens).cpu()},
        "gradient norm": {"step 1": first.grad_norm.cpu()},
        "gradients": gradients,
        "two updates": {name: each - initial[name] for name, each in final.items()},
    }


def plain_config(config: Config, world_size: int, device: torch.device) -> Config:
    """The same job with nothing that shards, recomputes or compiles.

    Float8 scales depend on how a batch is split, so it accumulates the layout's own microbatches.
    """
    layout = resolve_layout(config, model_shape(config.model), world_size)
    return config.model_copy(update={"parallelism": Parallelism()}).replace(
        {
            "training.global_batch_size": layout.global_batch,
            "training.local_batch_size": layout.microbatch,
            "training.gather_once_per_step": False,
            "training.enable_cpu_offload": False,
            "activation_checkpoint.mode": "none",
            "compile.enable": config.model.document_masking
            and device.type == "cuda",  # its kernel needs compile
            "float8.enable_fsdp_float8_all_gather": False,
            "float8.precompute_float8_dynamic_scale_for_fsdp": False,
        }
    )


def compare(
    ranks: list[Measures], reference: Measures, allowed: dict[str, float]
) -> list[Deviation]:
    deviations = []
    for kind, limit in allowed.items():
        worst = {}
        for name, expected in reference[kind].items():
            found = [
                each[kind][name] for each in ranks if name in each[kind]
            ]  # pipeline ranks hold different names
            worst[name] = max((_distance(each, expected) for each in found), default=math.inf)
        name = max(worst, key=worst.__getitem__)
        deviations.append(Deviation(kind, name, worst[name], limit))
    return deviations


def _distance(found: Tensor, expected: Tensor) -> float:
    distance = (
        (found.double() - expected).norm() / expected.double().norm().clamp(min=1e-30)
    ).item()
    return math.inf if math.isnan(distance) else distance
