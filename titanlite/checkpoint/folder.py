"""Adds checkpoints to their folder and removes them, so that a kill at any moment is safe.

Only rank 0 changes the folder. A checkpoint is complete once its marker, the manifest, is written.
A file system and a bucket differ in how they hide what is not complete, and in how they keep a
second job out: `LocalFolder` and `BucketFolder` hold those differences, and nothing else.
"""

import contextlib
import os
import re
import shutil
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import IO

from titanlite.checkpoint.claim import LOCK, this_process
from titanlite.checkpoint.format import MANIFEST, SHARD_SUFFIX, read_manifest
from titanlite.checkpoint.location import BucketPath, LocalPath, Location, concurrently
from titanlite.checkpoint.store import ALL_KINDS, PARTIAL, marker, numbered
from titanlite.errors import ConfigError, RunError
from titanlite.log import logger

_FLAG = re.compile(rf"{re.escape(PARTIAL)}((superseded-[0-9-]+\+)?({ALL_KINDS})-[0-9]+)")


class CheckpointFolder(ABC):
    """The checkpoint folder as one launch changes it. `name` is an entry such as step-500."""

    def __init__(self, location: Location, launch: str) -> None:
        self.location, self.launch = location, launch

    @abstractmethod
    def draft(self, name: str) -> Location:
        """Return where the ranks write a checkpoint. A rank of an earlier launch may still be
        writing, so either this or `shard_name` holds the launch's time."""

    @abstractmethod
    def shard_name(self, rank: int, number: int) -> str: ...

    @abstractmethod
    def begin(self, name: str) -> None:
        """Prepare for the ranks to write."""

    @abstractmethod
    def commit(self, name: str, seal: Callable[[], bytes]) -> None:
        """Complete the draft. `seal` writes its last files, and returns the marker's content."""

    @abstractmethod
    def add(self, name: str, write: Callable[[Path], None]) -> None:
        """Add a folder that `write` creates, whole or not at all, at a local path."""

    @abstractmethod
    def _remove(self, name: str) -> None: ...

    @abstractmethod
    def _move(self, name: str, into: str) -> None: ...

    def take_over(self) -> None:
        """Make the folder this launch's own, and delete what earlier ones left half done."""
        self.clean()

    def clean(self) -> None:
        """Delete whatever is half written or half deleted."""
        for entry in self.location.entries():
            if flag := _FLAG.fullmatch(entry):
                flagged = self.location / flag[1].replace("+", "/")
                if not (flagged / marker(flagged.name)).exists():
                    flagged.delete()
            if entry.startswith(PARTIAL):
                with contextlib.suppress(OSError):  # it is never mistaken for a checkpoint
                    (self.location / entry).delete()

    def set_aside(self, after_step: int) -> None:
        """Move later checkpoints, damaged or not, to where no resume takes them for this run's."""
        into = f"superseded-{self.launch}"
        for step, path in numbered(self.location, ALL_KINDS):
            if step > after_step:
                logger.warning(
                    "Moving %s, which this run does not continue, to %s.",
                    path.name,
                    self.location / into,
                )
                self._move(path.name, into)

    def retain(self, count: int) -> None:
        """Keep the newest `count` of the checkpoints that are whole and hold only our files."""
        try:
            paths = [path for _, path in numbered(self.location)]
            for path in list(filter(_is_ours, paths))[count:] if len(paths) > count else ():
                self._remove(path.name)
        except (OSError, ConfigError, RunError) as error:
            logger.warning("An old checkpoint could not be removed: %s", error)


class LocalFolder(CheckpointFolder):
    """On a file system, each change takes effect in one rename, and `claimed` holds a lock."""

    location: LocalPath

    def draft(self, name: str) -> LocalPath:
        return self.location / f"{PARTIAL}{name}-{self.launch}"

    def shard_name(self, rank: int, number: int) -> str:
        return f"__{rank}_{number}{SHARD_SUFFIX}"

    def begin(self, name: str) -> None:
        self.draft(name).path.mkdir(parents=True, exist_ok=True)

    def commit(self, name: str, seal: Callable[[], bytes]) -> None:
        draft = self.draft(name)
        (draft / marker(name)).write(seal())
        for folder, _, _ in os.walk(draft):
            sync(Path(folder))
        publish(draft.path, self.location.path / name)

    def add(self, name: str, write: Callable[[Path], None]) -> None:
        write(self.location.path / name)

    def _remove(self, name: str) -> None:
        shutil.rmtree((self.location.path / name).rename(self.draft(name)))

    def _move(self, name: str, into: str) -> None:
        (self.location.path / into).mkdir(exist_ok=True)
        (self.location.path / name).rename(self.location.path / into / name)


