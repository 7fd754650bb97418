"""Lets the ranks agree during a save.

They talk over a gloo group of their own, so that a save in the background never meets the
collectives of training. Every method is a collective. With one process, each is a plain call.
"""

import contextlib
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

from titanlite.errors import ConfigError, RunError
from titanlite.shims.distributed import set_timeout

T = TypeVar("T")


class Ranks:
    def __init__(self, timeout_seconds: int) -> None:
        self._timeout = timedelta(seconds=timeout_seconds)
        self.rank, self.count, self._group = 0, 1, None
        if dist.is_initialized():
            self.rank, self.count = dist.get_rank(), dist.get_world_size()
            self._group = dist.new_group(backend="gloo", timeout=self._timeout)

    def gather(self, value: T) -> list[T]:
        """Return every rank's value on rank 0. What the other ranks get has no meaning."""
        values = [value] * self.count
        if self._group is not None:
            dist.gather_object(value, values if self.rank == 0 else None, group=self._group)
        return values

    def scatter(self, values: list[T] | None) -> T:
        """Return this rank's entry of rank 0's list."""
        mine: list[Any] = [values[0] if values else None]
        if self._group is not None:
            dist.scatter_object_list(mine, values, group=self._group)
        return mine[0]

    def on_first(self, action: Callable[[], T]) -> T:
        """Call `action` on rank 0, and give every rank its result or its error."""
        outcome: list[Any]
        try:
            outcome = [action() if self.rank == 0 else None]
        except (RunError, ConfigError) as error:
            outcome = [error]
        if self._group is not None:
            dist.broadcast_object_list(outcome, group=self._group)
        if isinstance(outcome[0], Exception):
            raise outcome[0]
        return outcome[0]

    @contextlib.contextmanager
    def patient(self) -> Iterator[None]:
        """Lift the timeout, while rank 0 alone copies or converts whole checkpoints."""
        if self._group is not None:
            set_timeout(self._group, timedelta(days=1))
        yield
        if self._group is not None:
            set_timeout(self._group, self._timeout)
