"""Reads the peak memory in use: the allocator's on a GPU, and the process's on a CPU."""

import os
import resource
import sys

import torch

GIB = 2**30


def read_memory(device: torch.device) -> dict[str, float]:
    """Return the dashboards' memory figures. On a GPU, the peaks are since the last call."""
    if device.type == "cuda":
        stats, capacity = (
            torch.cuda.memory_stats(device),
            torch.cuda.get_device_properties(device).total_memory,
        )
        torch.cuda.reset_peak_memory_stats(device)
    else:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
            1 if sys.platform == "darwin" else 1024
        )
        stats = {"active_bytes.all.peak": peak, "reserved_bytes.all.peak": peak}
        capacity = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    tags = {f"memory/{key}": stats.get(key, 0) for key in ("num_alloc_retries", "num_ooms")}
    for kind in ("active", "reserved"):
        used = stats[f"{kind}_bytes.all.peak"]
        tags |= {
            f"memory/max_{kind}(GiB)": used / GIB,
            f"memory/max_{kind}(%)": 100 * used / capacity,
        }
    return tags
