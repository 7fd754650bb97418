"""Gives a local path and a URL the few operations that checkpoints need.

A local write is synced to the disk, and a request to a bucket is repeated if it fails. A missing
file raises FileNotFoundError in both. A bucket that cannot be reached raises RunError, so that it
is never mistaken for a damaged checkpoint.
"""

import contextlib
import os
import re
import shutil
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any, Self, TypeVar

from titanlite.errors import ConfigError
from titanlite.redaction import redact
from titanlite.storage import is_url, open_url, retrying

T = TypeVar("T")
R = TypeVar("R")


class Location(ABC):
    """A file or a folder. As a string, it shows no credentials."""

    name: str
    streams: int  # how many transfers one rank runs at once

    @abstractmethod
    def __truediv__(self, name: str) -> Self: ...

    @abstractmethod
    def exists(self) -> bool: ...

    @abstractmethod
    def entries(self) -> list[str]:
        """Return the names in this folder, or none if there is no such folder."""

    @abstractmethod
    def files(self) -> list[str]:
        """Return the relative paths of the files in this folder, at any depth."""

    @abstractmethod
    def sizes(self, names: Iterable[str]) -> dict[str, int]:
        """Return the sizes of those of the named files that exist in this folder."""

    @abstractmethod
    def read(self, start: int = 0, length: int | None = None) -> bytes: ...

    @abstractmethod
    def fill(self, write: Callable[[IO[bytes]], T]) -> T:
        """Create this file by calling `write`, which may be called again after a failure."""

    @abstractmethod
    def delete(self) -> None:
        """Delete this file, or this folder with all that is in it, if it exists."""

    def write(self, content: bytes) -> None:
        self.fill(lambda file: file.write(content))


class LocalPath(Location):
    """A path on a local or mounted file system."""

    streams = 1

    def __init__(self, path: Path) -> None:
        self.path, self.name = path, path.name

    def __str__(self) -> str:
        return str(self.path)

    __fspath__ = __str__

    def __truediv__(self, name: str) -> Self:
        return type(self)(self.path / name)

    def exists(self) -> bool:
        return self.path.exists()

    def entries(self) -> list[str]:
        return os.listdir(self.path) if self.path.is_dir() else []

    def files(self) -> list[str]:
        found = (each for each in self.path.rglob("*") if each.is_symlink() or not each.is_dir())
        return [each.relative_to(self.path).as_posix() for each in found]

    def sizes(self, names: Iterable[str]) -> dict[str, int]:
        paths = {name: self.path / name for name in names}
        return {name: path.stat().st_size for name, path in paths.items() if path.is_file()}

    def read(self, start: int = 0, length: int | None = None) -> bytes:
        with self.path.open("rb") as file:
            file.seek(start)
            return file.read(length)

    def fill(self, write: Callable[[IO[bytes]], T]) -> T:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("wb") as file:
            result = write(file)
            file.flush()
            os.fsync(file.fileno())
        return result

    def delete(self) -> None:
        if self.path.is_dir() and not self.path.is_symlink():
            shutil.rmtree(self.path)
        else:
            self.path.unlink(missing_ok=True)


class BucketPath(Location):
    """A path in anything that fsspec reaches. It relies on neither renames nor locks."""

    streams = 8  # one connection gets only a small part of an object store's bandwidth

    def __init__(self, filesystem: Any, path: str, url: str) -> None:
        self._filesystem, self._path, self._url = filesystem, path.rstrip("/"), url.rstrip("/")
        self.name = self._path.rpartition("/")[2]
        # Object stores have no folders, and asking one for a folder can create a whole bucket.
        self._has_folders = not filesystem.async_impl

    def __str__(self) -> str:
        return redact(self._url)

    def __truediv__(self, name: str) -> Self:
        return type(self)(self._filesystem, f"{self._path}/{name}", f"{self._url}/{name}")

    def exists(self) -> bool:
        # fsspec's own `exists` can take a failed request for a missing file.
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            return bool(self._request("Looking for", self._filesystem.info))
        return False

    def entries(self) -> list[str]:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            paths = self._request("Listing", self._filesystem.ls, detail=False)
            return [name for name in map(self._relative, paths) if name]
        return []

    def files(self) -> list[str]:
        return list(self._sizes())

    def sizes(self, names: Iterable[str]) -> dict[str, int]:
        present = self._sizes()
        return {name: present[name] for name in names if name in present}

    def read(self, start: int = 0, length: int | None = None) -> bytes:
        end = None if length is None else start + length
        return self._request("Reading", self._filesystem.cat_file, start=start or None, end=end)

    def fill(self, write: Callable[[IO[bytes]], T]) -> T:
        from fsspec.spec import AbstractBufferedFile

        def upload(path: str) -> T:
            self._make_parent()
            file = self._filesystem.open(path, "wb")
            try:
                result = write(file)
                file.close()
            except BaseException:
                if isinstance(file, AbstractBufferedFile):  # closing it would store half a file
                    with contextlib.suppress(Exception):
                        file.discard()
                    file.closed = True
                raise
            return result

        return self._request("Writing", upload)

    def copy_to(self, target: "BucketPath") -> None:
        """Copy this file within its store, which needs no download."""

        def copy(path: str) -> None:
            target._make_parent()
            self._filesystem.cp_file(path, target._path)

        self._request("Copying", copy)

    def delete(self) -> None:
        # One file at a time, because `rm` reads a path as a glob and hides a failure.
        if files := self.files():
            list(concurrently(BucketPath.delete_file, (self / name for name in files), 32))
        if self._has_folders and self.exists():
            self._request("Deleting", self._filesystem.rm, recursive=True)
        elif not files:
            self.delete_file()

    def delete_file(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._request("Deleting", self._filesystem.rm_file)

    def _sizes(self) -> dict[str, int]:
        found = self._request("Listing", self._filesystem.find, detail=True)
        # Some tools stand for a folder with an empty object whose name ends in a slash.
        sizes = {self._relative(k): v["size"] for k, v in found.items() if not k.endswith("/")}
        return {name: size for name, size in sizes.items() if name}

    def _relative(self, path: str) -> str:
        return path.strip("/")[len(self._path.strip("/")) :].strip("/")

    def _make_parent(self) -> None:
        if self._has_folders:
            self._filesystem.makedirs(self._path.rpartition("/")[0], exist_ok=True)

    def _request(self, action: str, method: Callable[..., T], **options: Any) -> T:
        return retrying(lambda: method(self._path, **options), f"{action} {self}")


def locate(place: str | Path | Location) -> Location:
    """Return the location that a path or a URL names."""
    if isinstance(place, Location):
        return place
    text = re.sub(r"^(file|local)://", "", str(place))
    if not is_url(text):
        return LocalPath(Path(os.path.expanduser(text)))
    filesystem, path = open_url(text)
    # s3://$BUCKET/run with the variable unset would otherwise mean a bucket named "run".
    if filesystem.async_impl and re.match(r"\w+://(/|$)", text):
        raise ConfigError(f'"{redact(text)}" names no bucket. Write it as s3://bucket/folder.')
    return BucketPath(filesystem, path, text)


def concurrently(function: Callable[[T], R], items: Iterable[T], threads: int) -> Iterator[R]:
    """Yield `function(item)` for each item in order, working on at most `threads` at once."""
    if threads == 1:
        yield from map(function, items)
        return
    with ThreadPoolExecutor(threads, "transfer") as pool:
        running: deque[Future[R]] = deque()
        for item in items:
            running.append(pool.submit(function, item))
            if len(running) == threads:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
