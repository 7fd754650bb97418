"""CUDA memory snapshots, which torch documents under private names."""

from pathlib import Path

import torch


def record_allocations() -> None:
    torch.cuda.memory._record_memory_history(max_entries=100_000)


def dump_snapshot(path: Path) -> None:
    torch.cuda.memory._dump_snapshot(str(path))
