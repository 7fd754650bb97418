"""Writes a comparison as text: a column for each run, and notes on what the columns cannot say."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from titanlite.errors import show
from titanlite.study.comparison import Entry
from titanlite.study.runs import Run

Line = list[str]  # a label, and a cell for each run; a heading has only the label
# These only say where a run lies, so they may differ in any two.
_LABELS = ("job.config_file", "job.dump_folder", "checkpoint.folder")
ABSENT = "-"


def render(entries: Sequence[Entry], metrics: Sequence[str], width: float = math.inf) -> str:
    """Return the table and its notes. Runs that do not fit in `width` go into further tables."""
    runs = [each.run for each in entries]
    lines = [["", *(each.name for each in runs)], *_progress(entries)]
    if differing := _differing_settings(runs):
        lines += [[""], ["Settings that differ"], *differing]
    if metrics:
        lines += [[""], ["Final metrics"]]
        lines += [[f"  {name}", *(_final(each, name) for each in runs)] for name in metrics]
    notes = [f"{each.run.name} {note}." for each in entries for note in _notes(each)]
    if not differing and sum(each.settings is not None for each in runs) > 1:
        notes.append("No setting differs.")
    if len({each.state["tokenizer"] for each in runs if each.state}) > 1:
        notes.append("The tokenizers differ, so losses do not compare. Bits per byte do.")
    return "\n\n".join(filter(None, [*_tables(lines, width), "\n".join(notes)]))


def _progress(entries: Sequence[Entry]) -> list[Line]:
    """Return how far each run has come. If any has a parent, its own share is shown too."""
    figures = {
        "steps": lambda it: f"{it.own.end('steps'):,.0f}",
        "tokens": lambda it: f"{it.own.end('tokens'):,.0f}",
        "  of them, in this run": lambda it: f"{it.own.own('tokens'):,.0f}",
        "training time": lambda it: _mark(it) + _duration(it.own.end("seconds")),
        "  of it, in this run": lambda it: _mark(it) + _duration(it.own.own("seconds")),
        "device-hours": lambda it: _mark(it) + _number(it.own.end("device_seconds") / 3600, 3),
    }
    if not any(each.stretches[1:] for each in entries):
        del figures["  of them, in this run"], figures["  of it, in this run"]
    lines = [["status", *(_status(each) for each in entries)]]
    for label, figure in figures.items():
        lines.append([label, *(figure(it) if _has_trained(it) else ABSENT for it in entries)])
    return lines


def _has_trained(entry: Entry) -> bool:
    return entry.own.end("tokens") > 0  # scores from `titanlite evaluate` do not say


def _status(entry: Entry) -> str:
    run = entry.run
    if run.kind in ("average", "file"):
        return run.kind
    if failure := run.lineage.failure:
        return "diverged" if "diverged" in failure else "failed"
    if run.settings is None:
        return "unknown"
    done, total = entry.own.last_step, run.settings["training.steps"]
    if done >= total:
        return "finished"
    return f"{'running or killed' if run.unconcluded else 'unfinished'}, {100 * done // total}%"


def _mark(entry: Entry) -> str:
    return "~" if any(each.is_estimated for each in entry.stretches) else ""


def _notes(entry: Entry) -> Iterator[str]:
    run = entry.run
    yield from run.notes
    if run.lineage.failure:
        yield f"ended with an error. {run.lineage.failure.rstrip('.')}"
    if _mark(entry):
        devices = f"{run.devices:,} device{'s' * (run.devices > 1)}"
        yield f"has steps without a clock. Their time is estimated from tps, for {devices}"


def _differing_settings(runs: Sequence[Run]) -> list[Line]:
    """Return a line for each key that differs among the runs whose settings are known."""
    tables = [each.settings and dict(_flat(each.settings)) for each in runs]
    known, hidden = [each for each in tables if each], list(_LABELS)
    # A branch reads its parent's copy of the tokenizer, which is the same one at another path.
    tokenizers = {each.state.get("tokenizer") for each in runs if each.settings}
    if len(tokenizers) == 1 and None not in tokenizers:
        hidden.append("model.tokenizer_path")
    sections = list(dict.fromkeys(key.partition(".")[0] for each in known for key in each))
    keys = dict.fromkeys(key for each in known for key in each if key not in hidden)
    return [
        [f"  {key}", *(_setting(each.get(key)) if each else ABSENT for each in tables)]
        for key in sorted(keys, key=lambda key: sections.index(key.partition(".")[0]))
        if any(each.get(key) != known[0].get(key) for each in known)
    ]


def _flat(table: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each value under a key of its own, such as data.sources[1].weight."""
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}.")
        elif isinstance(value, list) and all(isinstance(each, dict) for each in value):
            yield from _flat({f"{key}[{i}]": each for i, each in enumerate(value)}, prefix)
        elif value is not None:
            yield prefix + key, value


def _setting(value: Any) -> str:
    return value if isinstance(value, str) and value and value.isprintable() else show(value)


def _final(run: Run, metric: str) -> str:
    """Return the metric's last value, with its step if the run has gone on since."""
    row = next((row for row in reversed(run.rows) if metric in row), None)
    if row is None:
        return ABSENT
    stale = f" (step {row['step']:,.0f})" if row["step"] < run.rows[-1]["step"] else ""
    return _number(row[metric], 5) + stale


def _number(value: float, digits: int) -> str:
    if not math.isfinite(value):
        return "not finite"
    return f"{value:,.0f}" if 10 ** (digits - 1) <= abs(value) < 1e15 else f"{value:.{digits}g}"


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:,.1f} h"


def _tables(lines: list[Line], width: float) -> Iterator[str]:
    """Yield the lines as aligned text, with as many runs in each table as fit."""
    count = len(lines[0])
    widths = [max(len(line[i]) for line in lines if line[i:]) + 2 for i in range(count)]
    groups: list[list[int]] = [[0]]
    for column in range(1, count):
        if groups[-1][1:] and sum(widths[i] for i in [*groups[-1], column]) - 2 > width:
            groups.append([0])
        groups[-1].append(column)
    for group in groups:
        cells = ([line[i].ljust(widths[i]) for i in group if line[i:]] for line in lines)
        yield "\n".join("".join(each).rstrip() for each in cells)
