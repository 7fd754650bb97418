"""Token files on disk, and reading any run of them as one array.

Reads use pread. A memory map would hold the GIL through every page fault, which stalls training on a network disk.
"""

import bisect
import functools
import hashlib
import itertools
import os
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import IO

import numpy as np

from titanlite.data.order import digest
from titanlite.errors import ConfigError, RunError

_SCAN_TOKENS = 1 << 22


@dataclass(frozen=True)
class Shard:
    """A 1-D .npy file of ids, and what one pass over it found."""

    path: str
    dtype: str
    offset: int
    tokens: int
    low: int
    high: int
    sha256: str


def write_shard(file: IO[bytes], chunks: Iterable[np.ndarray], dtype: np.dtype) -> None:
    def write_header(count: int) -> None:  # numpy pads it to one length for every count
        file.seek(0)
        np.lib.format.write_array_header_1_0(
            file, {"descr": dtype.str, "fortran_order": False, "shape": (count,)}
        )

    write_header(0)
    write_header(sum(file.write(chunk.tobytes()) for chunk in chunks) // dtype.itemsize)


def scan_shard(path: str) -> Shard:
    try:
        array = np.lib.format.open_memmap(
            path, mode="r"
        )  # for the header, and a check of the file's length
    except (ValueError, OSError, EOFError) as error:
        raise ConfigError(
            f"{path} is not a whole .npy file of token ids ({error}). Write it with numpy.save."
        ) from None
    if array.ndim != 1 or array.dtype.kind not in "iu":
        raise ConfigError(
            f"{path} holds {array.dtype} values in the shape {array.shape}. A token file is a 1-D array of integers: "
            "save ids.reshape(-1).astype('uint32')."
        )
    extremes, content = [], hashlib.sha256()
    with open(path, "rb") as file:
        file.seek(array.offset)
        for start in range(0, len(array), _SCAN_TOKENS):
            chunk = np.fromfile(file, array.dtype, min(_SCAN_TOKENS, len(array) - start))
            extremes += [int(chunk.min()), int(chunk.max())]
            content.update(chunk.data)
    low, high = min(extremes, default=0), max(extremes, default=0)
    return Shard(path, array.dtype.str, array.offset, len(array), low, high, content.hexdigest())


class _Descriptor:
    """Closes with its last reference, so that one thread's eviction cannot close it under another's read."""

    def __init__(self, path: str) -> None:
        self.number = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.number).atexit = False


class Tokens:
    """Tokens `start` to `stop` of some shards laid end to end."""

    def __init__(self, shards: Sequence[Shard], start: int = 0, stop: int | None = None) -> None:
        self.shards = shards
        self._starts = [0, *itertools.accumulate(shard.tokens for shard in shards)]
        self._start, self._stop = start, self._starts[-1] if stop is None else stop
        self._open = functools.lru_cache(64)(_Descriptor)

    def __len__(self) -> int:
        return self._stop - self._start

    @functools.cached_property
    def fingerprint(self) -> str:
        return digest(
            [(shard.dtype, shard.sha256) for shard in self.shards], self._start, self._stop
        )

    def read(self, start: int, out: np.ndarray) -> None:
        """Fill `out` from token `start` on, as far as there are tokens."""
        at, filled, wanted = self._start + start, 0, min(len(out), len(self) - start)
        while filled < wanted:
            index = bisect.bisect_right(self._starts, at) - 1
            shard, count = self.shards[index], min(wanted - filled, self._starts[index + 1] - at)
            width = int(shard.dtype[2:])
            try:
                file = self._open(shard.path)
                data = os.pread(
                    file.number, count * width, shard.offset + (at - self._starts[index]) * width
                )
                if len(data) < count * width:
                    raise OSError("it has become shorter")
            except OSError as error:
                raise RunError(
                    f"{shard.path} can no longer be read ({error}). Restore it, then resume."
                ) from None
            out[filled : filled + count] = np.frombuffer(data, shard.dtype)
            at, filled = at + count, filled + count
