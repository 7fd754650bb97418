"""Finds the history that led to a run, and says where the run began.

A run keeps a copy of its ancestors' rows. One that an earlier release began has only the path in
checkpoint.initial_load_path, so its parent is looked up there. Only local paths are followed: a
run may be somebody else's, and has no say in which hosts this command reaches.
"""

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path

from titanlite.errors import ConfigError
from titanlite.metrics.lineage import Ancestor
from titanlite.storage import is_url
from titanlite.study.curves import Stretch
from titanlite.study.runs import Run, read_run

_STEP_FOLDER = re.compile(r"(?:step|weights)-([0-9]+)")


def ancestors_of(run: Run, visited: frozenset[str] = frozenset()) -> list[Ancestor]:
    """Return the ancestors, oldest first. The rows of one that cannot be found are None."""
    listed = _from_settings(run) if run.lineage.ancestors is None else run.lineage.ancestors
    if not listed or listed[0].rows is not None or listed[0].path in visited:
        return listed
    oldest = listed[0]
    if (found := _look_up(oldest.path)) is None:
        return listed
    rows, clock = (
        [row for row in each if row["step"] <= oldest.step] for each in (found.rows, found.clock)
    )
    if rows and "tokens_seen" in (last := rows[-1]) and last["step"] == oldest.step:
        oldest.tokens_seen = int(last["tokens_seen"])
    oldest.rows, oldest.clock = ("\n".join(map(json.dumps, each)) for each in (rows, clock))
    return [*ancestors_of(found, visited | {oldest.path}), *listed]


def compared_run(ancestor: Stretch, runs: Sequence[Run]) -> Run | None:
    """Return the run that the ancestor is a checkpoint of. Its rows tell, wherever it now lies."""
    if not (rows := ancestor.rows):
        return None
    # The rows hold timings, so no other run has the same at both ends. As text, NaN equals NaN.
    last = len(rows) - 1
    ends = repr(rows[:1] + rows[last:])
    return next((it for it in runs if repr(it.rows[:1] + it.rows[last : last + 1]) == ends), None)


def origin_notes(run: Run, ancestors: Sequence[Stretch], runs: Sequence[Run]) -> list[str]:
    """Say what the run started from, and which ancestors are no longer where they were."""
    notes, is_parent = [], True
    if averaged := run.state.get("averaged"):
        notes.append(
            f"is the mean of {', '.join(averaged)}. Its settings, tokens and time are those of "
            "one of them, and titanlite evaluate gives its metrics"
        )
        is_parent = False
    for stretch in reversed(ancestors):
        each, among = stretch.ancestor, compared_run(stretch, runs)
        assert each is not None
        gone = not (is_url(each.path) or os.path.exists(each.path))
        what = f"{among.name if among else each.path} at step {each.step:,}"
        if each.averaged:
            what = f"the average {each.path}, whose history is that of its latest checkpoint"
        if each.rows is None:
            fault = "has been moved or deleted" if gone else "cannot be read from here"
            what += f". That {fault}, so its history and its time are left out"
        elif gone and not among:
            what += ". That checkpoint has been moved or deleted, but its history is known"
        if is_parent:
            notes.append(f"{'branched from' if each.continued else 'took its weights from'} {what}")
        elif each.rows is None or (gone and not among):
            notes.append(f"descends from {what}")
        is_parent = False
    if run.lineage.ancestors is None and not ancestors:
        source = (run.settings or {}).get("checkpoint.initial_load_path") or "another model"
        notes.append(f"started from {source}, at no recorded step, so no earlier history is shown")
    return notes


def _from_settings(run: Run) -> list[Ancestor]:
    """Work out the parent of a run that recorded none, if its step can be told."""
    if not run.settings or not (source := run.settings["checkpoint.initial_load_path"]):
        return []  # a later launch has left the key out
    continued = not run.settings["checkpoint.initial_load_model_only"]
    first = next((row for row in run.rows if row.get("tokens_seen", 0) > 0 < row["step"]), None)
    if not is_url(source):
        source = os.path.abspath(_launch_folder(run) / os.path.expanduser(source))
    if named := _STEP_FOLDER.fullmatch(os.path.basename(source.rstrip("/"))):
        step = int(named[1])
    elif continued and first:  # the parent may have gone on since, so its newest step is no guide
        every = run.settings["metrics.log_freq"]
        step = (int(first["step"]) - 1) // every * every
    else:
        return []
    tokens = round(step * first["tokens_seen"] / first["step"]) if first else 0
    return [Ancestor(source, step, tokens, continued)]


def _launch_folder(run: Run) -> Path:
    """Return the folder that the run's relative paths start from, judging by where it lies."""
    assert run.settings is not None
    here = Path(os.path.abspath(str(run.place)))
    if _STEP_FOLDER.fullmatch(here.name):
        here = here.parent.parent
    parts = Path(os.path.normpath(run.settings["job.dump_folder"])).parts
    if parts and here.parts[-len(parts) :] == parts and len(parts) < len(here.parts):
        return here.parents[len(parts) - 1]
    return Path.cwd()


def _look_up(path: str) -> Run | None:
    """Read an ancestor. If checkpoint.keep_latest_k has removed it, its run still has the rows."""
    if is_url(path):
        return None
    pruned = _STEP_FOLDER.fullmatch(os.path.basename(path)) and not os.path.exists(path)
    try:
        found = read_run(str(Path(path).parent.parent) if pruned else path)
    except (ConfigError, OSError):
        return None
    return found if found.rows else None
