"""Documents to one run of tokens: BOS where the tokenizer has one of its own, the text, then EOS."""

import itertools
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from titanlite.data.tokenizer import Ids, Tokenizer

PIECE_CHARS = 1 << 16
BATCH_CHARS = 1 << 20
_GAP = re.compile(r"(?<=\S)(?: |\n+)(?=\S)")

Piece = tuple[str, bool, bool]  # text, and whether it starts and ends its document


def token_dtype(tokenizer: Tokenizer) -> np.dtype:
    return np.dtype("<u2" if tokenizer.vocab_size <= 2**16 else "<u4")


def pack(tokenizer: Tokenizer, documents: Iterable[str]) -> np.ndarray:
    return _encode(tokenizer, [piece for text in documents for piece in _pieces(tokenizer, text)])


def pack_in_batches(
    tokenizer: Tokenizer,
    documents: Iterable[str],
    on_batch: Callable[[float], None] = lambda _: None,
) -> Iterator[np.ndarray]:
    """The same tokens in bounded memory. `on_batch` hears what share of the text read so far has been passed on."""
    with ThreadPoolExecutor(
        2
    ) as pool:  # two batches at once keep the cores busy while Python reads
        pending: deque[Future[np.ndarray]] = deque()
        batch, cost, read, passed = [], 0, 0, 0
        for text in documents:
            read += len(text)
            for piece in _pieces(tokenizer, text):
                batch.append(piece)
                passed += len(piece[0])
                cost += len(piece[0]) + 64  # a short document costs more than its length
                if cost >= BATCH_CHARS:
                    pending.append(pool.submit(_encode, tokenizer, batch))
                    batch, cost = [], 0
                    on_batch(passed / read)
                    if len(pending) > 2:
                        yield pending.popleft().result()
        pending.append(pool.submit(_encode, tokenizer, batch))
        yield from (each.result() for each in pending)


def _encode(tokenizer: Tokenizer, pieces: list[Piece]) -> np.ndarray:
    dtype = token_dtype(tokenizer)
    start, end, nothing = (
        np.array(ids, dtype) for ids in (tokenizer.start_ids, tokenizer.end_ids, [])
    )
    parts: list[Ids] = [nothing]
    for (_, first, last), ids in zip(
        pieces, tokenizer.encode_batch([piece[0] for piece in pieces]), strict=True
    ):
        parts += (start if first else nothing, np.asarray(ids, dtype), end if last else nothing)
    return np.concatenate(parts)


def _pieces(tokenizer: Tokenizer, text: str) -> Iterator[Piece]:
    """A long document in parts: whole, it would use one core, and tokenizer.json needs over 100 bytes a character."""
    start = 0
    while len(text) - start > 2 * PIECE_CHARS and (
        cut := _harmless_cut(tokenizer, text, start + PIECE_CHARS)
    ):
        yield text[start : cut[0]], start == 0, False
        start = cut[1]
    yield text[start:], start == 0, True


def _harmless_cut(tokenizer: Tokenizer, text: str, after: int) -> tuple[int, int] | None:
    """Where one part may end and the next begin: a gap between words at which the tokenizer gives the same ids."""
    for gap in itertools.islice(_GAP.finditer(text, after), 100 if tokenizer.divisible else 0):
        low, high = max(0, gap.start() - 256), gap.end() + 256
        # The gap goes to the right, or to the left, or nowhere for a tokenizer that puts a space before any text.
        for end, start in ((gap.start(), gap.start()), (gap.end(), gap.end()), gap.span()):
            whole, left, right = tokenizer.encode_batch(
                [text[low:high], text[low:end], text[start:high]]
            )
            if np.array_equal(whole, np.concatenate([left, right])):
                return end, start
    return None
