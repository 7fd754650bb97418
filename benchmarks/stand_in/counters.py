"""This module reads the stand-in's counters, in a process that runs on it."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from dataclasses import dataclass, fields


@dataclass
class Counts:
    """These are the fields of `struct counters` in driver/driver.h, in the same order."""

    launches: int = 0
    matmuls: int = 0
    waits: int = 0
    collectives: int = 0
    pinned_bytes: int = 0


def is_loaded() -> bool:
    """Tell whether this process runs on the stand-in."""
    return hasattr(ctypes.CDLL(None), "stand_in_counters")


@functools.cache
def _counters() -> ctypes.Array[ctypes.c_long]:
    return (ctypes.c_long * len(fields(Counts))).in_dll(ctypes.CDLL(None), "stand_in_counters")


@contextlib.contextmanager
def counting() -> Iterator[Counts]:
    """Yield counts that hold, once the block has ended, what happened inside it."""
    counts, before = Counts(), list(_counters())
    yield counts
    for name, start, end in zip(list(vars(counts)), before, _counters(), strict=True):
        setattr(counts, name, end - start)
