"""What the trainer says about memory: the estimate before it builds the model, and the real peak beside it."""

import os

import torch

from titanlite.config import Config, Shape
from titanlite.log import logger
from titanlite.metrics.memory import read_memory
from titanlite.parallel.layout import Layout
from titanlite.planning.job import Job
from titanlite.planning.memory import GIB, Estimate, estimate_ranks, usable_gib


def log_estimate(config: Config, shape: Shape, layout: Layout, device: torch.device) -> Estimate:
    """This rank's estimate. It warns if the fullest rank will not fit."""
    on_gpu = device.type == "cuda"
    ranks = estimate_ranks(Job(config, shape, layout, on_gpu=on_gpu))
    mine = ranks[int(os.environ.get("RANK", 0)) * layout.pipeline // layout.world_size]
    fullest, room = max(each.total for each in ranks), usable_gib(_capacity(device) / GIB)
    logger.info("Memory: tensors are estimated to peak at %.2f GiB, of %.1f GiB usable.", mine.total, room)
    if fullest > room:
        logger.warning(
            "This job will probably run out of memory: its fullest rank needs about %.1f GiB. "
            "`titanlite plan --search` with the same flags looks for settings that fit.",
            fullest,
        )
    return mine


def log_measured(estimate: Estimate, device: torch.device) -> None:
    """To be called after a step and before its log line, which resets a GPU's peak."""
    if device.type == "cuda":
        what, peak = "tensors", torch.cuda.max_memory_allocated(device) / GIB
    else:
        what, peak = "the process, with its libraries,", read_memory(device)["memory/max_active(GiB)"]
    logger.info("Memory: %s peaked at %.2f GiB; the estimate for tensors was %.2f GiB.", what, peak, estimate.total)


def _capacity(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / int(os.environ.get("LOCAL_WORLD_SIZE", 1))
