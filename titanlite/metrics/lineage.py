"""Records which checkpoints a run descends from, with a copy of their histories.

A branch takes the copy from the checkpoint that it starts from. Its parent may then be moved,
deleted, or sent back to an earlier step and trained differently, and `titanlite compare` still
shows the steps that really led to the branch. The record is lineage.json, in the dump folder and in
every checkpoint.
"""

import json
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from titanlite.config import Config
from titanlite.errors import ConfigError
from titanlite.metrics.clock import CLOCK
from titanlite.storage import is_url

LINEAGE, ROWS = "lineage.json", "metrics.jsonl"
FORMAT = 1
Read = Callable[[str], bytes | None]  # returns a file's content by its name, if there is one


class Checkpoint(Protocol):
    """What a lineage needs of an opened checkpoint."""

    path: Any
    state: dict[str, Any]
    config: Config

    def file(self, name: str) -> bytes | None: ...


@dataclass
class Ancestor:
    """A checkpoint that a run started from, or that one of its other ancestors did."""

    path: str
    step: int
    tokens_seen: int
    continued: bool  # whether its child took its step, or counted from 0 again
    # These are its metrics.jsonl and clock.ndjson. Without rows, it is looked up by its path.
    rows: str | None = None
    clock: str = ""
    averaged: list[str] = field(default_factory=list)  # for an average, the checkpoints in it


@dataclass
class Lineage:
    # The oldest comes first. An earlier release may have begun the run, and then they are unknown.
    ancestors: list[Ancestor] | None = field(default_factory=list)
    failure: str | None = None  # what ended the last launch, if an error did

    @classmethod
    def read(cls, read: Read, *, has_parent: bool) -> "Lineage":
        """Read lineage.json. A run `has_parent` if it set checkpoint.initial_load_path."""
        if not (content := read(LINEAGE)):
            return cls(None if has_parent else [])
        record = json.loads(content)
        if record["format"] > FORMAT:
            raise ConfigError(
                f"{LINEAGE} has format {record['format']}, and this titanlite reads up to "
                f"{FORMAT}. Upgrade it."
            )
        listed = record["ancestors"]
        return cls(listed and [Ancestor(**each) for each in listed], record["failure"])

    @classmethod
    def of_child(cls, saved: Checkpoint, *, continued: bool) -> "Lineage":
        """Return the lineage of a run or an average that starts from this checkpoint."""
        path, state = str(saved.path), saved.state
        place = path if is_url(path) else os.path.abspath(path)
        parent = Ancestor(place, state["step"], state["tokens_seen"], continued)
        parent.averaged = state.get("averaged", [])
        has_parent = bool(saved.config.checkpoint.initial_load_path)
        earlier, rows = cls.read(saved.file, has_parent=has_parent).ancestors, saved.file(ROWS)
        if earlier is None or rows is None:
            return cls([parent])
        parent.rows, parent.clock = rows.decode(), (saved.file(CLOCK) or b"").decode()
        return cls([*earlier, parent])

    def text(self) -> bytes:
        return json.dumps({"format": FORMAT, **vars(self)}, default=vars).encode()
