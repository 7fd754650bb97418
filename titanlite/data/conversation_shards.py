"""Tokenizes conversations into shards, and reads those. The cache and token folders hold them.

A shard is one file, with little-endian integers:
- A header: MAGIC, the format, and the numbers of tokens and of conversations.
- Each token in 4 bytes. The highest bit says that it is trained, and the others are its id.
- For each conversation its number of tokens, and how many of them are trained, in 4 bytes each.

A shard does not depend on the sequence length, or on how its file was saved: its checksum keys the
shuffle. Its extension is that of no token file, so that no reader of those takes the bits for ids.
"""

import collections
import functools
import hashlib
import json
import shutil
import struct
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from titanlite.data.cache import Cache
from titanlite.data.chat import BadConversation, ChatEncoder
from titanlite.data.conversation_rows import Row, read_conversations
from titanlite.data.files import File, local_file
from titanlite.data.formats import kind
from titanlite.data.order import digest
from titanlite.data.packing import BATCH_CHARS
from titanlite.data.progress import Progress
from titanlite.data.shards import Counts
from titanlite.data.tokenizing import keyed_groups
from titanlite.errors import ConfigError
from titanlite.log import logger

EXTENSION, MAGIC, FORMAT = ".chat", b"TLCHAT\r\n", 1
TRAINED = np.uint32(1 << 31)
MAX_CONVERSATION_CHARS = 1 << 24  # it is tokenized whole, at over 100 bytes for each character
_HEADER = struct.Struct("<8s3Q")

_Encoded = tuple[np.ndarray, np.ndarray]  # some conversations' tokens, and their two sizes


@dataclass(frozen=True)
class ConversationShard:
    file: File
    checksum: str
    """The SHA-256 of the whole file."""
    tokens: int
    conversations: int

    def read(self, start: int, count: int) -> np.ndarray:
        """Return `count` tokens from `start` on, with their TRAINED bits."""
        return np.frombuffer(self.file.read(_HEADER.size + 4 * start, 4 * count), "<u4")

    def sizes(self) -> np.ndarray:
        """Return each conversation's number of tokens and of trained ones, as two columns."""
        return self.read(self.tokens, 2 * self.conversations).reshape(-1, 2)


def open_shard(file: File, cache: Cache, checksum: str) -> ConversationShard:
    """Open a shard, or raise a ValueError if it is damaged. One in a bucket is not read through."""
    head = file.read(0, _HEADER.size).ljust(_HEADER.size, b"\0")
    magic, version, tokens, conversations = _HEADER.unpack(head)
    if magic == MAGIC and version != FORMAT:
        raise ConfigError(
            f"{file.name} has format {version}, and this titanlite reads {FORMAT}. Upgrade it."
        )
    if magic != MAGIC or file.size != _HEADER.size + 4 * tokens + 8 * conversations:
        raise ValueError(f"{file.name} does not match its header")
    if file.local and _sha256(file, cache) != checksum:
        raise ValueError(f"{file.name} does not match its checksum")
    return ConversationShard(file, checksum, tokens, conversations)


def _sha256(file: File, cache: Cache) -> str:
    def read() -> str:
        with file.open() as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()

    return cache.once(digest("sha256", file.stamp), read)


def tokenize_conversations(
    name: str, files: Sequence[File], column: str, chat: ChatEncoder, cache: Cache
) -> tuple[list[ConversationShard], Counts]:
    """Return the files' shards in the cache. They are made once for all ranks and runs."""
    shards, counts, groups = [], Counts(), keyed_groups(name, files, cache)
    with Progress(f"Tokenizing {name}", files) as progress:
        for group, content in groups:
            kinds = list(map(kind, group))
            key = digest("conversation shard", FORMAT, content, kinds, column, chat.fingerprint)
            shard, entry = _cached(key, _Reader(group, column, progress), chat, cache)
            shards.append(shard)
            counts.documents += shard.conversations
            counts.blank += entry["blank"]
            if entry["unread"]:
                file, row, keys = entry["unread"]
                logger.warning(
                    "%s, row %d has no conversation, and only the fields %s. Such rows are "
                    "skipped, and counted as blank.",
                    *(group[file].name, row, json.dumps(keys, ensure_ascii=False)),
                )
    return shards, counts


