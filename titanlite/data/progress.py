"""Shows how far a long pass over a dataset's files has come.

A terminal gets a bar, and anything else two lines a minute. They go to stderr and not to the log,
since any rank may be the one that does the work.
"""

import contextlib
import dataclasses
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any

from titanlite.data.files import File

QUIET_SECONDS = 1  # shorter work shows no progress


class Progress(contextlib.AbstractContextManager["Progress"]):
    """Counts the bytes of some files that are done. Threads may share it."""

    def __init__(self, label: str, files: Sequence[File]) -> None:
        self._label, self._total = label, sum(file.size for file in files) or 1
        self._done = 0.0
        self._due = time.monotonic() + QUIET_SECONDS
        self._bar: Any = None
        self._lock = threading.Lock()

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.stop()

    @contextlib.contextmanager
    def reading(self, file: File) -> Iterator[File]:
        """Give a copy of the file whose reads count as progress. Afterwards all of it counts."""
        left = file.size

        def fetch(offset: int, count: int) -> bytes:
            nonlocal left
            self.advance(min(count, left))
            left = max(0, left - count)
            return file.fetch(offset, count)

        yield dataclasses.replace(file, fetch=fetch)
        self.advance(left)

    def advance(self, count: float) -> None:
        """Count this many more bytes as done."""
        with self._lock:
            self._done += count
            if time.monotonic() >= self._due:
                self._show()

    def _show(self) -> None:
        if not sys.stderr.isatty():
            share, megabytes = self._done / self._total, self._total / 1e6
            print(f"{self._label}: {share:.0%} of {megabytes:,.0f} MB", file=sys.stderr)
            self._due = time.monotonic() + 30
        elif self._bar is None:
            from rich import console, markup, progress

            self._bar = progress.Progress(console=console.Console(stderr=True), transient=True)
            self._bar.add_task(markup.escape(self._label), total=self._total, completed=self._done)
            self._bar.start()
        else:
            self._bar.update(0, completed=self._done)
