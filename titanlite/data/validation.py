"""Yields the held-out batches: the same sequences at every call, however many ranks share them."""

import bisect
import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from titanlite.config import Config
from titanlite.data.batch import Batch, make_batch
from titanlite.data.cache import Cache
from titanlite.data.conversations import Conversations, Packed
from titanlite.data.opening import OpenedSource
from titanlite.data.order import digest
from titanlite.data.packing import pack_in_batches, token_dtype
from titanlite.data.prefetch import THREADS, in_threads
from titanlite.data.shards import Counts, cached_shard
from titanlite.data.stream import Stream
from titanlite.data.tokens import Tokens
from titanlite.errors import ConfigError
from titanlite.log import logger


class HeldOut:
    """Holds one validation set. Making it does any download, so a fault precedes training."""

    def __init__(self, parts: Sequence[OpenedSource], config: Config) -> None:
        settings, training = config.validation, config.training
        self._masking = config.model.document_masking
        self.seq_len = settings.seq_len or training.seq_len
        self.local_batch_size = settings.local_batch_size or training.local_batch_size
        # validation.steps counts global batches, so that the layout does not change the set.
        global_batch = training.global_batch_size
        step = global_batch if global_batch > 0 else training.local_batch_size
        self._limit = settings.samples or (None if settings.steps == -1 else settings.steps * step)
        wanted = self._limit and self._limit * self.seq_len + 1
        cache = Cache(config.data.cache_folder)
        contents = [_content(part, wanted, cache) for part in parts]
        self._parts = [
            dataclasses.replace(part, content=content)
            for part, content in zip(parts, contents, strict=True)
        ]
        self._threads = THREADS if any(content.is_slow for content in contents) else 0
        self._packed = [_packed(part, self.seq_len) for part in parts]
        self.has_conversations = any(self._packed)
        sequences = (
            len(packed) if packed else -(-(len(content) - 1) // self.seq_len)
            for content, packed in zip(contents, self._packed, strict=True)
        )
        self._starts = [0, *itertools.accumulate(sequences)]

    def count_batches(self, dp_size: int) -> int:
        count = min(self._starts[-1], self._limit or self._starts[-1])
        return -(-count // (self.local_batch_size * dp_size))

    def batches(self, *, dp_rank: int, dp_size: int) -> Iterator[Batch]:
        """Yield as many batches on each rank, all of one shape. Padding has the label IGNORE."""
        count = min(self._starts[-1], self._limit or self._starts[-1])
        steps = self.count_batches(dp_size)
        numbers = range(dp_rank, steps * self.local_batch_size * dp_size, dp_size)
        reads = (functools.partial(self._sequence, number, count) for number in numbers)
        sequences = in_threads(reads, self._threads)
        for _ in range(steps):
            taken = itertools.islice(sequences, self.local_batch_size)
            yield Batch(*map(np.concatenate, zip(*taken, strict=True)))

    def _sequence(self, number: int, count: int) -> Batch:
        row, ends = np.full(self.seq_len + 1, -1, np.int64), np.zeros(self.seq_len + 1, bool)
        if number < count:
            window = number * self._starts[-1] // count  # a limited set is spread over all the data
            index = bisect.bisect_right(self._starts, window) - 1
            if packed := self._packed[index]:
                return packed.sequence(window - self._starts[index])
            start = (window - self._starts[index]) * self.seq_len
            self._parts[index].fill(start, row, ends if self._masking else None)
        return make_batch(row[None], ends=ends[None] if self._masking else None)


def _packed(part: OpenedSource, seq_len: int) -> Packed | None:
    if not isinstance(part.content, Conversations):
        return None
    packed = part.content.packed(seq_len)
    packed.check(part.name, "validation")
    logger.info("Packed from %s, for validation: %s", part.name, packed.describe())
    packed.warn_if_many_are_too_long(part.name, "validation")
    return packed


def _content(part: OpenedSource, wanted: int | None, cache: Cache) -> Tokens | Conversations:
    content = part.content
    if isinstance(content, Conversations):
        if not len(content):
            raise ConfigError(
                f"The validation data from {part.name} has no conversation. Give it some, or raise "
                "validation.fraction."
            )
        return content
    tokens = _download(content, wanted, cache) if isinstance(content, Stream) else content
    if len(tokens) < 2:
        raise ConfigError(
            f"The validation data from {part.name} has {len(tokens)} tokens, too few to score. "
            "Give it more text, or raise validation.fraction."
        )
    return tokens


def _download(stream: Stream, wanted: int | None, cache: Cache) -> Tokens:
    """Put the stream's first tokens, or all of them, into the cache."""

    def chunks(_: Counts) -> Iterator[np.ndarray]:
        amount = (
            f"the first {wanted:,} tokens" if wanted else "all (validation.samples sets a limit)"
        )
        logger.info("Downloading the validation data from %s: %s.", stream.name, amount)
        count = 0
        for chunk in pack_in_batches(stream.tokenizer, stream.documents()):
            yield chunk[: wanted and wanted - count]
            count += len(chunk)
            if wanted and count >= wanted:
                return

    key = digest("stream", stream.fingerprint, wanted)
    return Tokens([cached_shard(cache, key, token_dtype(stream.tokenizer), chunks)[0]])
