"""Counts the UTF-8 bytes of the text that a batch's labels stand for, for bits per byte.

Decoding the labels would not do: a token may hold part of a character, and a decoder drops the
space at the start of whatever it is given. So each token's bytes are worked out once.
"""

import functools
import json
import re
from collections.abc import Callable

import numpy as np

from titanlite.config.shapes import IGNORE
from titanlite.data import Batch, Tokenizer
from titanlite.data.tokenizer import SentencePieceTokenizer, TiktokenTokenizer, TokenizersTokenizer


def count_bytes(tokenizer: Tokenizer, batch: Batch) -> int:
    """Count the bytes of the tokens that carry a loss. A special token has none."""
    sizes, scored = _token_sizes(tokenizer), batch.labels != IGNORE
    own = sizes[np.minimum(batch.labels[scored], len(sizes) - 1)]
    # SentencePiece, among others, begins each document with a space that the text does not have.
    added = sizes[tokenizer.encode("a")].sum() - 1
    opens = batch.inputs[scored] == [tokenizer.eos_id, *tokenizer.start_ids][-1]
    return int(own.sum() - max(0, added) * np.count_nonzero(own[opens]))


@functools.lru_cache(1)
def _token_sizes(tokenizer: Tokenizer) -> np.ndarray:
    """Return each id's bytes within a text, and a last 0 for the ids beyond the vocabulary."""
    sizes = np.zeros(tokenizer.vocab_size + 1, np.int64)
    if isinstance(tokenizer, TiktokenTokenizer):
        sizes[list(tokenizer.ranks.values())] = list(map(len, tokenizer.ranks))
    elif isinstance(tokenizer, SentencePieceTokenizer):
        pieces = tokenizer.backend
        for number, size in enumerate(_decoded_sizes(tokenizer, pieces.decode)):
            if not pieces.is_control(number) and not pieces.is_unknown(number):
                sizes[number] = 1 if pieces.is_byte(number) else size
    elif isinstance(tokenizer, TokenizersTokenizer):
        _fill_from_json(tokenizer, sizes)
    else:
        sizes[:256] = 1
    sizes[[*tokenizer.start_ids, *tokenizer.end_ids]] = 0
    return sizes


def _fill_from_json(tokenizer: TokenizersTokenizer, sizes: np.ndarray) -> None:
    table, backend = json.loads(tokenizer.serialized), tokenizer.backend
    if '"ByteLevel"' in json.dumps([table.get("pre_tokenizer"), table.get("decoder")]):
        # Such a vocabulary spells each byte as one character.
        sizes[list(tokenizer.vocabulary.values())] = list(map(len, tokenizer.vocabulary))
    else:
        sizes[:-1] = _decoded_sizes(tokenizer, backend.decode_batch)
        for token, number in tokenizer.vocabulary.items():
            if re.fullmatch("<0x[0-9A-F]{2}>", token):
                sizes[number] = 1
    for number, added in backend.get_added_tokens_decoder().items():
        sizes[number] = 0 if added.special else len(added.content.encode())


def _decoded_sizes(
    tokenizer: Tokenizer, decode: Callable[[list[list[int]]], list[str]]
) -> list[int]:
    """Return the bytes that each id adds to a text when it stands between two others."""
    around = tokenizer.encode("a")
    rows = [[*around, number, *around] for number in range(tokenizer.vocab_size)]
    without, *texts = (len(text.encode()) for text in decode([around * 2, *rows]))
    return [size - without for size in texts]
