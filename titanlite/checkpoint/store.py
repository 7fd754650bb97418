"""Finds the checkpoints in a folder. Nothing here changes the folder, so any process may look."""

import re
from collections.abc import Iterator
from pathlib import Path

from titanlite.checkpoint.format import MANIFEST, Damaged, Saved, open_checkpoint, unreadable
from titanlite.checkpoint.location import Location, locate
from titanlite.config import Config
from titanlite.errors import ConfigError
from titanlite.log import logger
from titanlite.storage import is_url

PARTIAL = ".titanlite-partial-"  # begins the name of whatever is being written or deleted
ALL_KINDS = "step|weights|hf"


def checkpoint_folder(config: Config) -> Location:
    folder = config.checkpoint.folder
    return locate(folder if is_url(folder) else Path(config.job.dump_folder, folder))


def marker(name: str) -> str:
    """Return the file that is written last in `step-N`, `weights-N` or `hf-N`."""
    return "config.json" if name.startswith("hf-") else MANIFEST


def numbered(place: str | Path | Location, kinds: str = "step") -> list[tuple[int, Location]]:
    """Return the folder's `step-N` entries, newest first, without those that are half written."""
    folder, found = locate(place), []
    try:
        names = set(folder.entries())
        for name in names:
            match = re.fullmatch(rf"(?:{kinds})-([0-9]+)", name)
            if match and (PARTIAL + name not in names or (folder / name / marker(name)).exists()):
                found.append((int(match[1]), name))
    except OSError as error:
        raise unreadable(folder, error) from None
    return [(step, folder / name) for step, name in sorted(found, reverse=True)]


def sound_checkpoints(folder: Location) -> Iterator[Saved]:
    """Yield the checkpoints that open, newest first. If some exist and none opens, raise."""
    paths, faults = [path for _, path in numbered(folder)], []
    for path in paths:
        try:
            yield open_checkpoint(path)
        except Damaged as damaged:
            pass_over(damaged)
            faults.append(damaged)
    if faults and len(faults) == len(paths):
        raise none_sound(folder, faults[0])


def find_checkpoint(place: str | Path | Location) -> Saved | None:
    """Open the checkpoint at a path or URL, or the newest in a checkpoint or dump folder."""
    path = locate(place)
    try:
        if (path / MANIFEST).exists() or (path / ".metadata").exists():
            return open_checkpoint(path)
    except OSError as error:
        raise unreadable(path, error) from None
    return next(sound_checkpoints(path if numbered(path) else path / "checkpoint"), None)


def pass_over(damaged: Damaged) -> None:
    logger.warning("Passing over the checkpoint %s: %s.", damaged.path, damaged.cause)


def none_sound(folder: Location, newest: Damaged) -> ConfigError:
    return ConfigError(
        f"No checkpoint in {folder} is sound ({newest.path}: {newest.cause}). Restore one from a "
        "copy, or start a new run in another folder."
    )
