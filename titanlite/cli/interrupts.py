"""Ends a command cleanly when a signal tells it to stop.

The signal becomes an exception in the main thread, so `finally` blocks and context managers remove
whatever is half written. The training loop takes the signals over while it runs, because it must
finish its step and save first: see run/stopping.py.
"""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from titanlite.log import logger
from titanlite.run.stopping import handling_signals

GRACE_SECONDS = 10

# A signal to a forked worker is not meant for this process's deadline.
os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))


class Interrupted(KeyboardInterrupt):
    """Unwinds a command. As a KeyboardInterrupt, it passes through libraries' error handlers."""


def run_interruptibly(command: Callable[[], object]) -> None:
    """Call the command. If a signal comes, unwind it and exit with 128 plus the signal's number.

    This is no context manager, because a signal that struck as one is left would escape from it.
    """
    if threading.current_thread() is not threading.main_thread():
        command()
        return
    received: list[int] = []
    pid, running, report_unraisable = os.getpid(), False, sys.unraisablehook

    def interrupt(number: int, frame: object) -> None:
        # A user who presses Ctrl-C again will not wait, and a forked worker has nothing to unwind.
        if (received and number == signal.SIGINT) or os.getpid() != pid:
            os._exit(128 + number)
        if not received:  # schedulers repeat their signals, which must not break the clean-up
            received.append(number)
            if running:
                raise Interrupted

    def raise_again(unraisable: Any) -> None:
        """Python drops an exception that arises in a finalizer, so send the signal once more."""
        if unraisable.exc_type is not Interrupted:
            return report_unraisable(unraisable)
        threading.Timer(0.05, os.kill, (pid, received.pop())).start()

    with _deadline_after_signal(interrupt), handling_signals(interrupt):
        sys.unraisablehook = raise_again
        try:
            try:
                running = True
                if not received:
                    command()
            finally:
                running = False
        except BaseException:
            if not received:  # otherwise it is our exception, or what a library has made of it
                raise
        finally:
            sys.unraisablehook = report_unraisable
    if received:
        logger.warning("Stopped by %s.", signal.Signals(received[0]).name)
        sys.exit(128 + received[0])


@contextlib.contextmanager
def _deadline_after_signal(handler: object) -> Iterator[None]:
    """End the process by force if it is still in the block some seconds after a signal.

    Python cannot run the handler while the main thread waits in a library, for other ranks say. It
    does write each signal's number to a pipe at once, and a thread reads that.
    """
    (reading, writing), ended = os.pipe(), threading.Event()
    os.set_blocking(writing, False)

    def watch() -> None:
        with open(reading, "rb", buffering=0) as numbers:
            seen = b""
            while byte := numbers.read(1):
                seen, number = seen + byte, byte[0]
                # While the training loop has the signals, it may take its time over all but this.
                urgent = seen.count(signal.SIGINT) > 1 or signal.getsignal(number) is handler
                if urgent and not ended.wait(GRACE_SECONDS):
                    os._exit(128 + number)

    threading.Thread(target=watch, name="titanlite-signals", daemon=True).start()
    before = signal.set_wakeup_fd(writing, warn_on_full_buffer=False)
    try:
        yield
    finally:
        ended.set()
        signal.set_wakeup_fd(before)
        os.close(writing)
