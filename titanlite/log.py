"""The console log. Only the ranks in LOG_RANK speak, except about errors."""

import logging
import os
import sys

logger = logging.getLogger("titanlite")


def rank_logs() -> bool:
    return os.environ.get("RANK", "0") in os.environ.get("LOG_RANK", "0").replace(" ", "").split(
        ","
    )


class _Format(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        rank = os.environ.get("RANK", "0")
        who = "" if rank == "0" else f"[rank {rank}] "
        level = "" if record.levelno == logging.INFO else f"{record.levelname.lower()}: "
        return f"{self.formatTime(record, '%H:%M:%S')} {who}{level}{super().format(record)}"


def start_logging(*, to_stdout: bool) -> None:
    """Commands whose stdout is their result log to stderr."""
    handler = logging.StreamHandler(sys.stdout if to_stdout else sys.stderr)
    handler.setFormatter(_Format())
    logger.handlers = [handler]
    logger.propagate = False
    logger.setLevel(logging.INFO if rank_logs() else logging.ERROR)
