"""Tokenizes a dataset's text into shards in the cache, once for all ranks and runs.

A shard's key is the content of its files, so text that was moved or copied needs no new tokens.
"""

import dataclasses
import functools
import hashlib
from collections.abc import Iterator, Sequence

import numpy as np

from titanlite.data.cache import Cache
from titanlite.data.files import File
from titanlite.data.formats import kind, read_rows
from titanlite.data.order import digest
from titanlite.data.packing import pack_in_batches, token_dtype
from titanlite.data.progress import Progress
from titanlite.data.shards import Counts, cached_shard
from titanlite.data.tokenizer import Tokenizer
from titanlite.data.tokens import Shard

SHARD_BYTES = 256 << 20  # of input; an interrupted build keeps the shards that it finished


def tokenize(
    name: str, files: Sequence[File], column: str, tokenizer: Tokenizer, cache: Cache
) -> tuple[list[Shard], Counts]:
    groups, shards, total = keyed_groups(name, files, cache), [], Counts()
    with Progress(f"Tokenizing {name}", files) as progress:
        for group, content in groups:
            key = digest("tokens", content, list(map(kind, group)), column, tokenizer.fingerprint)
            job = _Job(group, column, tokenizer, progress)
            shard, counts = cached_shard(cache, key, token_dtype(tokenizer), job.tokens)
            job.reach(sum(file.size for file in group))
            shards.append(shard)
            total.documents += counts.documents
            total.blank += counts.blank
    return shards, total


def keyed_groups(name: str, files: Sequence[File], cache: Cache) -> list[tuple[list[File], str]]:
    """Return the files of each shard, with a digest of their content."""
    with Progress(f"Reading {name}", files) as progress:
        return [(group, _content(group, cache, progress)) for group in _groups(files)]


def _groups(files: Sequence[File]) -> Iterator[list[File]]:
    group, size = [], 0
    for file in files:
        group.append(file)
        size += file.size
        if size >= SHARD_BYTES or file is files[-1]:
            yield group
            group, size = [], 0


def _content(files: list[File], cache: Cache, progress: Progress) -> str:
    """Return a digest of the files' bytes, which are read only if their stamps are new."""
    if all(file.version and not file.local for file in files):
        return digest([file.stamp for file in files])  # this saves a second download
    key = digest("content", [file.stamp for file in files])
    return cache.once(key, lambda: digest([_sha256(file, progress) for file in files]))


def _sha256(file: File, progress: Progress) -> str:
    with progress.reading(file) as watched, watched.open() as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


class _Job:
    """Makes the tokens of one shard, and reports its progress also inside one long document."""

    def __init__(
        self, files: list[File], column: str, tokenizer: Tokenizer, progress: Progress
    ) -> None:
        self._files, self._column, self._tokenizer = files, column, tokenizer
        self._progress = progress
        self._read = self._reported = 0.0  # in bytes

    def tokens(self, counts: Counts) -> Iterator[np.ndarray]:
        documents = self._documents(counts)
        return pack_in_batches(self._tokenizer, documents, lambda x: self.reach(x * self._read))

    def reach(self, done: float) -> None:
        self._progress.advance(done - self._reported)
        self._reported = done

    def _documents(self, counts: Counts) -> Iterator[str]:
        for file in self._files:
            counted = dataclasses.replace(file, fetch=functools.partial(self._fetch, file))
            for text in read_rows(counted, self._column):
                if text is None:
                    counts.blank += 1
                else:
                    counts.documents += 1
                    yield text

    def _fetch(self, file: File, offset: int, count: int) -> bytes:
        self._read += count
        return file.fetch(offset, count)
