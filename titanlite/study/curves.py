"""Places a run's rows, and those of its ancestors, on the axes of a plot: steps, tokens and time.

Every axis counts from the start of the oldest ancestor. A run that took only its parent's weights
counted its own steps from 0, and is shifted here to where the parent ended.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from titanlite.metrics.lineage import Ancestor
from titanlite.study.runs import Row, Run, parse_clock, parse_rows

AXES = ("steps", "tokens", "seconds", "device_seconds")
Table = tuple[np.ndarray, np.ndarray]  # steps, and an axis's values at them


@dataclass
class Stretch:
    """The steps that one run has trained itself."""

    rows: list[Row]
    tables: dict[str, Table]  # by axis, counted from the stretch's own start
    before: dict[str, float]  # where it starts on each axis
    last_step: int
    is_estimated: bool  # whether some of its time comes from its rows' tokens per second
    ancestor: Ancestor | None = None

    def own(self, axis: str) -> float:
        """Return its own length on an axis."""
        return float(np.interp(self.last_step, *self.tables[axis]))

    def end(self, axis: str) -> float:
        return self.before[axis] + self.own(axis)

    def points(self, axis: str, metric: str) -> tuple[list[float], list[float]]:
        rows = [row for row in self.rows if metric in row]
        places = self.before[axis] + np.interp([row["step"] for row in rows], *self.tables[axis])
        return places.tolist(), [row[metric] for row in rows]


def stretches(run: Run, ancestors: Sequence[Ancestor]) -> list[Stretch]:
    """Return a stretch for each ancestor, oldest first, and then the run's own."""
    found: list[Stretch] = []
    before, start = dict.fromkeys(AXES, 0.0), (0, 0)
    for each in ancestors:
        rows, clock = parse_rows(each.rows)[0], parse_clock(each.clock)
        end = {"step": float(each.step), "tokens_seen": float(each.tokens_seen)}
        found.append(_stretch(rows, [end], clock, start, before, each.step, run.devices))
        found[-1].ancestor = each
        before = {axis: found[-1].end(axis) for axis in AXES}
        start = (each.step, each.tokens_seen) if each.continued else (0, 0)
    last = max(run.last_step, start[0])
    saved = [run.state] if run.state and run.state["step"] <= last else []
    ends = [{key: float(each[key]) for key in ("step", "tokens_seen")} for each in saved]
    found.append(_stretch(run.rows, ends, run.clock, start, before, last, run.devices))
    return found


def _stretch(
    rows: list[Row],
    ends: list[Row],
    clock: list[Row],
    start: tuple[int, int],
    before: dict[str, float],
    last_step: int,
    devices: int,
) -> Stretch:
    """Place rows that go on from `start`, which is a step and a count of tokens.

    `ends` has that count for a saved step, which may have no row. `devices` is assumed for the
    steps that no clock has timed.
    """
    first_step, first_tokens = start
    counts = {it["step"]: it["tokens_seen"] for it in rows + ends if it.get("tokens_seen", 0) > 0}
    known = {first_step: 0.0} | {s: n - first_tokens for s, n in counts.items() if s > first_step}
    tokens = _extended(known, last_step)
    # Releases without a clock logged tokens per second and device, which give device-seconds.
    timed_from = clock[0]["step"] - 1 if clock else last_step
    speeds = [
        row for row in rows if first_step < row["step"] <= timed_from and row.get("tps", 0) > 0
    ]
    steps = [first_step, *(row["step"] for row in speeds)]
    spent = np.cumsum([0, *(np.diff(np.interp(steps, *tokens)) / [row["tps"] for row in speeds])])
    untimed = dict(zip(steps, spent, strict=True))
    estimate = float(np.interp(timed_from, *_extended(untimed, timed_from)))
    tables = {"steps": _extended({first_step: 0, first_step + 1: 1}, last_step), "tokens": tokens}
    for axis, count in (("seconds", devices), ("device_seconds", 1)):
        times = {step: each / count for step, each in (untimed | {timed_from: estimate}).items()}
        times |= {each["step"]: estimate / count + each[axis] for each in clock}
        tables[axis] = _extended(times, last_step)
    return Stretch(rows, tables, before, last_step, is_estimated=bool(speeds))


def _extended(known: dict, last_step: float) -> Table:
    """Return the table with its last slope carried on to `last_step`, which may have no row."""
    steps = sorted(known)
    values = [known[each] for each in steps]
    if len(steps) > 1 and last_step > steps[-1]:
        slope = (values[-1] - values[-2]) / (steps[-1] - steps[-2])
        values.append(values[-1] + slope * (last_step - steps[-1]))
        steps.append(last_step)
    return np.array(steps, float), np.array(values, float)
