"""What the trainer says about memory: the estimate before it builds the model, and the real peak beside it."""

import os

import torch

from titanlite.config import Config, Shape
from titanlite.log import logger
from titanlite.metrics.memory import read_memory
from titanlite.parallel.layout import Layout
from titanlite.planning.job import Job
from titanlite.planning.memory import GIB, estimate_ranks, usable_gib


def log_estimate(config: Config, shape: Shape, layout: Layout, device: torch.device) -> None:
    """This rank's estimate. It warns if the fullest rank will not fit."""
    (mine, fullest), room = (
        _estimates(config, shape, layout, device),
        usable_gib(_capacity(device) / GIB),
    )
    logger.info(
        "Memory: tensors are estimated to peak at %.2f GiB, of %.1f GiB usable.", mine, room
    )
    if fullest > room:
        logger.warning(
            "This job will probably run out of memory: its fullest rank needs about %.1f GiB. "
            "`titanlite plan --search` with the same flags looks for settings that fit.",
            fullest,
        )


def log_measured(config: Config, shape: Shape, layout: Layout, device: torch.device) -> None:
    """To be called after a step and before its log line, which resets a GPU's peak."""
    if device.type == "cuda":
        what, peak = "tensors", torch.cuda.max_memory_allocated(device) / GIB
    else:
        what, peak = (
            "the process, with its libraries,",
            read_memory(device)["memory/max_active(GiB)"],
        )
    mine, _ = _estimates(config, shape, layout, device)
    logger.info(
        "Memory: %s peaked at %.2f GiB; the estimate for tensors was %.2f GiB.", what, peak, mine
    )


def _estimates(
    config: Config, shape: Shape, layout: Layout, device: torch.device
) -> tuple[float, float]:
    """This rank's, and the fullest's."""
    totals = [
        each.total
        for each in estimate_ranks(Job(config, shape, layout, on_gpu=device.type == "cuda"))
    ]
    return totals[int(os.environ.get("RANK", 0)) * layout.pipeline // layout.world_size], max(
        totals
    )


def _capacity(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return (
        os.sysconf("SC_PAGE_SIZE")
        * os.sysconf("SC_PHYS_PAGES")
        / int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    )
