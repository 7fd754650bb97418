"""Packs whole conversations into sequences, so that each is trained as if it stood alone.

Positions restart with each conversation, which is also what keeps attention within it. Boundaries
and padding are known from the shards' sizes, and never from an id: a message may hold any token.
The packing is worked out once and cached. An epoch is one visit to each of its sequences.
"""

import bisect
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from titanlite.config.shapes import IGNORE
from titanlite.data.batch import Batch
from titanlite.data.bin_packing import assign
from titanlite.data.cache import Cache
from titanlite.data.conversation_shards import TRAINED, ConversationShard
from titanlite.data.order import digest
from titanlite.data.prefetch import THREADS, in_threads
from titanlite.data.tokens import cached_integers, check_ids
from titanlite.errors import ConfigError
from titanlite.log import logger

PACKING = 1  # raise it when the same conversations would be packed otherwise


class Conversations:
    """Holds conversations `start` to `stop` of some shards that are laid end to end."""

    def __init__(
        self,
        shards: Sequence[ConversationShard],
        cache: Cache,
        vocab_size: int,
        start: int = 0,
        stop: int | None = None,
    ) -> None:
        self.shards, self.cache, self._vocab_size = shards, cache, vocab_size
        self._firsts = [0, *itertools.accumulate(shard.tokens for shard in shards)]
        total = sum(shard.conversations for shard in shards)
        self._start, self._stop = start, total if stop is None else stop

    def __len__(self) -> int:
        return self._stop - self._start

    def between(self, start: int, stop: int | None) -> "Conversations":
        return Conversations(self.shards, self.cache, self._vocab_size, start, stop)

    @property
    def is_slow(self) -> bool:
        return not all(shard.file.local for shard in self.shards)

    @functools.cached_property
    def fingerprint(self) -> str:
        """Return a digest that changes with any id or mask, and with the way of packing."""
        return digest(PACKING, [shard.checksum for shard in self.shards], self._start, self._stop)

    def packed(self, seq_len: int, *, scatter: bool = False) -> "Packed":
        """Return the sequences. With `scatter`, neighbours in a file are not kept together."""
        return Packed(self, seq_len, scatter)

    def read(self, first: int, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return ids of one conversation, from a token of all the shards, and which are trained."""
        index = bisect.bisect_right(self._firsts, first) - 1
        tokens = self.shards[index].read(first - self._firsts[index], count)
        ids = tokens & ~TRAINED
        check_ids(self.shards[index].file, 0, int(ids.max()), self._vocab_size)
        return ids, tokens >= TRAINED

    def sizes(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each conversation's first token, its length, and its number of trained tokens."""
        lengths, trained = np.concatenate([x.sizes() for x in self.shards], dtype=np.int64).T
        own = slice(self._start, self._stop)
        return (np.cumsum(lengths) - lengths)[own], lengths[own], trained[own]


class Summary(NamedTuple):
    """Counts what one epoch of packed conversations holds."""

    sequences: int
    tokens: int  # without the padding
    trained: int
    shortened: int  # conversations that were too long, and are cut after an answer
    left_out: int  # those of which not even the first answer fits
    longest: int  # before any was cut


class Packed:
    """Holds the sequences of some conversations at one sequence length."""

    def __init__(self, conversations: Conversations, seq_len: int, scatter: bool) -> None:
        self.conversations, self.seq_len = conversations, seq_len
        key = digest("packing", conversations.fingerprint, seq_len, scatter)
        self._plan = conversations.cache.integers(key, lambda: self._make_plan(scatter))
        self.summary = Summary(*cached_integers(self._plan)[: len(Summary._fields)].tolist())

    def __len__(self) -> int:
        return self.summary.sequences

    def sequence(self, number: int) -> Batch:
        """Return one sequence, as a batch of one row.

        Each token of its padding has position 0, so it attends only to itself.
        """
        plan = cached_integers(self._plan)[len(Summary._fields) :]
        low, high = plan[number : number + 2]
        inputs, positions = np.zeros((2, self.seq_len), np.int64)
        labels, at = np.full(self.seq_len, IGNORE, np.int64), 0
        for first, length in plan[len(self) + 1 :].reshape(-1, 2)[low:high].tolist():
            own = slice(at, at + length)
            inputs[own], trained = self.conversations.read(first, length)
            positions[own] = np.arange(length)
            labels[own][:-1] = np.where(trained[1:], inputs[own][1:], IGNORE)
            at += length
        return Batch(inputs[None], labels[None], positions[None])

    def check(self, name: str, section: str) -> None:
        """Refuse conversations of which nothing fits. `section` is the one that sets seq_len."""
        if not len(self):
            raise ConfigError(
                f"No conversation of {name} has its first answer end within {section}.seq_len = "
                f"{self.seq_len:,} tokens. Raise it: the longest has {self.summary.longest:,}."
            )

    def warn_if_many_are_too_long(self, name: str, section: str) -> None:
        """Warn if over a tenth of the conversations are too long, which is seldom intended."""
        share = (self.summary.shortened + self.summary.left_out) / len(self.conversations)
        if share > 0.1:
            logger.warning(
                "%s of the conversations of %s are cut or left out. Raise %s.seq_len from %s: the "
                "longest has %s tokens.",
                *(f"{share:.0%}", name, section, f"{self.seq_len:,}", f"{self.summary.longest:,}"),
            )

    def describe(self) -> str:
        """Say how full the sequences are, and what became of conversations that are too long."""
        found, slots = self.summary, len(self) * self.seq_len
        padding = (slots - found.tokens) / max(1, slots)
        share = found.trained / max(1, found.tokens)
        too_long = "No conversation is too long."
        if count := found.shortened + found.left_out:
            too_long = (
                f"Too long: {count:,}, of up to {found.longest:,} tokens ({found.shortened:,} cut "
                f"after the last answer that fits, {found.left_out:,} left out because none does)."
            )
        kept = len(self.conversations) - found.left_out
        return (
            f"{kept:,} conversation{'s' * (kept != 1)} in {len(self):,} "
            f"sequence{'s' * (len(self) != 1)} of {self.seq_len:,} tokens, with {padding:.1%} "
            f"padding. {share:.1%} of their tokens carry loss. {too_long}"
        )

    def _make_plan(self, scatter: bool) -> Iterator[np.ndarray]:
        """Yield the summary, where each sequence's conversations begin in the list, and the list.

        The list has each conversation's first token and its length.
        """
        firsts, lengths, trained = self.conversations.sizes()
        if len(lengths) > 50_000:  # this may take a while
            logger.info("Packing %s conversations.", f"{len(lengths):,}")
        longest, too_long = lengths.max(initial=0), np.flatnonzero(lengths > self.seq_len)
        cuts = (functools.partial(self._whole_answers, int(firsts[each])) for each in too_long)
        threads = THREADS if self.conversations.is_slow else 0
        for each, kept in zip(too_long, in_threads(cuts, threads), strict=True):
            lengths[each], trained[each] = kept
        left_out = np.count_nonzero(lengths == 0)
        firsts, lengths = firsts[lengths > 0], lengths[lengths > 0]
        sequences = assign(lengths, self.seq_len, scatter=scatter)
        counts, order = np.bincount(sequences), np.argsort(sequences, kind="stable")
        shortened = len(too_long) - left_out
        yield np.array([len(counts), lengths.sum(), trained.sum(), shortened, left_out, longest])
        yield np.concatenate([[0], np.cumsum(counts)])
        yield np.stack([firsts[order], lengths[order]], axis=1)

    def _whole_answers(self, first: int) -> tuple[int, int]:
        """Return a long conversation's length up to the last answer that fits, and its trained."""
        trained = self.conversations.read(first, self.seq_len + 1)[1]
        ends = np.flatnonzero(trained[:-1] & ~trained[1:]) + 1
        length = int(ends[-1]) if len(ends) else 0
        return length, int(np.count_nonzero(trained[:length]))
