"""Reads ranges of a dataset's files, whether they lie on a disk or at a URL.

Every read checks that the file is still the one that was listed, so a run never goes on with data
that was rewritten under it. Local reads use pread: a memory map would hold the GIL through every
page fault, which stalls training on a network disk.
"""

import datetime
import functools
import io
import os
import stat
import uuid
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from titanlite import storage
from titanlite.data.prefetch import pause
from titanlite.errors import ConfigError, RunError
from titanlite.log import logger
from titanlite.redaction import redact

OPEN_FILES = 64  # for the whole process, however many sources it reads
LOCAL_READ_BYTES = 64 << 10
REMOTE_READ_BYTES = 4 << 20
# Each store has its own name for what changes when a file is rewritten. The most exact come first.
_VERSION_KEYS = ("ETag", "etag", "generation", "blob_id", "Last-Modified", "mtime", "created")


class BadData(RunError):
    """Reports a fault in a file's content. Before the first step, it counts as bad input."""


@dataclass(frozen=True)
class File:
    """One file of a dataset, as it was when it was listed."""

    name: str
    """The name to show. It holds no credentials."""
    size: int
    version: str
    """Changes whenever the content does. It is empty if the store offers no such value."""
    fetch: Callable[[int, int], bytes]
    """Takes an offset and a count that lie within the file."""
    identity: str = ""
    """Its URL, or its absolute path with no symbolic link in it."""
    local: bool = False
    inode: tuple[int, int] | None = None
    """The device and the inode of a local file that has several hard links."""
    kind: str = ""
    """The extension that stands for its format, if its name does not tell."""
    index: "File | None" = None
    """The file beside a token file that lists its documents."""

    @property
    def stamp(self) -> tuple[str, int, str]:
        """Return a key for cached work on this file, which is new if the file may have changed."""
        return self.identity, self.size, self.version or uuid.uuid4().hex

    def read(self, offset: int, count: int) -> bytes:
        """Return `count` bytes from `offset` on, or fewer at the end of the file."""
        count = min(count, self.size - offset)
        return self.fetch(offset, count) if count > 0 else b""

    def open(self) -> io.BufferedReader:
        buffer = LOCAL_READ_BYTES if self.local else REMOTE_READ_BYTES
        return io.BufferedReader(_Cursor(self), min(buffer, self.size + 1))


class _Cursor(io.RawIOBase):
    """Gives parsers the seekable stream that they expect. They never see a failed request."""

    def __init__(self, file: File) -> None:
        self._file, self._at = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._file.size)[whence]
        return self._at

    def readinto(self, buffer: Any) -> int:
        pause()
        data = self._file.read(self._at, min(len(buffer), 8 * REMOTE_READ_BYTES))
        buffer[: len(data)] = data
        self._at += len(data)
        return len(data)

    def readall(self) -> bytes:  # the inherited one would make a request for every 8 kB
        step = min(REMOTE_READ_BYTES, self._file.size)
        return b"".join(iter(lambda: self.read(step), b""))


def _changed(name: str) -> BadData:
    return BadData(
        f"{name} changed while it was being read. Restore it, or wait until it is whole, and then "
        "start again."
    )


class _Descriptor:
    """Closes with its last reference, so that one thread cannot close it under another's read."""

    def __init__(self, path: str, version: str) -> None:
        self.number = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.number).atexit = False


_descriptor = functools.lru_cache(OPEN_FILES)(_Descriptor)


def local_file(path: str, *, rewritable: bool = False) -> File:
    """Describe a file on a disk. A `rewritable` one can only be replaced by the same content."""
    try:
        listed = os.stat(path)
        if not stat.S_ISREG(listed.st_mode):
            raise ConfigError(f"{path} is not a regular file. Save its content in one.")
        os.close(os.open(path, os.O_RDONLY))
    except OSError as error:
        cause = "it is a broken link" if not os.path.exists(path) and os.path.islink(path) else ""
        raise ConfigError(
            f"{path} cannot be read ({cause or error.strerror}). Repair that, or leave it out."
        ) from None
    # ctime too, since `cp -p` and rsync can change a file and keep its size and mtime.
    version, real = f"{listed.st_mtime_ns}-{listed.st_ctime_ns}", os.path.realpath(path)
    size, known_ctime = listed.st_size, listed.st_ctime_ns

    def fetch(offset: int, count: int) -> bytes:
        nonlocal known_ctime
        try:
            descriptor = _descriptor(real, version)
            data = os.pread(descriptor.number, count, offset)
            now = listed if rewritable else os.fstat(descriptor.number)
        except OSError as error:
            raise BadData(
                f"{path} can no longer be read ({error.strerror}). Restore it, then start again."
            ) from None
        if len(data) < count or (now.st_size, now.st_mtime_ns) != (size, listed.st_mtime_ns):
            raise _changed(path)
        if now.st_ctime_ns != known_ctime:  # chmod, ln and mv do this, and should not end a run
            known_ctime = now.st_ctime_ns
            logger.warning(
                "%s was touched, moved or replaced. What is being read has the same size and "
                "modification time as before, so it is taken to be unchanged.",
                path,
            )
        return data

    inode = (listed.st_dev, listed.st_ino) if listed.st_nlink > 1 else None
    return File(path, size, version, fetch, identity=real, local=True, inode=inode)


def url_file(filesystem: Any, info: dict[str, Any], url: str, retries: int) -> File:
    """Describe a file of an fsspec filesystem, from the filesystem's `info` on it."""
    path, name, version = info["name"], redact(url), _version(info)
    if info.get("size") is None:
        raise ConfigError(f"{name} has no known size, so it cannot be read by ranges. Download it.")

    def request(offset: int, count: int) -> bytes:
        if hasattr(filesystem, "call_s3"):
            data, now = _read_from_s3(filesystem, path, offset, count)
        else:
            data = filesystem.cat_file(path, start=offset, end=offset + count)
            try:
                now = _version(filesystem.info(path))
            except FileNotFoundError as error:  # over HTTP, fsspec says that of any failure
                raise OSError("its version could not be read") from error
        if now != version:
            raise _changed(name)
        if len(data) != count:
            raise OSError(f"{len(data):,} bytes came, for {count:,} asked")
        return data

    def fetch(offset: int, count: int) -> bytes:
        try:
            return retrying(lambda: request(offset, count), f"Reading {name}", retries)
        except FileNotFoundError:
            raise BadData(f"{name} no longer exists. Restore it, then start again.") from None

    return File(name, info["size"], version, fetch, identity=name)


def retrying(request: Callable[[], storage.T], what: str, retries: int) -> storage.T:
    """Repeat a failed request as data.retries says. Closing the loader ends the wait."""
    return storage.retrying(request, what, retries, sleep=pause, setting="data.retries")


def _read_from_s3(filesystem: Any, path: str, offset: int, count: int) -> tuple[bytes, str]:
    """Get a range and the file's version in one request, where fsspec's own calls take two."""
    from fsspec.asyn import sync

    bucket, key, _ = filesystem.split_path(path)
    wanted = {"Bucket": bucket, "Key": key, "Range": f"bytes={offset}-{offset + count - 1}"}
    response = filesystem.call_s3("get_object", **wanted, **filesystem.req_kw)
    try:
        return sync(filesystem.loop, response["Body"].read), _version(response)
    finally:
        filesystem.loop.call_soon_threadsafe(response["Body"].close)


def _version(info: dict[str, Any]) -> str:
    value = next(filter(None, map(info.get, _VERSION_KEYS)), "")
    return str(value.timestamp() if isinstance(value, datetime.datetime) else value).strip('"')
