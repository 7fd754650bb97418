"""Reads what a run has left: its rows, its clock, its settings and its lineage.

A run may be under way, may have failed, or may come from a release that wrote fewer files. Whatever
is missing or unreadable becomes a note for the reader, and the rest is still shown.
"""

import dataclasses
import json
import math
import re
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import tomli

from titanlite.checkpoint.location import LocalPath, Location, locate
from titanlite.config import Config, Shape
from titanlite.config.schema import FIELDS
from titanlite.errors import ConfigError
from titanlite.metrics.clock import CLOCK
from titanlite.metrics.lineage import LINEAGE, ROWS, Lineage, Read

Row = dict[str, float]
# The modules that write these import torch.
MANIFEST, RESOLVED_CONFIG, RUNNING = "titanlite.json", "resolved_config.toml", ".titanlite-running"
MOST_FILE_BYTES = 1 << 30


@dataclass
class Run:
    place: Location
    rows: list[Row]
    name: str = ""
    clock: list[Row] = field(default_factory=list)
    settings: dict[str, Any] | None = None  # by section.key, if the run has stored them
    lineage: Lineage = field(default_factory=Lineage)
    state: dict[str, Any] = field(default_factory=dict)  # of its newest checkpoint, if it has one
    devices: int = 1  # as its clock began with, or as wrote that checkpoint
    kind: str = "run"  # or "checkpoint", "average", "file"
    unconcluded: bool = False  # its last launch is still running, or was killed
    notes: list[str] = field(default_factory=list)

    @property
    def last_step(self) -> int:
        """Return the last step that left a trace. A stop saves a step that may have no row."""
        saved = self.state["step"] if self.kind in ("checkpoint", "average") else 0
        return max([saved, *(int(each["step"]) for each in (*self.rows, *self.clock))])


def read_run(name: str) -> Run:
    """Read a dump folder, a checkpoint, a folder of checkpoints, or a file of metrics."""
    place = locate(name)
    if isinstance(place, LocalPath) and place.path.is_file():
        return _read_file(place)
    try:
        if (place / ROWS).exists() and not (place / MANIFEST).exists():
            return _read_dump_folder(place)
        if (checkpoint := place if (place / MANIFEST).exists() else _newest(place)) is not None:
            return _read_checkpoint(place, checkpoint)
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise ConfigError(
            f'"{name}" has a damaged {LINEAGE}, state.json or config ({error}). To compare its '
            f"metrics alone, name its {ROWS}."
        ) from None
    fault = f"has no {ROWS} and no checkpoint" if place.exists() else "does not exist"
    inner = sorted(each for each in place.entries() if (place / each / ROWS).exists())
    hint = f" It holds runs, such as {place / inner[0]}." if inner else ""
    raise ConfigError(f'"{name}" {fault}. Give a run\'s job.dump_folder.{hint}')


def parse_rows(content: bytes | str | None) -> tuple[list[Row], int]:
    """Return the rows of a file, and the number of lines that are none, as a kill leaves one."""
    text = content.decode("utf-8-sig", "replace") if isinstance(content, bytes) else content or ""
    lines = [each for each in text.splitlines() if each.strip()]
    rows = [row for row in map(_parse_object, lines) if 0 <= row.get("step", -1) < math.inf]
    return sorted(rows, key=lambda row: row["step"]), len(lines) - len(rows)


def _parse_object(text: str | bytes) -> Row:
    """Return the numbers of a JSON object. A value that was not finite is stored as null."""
    try:
        values = {k: math.nan if v is None else v for k, v in json.loads(text).items()}
        return {k: float(v) for k, v in values.items() if isinstance(v, int | float)}
    except (ValueError, AttributeError, OverflowError, RecursionError):
        return {}


def _read_file(place: LocalPath) -> Run:
    """Read rows, or the one object that `titanlite evaluate --json` prints."""
    if place.path.stat().st_size > MOST_FILE_BYTES:
        raise ConfigError(f"{place} is larger than 1 GiB. Is it a file of metrics?")
    content = place.read()
    run = _with_rows(place, content)
    if not run.rows and (scores := _parse_object(content)):
        run = Run(place, [{"step": 0.0} | scores])
    if not run.rows:
        raise ConfigError(
            f"{place} holds no metrics. Give a run's folder, a {ROWS}, or the output of titanlite "
            "evaluate --json."
        )
    return dataclasses.replace(run, kind="file")


