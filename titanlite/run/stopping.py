"""Decides when this rank wants to stop before the last step: on a signal, or at the time limit.

run/agreement.py then makes all ranks stop together. This module does not import torch, so it loads
as the process starts, and can note the time and the parent process of that moment.
"""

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
# run_train.sh sets this variable, so that set-up and restarts count against the time limit.
LAUNCH_TIME = "TITANLITE_LAUNCH_TIME"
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
    """Says why a run stops. If the ranks have several reasons, the greatest counts."""

    NONE = 0
    CALLBACK = 1
    TIME_LIMIT = 2
    SIGNAL = 3
    LAUNCHER_GONE = 4
    SAVE_FAILED = 5

    def __str__(self) -> str:
        return {
            Reason.CALLBACK: "a callback asked for it",
            Reason.TIME_LIMIT: "training.time_limit_minutes is near",
            Reason.SIGNAL: "a signal came",
            Reason.LAUNCHER_GONE: "torchrun has gone",
            Reason.SAVE_FAILED: "a save failed",
        }.get(self, "")


class Stopper:
    def __init__(
        self, time_limit_minutes: float | None, launched: float | None, steps_to_stop: int
    ) -> None:
        """`steps_to_stop` is how many more steps may run if this rank does not ask to stop now."""
        launched = launched or float(os.environ.get(LAUNCH_TIME, _STARTED))
        self._deadline = launched + 60 * (time_limit_minutes or float("inf"))
        self._steps_to_stop, self._signalled, self._longest = steps_to_stop, False, 0.0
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

    def time_step(self) -> None:
        """Note that a step has ended. The first one compiles, and its time predicts nothing."""
        now = time.time()
        self._longest, self._last = max(self._longest, now - (self._last or now)), now

    def reason(self, save_seconds: float, *, at_once: bool = False) -> Reason:
        """Return this rank's reason to stop, given how long a save takes.

        `at_once` says that the stop would wait for no further step.
        """
        # torchrun dies of SIGUSR1 without passing it on.
        if "TORCHELASTIC_RUN_ID" in os.environ and os.getppid() != _PARENT:
            return Reason.LAUNCHER_GONE
        if self._signalled:
            return Reason.SIGNAL
        # A save may have to wait for the one before it.
        steps = 0 if at_once else self._steps_to_stop
        needed = steps * self._longest + 2 * save_seconds + EXIT_SECONDS
        return Reason.TIME_LIMIT if time.time() + needed > self._deadline else Reason.NONE
