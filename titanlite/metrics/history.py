"""Holds the rows that a run has recorded, in the form in which every checkpoint stores them.

Because a checkpoint carries its own rows, a resumed run's metrics.jsonl does not depend on what
other launches have left in the dump folder.
"""

import json
import math
from dataclasses import dataclass, field
from pathlib import Path

from titanlite.config import Config
from titanlite.metrics.clock import CLOCK, Clock
from titanlite.metrics.lineage import LINEAGE, ROWS, Lineage, Read
from titanlite.metrics.sinks import Row

STATE = "records.json"


@dataclass
class History:
    step: int  # the step that this launch starts from
    lines: list[bytes] = field(default_factory=list)  # of metrics.jsonl, without their line ends
    name: str | None = None  # of the run's TensorBoard folder; a run that never saved has none
    # If a step was saved before its validation: what the dashboards were yet to get for that step.
    unsent: Row | None = None
    clock: Clock = field(default_factory=Clock)
    lineage: Lineage = field(default_factory=Lineage)

    @classmethod
    def restore(cls, step: int, read: Read, config: Config) -> "History":
        """Read the history from a checkpoint, whose files `read` returns by name."""
        lineage = Lineage.read(read, has_parent=bool(config.checkpoint.initial_load_path))
        if state := read(STATE):
            saved, clock = json.loads(state), Clock.restore(read(CLOCK))
            lines = (read(ROWS) or b"").splitlines()
            return cls(step, lines, saved["name"], saved["unsent"], clock, lineage)
        # A checkpoint of format 1 has no history, and the dump folder's is the best there is.
        dump = Path(config.job.dump_folder)
        lines = [each for each in read_lines(dump / ROWS) if 0 < step_of(each) <= step]
        folders = sorted((dump / config.metrics.save_tb_folder).glob("[0-9]*-*"))
        return cls(step, lines, folders[-1].name if folders else None, lineage=lineage)

    def files(self) -> dict[str, bytes]:
        """Return the files for a checkpoint to hold."""
        state = {"name": self.name, "unsent": self.unsent}
        return {
            ROWS: self.text(),
            STATE: json.dumps(state).encode(),
            CLOCK: self.clock.text(),
            LINEAGE: self.lineage.text(),
        }

    def add(self, step: int, metrics: Row) -> bytes:
        """Append a row, and return its line."""
        # JSON has no NaN, which a skipped step can report.
        finite = {k: v if v is None or math.isfinite(v) else None for k, v in metrics.items()}
        self.lines.append(json.dumps({"step": step, **finite}).encode())
        return self.lines[-1] + b"\n"

    def text(self) -> bytes:
        return b"".join(line + b"\n" for line in self.lines)

    def rows(self) -> list[Row]:
        return [json.loads(line) for line in self.lines]


def read_lines(path: Path) -> list[bytes]:
    """Return the lines of a file that are not blank, or none if there is no such file."""
    content = path.read_bytes().removeprefix(b"\xef\xbb\xbf") if path.is_file() else b""
    return [line.strip() for line in content.splitlines() if line.strip()]


def step_of(line: bytes) -> int:
    """Return a row's step, or 0 for a line that a crash has cut short."""
    try:
        return int(json.loads(line)["step"])
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
        return 0
