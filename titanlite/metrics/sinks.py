"""Writes metrics to the dashboards, TensorBoard and Weights & Biases.

These are side outputs: a run is worth more than its charts, so whatever goes wrong inside
`side_output` becomes one warning, and training goes on.
"""

import contextlib
import json
import logging
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol

from titanlite.config import Config
from titanlite.config.loading import without_secrets
from titanlite.errors import ConfigError
from titanlite.log import logger, rank_logs
from titanlite.redaction import redact

Row = dict[str, Any]
WANDB_NOTE = "wandb_run.json"

# The dashboards use torchtitan's tags, so that charts compare. Any other metric keeps its name.
TAGS = {
    "loss": "loss_metrics/global_avg_loss",
    "tokens_seen": "n_tokens_seen",
    "tps": "throughput(tps)",
    "mfu": "mfu(%)",
    "memory_gib": "memory/max_reserved(GiB)",
    "val_loss": "validation_metrics/loss",
    "val_perplexity": "validation_metrics/perplexity",
}


def for_dashboards(metrics: Row) -> Row:
    return {TAGS.get(name, name): value for name, value in metrics.items() if value is not None}


@contextlib.contextmanager
def side_output(title: str) -> Iterator[None]:
    """Turn a failure within the block into a warning. The caller then leaves that output alone."""
    try:
        yield
    except ConfigError:
        raise
    except Exception as error:
        level = logging.WARNING if rank_logs() else logging.ERROR  # other ranks show only errors
        cause = str(error) or type(error).__name__
        logger.log(level, "%s failed, and training goes on without it: %s", title, cause)


def replace_file(path: Path, content: bytes) -> None:
    """Write a file in one rename, so that a kill leaves either the old content or the new."""
    path = Path(os.path.realpath(path))  # a link stays a link
    partial = path.with_name(f".{path.name}.partial")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def read_note(path: Path) -> Row:
    """Read a JSON object that an earlier launch left. One that is missing or garbled is empty."""
    try:
        note = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return note if isinstance(note, dict) else {}


def write_note(path: Path, note: Row) -> None:
    replace_file(path, json.dumps(note).encode())


class Dashboard(Protocol):
    last_step: int  # it has everything up to this step

    def write(self, step: int, values: Row) -> None:
        """Take all the values of a step, numbers or text. The steps come in order."""

    def close(self) -> None: ...


class TensorBoard:
    """Appends events to a new file in the run's folder, and drops the steps after `last_step`.

    torch's SummaryWriter writes from a thread, which prints a traceback when the disk fails.
    """

    def __init__(self, folder: Path, last_step: int) -> None:
        from tensorboard.compat.proto.event_pb2 import SessionLog

        folder.mkdir(parents=True, exist_ok=True)
        self.last_step = last_step if any(folder.glob("events.out.tfevents.*")) else 0
        # TensorBoard reads a folder's files in the order of their names.
        self._path = folder / f"events.out.tfevents.{time.time_ns()}"
        self._append(file_version="brain.Event:2")
        self._append(step=self.last_step + 1, session_log=SessionLog(status=SessionLog.START))

    def write(self, step: int, values: Row) -> None:
        from tensorboard.compat.proto.summary_pb2 import Summary
        from torch.utils.tensorboard.summary import text

        summary = Summary()
        for tag, value in values.items():
            if isinstance(value, str):
                summary.value.extend(text(tag, value).value)
            else:
                summary.value.add(tag=tag, simple_value=value)
        self._append(step=step, summary=summary)

    def close(self) -> None:
        """Do nothing, since the file is open only while an event is written."""

    def _append(self, **fields: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        with self._path.open("ab") as file:
            RecordWriter(file).write(Event(wall_time=time.time(), **fields).SerializeToString())


class WeightsAndBiases:
    """Logs to a W&B run, which cannot take a step back.

    So steps that the run already has are skipped if this launch computes the same ones again.
    If it computes others, it starts a new W&B run. A note in the dump folder says how far it got.
    """

    def __init__(self, config: Config, name: str, course: str, step: int) -> None:
        import wandb

        self._path = Path(config.job.dump_folder, WANDB_NOTE)
        note = read_note(self._path)
        under_way = step > 0 or note.get("name") == name
        if note.get("name") != name or (note["sent"] > step and note["course"] != course):
            note = {"name": name, "id": None, "sent": 0}
        try:
            self._run = wandb.init(
                dir=config.job.dump_folder,
                id=note["id"],
                resume="allow" if note["id"] else None,
                config=without_secrets(config).model_dump(),
                # The metadata that W&B collects include the command line.
                settings={"x_disable_meta": True} if sys.argv != [*map(redact, sys.argv)] else None,
            )
        except wandb.Error as error:
            if under_way:  # an outage must not keep a job from resuming
                raise
            raise ConfigError(
                f"metrics.enable_wandb: {error} Log in, or set WANDB_MODE=offline."
            ) from None
        # Only the server knows what a launch that was killed had time to upload.
        self.last_step = note["sent"] if self._run.offline else self._run.step - 1
        self._note = note | {"id": self._run.id, "course": course}
        self._note_progress()

    def write(self, step: int, values: Row) -> None:
        try:
            if step > self.last_step:
                self._run.log({"step": step, **values}, step=step, commit=True)
                self.last_step = step
                self._note_progress()
        except Exception:
            with contextlib.suppress(Exception):
                self.close()
            raise

    def close(self) -> None:
        self._run.finish()

    def _note_progress(self) -> None:
        write_note(self._path, self._note | {"sent": self.last_step})
