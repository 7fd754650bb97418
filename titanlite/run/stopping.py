"""Reasons to save and exit before the last step. It does not import torch, so it loads as the process starts."""

import contextlib
import enum
import os
import signal
import threading
import time
from collections.abc import Iterator

SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
LAUNCH_TIME = "TITANLITE_LAUNCH_TIME"  # set by run_train.sh, so that set-up and restarts count against the time limit
EXIT_SECONDS = 5
_STARTED, _PARENT = time.time(), os.getppid()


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
        """Outside it there is nothing to save, and a signal ends the process as usual."""
        caught = SIGNALS if threading.current_thread() is threading.main_thread() else ()
        before = {number: signal.signal(number, self._note) for number in caught}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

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

    def _note(self, number: int, frame: object) -> None:
        self._signalled = True
        if (
            number == signal.SIGINT
        ):  # a second Ctrl-C does not wait; schedulers repeat the other signals
            signal.signal(signal.SIGINT, signal.SIG_DFL)
