"""The held-out batches: the same sequences at every call, however many ranks share them."""

import bisect
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from titanlite.config import Config
from titanlite.data.cache import Cache, Counts
from titanlite.data.loader import Part
from titanlite.data.order import digest
from titanlite.data.packing import pack_in_batches, token_dtype
from titanlite.data.stream import Stream
from titanlite.data.tokens import Tokens
from titanlite.errors import ConfigError
from titanlite.log import logger


class HeldOut:
    def __init__(self, parts: Sequence[Part], config: Config, separator: int | None) -> None:
        self.separator = separator
        self.seq_len = config.validation.seq_len or config.training.seq_len
        self.local_batch_size = config.validation.local_batch_size or config.training.local_batch_size
        self.step_size = max(config.training.global_batch_size, 0)
        """The sequences in one of validation.steps: a training step's, so that the layout does not change the set."""
        self._parts, self._config, self._cache = parts, config, Cache(config.data.cache_folder)
        self._tokens(self._limit(dp_size=1))  # the long download, and any fault, come before training

    def validation_batches(self, *, dp_rank: int, dp_size: int) -> Iterator[np.ndarray]:
        """As many batches on each rank, all of one shape. Where there is no row or token, the id is -1."""
        limit = self._limit(dp_size)
        sources = self._tokens(limit)
        starts = [0, *itertools.accumulate(-(-(len(tokens) - 1) // self.seq_len) for tokens in sources)]
        count = min(starts[-1], limit or starts[-1])
        for first in range(0, count, self.local_batch_size * dp_size):
            batch = np.full((self.local_batch_size, self.seq_len + 1), -1, np.int64)
            for out, number in zip(batch, range(first + dp_rank, count, dp_size), strict=False):
                window = number * starts[-1] // count  # a limited set is spread over all the files and sources
                index = bisect.bisect_right(starts, window) - 1
                sources[index].read((window - starts[index]) * self.seq_len, out)
            yield batch

    def _limit(self, dp_size: int) -> int | None:
        settings, size = self._config.validation, self.step_size or self._config.training.local_batch_size * dp_size
        return settings.samples or (None if settings.steps == -1 else settings.steps * size)

    def _tokens(self, limit: int | None) -> list[Tokens]:
        sources, wanted = [], limit and limit * self.seq_len + 1
        for part in self._parts:
            tokens = self._fetch(part.content, wanted) if isinstance(part.content, Stream) else part.content
            if len(tokens) < 2:
                raise ConfigError(
                    f"The validation data from {part.name} has {len(tokens)} tokens, too few to score. Give it more "
                    "text, or raise validation.fraction."
                )
            sources.append(tokens)
        return sources

    def _fetch(self, stream: Stream, wanted: int | None) -> Tokens:
        """The stream's first tokens, or all of them, downloaded once."""

        def chunks(_: Counts) -> Iterator[np.ndarray]:
            amount = f"the first {wanted:,} tokens" if wanted else "all (validation.samples sets a limit)"
            logger.info("Downloading the validation data from %s: %s.", stream.name, amount)
            count = 0
            for chunk in pack_in_batches(stream.tokenizer, stream.documents()):
                yield chunk[: wanted and wanted - count]
                count += len(chunk)
                if wanted and count >= wanted:
                    return

        key = digest("stream", stream.fingerprint, wanted)
        return Tokens([self._cache.shard(key, token_dtype(stream.tokenizer), chunks)[0]])