def _read_dump_folder(place: Location) -> Run:
    read = partial(_read, place)
    run, newest = _with_rows(place, read(ROWS)), _newest(place)
    run.unconcluded = (place / RUNNING).exists()
    if config := read(RESOLVED_CONFIG):
        run.settings = _settings(config, {})
    if newest and (run.settings is None or run.settings["checkpoint.enable"]):
        run.state = json.loads((newest / "state.json").read())
        run.devices = _writers(newest)
        run.settings = run.settings or _settings((newest / "config.toml").read(), run.state)
    if run.settings is None:
        run.notes.append(f"has no {RESOLVED_CONFIG} and no checkpoint, so its settings are unknown")
    return _with_history(run, read)


def _read_checkpoint(place: Location, checkpoint: Location) -> Run:
    read, state = partial(_read, checkpoint), json.loads((checkpoint / "state.json").read())
    rows = read(ROWS)
    if rows is None and isinstance(checkpoint, LocalPath):  # format 1 has them in the dump folder
        rows = _read(LocalPath(checkpoint.path.absolute().parent.parent), ROWS)
    run = _with_rows(place, rows)
    run.rows = [row for row in run.rows if row["step"] <= state["step"]]
    run.state, run.settings = state, _settings((checkpoint / "config.toml").read(), state)
    run.devices = _writers(checkpoint)
    run.kind = "average" if "averaged" in state else "checkpoint"
    return _with_history(run, read)


def _with_rows(place: Location, content: bytes | None) -> Run:
    rows, unreadable = parse_rows(content)
    note = f"has lines that are not rows, which are left out: {unreadable:,}"
    return Run(place, rows, notes=[note] if unreadable else [])


def _with_history(run: Run, read: Read) -> Run:
    has_parent = bool(run.settings and run.settings["checkpoint.initial_load_path"])
    run.lineage, run.clock = Lineage.read(read, has_parent=has_parent), parse_clock(read(CLOCK))
    if run.clock and (first := run.clock[0])["seconds"] > 0:
        run.devices = max(1, round(first["device_seconds"] / first["seconds"]))
    return run


def parse_clock(content: bytes | str | None) -> list[Row]:
    return [each for each in parse_rows(content)[0] if {"seconds", "device_seconds"} <= set(each)]


def _settings(config: bytes, state: dict[str, Any]) -> dict[str, Any]:
    """Return a stored config by section.key. A key that its release lacked has its default."""
    tables = tomli.loads(config.decode("utf-8-sig"))
    stored = {f"{name}.{key}": each for name in tables for key, each in dict(tables[name]).items()}
    shape = {each.name: each.default for each in dataclasses.fields(Shape)} | state.get("shape", {})
    sizes = {
        f"model.{key}": value
        for key, value in shape.items()
        if f"model.{key}" in FIELDS and value is not dataclasses.MISSING
    }
    if state:
        stored["training.global_batch_size"] = state["global_batch"]
    return json.loads(json.dumps(Config().flat() | sizes | stored, default=str))  # no tuples


def _newest(place: Location) -> Location | None:
    """Return the newest complete checkpoint in a dump folder or a checkpoint folder."""
    for folder in (place, place / "checkpoint"):
        steps = [each for each in folder.entries() if re.fullmatch(r"step-[0-9]+", each)]
        for name in sorted(steps, key=lambda each: -int(each.removeprefix("step-"))):
            if (folder / name / MANIFEST).exists():
                return folder / name
    return None


def _writers(checkpoint: Location) -> int:
    """Count the ranks that saved a checkpoint. Each has shard files with its number."""
    shards = (re.match(r"__([0-9]+)_", name) for name in checkpoint.entries())
    return len({each[1] for each in shards if each}) or 1


def _read(folder: Location, name: str) -> bytes | None:
    try:
        return (folder / name).read()
    except FileNotFoundError:
        return None