class _Reader:
    """Reads the conversations of one shard, and counts the rows that have none."""

    def __init__(self, files: list[File], column: str, progress: Progress) -> None:
        self._files, self._column, self._progress = files, column, progress
        self.blank = 0
        # The first of them that has other fields: its file's index, its row and those fields.
        self.unread: tuple[int, int, list[str]] | None = None

    def __iter__(self) -> Iterator[Row]:
        for index, file in enumerate(self._files):
            with self._progress.reading(file) as watched:
                for row in read_conversations(watched, self._column):
                    if row.fields is not None:
                        yield row
                        continue
                    self.blank += 1
                    if row.unread and not self.unread:
                        self.unread = index, row.number, row.unread[:20]


def _cached(
    key: str, reader: _Reader, chat: ChatEncoder, cache: Cache
) -> tuple[ConversationShard, dict[str, Any]]:
    name = f"{key}{EXTENSION}"
    file = functools.partial(local_file, str(cache.folder / name), rewritable=True)

    def build() -> dict[str, Any]:
        with cache.writing(name) as out, tempfile.TemporaryFile(dir=cache.folder) as sizes:
            _write(out, sizes, _encoded(_batches(reader), chat))
        return {"sha256": _sha256(file(), cache), "blank": reader.blank, "unread": reader.unread}

    entry = cache.once(key, build, lambda found: bool(open_shard(file(), cache, found["sha256"])))
    return open_shard(file(), cache, entry["sha256"]), entry


def _write(out: IO[bytes], sizes: IO[bytes], batches: Iterable[_Encoded]) -> None:
    """Write a shard. The sizes wait in a file of their own, so that memory stays flat."""
    tokens = conversations = 0
    out.write(bytes(_HEADER.size))
    for ids, counts in batches:
        out.write(ids.tobytes())
        sizes.write(counts.tobytes())
        tokens, conversations = tokens + len(ids), conversations + len(counts)
    sizes.seek(0)
    shutil.copyfileobj(sizes, out)
    out.seek(0)
    out.write(_HEADER.pack(MAGIC, FORMAT, tokens, conversations))


def _batches(rows: Iterable[Row]) -> Iterator[list[Row]]:
    batch: list[Row] = []
    cost = 0
    for row in rows:
        if (size := _characters(row.fields)) > MAX_CONVERSATION_CHARS:
            raise ConfigError(
                f"{row.place}: The conversation is over the limit of {MAX_CONVERSATION_CHARS:,} "
                "characters. Shorten or remove it."
            )
        if cost >= BATCH_CHARS:
            yield batch
            batch, cost = [], 0
        batch.append(row)
        cost += size + 256  # a template adds text of its own
    if batch:
        yield batch


def _characters(value: Any) -> int:
    total, left = 0, [value]
    while left:
        if isinstance(each := left.pop(), str):
            total += len(each)
        elif isinstance(each, dict | list):
            left += each.values() if isinstance(each, dict) else each
    return total


def _encoded(batches: Iterable[list[Row]], chat: ChatEncoder) -> Iterator[_Encoded]:
    # With two batches at once, one is tokenized on all cores while Python renders the other.
    with ThreadPoolExecutor(2) as pool:
        pending: collections.deque[Future[_Encoded]] = collections.deque()
        for batch in batches:
            pending.append(pool.submit(_encode, batch, chat))
            if len(pending) > 2:
                yield pending.popleft().result()
        yield from (each.result() for each in pending)


def _encode(rows: list[Row], chat: ChatEncoder) -> _Encoded:
    try:
        encoded = chat.encode_batch([row.fields or {} for row in rows])
    except BadConversation as error:
        raise ConfigError(f"{rows[error.index].place}: {error.reason}") from None
    ids, trained = map(np.concatenate, zip(*encoded, strict=True))
    sizes = [(len(each.ids), np.count_nonzero(each.trained)) for each in encoded]
    return ids.astype("<u4") | trained * TRAINED, np.array(sizes, "<u4")
