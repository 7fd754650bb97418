"""Sets up the console log. Only the ranks in LOG_RANK speak, except about errors.

The log never shows a URL's credentials, and a console that has gone away never ends a run.
"""

import contextlib
import logging
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any, TextIO

from titanlite.redaction import redact

logger = logging.getLogger("titanlite")


def _hide_secrets(record: logging.LogRecord) -> bool:
    record.msg, record.args = redact(record.getMessage()), None
    return True


logger.addFilter(_hide_secrets)  # on the logger, so that it holds for a user's own handlers too


def rank_logs() -> bool:
    speakers = os.environ.get("LOG_RANK", "0").replace(" ", "").split(",")
    return os.environ.get("RANK", "0") in speakers


class Console:
    """Wraps an output stream, hides credentials in it, and ignores its failures."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._attempt(lambda: self._stream.write(redact(text)))
        return len(text)

    def flush(self) -> None:
        self._attempt(self._stream.flush)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def _attempt(self, action: Callable[[], object]) -> None:
        try:
            action()
        except OSError:  # a closed terminal, a pipe whose reader has gone, or a full disk
            discard_output(self._stream)


def discard_output(stream: TextIO) -> None:
    """Send a broken stream to /dev/null, so that later writes and the flush at exit succeed."""
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


class _Format(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        rank = os.environ.get("RANK", "0")
        who = "" if rank == "0" else f"[rank {rank}] "
        level = "" if record.levelno == logging.INFO else f"{record.levelname.lower()}: "
        return f"{self.formatTime(record, '%H:%M:%S')} {who}{level}{super().format(record)}"


def start_logging(*, to_stdout: bool) -> None:
    """Log to the console. Commands whose stdout is their result log to stderr."""
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # it was closed before Python started, as by `>&-`
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115
    handler = logging.StreamHandler(Console(sys.stdout if to_stdout else sys.stderr))
    handler.setFormatter(_Format())
    logger.handlers = [handler]
    logger.propagate = False
    logger.setLevel(logging.INFO if rank_logs() else logging.ERROR)


@contextlib.contextmanager
def logging_for_a_while() -> Iterator[None]:
    """Log to stdout within the block, unless the program has configured titanlite's logger."""
    handlers, level, propagate = logger.handlers, logger.level, logger.propagate
    if not handlers and level == logging.NOTSET:
        start_logging(to_stdout=True)
    try:
        yield
    finally:
        logger.handlers, logger.propagate = handlers, propagate
        logger.setLevel(level)
