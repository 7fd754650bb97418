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
from titanlite.verify.compare import compare, idle_reference, limits, may_be_a_tie
from titanlite.verify.measure import Measures, measure, plain_config


def verify(config: Config, shape: Shape, ranks: int, conversations: bool = False) -> bool:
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
    rounded: dict[str, object] = {"training.mixed_precision_param": dtype}
    if shape.n_experts and own != "float32":
        # Low precision would send some tokens to other experts, which hides any smaller fault.
        own += ", routed in turn"
        rounded["debug.moe_force_load_balance"] = True
    passes[own] = config.replace(rounded)
    where = "GPUs" if device.type == "cuda" else "the CPU"
    if gpus and device.type == "cpu":
        where += f", as {gpus} GPUs are too few"
    layout, sizes = (
        resolve_layout(config, shape, ranks),
        f"dim {shape.dim}, {shape.n_layers} layers"
        + (f" of {shape.n_experts} experts" if shape.n_experts else "")
        + (", on packed conversations" if conversations else ""),
    )
    print(f"Running {layout} on {where}, with {sizes}.", flush=True)
    results = _run([*passes.values()], shape, ranks, device, conversations)
    if may_be_a_tie(*results[0], limits(passes["float32"], device)["gradients"]):
        print("A few tokens chose other experts, as a tie can cause. Trying another seed.")
        reseeded = passes["float32"].replace({"debug.seed": config.debug.seed ^ 1})
        results[:1] = _run([reseeded], shape, ranks, device, conversations)
    sound = True
    for (name, each), (measured, reference) in zip(passes.items(), results, strict=True):
        title = f"In {name}"
        title = f"{title:<44}" if len(title) < 44 else f"{title}\n{'':<44}"
        print(f"\n{title}deviation    limit")
        for found in compare(measured, reference, limits(each, device)):
            verdict = "ok" if found.passed else f"FAILED at {found.name}"
            print(f"  {found.kind:<42}{found.value:>9.1e}{found.limit:>9.2g}  {verdict}")
            sound &= found.passed
        if reason := idle_reference(reference):
            print(f"  FAILED in one process already: {reason}.")
            sound = False
    return sound


def _run(
    configs: list[Config], shape: Shape, ranks: int, device: torch.device, conversations: bool
) -> list[tuple[list[Measures], Measures]]:
    """Return, for each config, the measures of every rank and those of one process."""
    by_rank = run_ranks(
        ranks, _measure_all, configs, shape, conversations, gpus=device.type == "cuda"
    )
    return [([own for own, _ in each], each[0][1]) for each in zip(*by_rank, strict=True)]


def _measure_all(
    configs: list[Config], shape: Shape, conversations: bool
) -> list[tuple[Measures, Measures]]:
    """Return, for each config, this rank's measures and, on rank 0, those of one process."""
    logger.setLevel(logging.ERROR)
    size, device = dist.get_world_size(), local_device()
    measured = [measure(each, size, shape, conversations) for each in configs]
    references = [
        measure(plain_config(each, size, device, shape), 1, shape, conversations)
        if dist.get_rank() == 0
        else {}
        for each in configs
    ]
    return list(zip(measured, references, strict=True))
