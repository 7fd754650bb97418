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
        found = self._by_lengths(rendered)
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
            after = bisect.bisect_left(offsets, stop, key=operator.itemgetter(0))
            trained[max(first, 1) : after] = True
        return Conversation(np.array(ids, np.uint32), trained)

    def _by_lengths(self, rendered: list[tuple[str, list[Turn]]]) -> list[Conversation | None]:
        """Place the tokens by their lengths. A text that its tokens do not spell gives None.

        The texts are laid end to end, since a few NumPy calls for each would cost half as much as
        encoding it.
        """
        if self._byte_lengths is None:
            return [None] * len(rendered)
        lists = [each.ids for each in self._backend.encode_batch_fast([t for t, _ in rendered])]
        ids = np.fromiter(itertools.chain.from_iterable(lists), np.uint32)
        firsts = [0, *itertools.accumulate(map(len, lists))]
        places = np.append(0, self._byte_lengths.take(ids).cumsum())  # each token's first byte
        trained = np.zeros(len(ids), bool)
        found: list[Conversation | None] = []
        edges: list[int] = []
        bounds = itertools.pairwise(zip(firsts, places[firsts].tolist(), strict=True))
        for (text, turns), ((first, start), (after, stop)) in zip(rendered, bounds, strict=True):
            own = self._byte_edges(text, turns)
            if own and own.pop() == stop - start:  # a byte may have no token, or be swallowed
                edges += [start + each for each in own]
                found.append(Conversation(ids[first:after], trained[first:after]))
            else:
                found.append(None)
        starts, stops = (
            places.searchsorted(edges[::2], "right") - 1,
            places.searchsorted(edges[1::2]),
        )
        for first, after in zip(starts.tolist(), stops.tolist(), strict=True):
            trained[first:after] = True
        trained[firsts[:-1]] = False
        return found

    def _byte_edges(self, text: str, turns: list[Turn]) -> list[int]:
        """Return the byte at which each turn starts and stops and the text ends, if it is known."""
        edges = [*itertools.chain.from_iterable(turns), len(text)]
        if text.isascii():
            return edges
        if self._backend.normalizer and not unicodedata.is_normalized("NFC", text):
            return []
        pieces = itertools.pairwise([0, *edges])
        return list(itertools.accumulate(len(text[a:b].encode()) for a, b in pieces))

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