class BucketFolder(CheckpointFolder):
    """In a bucket, a checkpoint is written under its final name, with a flag file beside it.

    A flagged checkpoint without its marker is half written or half deleted. One that lacks both is
    damaged, and is kept. Without locks, a dead job cannot be told from a live one. So the newest
    launch writes its name into the folder, and an earlier one stops when it finds that name there.
    """

    location: BucketPath

    def draft(self, name: str) -> BucketPath:
        return self.location / name

    def shard_name(self, rank: int, number: int) -> str:
        return f"__{rank}_{number}.{self.launch}{SHARD_SUFFIX}"

    def take_over(self) -> None:
        (self.location / LOCK).write(self._signature())
        super().take_over()

    def clean(self) -> None:
        self._check_owner()
        super().clean()

    def set_aside(self, after_step: int) -> None:
        self._check_owner()
        super().set_aside(after_step)

    def begin(self, name: str) -> None:
        self._check_owner()
        if (self.draft(name) / marker(name)).exists():
            raise FileExistsError("something else has been put there")
        self._flag(name).write(b"")

    def commit(self, name: str, seal: Callable[[], bytes]) -> None:
        draft = self.draft(name)
        try:
            self._check_owner()
            content = seal()
            self._check_owner()
        except TakenOver:  # the new owner may have cleaned the folder before these arrived
            for file in draft.files():
                if self.launch in file:
                    (draft / file).delete_file()
            raise
        (draft / marker(name)).write(content)
        self._flag(name).delete_file()

    def add(self, name: str, write: Callable[[Path], None]) -> None:
        with tempfile.TemporaryDirectory(prefix="titanlite-") as scratch:
            source, draft = LocalPath(Path(scratch, name)), self.draft(name)
            write(source.path)

            def upload(file: str) -> None:
                def send(target: IO[bytes]) -> None:
                    with open(source / file, "rb") as content:
                        shutil.copyfileobj(content, target)

                (draft / file).fill(send)

            self.begin(name)
            list(concurrently(upload, set(source.files()) - {marker(name)}, draft.streams))
            self.commit(name, (source / marker(name)).read)

    def _remove(self, name: str) -> None:
        self._flag(name).write(b"")
        (self.location / name / marker(name)).delete_file()
        (self.location / name).delete()
        self._flag(name).delete_file()

    def _move(self, name: str, into: str) -> None:
        source, target = self.location / name, self.location / into / name
        files, flag = set(source.files()), self._flag(f"{into}+{name}")
        flag.write(b"")
        for batch in (files - {marker(name)}, files & {marker(name)}):
            list(concurrently(lambda file: (source / file).copy_to(target / file), batch, 32))
        flag.delete_file()
        self._remove(name)

    def _flag(self, name: str) -> BucketPath:
        return self.location / f"{PARTIAL}{name}"

    def _signature(self) -> bytes:
        return f"{this_process()}, launched at {self.launch}".encode()

    def _check_owner(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            if (owner := (self.location / LOCK).read()) != self._signature():
                raise TakenOver(
                    f'checkpoint.folder = "{self.location}" has been taken over by another job '
                    f"({owner.decode(errors='replace')}), so this one stops without saving. Give "
                    "each run a folder of its own."
                )


class TakenOver(ConfigError):
    """A later launch writes to this job's bucket folder. Restarting would only take it back."""


def open_folder(location: Location, launch: str) -> CheckpointFolder:
    """Return the kind of folder that suits the location."""
    return (LocalFolder if isinstance(location, LocalPath) else BucketFolder)(location, launch)


def _is_ours(path: Location) -> bool:
    try:
        listed = {MANIFEST, *read_manifest(path)["files"]}
    except ConfigError:
        return False
    linked = isinstance(path, LocalPath) and path.path.is_symlink()
    return not linked and listed.issuperset(path.files())


def publish(draft: Path, path: Path) -> None:
    """Give a finished local folder its name, in a way that outlasts a power cut."""
    draft.rename(path)
    sync(path.parent)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
