"""Checks token files and makes shards of them. What it finds is cached, so each is checked once.

A local file is read through, for its checksum and the range of its ids. A file in a bucket is not:
every new host would download terabytes. Its header, size and first ids are checked here, and the
rest of its ids as they are read.
"""

import dataclasses
import functools
import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from titanlite.data import formats, id_rows, token_files
from titanlite.data.cache import Cache
from titanlite.data.files import File, local_file
from titanlite.data.order import digest
from titanlite.data.prefetch import THREADS, in_threads, pause
from titanlite.data.progress import Progress
from titanlite.data.token_files import Header
from titanlite.data.tokens import RowShard, Shard, check_ids
from titanlite.log import logger

_SCAN_BYTES = 4 << 20


@dataclass
class Counts:
    documents: int = 0
    blank: int = 0


@dataclass(frozen=True)
class Checker:
    """Opens the token files of one job."""

    cache: Cache
    vocab_size: int
    token_dtype: str | None
    needs_ends: bool
    """Whether the job masks documents. Their ends take 8 bytes each in the cache."""

    def shards(self, name: str, files: Sequence[File], column: str | None) -> list[Shard]:
        """Open files of packed ids or, given a `column`, files of rows."""
        local = all(file.local for file in files)
        threads = min(8, os.cpu_count() or 1) if local or column else THREADS
        with Progress(f"Checking {name}", files) as progress:

            def check(file: File) -> Shard:
                with progress.reading(file) as watched:
                    shard = self._rows(watched, column) if column else self._packed(watched)
                check_ids(file, shard.low, shard.high, self.vocab_size)
                return dataclasses.replace(shard, file=file) if shard.file is watched else shard

            shards = list(in_threads((functools.partial(check, each) for each in files), threads))
        if column and (copied := sum(not isinstance(shard, RowShard) for shard in shards)):
            logger.info(
                "%d of the %d files of %s cannot be read at random quickly, so their ids are kept "
                "unpacked in %s.",
                *(copied, len(files), name, self.cache.folder),
            )
        return shards

    def _packed(self, file: File) -> Shard:
        shard = scanned(file, self.cache, self.token_dtype)
        ends = None
        if shard.header.index and self.needs_ends:
            key = digest("ends", _stamps(file), self.token_dtype)
            ends = self.cache.integers(key, lambda: token_files.document_ends(file, shard.header))
        unchecked = None if file.local else self.vocab_size
        return dataclasses.replace(shard, ends=ends, vocab_size=unchecked)

    def _rows(self, file: File, column: str) -> Shard:
        key = digest("rows", file.stamp, column)
        found = self.cache.once(
            key,
            lambda: _scan_rows(file, column, self.cache, key),
            lambda found: all(
                (self.cache.folder / name).stat().st_size == size
                for name, size in found["files"].items()
            ),
        )
        header, ends = Header(**found["header"]), self.cache.folder / f"{key}.ends"
        facts = (header, found["checksum"], found["low"], found["high"], ends)
        if f"{key}.ids" in found["files"]:
            copy = local_file(str(ends.with_suffix(".ids")), rewritable=True)
            return Shard(dataclasses.replace(copy, name=file.name), *facts)
        return RowShard(file, *facts, column=column, entries=ends.with_suffix(".entries"))


def scanned(file: File, cache: Cache, token_dtype: str | None = None) -> Shard:
    """Make a shard of a file of packed ids."""
    found = cache.once(digest("scan", _stamps(file), token_dtype), lambda: _scan(file, token_dtype))
    return Shard(file, Header(**found["header"]), found["checksum"], found["low"], found["high"])


def _stamps(file: File) -> object:
    return file.stamp, file.index and file.index.stamp


class _Summary:
    """Gathers the checksum and the range of ids that pass through it."""

    def __init__(self) -> None:
        self._hash, self._low, self._high = hashlib.sha256(), 0, 0

    def add(self, ids: np.ndarray, dtype: str) -> None:
        pause()
        self._low = min(self._low, int(ids.min(initial=0)))
        self._high = max(self._high, int(ids.max(initial=0)))
        self._hash.update(ids.astype(dtype, copy=False).data)

    def entry(self, header: Header) -> dict[str, Any]:
        facts = {"checksum": self._hash.hexdigest(), "low": self._low, "high": self._high}
        return facts | {"header": dataclasses.asdict(header)}


