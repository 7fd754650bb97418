"""Leaves a process group that the caller made as it was found."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from titanlite.shims.distributed import set_timeout


@contextlib.contextmanager
def default_timeout_restored() -> Iterator[None]:
    """Put the default group's timeout back after the block. torch has no public way to read it."""
    group: Any = dist.group.WORLD
    options = getattr(group._get_backend(group._device_types[0]), "options", None)
    timeout = getattr(options, "_timeout", None)
    try:
        yield
    finally:
        if timeout is not None:
            set_timeout(None, timeout)
