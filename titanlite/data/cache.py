"""Keeps the results of work that is done once for all ranks and runs, such as tokenizing text.

An entry is a JSON file. It is written last and by rename, so it exists only when its work is whole.
Processes wait for each other on a file lock, which has no timeout and dies with its holder.
"""

import contextlib
import json
import os
import uuid
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
from filelock import FileLock, Timeout

from titanlite.data.model_files import cache_folder
from titanlite.data.prefetch import pause
from titanlite.errors import ConfigError
from titanlite.log import logger

VERSION = 1  # raise it when the same key would give another result, or an entry changes its fields


class Cache:
    """Stands for the cache's folder, which many processes and threads may use at once."""

    def __init__(self, folder: str | None) -> None:
        version = f"v{VERSION}"
        self.folder = (Path(folder, version) if folder else cache_folder(version)).absolute()
        self._announced_wait = False

    def once(
        self, key: str, make: Callable[[], Any], usable: Callable[[Any], bool] = lambda _: True
    ) -> Any:
        """Return the JSON value under this key. If there is no usable one, one process makes it."""
        entry = self.folder / f"{key}.json"

        def stored() -> Any:
            # What is damaged is made again.
            with contextlib.suppress(FileNotFoundError, ValueError, ConfigError):
                value = json.loads(entry.read_bytes())
                return value if usable(value) else None

        try:
            if (value := stored()) is None:
                with self._lock(key):
                    if (value := stored()) is None:
                        value = make()
                        with publishing(entry) as file:
                            file.write(json.dumps(value).encode())
        except OSError as error:
            raise ConfigError(
                f"The token cache {self.folder} cannot be written ({error}). Set data.cache_folder "
                "to a folder that you can write to and that has room."
            ) from None
        return value

    @contextlib.contextmanager
    def writing(self, name: str) -> Iterator[IO[bytes]]:
        """Write a file that belongs to an entry. Call it while making the entry, under its lock."""
        for abandoned in self.folder.glob(f"{name}.*.partial"):
            abandoned.unlink(missing_ok=True)
        with publishing(self.folder / name) as file:
            yield file

    def integers(self, key: str, make: Callable[[], Iterable[np.ndarray]]) -> Path:
        """Return a file with the integers that `make` gives, each in 8 little-endian bytes."""
        path = self.folder / f"{key}.int64"

        def write() -> int:
            with self.writing(path.name) as file:
                return sum(file.write(chunk.astype("<i8").tobytes()) for chunk in make())

        self.once(key, write, lambda size: path.stat().st_size == size)
        return path

    def _lock(self, key: str) -> contextlib.AbstractContextManager[Any]:
        self.folder.mkdir(parents=True, exist_ok=True)
        lock, seconds = FileLock(self.folder / f"{key}.lock"), 0
        while True:
            with contextlib.suppress(Timeout):
                return lock.acquire(timeout=1)
            pause()
            if (seconds := seconds + 1) >= 5 and not self._announced_wait:
                self._announced_wait = True
                logger.info(
                    "Waiting for another process, which is preparing the same data in %s.",
                    self.folder,
                )


@contextlib.contextmanager
def publishing(path: Path) -> Iterator[IO[bytes]]:
    """Write a file that appears whole or not at all."""
    # The name is unique, in case locks do not span nodes.
    partial = path.with_name(f"{path.name[:48]}.{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
