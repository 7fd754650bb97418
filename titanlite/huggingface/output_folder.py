"""Makes an export appear whole or not at all, and clears away what a killed one left.

Files are written in a hidden scratch folder on the same disk. A new folder then appears by one
rename. An existing empty one cannot be replaced, since it may be a mount point or a shell's working
folder, so the files are moved into it.
"""

import contextlib
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from titanlite.checkpoint.folder import PARTIAL, publish, sync
from titanlite.errors import ConfigError

_SCRATCH = f"{PARTIAL}export-"


@contextlib.contextmanager
def output_folder(out: Path, last: str) -> Iterator[Path]:
    """Yield a folder whose files end up in `out`, unless there is an error.

    The file named `last` arrives last, so that its presence says that the others are there.
    """
    target = Path(os.path.realpath(out))
    exists = os.path.lexists(target)
    for place in (target, target.parent):
        _remove_abandoned(place)
    if exists and (not target.is_dir() or any(target.iterdir())):
        raise ConfigError(f"{out} exists and is not an empty folder. Remove it, or name another.")
    target.parent.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(prefix=_SCRATCH, dir=target if exists else target.parent) as at,
        open(Path(at, "lock"), "w") as lock,
    ):
        with contextlib.suppress(OSError):  # some shared filesystems have no locks
            fcntl.flock(lock, fcntl.LOCK_EX)
        folder = Path(at, "model")  # the scratch folder itself is readable by its owner alone
        folder.mkdir()
        yield folder
        for each in [*folder.rglob("*"), folder]:
            sync(each)
        if exists:
            _move_files(folder, target, last)
        else:
            publish(folder, target)


def _move_files(folder: Path, target: Path, last: str) -> None:
    names = sorted(os.listdir(folder), key=last.__eq__)
    if taken := [name for name in names if os.path.lexists(target / name)]:
        raise ConfigError(f"{target / taken[0]} has appeared meanwhile. Use another folder.")
    try:
        for name in names:
            (folder / name).rename(target / name)
    except BaseException:
        for name in set(names) - set(os.listdir(folder)):
            (target / name).rename(folder / name)
        raise
    sync(target)


def _remove_abandoned(place: Path) -> None:
    """Remove the scratch folders whose lock nobody holds: their exports were killed."""
    for model in place.glob(f"{_SCRATCH}*/model"):  # it is made once the lock is held
        with contextlib.suppress(OSError), open(model.with_name("lock"), "a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(model.parent)
