"""Logs how far a long validation has come, and lets its caller interrupt it between batches."""

import time
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from typing import TypeVar

from titanlite.log import logger

T = TypeVar("T")
FIRST_SECONDS, EVERY_SECONDS = 5, 30  # shorter work shows no progress


class Progress:
    def __init__(self, before_batch: Callable[[], None] = lambda: None) -> None:
        """Every rank calls `before_batch` equally often, so it may be a collective."""
        self._before_batch, self._due = before_batch, time.monotonic() + FIRST_SECONDS

    def through(self, what: str, batches: Iterable[T], total: int) -> Iterator[T]:
        started = time.monotonic()
        for done, batch in enumerate(batches):
            self._before_batch()
            if done and (now := time.monotonic()) >= self._due:
                left = timedelta(seconds=round((now - started) / done * (total - done)))
                logger.info("Scoring %s: %d%%, %s left", what, 100 * done // total, left)
                self._due = now + EVERY_SECONDS
            yield batch
