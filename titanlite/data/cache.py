"""Work that is done once for all ranks and runs: tokenizing text, checking token files, listing a Hub dataset.

An entry is a JSON file, written last and by rename, so it exists only when its work is whole. Processes wait on a file
lock, which has no timeout and dies with its holder.
"""

import contextlib
import dataclasses
import hashlib
import json
import os
import sys
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
from filelock import FileLock, Timeout

from titanlite.data.order import digest
from titanlite.data.packing import pack_in_batches, token_dtype
from titanlite.data.records import File, read_rows
from titanlite.data.tokenizer import Tokenizer
from titanlite.data.tokens import Shard, scan_shard, write_shard
from titanlite.errors import ConfigError
from titanlite.log import logger

VERSION = 1  # raise it when the same files would give other tokens, or an entry changes its fields
SHARD_BYTES = 256 << 20  # of input; an interrupted build keeps the shards that it finished
QUIET_SECONDS = 1  # shorter work shows no progress


@dataclasses.dataclass
class Counts:
    documents: int = 0
    blank: int = 0


class Cache:
    def __init__(self, folder: str | None) -> None:
        default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "titanlite")
        self.folder = (Path(folder) if folder else default).expanduser().absolute() / f"v{VERSION}"

    def once(
        self, key: str, make: Callable[[], Any], usable: Callable[[Any], bool] = lambda _: True
    ) -> Any:
        entry = self.folder / f"{key}.json"

        def stored() -> Any:
            with contextlib.suppress(
                FileNotFoundError, ValueError, ConfigError
            ):  # what is damaged is made again
                value = json.loads(entry.read_bytes())
                return value if usable(value) else None

        try:
            if (value := stored()) is None:
                with self._lock(key):
                    if (value := stored()) is None:
                        value = make()
                        with _publishing(entry) as file:
                            file.write(json.dumps(value).encode())
        except OSError as error:
            raise ConfigError(
                f"The token cache {self.folder} cannot be written ({error}). Set data.cache_folder to a folder "
                "that you can write to and that has room."
            ) from None
        return value

    def _lock(self, key: str) -> contextlib.AbstractContextManager[Any]:
        self.folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.folder / f"{key}.lock")
        try:
            return lock.acquire(timeout=5)
        except Timeout:
            logger.info(
                "Waiting for another process, which is preparing the same data in %s.", self.folder
            )
            return lock.acquire()

    def checked(self, path: str) -> Shard:
        """A token file, read through only the first time."""
        found = self.once(
            digest("check", _stamps([path])), lambda: dataclasses.asdict(scan_shard(path))
        )
        return Shard(**found | {"path": path})

    def shard(
        self, key: str, dtype: np.dtype, make: Callable[[Counts], Iterable[np.ndarray]]
    ) -> tuple[Shard, Counts]:
        path = self.folder / f"{key}.npy"

        def build() -> dict[str, Any]:
            for abandoned in self.folder.glob(f"{path.name}.*.partial"):
                abandoned.unlink(missing_ok=True)
            counts = Counts()
            with _publishing(path) as file:
                write_shard(file, make(counts), dtype)
            return {"sha256": self.checked(str(path)).sha256, "counts": dataclasses.asdict(counts)}

        entry = self.once(
            key, build, lambda entry: self.checked(str(path)).sha256 == entry["sha256"]
        )
        return self.checked(str(path)), Counts(**entry["counts"])

    def tokenized(
        self, name: str, files: list[File], column: str, tokenizer: Tokenizer
    ) -> tuple[list[Shard], Counts]:
        with contextlib.closing(_Progress(name, sum(file.size for file in files))) as progress:
            built = [self._tokenize(group, column, tokenizer, progress) for group in _groups(files)]
        total = Counts(
            sum(counts.documents for _, counts in built), sum(counts.blank for _, counts in built)
        )
        return [shard for shard, _ in built], total

    def _tokenize(
        self, files: list[File], column: str, tokenizer: Tokenizer, progress: "_Progress"
    ) -> tuple[Shard, Counts]:
        # The key is the content, so a copy needs no new tokens. The stamps save reading that content at every start.
        paths, read = [file.name for file in files], 0
        stamps = _stamps(paths)
        content = self.once(
            digest("content", stamps), lambda: digest([_sha256(path) for path in paths])
        )
        opened: IO[bytes]

        def documents(counts: Counts) -> Iterator[str]:
            nonlocal opened, read
            for file in files:
                opened = file.open()
                for text in read_rows(dataclasses.replace(file, open=lambda: opened), column):  # noqa: B023
                    counts.documents += text is not None
                    counts.blank += text is None
                    if text is not None:
                        yield text
                read += file.size
            if _stamps(paths) != stamps:
                raise ConfigError(
                    f"{progress.name} changed while it was being read. Start again when it is whole."
                )

        def make(counts: Counts) -> Iterator[np.ndarray]:
            return pack_in_batches(
                tokenizer, documents(counts), lambda x: progress.show(x * (read + opened.tell()))
            )

        key = digest(
            "tokens", content, [file.kind for file in files], column, tokenizer.fingerprint
        )
        result = self.shard(key, token_dtype(tokenizer), make)
        progress.done += sum(file.size for file in files)
        return result


@contextlib.contextmanager
def _publishing(path: Path) -> Iterator[IO[bytes]]:
    partial = path.with_name(
        f"{path.name}.{uuid.uuid4().hex}.partial"
    )  # unique, in case locks do not span nodes
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _stamps(paths: list[str]) -> list[tuple[str, int, int, int]]:
    # ctime too, since `cp -p` and rsync can change a file and keep its size and mtime.
    stats = {os.path.abspath(path): os.stat(path) for path in paths}
    return [
        (path, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path, stat in stats.items()
    ]


def _sha256(path: str) -> str:
    try:
        with open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise ConfigError(
            f"{path} cannot be read ({error.strerror}). Repair that, or leave it out."
        ) from None


def _groups(files: Sequence[File]) -> Iterator[list[File]]:
    group, size = [], 0
    for file in files:
        group.append(file)
        size += file.size
        if size >= SHARD_BYTES or file is files[-1]:
            yield group
            group, size = [], 0


class _Progress:
    """A bar on a terminal, and otherwise two lines a minute. Not in the log, as any rank may be the one at work."""

    def __init__(self, name: str, total: int) -> None:
        self.name, self.done, self._total = name, 0, total
        self._due = time.monotonic() + QUIET_SECONDS
        self._bar: Any = None

    def show(self, beyond_done: float) -> None:
        if time.monotonic() < self._due:
            return
        label, done = f"Tokenizing {self.name}", self.done + beyond_done
        if not sys.stderr.isatty():
            print(
                f"{label}: {done / self._total:.0%} of {self._total / 1e6:,.0f} MB", file=sys.stderr
            )
            self._due = time.monotonic() + 30
        elif self._bar is None:
            from rich import console, markup, progress

            self._bar = progress.Progress(console=console.Console(stderr=True), transient=True)
            self._bar.add_task(markup.escape(label), total=self._total, completed=done)
            self._bar.start()
        else:
            self._bar.update(0, completed=done)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.stop()
