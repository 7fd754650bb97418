"""Runs reads ahead of the training step in threads, and stops those threads promptly.

They must end before the interpreter does: a daemon thread that is inside a Rust or C++ library at
exit aborts the process.
"""

import atexit
import collections
import contextlib
import queue
import threading
import time
from collections.abc import Callable, Generator, Iterable
from concurrent import futures
from typing import Generic, TypeVar

T = TypeVar("T")

THREADS = 16  # a request to a bucket mostly waits, so there are more of these than cores
_current = threading.local()  # in the threads started here, `stopping` is the event that ends them


class _Stopped(BaseException):
    """Ends a thread. It is no Exception, so that no handler takes it for a broken file."""


class Prefetcher(threading.Thread, Generic[T]):
    """Keeps the next `depth` items of an endless generator ready."""

    def __init__(self, items: Generator[T, None, None], depth: int) -> None:
        super().__init__(name="titanlite-prefetch", daemon=True)
        self._stopping = threading.Event()
        self._items = items
        self._ready: queue.Queue[T | BaseException] = queue.Queue(depth)
        atexit.register(self.close)
        self.start()

    def run(self) -> None:
        _current.stopping = self._stopping
        try:
            with contextlib.closing(self._items):
                while not self._stopping.is_set():
                    self._ready.put(next(self._items))
        except BaseException as error:
            if not self._stopping.is_set():
                self._ready.put(error)

    def __next__(self) -> T:
        item = self._ready.get()
        if isinstance(item, BaseException):
            self._ready.put(item)  # the thread has ended, so a second call would wait forever
            raise item
        return item

    def close(self) -> None:
        atexit.unregister(self.close)
        self._stopping.set()
        with contextlib.suppress(queue.Empty):
            self._ready.get_nowait()  # room for the one item that the thread may still put
        self.join(timeout=10)  # a stalled server must not hold up the exit


def in_threads(
    tasks: Iterable[Callable[[], T]], threads: int = THREADS
) -> Generator[T, None, None]:
    """Yield the tasks' results in order, while the tasks that come next are already running.

    With no threads, each task runs when its result is asked for.
    """
    if not threads:
        yield from (task() for task in tasks)
        return
    stopping = threading.Event()
    pool = futures.ThreadPoolExecutor(
        threads, "titanlite-read", lambda: setattr(_current, "stopping", stopping)
    )
    running: collections.deque[futures.Future[T]] = collections.deque()

    def oldest() -> T:
        while not futures.wait([running[0]], timeout=0.1).done:
            pause()
        return running.popleft().result()

    try:
        for task in tasks:
            running.append(pool.submit(task))
            if len(running) > 2 * threads:
                yield oldest()
        while running:
            yield oldest()
    finally:
        stopping.set()
        pool.shutdown(cancel_futures=True)


def pause(seconds: float = 0) -> None:
    """Sleep. Slow work calls this between its parts, and ends here if its thread is to stop."""
    stopping = getattr(_current, "stopping", None)
    if stopping is not None and stopping.wait(seconds):
        raise _Stopped
    if stopping is None and seconds:
        time.sleep(seconds)
