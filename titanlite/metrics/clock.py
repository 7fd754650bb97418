"""Adds up the time that a run has spent in training steps, over all of its launches.

The count goes on from the checkpoint's. So it leaves out the time between launches, and the steps
that a kill has lost. As in tokens per second, start-up, validation and saving do not count, while
compiling in a launch's first step does.

The readings have a file of their own, since they are no metric of a step: they are also taken
where a launch begins and ends.
"""

import json
from dataclasses import dataclass, field

CLOCK = "clock.ndjson"  # in a dump folder, *.jsonl means rows of metrics


@dataclass
class Clock:
    seconds: float = 0.0
    device_seconds: float = 0.0  # launches may differ in their number of devices
    lines: list[bytes] = field(default_factory=list)  # of clock.ndjson, with their line ends

    @classmethod
    def restore(cls, content: bytes | None) -> "Clock":
        """Go on from a checkpoint's clock.ndjson, which those of earlier releases lack."""
        if not content:
            return cls()
        lines = content.splitlines(keepends=True)
        last = json.loads(lines[-1])
        return cls(last["seconds"], last["device_seconds"], lines)

    def advance(self, step: int, seconds: float, devices: int) -> bytes:
        """Count the time that it took to reach `step`, and return the line of the new reading."""
        self.seconds += seconds
        self.device_seconds += seconds * devices
        totals = {"seconds": self.seconds, "device_seconds": self.device_seconds}
        reading = {"step": step} | {name: round(each, 6) for name, each in totals.items()}
        self.lines.append(json.dumps(reading).encode() + b"\n")
        return self.lines[-1]

    def text(self) -> bytes:
        return b"".join(self.lines)
