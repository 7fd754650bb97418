"""Reasons to save and exit before the last step. It does not import torch, so it loads as the process starts."""

import contextlib
import enum
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

# Ctrl-C, a closed terminal, and whatever schedulers send before they end a job.
SIGNALS = (
    signal.SIGTERM,
    signal.SIGUSR1,
    signal.SIGINT,
    signal.SIGHUP,
    signal.SIGUSR2,
    signal.SIGXCPU,
    signal.SIGQUIT,
)
LAUNCH_TIME = "TITANLITE_LAUNCH_TIME"  # set by run_train.sh, so that set-up and restarts count against the time limit
EXIT_SECONDS = 5
_STARTED, _PARENT = time.time(), os.getppid()


def heeded_signals() -> list[signal.Signals]:
    """List the signals that stop this process. Under nohup, a closed terminal does not."""
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [each for each in SIGNALS if not (each == signal.SIGHUP and under_nohup)]


@contextlib.contextmanager
def handling_signals(handler: Callable[[int, object], None]) -> Iterator[None]:
    """Give those signals to the handler within the block. Only the main thread can have them."""
    numbers = heeded_signals() if threading.current_thread() is threading.main_thread() else []
    # None stands for a handler from outside Python, which could not be put back.
    numbers = [each for each in numbers if signal.getsignal(each) is not None]
    before = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, each in before.items():
            signal.signal(number, each)


class Reason(enum.IntEnum):
    """The ranks agree on the greatest."""

    NONE = 0
    TIME_LIMIT = 1
    SIGNAL = 2
    LAUNCHER_GONE = 3
    SAVE_FAILED = 4

    def __str__(self) -> str:
        return (
            "",
            "training.time_limit_minutes is near",
            "a signal came",
            "torchrun has gone",
            "a save failed",
        )[self]


class Stopper:
    def __init__(self, time_limit_minutes: float | None) -> None:
        launched = float(os.environ.get(LAUNCH_TIME, _STARTED))
        self._deadline = launched + 60 * (time_limit_minutes or float("inf"))
        self._signalled, self._longest = False, 0.0
        self._last: float | None = None

    @contextlib.contextmanager
    def catching_signals(self) -> Iterator[None]:
        """Note signals within the block. Outside it there is nothing to save."""
        outer, interrupts = signal.getsignal(signal.SIGINT), []

        def note(number: int, frame: Any) -> None:
            self._signalled = True
            # A second Ctrl-C does not wait for a save. Schedulers repeat the other signals.
            if number == signal.SIGINT:
                interrupts.append(number)
                if len(interrupts) > 1:
                    (outer if callable(outer) else signal.default_int_handler)(number, frame)

        with handling_signals(note):
            yield

    def reason(self, save_seconds: float) -> Reason:
        """This rank's. To be called once a step: it times the steps, except the first, which compiles."""
        now = time.time()
        self._longest, self._last = max(self._longest, now - (self._last or now)), now
        # torchrun dies of SIGUSR1 without passing it on.
        if "TORCHELASTIC_RUN_ID" in os.environ and os.getppid() != _PARENT:
            return Reason.LAUNCHER_GONE
        if self._signalled:
            return Reason.SIGNAL
        # One more step, then a save, which may have to wait for another.
        late = now + self._longest + 2 * save_seconds + EXIT_SECONDS > self._deadline
        return Reason.TIME_LIMIT if late else Reason.NONE
