"""Reads any number of token files as one array of ids, and says where its documents end.

A shard is one file's part of that array. Only the ids that are asked for are read, so the files may
be far larger than memory, and may lie in a bucket.
"""

import bisect
import functools
import hashlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from titanlite.data import id_rows
from titanlite.data.files import OPEN_FILES, BadData, File
from titanlite.data.order import digest
from titanlite.data.prefetch import in_threads
from titanlite.data.token_files import Header

# The order of token files depends on these two, and checkpoints depend on the order.
_SAMPLE_RUNS, _SAMPLE_RUN_TOKENS = 16, 1 << 16


@dataclass(frozen=True)
class Shard:
    """A file of packed ids, and what is known of it."""

    file: File
    header: Header
    checksum: str
    """The SHA-256 of its ids. For a file in a bucket, it is made from the store's version."""
    low: int
    high: int
    """The least and the greatest id that has been seen."""
    ends: Path | None = None
    """A file in the cache with the number of tokens before each document's end."""
    vocab_size: int | None = None
    """Set if the file has not been read through, so that each read must check its ids."""

    @property
    def knows_documents(self) -> bool:
        return self.ends is not None or self.header.row_length > 0 or not self.header.tokens

    @property
    def is_slow(self) -> bool:
        return not self.file.local

    def read(self, start: int, count: int) -> np.ndarray:
        dtype = np.dtype(self.header.dtype)
        data = self.file.read(self.header.offset + start * dtype.itemsize, count * dtype.itemsize)
        ids = np.frombuffer(data, dtype)
        if self.vocab_size is not None:
            check_ids(self.file, int(ids.min()), int(ids.max()), self.vocab_size)
        return ids

    def last_tokens(self, start: int, count: int) -> np.ndarray:
        """Return which of `count` tokens from `start` on are the last of a document, as indices."""
        if width := self.header.row_length:
            return np.arange(width - 1 - start % width, count, width)
        if self.ends is None:
            return np.empty(0, np.int64)
        ends = cached_integers(self.ends)
        low, high = np.searchsorted(ends, [start, start + count], side="right")
        return ends[low:high] - start - 1


@dataclass(frozen=True, kw_only=True)
class RowShard(Shard):
    """A file with a column of ids, which is read in place."""

    column: str
    entries: Path
    """A file in the cache with the first token after each entry point, and then the points."""

    @property
    def is_slow(self) -> bool:
        return True

    def read(self, start: int, count: int) -> np.ndarray:
        firsts, points = cached_integers(self.entries).reshape(2, -1)
        at = np.searchsorted(firsts, start, side="right") - 1
        skip = start - int(firsts[at])
        return id_rows.read_ids(self.file, self.column, int(points[at]), skip, count)


@functools.lru_cache(OPEN_FILES)
def cached_integers(path: Path) -> np.ndarray:
    """Map a file that Cache.integers wrote. A search touches only a few of its pages."""
    try:
        return np.asarray(np.memmap(path, "<i8", "r")) if path.stat().st_size else np.empty(0, int)
    except OSError as error:
        raise BadData(f"{path} can no longer be read ({error.strerror}). Start again.") from None


def check_ids(file: File, low: int, high: int, vocab_size: int) -> None:
    if low < 0 or high >= vocab_size:
        raise BadData(
            f"{file.name} holds the token id {low if low < 0 else high}, and the model's ids run "
            f"from 0 to {vocab_size - 1}. Raise model.vocab_size, or use this model's token files. "
            "If the file has no header, check data.token_dtype."
        )


class Tokens:
    """Holds tokens `start` to `stop` of some shards that are laid end to end."""

    def __init__(self, shards: Sequence[Shard], start: int = 0, stop: int | None = None) -> None:
        self.shards = shards
        self._starts = [0, *itertools.accumulate(shard.header.tokens for shard in shards)]
        self._start, self._stop = start, self._starts[-1] if stop is None else stop

    def __len__(self) -> int:
        return self._stop - self._start

    @property
    def is_slow(self) -> bool:
        """Tell whether reads wait for a network or a decoder, so that threads should share them."""
        return any(shard.is_slow for shard in self.shards)

    @functools.cached_property
    def fingerprint(self) -> str:
        """Return a digest that changes if any id does, but also if the ids are stored otherwise."""
        return self.digest_of([(shard.header.dtype, shard.checksum) for shard in self.shards])

    @property
    def storage(self) -> str:
        """Return a digest of all that `fingerprint` depends on besides the values of the ids."""
        return self.digest_of(
            [
                (each.header.dtype, each.header.tokens, each.vocab_size and each.file.identity)
                for each in self.shards
            ]
        )

    def digest_of(self, content: object) -> str:
        return digest(content, self._start, self._stop)

    def sample(self) -> list[list[str]]:
        """Describe the ids alone, whatever their type, their format and their division into files.

        It reads 2**20 ids at most, spread evenly. If that is all of them, the result is what
        `fingerprint` takes from one file of the narrowest type, such as tokenized text is kept in.
        """
        size = min(len(self), _SAMPLE_RUNS * _SAMPLE_RUN_TOKENS)
        ids, left_out = np.empty(size, np.int64), len(self) - size
        reads = (
            functools.partial(
                self.read,
                first + left_out * number // (_SAMPLE_RUNS - 1),
                ids[first : first + _SAMPLE_RUN_TOKENS],
            )
            for number, first in enumerate(range(0, size, _SAMPLE_RUN_TOKENS))
        )
        list(in_threads(reads))
        dtype = "<u2" if ids.max(initial=0) < 2**16 else "<u4"
        return [[dtype, hashlib.sha256(ids.astype(dtype).data).hexdigest()]]

    def read(self, start: int, out: np.ndarray) -> None:
        """Fill `out` from token `start` on, as far as there are tokens."""
        for shard, first, filled, count in self._pieces(start, len(out)):
            out[filled : filled + count] = shard.read(first, count)

    def mark_ends(self, start: int, out: np.ndarray) -> None:
        """Set `out` where an index or a row makes a token from `start` on a document's last."""
        for shard, first, filled, count in self._pieces(start, len(out)):
            out[filled + shard.last_tokens(first, count)] = True

    def _pieces(self, start: int, most: int) -> Iterator[tuple[Shard, int, int, int]]:
        """Cut a run into pieces: a shard, the start in it, the start in the run, and a count."""
        at, filled, wanted = self._start + start, 0, min(most, len(self) - start)
        while filled < wanted:
            index = bisect.bisect_right(self._starts, at) - 1
            count = min(wanted - filled, self._starts[index + 1] - at)
            yield self.shards[index], at - self._starts[index], filled, count
            at, filled = at + count, filled + count
