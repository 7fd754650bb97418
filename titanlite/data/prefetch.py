"""Runs an endless iterator ahead in a thread, and stops that thread before the interpreter exits.

A daemon thread that is inside a Rust or C++ library at exit aborts the process.
"""

import atexit
import contextlib
import queue
import threading
import time
from collections.abc import Iterator
from typing import Generic, TypeVar

T = TypeVar("T")


class _Stopped(BaseException):
    """Not an Exception, so that no handler for broken files or connections takes it for one."""


class Prefetcher(threading.Thread, Generic[T]):
    def __init__(self, items: Iterator[T], depth: int) -> None:
        super().__init__(name="titanlite-prefetch", daemon=True)
        self.stopping = threading.Event()
        self._items = items
        self._ready: queue.Queue[T | BaseException] = queue.Queue(depth)
        atexit.register(self.close)
        self.start()

    def run(self) -> None:
        try:
            while not self.stopping.is_set():
                self._ready.put(next(self._items))
        except BaseException as error:
            if not self.stopping.is_set():
                self._ready.put(error)

    def __next__(self) -> T:
        item = self._ready.get()
        if isinstance(item, BaseException):
            self._ready.put(item)  # the thread has ended, so a second call would wait forever
            raise item
        return item

    def close(self) -> None:
        atexit.unregister(self.close)
        self.stopping.set()
        with contextlib.suppress(queue.Empty):
            self._ready.get_nowait()  # room for the one item that the thread may still put
        self.join(timeout=10)  # a stalled server must not hold up the exit


def pause(seconds: float = 0) -> None:
    """Sleep. Slow work calls this between its parts, and ends here if its prefetcher has been closed."""
    thread = threading.current_thread()
    if not isinstance(thread, Prefetcher):
        time.sleep(seconds)
    elif thread.stopping.wait(seconds):
        raise _Stopped
