"""Logs the planner's estimate of a run's memory, and later the real peak beside it."""

import os

import torch

from titanlite.config import Config
from titanlite.log import logger
from titanlite.metrics.memory import read_memory
from titanlite.parallel.policy import Policy
from titanlite.planning.memory import GIB, estimate_ranks, usable_gib
from titanlite.planning.workload import Workload


def log_estimate(config: Config, policy: Policy, device: torch.device) -> None:
    """Log this rank's estimate, and warn if the fullest rank will not fit."""
    mine, fullest = _estimates(config, policy)
    room = usable_gib(_capacity(device) / GIB)
    logger.info(
        "Memory: tensors are estimated to peak at %.2f GiB, of %.1f GiB usable.", mine, room
    )
    if fullest > room:
        logger.warning(
            "This job will probably run out of memory: its fullest rank needs about %.1f GiB. "
            "`titanlite plan --search` with the same flags looks for settings that fit.",
            fullest,
        )


def log_measured(config: Config, policy: Policy, device: torch.device) -> None:
    """Log the peak. Call it after a step and before its log line, which resets a GPU's peak."""
    what, peak = "the process, with its libraries,", 0.0
    if device.type == "cuda":
        what, peak = "tensors", torch.cuda.max_memory_allocated(device) / GIB
    else:
        peak = read_memory(device)["memory/max_active(GiB)"]
    mine, _ = _estimates(config, policy)
    logger.info(
        "Memory: %s peaked at %.2f GiB; the estimate for tensors was %.2f GiB.", what, peak, mine
    )


def _estimates(config: Config, policy: Policy) -> tuple[float, float]:
    """Return this rank's estimate, and the fullest rank's."""
    layout, totals = (
        policy.layout,
        [each.total for each in estimate_ranks(Workload(config, policy))],
    )
    return totals[int(os.environ.get("RANK", 0)) * layout.pipeline // layout.world_size], max(
        totals
    )


def _capacity(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    host = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return host / int(os.environ.get("LOCAL_WORLD_SIZE", 1))
