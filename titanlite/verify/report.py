"""Runs a shrunken job in its layout and in one process, and prints how far apart they end."""

import logging

import torch
import torch.distributed as dist

from titanlite.config import Config, Shape
from titanlite.log import logger
from titanlite.parallel.layout import resolve_layout
from titanlite.parallel.policy import compute_dtype_name
from titanlite.parallel.spawn import run_ranks
from titanlite.parallel.world import local_device
from titanlite.verify.compare import compare, idle_reference, limits
from titanlite.verify.measure import Measures, measure, plain_config


def verify(config: Config, shape: Shape, ranks: int) -> bool:
    """Compare in float32, where a layout must be exact, and then in the job's own precision."""
    gpus = torch.cuda.device_count()
    device = torch.device("cuda" if gpus >= ranks else "cpu")
    dtype = compute_dtype_name(config, gpu=True)  # a job that leaves it open is meant for GPUs
    exact: dict[str, object] = {
        "training.mixed_precision_param": "float32",
        "float8.enable": False,
        "model.attention_backend": "auto",
    }
    passes = {"float32": config.replace(exact)}
    own = dtype + (f" with float8 {config.float8.recipe_name}" if config.float8.enable else "")
    passes[own] = config.replace({"training.mixed_precision_param": dtype})
    where = "GPUs" if device.type == "cuda" else "the CPU"
    if gpus and device.type == "cpu":
        where += f", as {gpus} GPUs are too few"
    layout, sizes = (
        resolve_layout(config, shape, ranks),
        f"dim {shape.dim}, {shape.n_layers} layers",
    )
    print(f"Running {layout} on {where}, with {sizes}.", flush=True)
    results = run_ranks(ranks, _measure_all, [*passes.values()], shape, gpus=device.type == "cuda")
    sound = True
    for index, (name, each) in enumerate(passes.items()):
        measured, reference = [rank[index][0] for rank in results], results[0][index][1]
        print(f"\n{'In ' + name:<44}deviation    limit")
        for found in compare(measured, reference, limits(each, device)):
            verdict = "ok" if found.passed else f"FAILED at {found.name}"
            print(f"  {found.kind:<42}{found.value:>9.1e}{found.limit:>9.2g}  {verdict}")
            sound &= found.passed
        if reason := idle_reference(reference):
            print(f"  FAILED in one process already: {reason}.")
            sound = False
    return sound


def _measure_all(configs: list[Config], shape: Shape) -> list[tuple[Measures, Measures]]:
    """Return, for each config, this rank's measures and, on rank 0, those of one process."""
    logger.setLevel(logging.ERROR)
    size, device = dist.get_world_size(), local_device()
    measured = [measure(each, size, shape) for each in configs]
    references = [
        measure(plain_config(each, size, device, shape), 1, shape) if dist.get_rank() == 0 else {}
        for each in configs
    ]
    return list(zip(measured, references, strict=True))