def _scan(file: File, token_dtype: str | None) -> dict[str, Any]:
    head = file.read(0, token_files.HEAD_BYTES)
    header = formats.HEADER_READERS[formats.kind(file)](file, head, token_dtype)
    summary, dtype = _Summary(), np.dtype(header.dtype)
    if not file.local:
        count = (len(head) - header.offset) // dtype.itemsize
        summary.add(np.frombuffer(head, dtype, count, header.offset), header.dtype)
        entry = summary.entry(header)
        return entry | {"checksum": digest(entry["checksum"], file.size, file.version)}
    if header.index:
        listed = sum(map(len, token_files.document_ends(file, header)))
        header = dataclasses.replace(header, documents=header.documents or listed)
    for offset in range(header.offset, file.size, _SCAN_BYTES):
        summary.add(np.frombuffer(file.read(offset, _SCAN_BYTES), dtype), header.dtype)
    return summary.entry(header)


def _scan_rows(file: File, column: str, cache: Cache, key: str) -> dict[str, Any]:
    """Write where a file's rows end, and either its entry points or a plain copy of its ids."""
    summary, tokens, counts = _Summary(), 0, Counts()
    entries = {0: 0}  # from a token's number to the entry point that begins with it

    def all_ids(ends: IO[bytes]) -> Iterator[np.ndarray]:
        nonlocal tokens
        for block in id_rows.read_blocks(file, column):
            if block.entry is not None:
                entries[tokens] = block.entry
            summary.add(block.ids, "<u4")
            lengths = block.lengths[block.lengths > 0]
            ends.write((tokens + lengths.cumsum(dtype="<i8")).tobytes())
            tokens += len(block.ids)
            counts.documents += len(lengths)
            counts.blank += len(block.lengths) - len(lengths)
            yield block.ids

    def copy(chunks: Iterable[np.ndarray]) -> str:
        with cache.writing(f"{key}.ids") as out:
            out.writelines(ids.astype("<u4").tobytes() for ids in chunks)
        return f"{key}.ids"

    with cache.writing(f"{key}.ends") as ends:
        if not file.local:  # it has to be downloaded whole anyway
            written = copy(all_ids(ends))
        else:
            for _ in all_ids(ends):
                pass
            gaps = np.diff([*entries, tokens]).astype(float)
            if (gaps @ gaps) / 2 > tokens * id_rows.MOST_DECODED[formats.kind(file)]:
                written = copy(block.ids for block in id_rows.read_blocks(file, column))
            else:
                with cache.writing(written := f"{key}.entries") as out:
                    out.write(np.array([list(entries), list(entries.values())], "<i8").tobytes())
    sizes = {name: (cache.folder / name).stat().st_size for name in (f"{key}.ends", written)}
    header = Header("<u4", 0, tokens, counts.documents, blank=counts.blank)
    return summary.entry(header) | {"files": sizes}


def cached_shard(
    cache: Cache, key: str, dtype: np.dtype, make: Callable[[Counts], Iterable[np.ndarray]]
) -> tuple[Shard, Counts]:
    """Return a shard in the cache with the ids that `make` gives, and what `make` has counted."""
    name = f"{key}.npy"

    def shard() -> Shard:
        return scanned(local_file(str(cache.folder / name), rewritable=True), cache)

    def build() -> dict[str, Any]:
        counts = Counts()
        with cache.writing(name) as file:
            _write_npy(file, make(counts), dtype)
        return {"sha256": shard().checksum, "counts": dataclasses.asdict(counts)}

    entry = cache.once(key, build, lambda entry: shard().checksum == entry["sha256"])
    return shard(), Counts(**entry["counts"])


def _write_npy(file: IO[bytes], chunks: Iterable[np.ndarray], dtype: np.dtype) -> None:
    def write_header(count: int) -> None:  # numpy pads it to one length for every count
        file.seek(0)
        np.lib.format.write_array_header_1_0(
            file, {"descr": dtype.str, "fortran_order": False, "shape": (count,)}
        )

    write_header(0)
    write_header(sum(file.write(chunk.tobytes()) for chunk in chunks) // dtype.itemsize)
