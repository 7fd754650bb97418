"""Turns documents into one run of tokens, each between the tokenizer's start and end ids.

A long document is tokenized in pieces. Whole, it would use one core, and a tokenizer.json needs
over 100 bytes of memory for each character. It is cut only where that changes no id.
"""

import itertools
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from titanlite.data.tokenizer import Ids, Tokenizer

PIECE_CHARS = 1 << 16
BATCH_CHARS = 1 << 20
CONTEXT_CHARS = 384  # a multiple of the usual groups in a long run, of 3 digits or 2**n dashes
_WORD_END = re.compile(r"(?<=\S)\s")


class _Piece(NamedTuple):
    text: str
    repeated: int  # how many of its first tokens only repeat the end of the piece before
    is_first: bool
    is_last: bool


def token_dtype(tokenizer: Tokenizer) -> np.dtype:
    return np.dtype("<u2" if tokenizer.vocab_size <= 2**16 else "<u4")


def pack(tokenizer: Tokenizer, documents: Iterable[str]) -> np.ndarray:
    return _encode(tokenizer, [piece for text in documents for piece in _pieces(tokenizer, text)])


def pack_in_batches(
    tokenizer: Tokenizer,
    documents: Iterable[str],
    on_batch: Callable[[float], None] = lambda _: None,
) -> Iterator[np.ndarray]:
    """Yield the tokens of `pack`, in bounded memory.

    `on_batch` is told what share of the text that has been read has gone to the tokenizer.
    """
    # Two batches at once keep the cores busy while Python reads.
    with ThreadPoolExecutor(2) as pool:
        pending: deque[Future[np.ndarray]] = deque()
        batch, cost, read, passed = [], 0, 0, 0
        for text in documents:
            read += len(text)
            for piece in _pieces(tokenizer, text):
                batch.append(piece)
                passed += len(piece.text)
                cost += len(piece.text) + 64  # a short document costs more than its length
                if cost >= BATCH_CHARS:
                    pending.append(pool.submit(_encode, tokenizer, batch))
                    batch, cost = [], 0
                    on_batch(min(1, passed / read))
                    if len(pending) > 2:
                        yield pending.popleft().result()
        pending.append(pool.submit(_encode, tokenizer, batch))
        yield from (each.result() for each in pending)


def _encode(tokenizer: Tokenizer, pieces: list[_Piece]) -> np.ndarray:
    dtype = token_dtype(tokenizer)
    start, end, nothing = (
        np.array(ids, dtype) for ids in (tokenizer.start_ids, tokenizer.end_ids, [])
    )
    parts: list[Ids] = [nothing]
    encoded = tokenizer.encode_batch([piece.text for piece in pieces])
    for piece, ids in zip(pieces, encoded, strict=True):
        own = np.asarray(ids, dtype)[piece.repeated :]
        parts += (start if piece.is_first else nothing, own, end if piece.is_last else nothing)
    return np.concatenate(parts)


def _pieces(tokenizer: Tokenizer, text: str) -> Iterator[_Piece]:
    """Cut a document into pieces, each of which begins a little before the end of the last.

    So a tokenizer that treats the start of a text specially does that in the part that is dropped.
    """
    start, repeated, length = 0, 0, PIECE_CHARS
    while tokenizer.divisible and len(text) - start > length + PIECE_CHARS:
        if found := _harmless_cut(tokenizer, text, start, start + length):
            cut, next_start, next_repeated = found
            yield _Piece(text[start:cut], repeated, start == 0, False)
            start, repeated, length = next_start, next_repeated, PIECE_CHARS
        else:
            length *= 2
    yield _Piece(text[start:], repeated, start == 0, True)


def _harmless_cut(
    tokenizer: Tokenizer, text: str, start: int, after: int
) -> tuple[int, int, int] | None:
    """Find where the piece from `start` may end, where the next begins, and its repeated tokens."""
    word_ends = _WORD_END.finditer(text, after, after + PIECE_CHARS)
    cuts = [*(gap.start() for gap in itertools.islice(word_ends, 16)), *range(after, after + 32)]
    long_checks = 4
    for cut in cuts:
        low, high = max(cut - CONTEXT_CHARS, (start + cut) // 2), cut + CONTEXT_CHARS
        # Tokens start afresh after a word. With no word's end in sight, as in a run of one letter,
        # they may depend on text from much further back, so the whole piece has to be compared.
        is_local = _WORD_END.search(text, low, cut)
        if not is_local and not long_checks:
            continue
        before, around = tokenizer.encode_batch([text[low:cut], text[low:high]])
        if len(before) < 2 or not np.array_equal(before, around[: len(before)]):
            continue
        if not is_local:
            long_checks -= 1
            piece, whole = tokenizer.encode_batch([text[start:cut], text[start:high]])
            if not np.array_equal(whole, np.concatenate([piece, around[len(before) :]])):
                continue
        return cut, low, len(before)
    return None
