"""Gathers the runs of one comparison: their names, their histories, and the metrics to show."""

import itertools
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from titanlite.errors import ConfigError, did_you_mean
from titanlite.metrics.experts import BY_LAYER
from titanlite.storage import is_url
from titanlite.study.ancestry import ancestors_of, origin_notes
from titanlite.study.curves import Stretch, stretches
from titanlite.study.runs import Run, read_run

_PLACES = ("step", "tokens_seen")
# What a model is judged by comes first, and how fast it trained comes last.
_FIRST = ("loss", "val_", "bits_per_byte", "task/")
_LAST = ("grad_norm", "lr", "tps", "tflops", "mfu", "memory_gib")


@dataclass
class Entry:
    run: Run
    stretches: list[Stretch]  # its ancestors', and then its own

    @property
    def own(self) -> Stretch:
        return self.stretches[-1]


def gather(names: Sequence[str]) -> list[Entry]:
    """Read the runs, each with the history that led to it."""
    runs: list[Run] = []
    problems: list[str] = []
    for name in names:
        try:
            runs.append(read_run(name))
        except ConfigError as error:
            problems += error.problems
    places = [str(each.place) for each in runs]
    real = [each if is_url(each) else os.path.realpath(each) for each in places]
    if twice := next((places[i] for i, each in enumerate(real) if each in real[:i]), None):
        problems.append(f"{twice} is named twice. Name each run once.")
    if problems:
        raise ConfigError(*problems)
    for run, name in zip(runs, _short_names(places), strict=True):
        run.name = name
    entries = []
    for run in runs:
        entry = Entry(run, stretches(run, ancestors_of(run)))
        run.notes += origin_notes(run, entry.stretches[:-1], runs)
        entries.append(entry)
    return entries


def metric_names(entries: Sequence[Entry], patterns: Sequence[str] = ()) -> list[str]:
    """Return the metrics that the patterns match, or without patterns, the whole model's."""
    rows = [row for each in entries for row in each.run.rows]
    logged = dict.fromkeys(name for row in rows for name in row if name not in _PLACES)
    if not any(math.isfinite(row.get("mfu", math.nan)) for row in rows):
        logged.pop("mfu", None)  # it is null on a device whose peak is unknown
    names = sorted(logged, key=_rank)
    chosen = []
    for pattern in patterns:
        # A callback may put brackets in a name, which a pattern would read as a set.
        matched = [pattern] if pattern in names else [n for n in names if fnmatchcase(n, pattern)]
        if not matched:
            raise ConfigError(
                f'--metric "{pattern}" matches no metric.{did_you_mean(pattern, names)} These runs '
                f"have {', '.join(names[:40]) or 'none'}{' and more' if names[40:] else ''}."
            )
        chosen += matched
    return list(dict.fromkeys(chosen)) or [each for each in names if not each.startswith(BY_LAYER)]


def _rank(name: str) -> int:
    if name in _LAST:
        return len(_FIRST) + 1 + _LAST.index(name)
    return next((i for i, each in enumerate(_FIRST) if name.startswith(each)), len(_FIRST))


def _short_names(places: Sequence[str]) -> list[str]:
    """Name each run by its path from the folder that they all share, or else as it was given."""
    parts = [Path(each if is_url(each) else os.path.abspath(each)).parts for each in places]
    levels = zip(*(each[:-1] for each in parts), strict=False)
    shared = len(list(itertools.takewhile(lambda names: len(set(names)) == 1, levels)))
    relative = ["/".join(each[shared:]) for each in parts]
    return list(places) if max(map(len, relative)) > max(map(len, places)) else relative
