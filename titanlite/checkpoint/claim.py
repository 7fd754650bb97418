"""Checks at start-up that a folder can be written, and keeps other jobs out of a local one."""

import contextlib
import errno
import fcntl
import os
import shutil
import socket
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from titanlite.checkpoint.location import LocalPath, Location, locate
from titanlite.checkpoint.ranks import Ranks
from titanlite.checkpoint.store import PARTIAL
from titanlite.errors import ConfigError, RunError
from titanlite.log import logger

LOCK = ".titanlite-lock"


@contextlib.contextmanager
def claimed(place: Path | Location, key: str) -> Iterator[None]:
    """Hold the folder that the config key `key` names, or refuse it by that name."""
    folder = locate(place)
    with contextlib.ExitStack() as held:
        with writable(folder, key):
            if isinstance(folder, LocalPath):
                held.enter_context(_locked(folder.path, key))
                tempfile.TemporaryFile(dir=folder.path).close()  # a kill leaves nothing of it
            else:
                with _removed_on_failure(trial := folder / _trial_name()):
                    trial.write(b"")
                    trial.delete()
        yield


def check_shared(folder: Location, ranks: Ranks, needed_bytes: int) -> None:
    """Check that every rank can write in the checkpoint folder, and that rank 0 sees the files.

    `needed_bytes` is this rank's share of a checkpoint. A collective.
    """
    trial, fault = folder / ranks.on_first(_trial_name), None

    def check(reports: list[tuple[Any, int]]) -> None:
        faults, shares = zip(*reports, strict=True)
        if any(faults):
            raise next(filter(None, faults))
        with writable(folder, "checkpoint.folder"):
            seen = trial.sizes(map(str, range(ranks.count)))
            trial.delete()
        if unseen := [rank for rank in range(ranks.count) if str(rank) not in seen]:
            raise ConfigError(
                f'Rank 0 cannot see what rank {unseen[0]} writes in checkpoint.folder = "{folder}".'
                " Every host must share this folder. If they share none, give a bucket's URL."
            )
        if isinstance(folder, LocalPath) and (free := shutil.disk_usage(folder).free) < sum(shares):
            logger.warning(
                f"A checkpoint takes {sum(shares) / 1e9:.3g} GB, and {folder} has {free / 1e9:.3g} "
                "GB free. Make room before the first save."
            )

    with _removed_on_failure(trial):
        try:
            with writable(folder, "checkpoint.folder"):
                (trial / str(ranks.rank)).write(b"")
        except (ConfigError, RunError) as error:
            fault = error
        reports = ranks.gather((fault, needed_bytes))
        ranks.on_first(lambda: check(reports))


@contextlib.contextmanager
def writable(folder: Location, key: str) -> Iterator[None]:
    """Turn a failure to write in the folder into an error that names its key."""
    try:
        yield
    except OSError as error:
        raise ConfigError(
            f'{key} = "{folder}" cannot be written: {error}. Choose another.'
        ) from None
    except RunError as error:  # the store may be back by the time the job restarts
        raise RunError(f'{key} = "{folder}" cannot be written. {error}') from None


def this_process() -> str:
    return f"process {os.getpid()} on {socket.gethostname()}"


def _trial_name() -> str:
    return f"{PARTIAL}{uuid.uuid4().hex}"


@contextlib.contextmanager
def _removed_on_failure(trial: Location) -> Iterator[None]:
    """Leave no trial file behind after an error or a signal."""
    try:
        yield
    except BaseException:
        with contextlib.suppress(OSError, RunError):
            trial.delete()
        raise


@contextlib.contextmanager
def _locked(folder: Path, key: str) -> Iterator[None]:
    """Hold a lock that the system drops when this process ends, however it ends."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / LOCK).open("a+", errors="replace") as file:
        try:
            # Unlike flock's, this lock is not kept alive by a forked child.
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                file.seek(0)
                raise ConfigError(
                    f'{key} = "{folder}" is in use by another job ({file.read()}). End that job, '
                    "or use another folder."
                ) from None
            logger.warning(
                "%s cannot be locked (%s), so nothing keeps a second job out of it.", folder, error
            )
        for leftover in folder.glob(f"{PARTIAL}*"):
            shutil.rmtree(leftover, ignore_errors=True)
        file.truncate(0)
        os.write(file.fileno(), this_process().encode())
        yield
