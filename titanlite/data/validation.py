"""The held-out batches: the same sequences at every call, however many ranks share them."""

import bisect
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from titanlite.config import Config
from titanlite.data.batch import Batch, make_batch
from titanlite.data.cache import Cache, Counts
from titanlite.data.loader import OpenedSource
from titanlite.data.order import digest
from titanlite.data.packing import pack_in_batches, token_dtype
from titanlite.data.stream import Stream
from titanlite.data.tokens import Tokens
from titanlite.errors import ConfigError
from titanlite.log import logger


class HeldOut:
    def __init__(
        self, parts: Sequence[OpenedSource], config: Config, separator: int | None
    ) -> None:
        settings, training, self.separator = config.validation, config.training, separator
        self._boundary = separator if config.model.document_masking else None
        self.seq_len = settings.seq_len or training.seq_len
        self.local_batch_size = settings.local_batch_size or training.local_batch_size
        # validation.steps counts global batches, so that the layout does not change the set.
        step = (
            training.global_batch_size
            if training.global_batch_size > 0
            else training.local_batch_size
        )
        self._limit = settings.samples or (None if settings.steps == -1 else settings.steps * step)
        cache, wanted = (
            Cache(config.data.cache_folder),
            self._limit and self._limit * self.seq_len + 1,
        )
        self._sources = [
            _tokens(part, wanted, cache) for part in parts
        ]  # any download or fault precedes training

    def batches(self, *, dp_rank: int, dp_size: int) -> Iterator[Batch]:
        """As many batches on each rank, all of one shape. Where there is no row or token, the label is IGNORE."""
        starts = [
            0,
            *itertools.accumulate(
                -(-(len(tokens) - 1) // self.seq_len) for tokens in self._sources
            ),
        ]
        count = min(starts[-1], self._limit or starts[-1])
        for first in range(0, count, self.local_batch_size * dp_size):
            batch = np.full((self.local_batch_size, self.seq_len + 1), -1, np.int64)
            for out, number in zip(batch, range(first + dp_rank, count, dp_size), strict=False):
                window = (
                    number * starts[-1] // count
                )  # a limited set is spread over all the files and sources
                index = bisect.bisect_right(starts, window) - 1
                self._sources[index].read((window - starts[index]) * self.seq_len, out)
            yield make_batch(batch, self._boundary)


def _tokens(part: OpenedSource, wanted: int | None, cache: Cache) -> Tokens:
    tokens = (
        _fetch(part.content, wanted, cache) if isinstance(part.content, Stream) else part.content
    )
    if len(tokens) < 2:
        raise ConfigError(
            f"The validation data from {part.name} has {len(tokens)} tokens, too few to score. Give it more text, or "
            "raise validation.fraction."
        )
    return tokens


def _fetch(stream: Stream, wanted: int | None, cache: Cache) -> Tokens:
    """The stream's first tokens, or all of them, downloaded once."""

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
    return Tokens([cache.shard(key, token_dtype(stream.tokenizer), chunks)[0]])
