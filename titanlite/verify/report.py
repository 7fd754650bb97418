"""Runs a shrunken job in its layout and in one process, and prints the deviations."""

import logging

import torch
import torch.distributed as dist

from titanlite.build import compute_dtype
from titanlite.config import Config, model_shape
from titanlite.log import logger
from titanlite.parallel.layout import resolve_layout
from titanlite.parallel.spawn import run_ranks
from titanlite.parallel.world import local_device
from titanlite.verify.compare import Measures, compare, limits, measure, plain_config


def verify(config: Config, ranks: int) -> bool:
    """In float32, where a layout must be exact; then in the job's own precision, if that is another."""
    gpus = torch.cuda.device_count()
    device = torch.device("cuda" if gpus >= ranks else "cpu")
    # A job that leaves the precision to the device is meant for GPUs.
    dtype = str(compute_dtype(config, torch.device("cuda"))).removeprefix("torch.")
    exact: dict[str, object] = {"training.mixed_precision_param": "float32", "float8.enable": False}
    passes = {"float32": config.replace(exact)}
    own = dtype + (f" with float8 {config.float8.recipe_name}" if config.float8.enable else "")
    passes[own] = config.replace({"training.mixed_precision_param": dtype})
    shape = model_shape(config.model)
    where = (
        "GPUs"
        if device.type == "cuda"
        else "the CPU" + (f", as {gpus} GPUs are too few" if gpus else "")
    )
    print(
        f"Running {resolve_layout(config, shape, ranks)} on {where}, with {shape.parameters:,} parameters.",
        flush=True,
    )
    results = run_ranks(ranks, measure_all, list(passes.values()), gpus=device.type == "cuda")
    sound = True
    for index, (name, each) in enumerate(passes.items()):
        reference = results[0][index][1]
        print(f"\n{'In ' + name:<44}deviation    limit")
        for found in compare(
            [rank[index][0] for rank in results], reference or {}, limits(each, device)
        ):
            verdict = "ok" if found.passed else f"FAILED at {found.name}"
            print(f"  {found.kind:<42}{found.value:>9.1e}{found.limit:>9.2g}  {verdict}")
            sound &= found.passed
    return sound


def measure_all(configs: list[Config]) -> list[tuple[Measures, Measures | None]]:
    """For each config: this rank's measures and, from rank 0, one process's."""
    logger.setLevel(logging.ERROR)
    size, device = dist.get_world_size(), local_device()
    measured = [measure(each, size) for each in configs]
    references = [
        measure(plain_config(each, size, device), 1) if dist.get_rank() == 0 else None
        for each in configs
    ]
    return list(zip(measured, references, strict=True))
