"""Encodes a rendered conversation, and marks the tokens that hold any of the assistant's text.

The whole text is encoded at once, as transformers does. Encoded turn by turn it would get other
ids, because a header's newline and an answer's first spaces can be one token.
"""

import bisect
import functools
import itertools
import operator
import unicodedata
from typing import NamedTuple

import numpy as np
import tokenizers

from titanlite.data.auto_tokenizer import AutoTokenizer
from titanlite.data.chat_turns import Turn
from titanlite.data.model_files import tokenizer_settings
from titanlite.data.tokenizer import PROBE, Tokenizer
from titanlite.data.tokenizer_json import as_tokenizer_json


class Conversation(NamedTuple):
    ids: np.ndarray
    trained: np.ndarray  # whether each token is a target; the first never is


class TurnTokenizer:
    """A tokenizer as transformers has it after an export, where text can spell special tokens."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._backend = backend = as_tokenizer_json(tokenizer)
        if isinstance(tokenizer, AutoTokenizer):
            backend.pre_tokenizer = tokenizer.backend.pre_tokenizer  # the same ids, sooner
            backend.encode_special_tokens = tokenizer.splits_special_tokens
        backend.post_processor = None  # it would take the spaces off the tokens' offsets
        added = {
            index: token
            for index, token in backend.get_added_tokens_decoder().items()
            if not (token.special and backend.encode_special_tokens)
        }
        self.added = {token.content: index for index, token in added.items()}
        self._added_ids = set(added)
        self.special = [
            each.content for each in added.values() if each.special and each.content.strip()
        ]
        self.named = _named_tokens(tokenizer, backend)
        """The variables that a template gets, such as eos_token."""
        self.sanitizes = bool(tokenizer_settings(tokenizer.files).get("sanitize_control_tokens"))
        """Whether transformers would encode a special token's name in a message as plain text."""

    def encode(self, text: str) -> list[int]:
        return self._backend.encode(text).ids

    def encode_batch(self, rendered: list[tuple[str, list[Turn]]]) -> list[Conversation]:
        """Encode the texts on all cores. Each comes with the turns that carry loss."""
        found: list[Conversation | None] = [None] * len(rendered)
        if self._byte_lengths is not None:
            encodings = self._backend.encode_batch_fast([text for text, _ in rendered])
            found = [self._by_lengths(e, *r) for e, r in zip(encodings, rendered, strict=True)]
        rest = [each for each, done in zip(rendered, found, strict=True) if done is None]
        encodings = self._backend.encode_batch([text for text, _ in rest])
        others = (self._by_offsets(e, turns) for e, (_, turns) in zip(encodings, rest, strict=True))
        return [each or next(others) for each in found]

    def _by_offsets(self, encoding: tokenizers.Encoding, turns: list[Turn]) -> Conversation:
        ids, offsets = encoding.ids, encoding.offsets
        trained = np.zeros(len(ids), bool)
        for start, stop in turns:
            first = bisect.bisect_right(offsets, start, key=operator.itemgetter(1))
            if ids[first] in self._added_ids and offsets[first][0] < start:
                first += 1  # the header's last token has swallowed the spaces after it
            trained[
                max(first, 1) : bisect.bisect_left(offsets, stop, key=operator.itemgetter(0))
            ] = True
        return Conversation(np.array(ids, np.uint32), trained)

    def _by_lengths(
        self, encoding: tokenizers.Encoding, text: str, turns: list[Turn]
    ) -> Conversation | None:
        """Place the tokens by their lengths, or return None if they do not spell the text."""
        assert self._byte_lengths is not None
        ids = np.array(encoding.ids, np.uint32)
        ends = self._byte_lengths.take(ids).cumsum()
        edges = [edge for turn in turns for edge in turn] + [len(text)]
        if not text.isascii():
            if self._backend.normalizer and not unicodedata.is_normalized("NFC", text):
                return None
            pieces = itertools.pairwise([0, *edges])
            edges = list(itertools.accumulate(len(text[a:b].encode()) for a, b in pieces))
        if ends[-1] != edges.pop():  # a byte may have no token, or a token swallow spaces
            return None
        # These are the tokens that hold each turn's first byte and its last.
        edges[1::2] = [stop - 1 for stop in edges[1::2]]
        holders = ends.searchsorted(edges, "right").tolist()
        trained = np.zeros(len(ids), bool)
        for first, last in zip(holders[::2], holders[1::2], strict=True):
            trained[max(first, 1) : last + 1] = True
        return Conversation(ids, trained)

    @functools.cached_property
    def _byte_lengths(self) -> np.ndarray | None:
        """The length of each token, for a byte-level tokenizer that leaves the text as it is.

        With these, the tokenizer need not keep track of offsets, which takes much of its time.
        """
        backend, model = self._backend, self._backend.model
        if not (
            isinstance(backend.decoder, tokenizers.decoders.ByteLevel)
            and isinstance(backend.normalizer, tokenizers.normalizers.NFC | None)
            and isinstance(model, tokenizers.models.BPE)
            and not (model.unk_token or model.continuing_subword_prefix or model.end_of_word_suffix)
        ):
            return None
        vocabulary = backend.get_vocab()
        lengths = np.zeros(max(vocabulary.values()) + 1, np.int64)
        lengths[list(vocabulary.values())] = list(map(len, vocabulary))  # a character for each byte
        lengths[list(self.added.values())] = [len(each.encode()) for each in self.added]
        # A tokenizer that adds a space could make up for a byte that it drops.
        probe = PROBE.strip()
        return lengths if lengths[self.encode(probe)].sum() == len(probe.encode()) else None


def _named_tokens(tokenizer: Tokenizer, backend: tokenizers.Tokenizer) -> dict[str, str]:
    named = {}
    for name, token in tokenizer_settings(tokenizer.files).items():
        text = token.get("content") if isinstance(token, dict) else token
        if name.endswith("_token") and isinstance(text, str):
            named[name] = text
    for name, index in (("bos_token", tokenizer.bos_id), ("eos_token", tokenizer.eos_id)):
        if index is not None and (text := backend.id_to_token(index)):
            named[name] = text
    return named
