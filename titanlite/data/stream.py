"""Reads a Hub dataset as it is needed, without downloading it first.

A fixed number of readers, called lanes, share the dataset. Each fills the same rows of every global
batch, so the batches do not depend on the number of ranks.

In each epoch the files are shuffled and dealt out to the lanes, as many to each. Every lane also
reads an even share of each file that is left over, so that with files of one size all lanes end the
epoch together.
"""

import itertools
import zlib
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from titanlite.data.files import File
from titanlite.data.formats import read_rows
from titanlite.data.order import deal, digest, mix, permute, visit
from titanlite.data.packing import pack
from titanlite.data.prefetch import pause
from titanlite.data.tokenizer import Tokenizer
from titanlite.log import logger

BLOCK_ROWS = 256  # shuffled and tokenized together; saved positions count in these

# The files that a lane has finished, the block in its next file, and the token in that block.
Place = tuple[int, int, int]


@dataclass(frozen=True)
class Stream:
    """Describes a streamed dataset, or one side of it under validation.fraction."""

    name: str
    files: list[File]
    column: str
    tokenizer: Tokenizer
    fraction: float = 0.0
    held_out: bool = False
    """Which side of the fraction to read."""

    @property
    def fingerprint(self) -> str:
        content = [file.version for file in self.files]
        return digest(
            content, self.column, self.tokenizer.fingerprint, self.fraction, self.held_out
        )

    def keeps(self, text: str) -> bool:
        return (
            self.fraction > 0 and zlib.crc32(text.encode()) < self.fraction * 2**32
        ) == self.held_out

    def documents(self) -> Iterator[str]:
        return (
            text
            for file in self.files
            for text in read_rows(file, self.column)
            if text and self.keeps(text)
        )

    def count_tokens(self, enough: int) -> int:
        """Count the tokens, but read no further once there are `enough`."""
        count = 0
        for text in self.documents():
            if (count := count + len(pack(self.tokenizer, [text]))) >= enough:
                break
        return count


class Lane:
    """Reads one lane's share of a stream as an endless run of tokens."""

    def __init__(
        self, stream: Stream, lane: int, lanes: int, key: int | None, place: Place
    ) -> None:
        self._stream, self._lane, self._lanes, self._key = stream, lane, lanes, key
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

    def _read_blocks(
        self, first_entry: int, first_block: int
    ) -> Iterator[tuple[int, int, np.ndarray]]:
        stream, key = self._stream, self._key
        for entry in itertools.count(first_entry):
            epoch, index, part, parts = deal(entry, self._lane, self._lanes, len(stream.files))
            file = stream.files[visit(epoch * len(stream.files) + index, len(stream.files), key)]
            blank = 0
            rows = read_rows(file, stream.column, first_block * BLOCK_ROWS, part, parts)
            for block in itertools.count(first_block):
                pause()
                if not (texts := list(itertools.islice(rows, BLOCK_ROWS))):
                    break
                blank += texts.count(None)
                if key is not None:
                    block_key = mix(mix(key, entry * self._lanes + self._lane), block)
                    texts = [texts[permute(i, len(texts), block_key)] for i in range(len(texts))]
                if kept := [text for text in texts if text and stream.keeps(text)]:
                    yield entry, block, pack(stream.tokenizer, kept)
            if blank and not epoch:
                logger.info("Lane %d skipped %d blank rows of %s.", self._lane, blank, file.name)
            first_block = 0
