"""A Hub dataset, read as it is needed by a fixed number of lanes.

The files of all epochs form one endless seeded list, and lane `l` of `n` reads entries l, l + n, l + 2n and so on.
Where there are fewer files than lanes, an entry is every k-th row of a file.
"""

import itertools
import zlib
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from titanlite.data.order import digest, mix, permute, visit
from titanlite.data.packing import pack
from titanlite.data.prefetch import pause
from titanlite.data.records import File, read_rows
from titanlite.data.tokenizer import Tokenizer
from titanlite.errors import ConfigError
from titanlite.log import logger

BLOCK_ROWS = 256  # shuffled and tokenized together; saved positions count in these

Place = tuple[int, int, int]  # entry in the list of files, block in that entry, token in that block


@dataclass(frozen=True)
class Stream:
    name: str
    files: list[File]
    column: str
    tokenizer: Tokenizer
    fraction: float = 0.0
    held_out: bool = False
    """Which side of the fraction to read."""

    @property
    def fingerprint(self) -> str:
        content = [file.content_id for file in self.files]
        return digest(content, self.column, self.tokenizer.fingerprint, self.fraction, self.held_out)

    def keeps(self, text: str) -> bool:
        return (self.fraction > 0 and zlib.crc32(text.encode()) < self.fraction * 2**32) == self.held_out

    def documents(self) -> Iterator[str]:
        return (text for file in self.files for text in read_rows(file, self.column) if text and self.keeps(text))

    def count_tokens(self, enough: int) -> int:
        count = 0
        for text in self.documents():
            if (count := count + len(pack(self.tokenizer, [text]))) >= enough:
                break
        return count


class Lane:
    def __init__(self, stream: Stream, lanes: int, key: int | None, place: Place) -> None:
        self._stream, self._lanes, self._key = stream, lanes, key
        self._entry, self._block, self._at = place
        self._blocks = self._read_blocks(self._entry, self._block)
        self._tokens: np.ndarray | None = None

    @property
    def place(self) -> Place:
        return self._entry, self._block, self._at

    def read(self, out: np.ndarray) -> None:
        """Fill `out`, and stay on its last token, which the next sample starts with."""
        if self._tokens is None:
            self._entry, self._block, self._tokens = next(self._blocks)
        filled = 0
        while True:
            part = self._tokens[self._at : self._at + len(out) - filled]
            out[filled : filled + len(part)] = part
            filled += len(part)
            if filled == len(out):
                self._at += len(part) - 1
                return
            (self._entry, self._block, self._tokens), self._at = next(self._blocks), 0

    def _read_blocks(self, entry: int, first_block: int) -> Iterator[tuple[int, int, np.ndarray]]:
        stream, key = self._stream, self._key
        parts = -(-self._lanes // len(stream.files))
        entries, barren = len(stream.files) * parts, 0
        while barren < max(16, entries // self._lanes):
            index, part = divmod(visit(entry, entries, key), parts)
            if entry and entry % entries == 0 and not first_block:
                logger.info("%s begins epoch %d.", stream.name, entry // entries + 1)
            rows = read_rows(stream.files[index], stream.column, first_block * BLOCK_ROWS * parts)
            mine, blank, barren = itertools.islice(rows, part, None, parts), 0, barren + 1
            for block in itertools.count(first_block):
                pause()
                if not (texts := list(itertools.islice(mine, BLOCK_ROWS))):
                    break
                blank += texts.count(None)
                if key is not None:
                    block_key = mix(mix(key, entry), block)
                    texts = [texts[permute(i, len(texts), block_key)] for i in range(len(texts))]
                if kept := [text for text in texts if text and stream.keeps(text)]:
                    barren = 0
                    yield entry, block, pack(stream.tokenizer, kept)
            if blank and entry < entries:
                logger.info("Skipped %d blank rows of %s.", blank, stream.files[index].name)
            entry, first_block = entry + self._lanes, 0
        raise ConfigError(f"{stream.name} has too few documents for {self._lanes} lanes. Lower data.lanes.")
