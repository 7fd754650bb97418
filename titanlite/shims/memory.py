"""Tunes glibc's allocator, and takes snapshots of CUDA's, which torch does under private names."""

import ctypes
import platform
from pathlib import Path

import torch


def keep_freed_host_memory() -> None:
    """Have glibc keep freed memory for reuse, as CUDA's caching allocator does.

    By default it gives large blocks back, and each step would fault them in again.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4  # from malloc.h
        ctypes.CDLL(None).mallopt(trim_threshold, -1)
        ctypes.CDLL(None).mallopt(mmap_max, 0)


def record_allocations() -> None:
    torch.cuda.memory._record_memory_history(max_entries=100_000)


def dump_snapshot(path: Path) -> None:
    torch.cuda.memory._dump_snapshot(str(path))
