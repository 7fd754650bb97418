"""Leaves the process groups of a program that calls titanlite as they were found.

torch has no public way to list the groups, or to read a group's timeout.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _world

from titanlite.shims.distributed import set_timeout


@contextlib.contextmanager
def groups_restored() -> Iterator[None]:
    """Put the default group's timeout back, and if the block succeeds, destroy its new groups."""
    default: Any = dist.group.WORLD
    options = getattr(default._get_backend(default._device_types[0]), "options", None)
    timeout, before = getattr(options, "_timeout", None), set(_world.pg_map)
    try:
        yield
    finally:
        if timeout is not None:
            set_timeout(None, timeout)
    dist.all_reduce(torch.zeros(1))  # until all ranks are here, one may be reading from a group
    for group in [each for each in _world.pg_map if each not in before]:
        dist.destroy_process_group(group)
