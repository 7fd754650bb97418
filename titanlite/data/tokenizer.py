"""Turns text into ids with one of four libraries, behind one interface.

The classes here read a vocabulary file by its own library's rules. auto_tokenizer.py reads one
that has transformers' settings beside it, and tokenizer_loading.py chooses between the two.
"""

import base64
import contextlib
import functools
import hashlib
import json
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from titanlite.data.order import digest
from titanlite.errors import ConfigError

if TYPE_CHECKING:
    import tokenizers

Ids = Sequence[int] | np.ndarray
Files = dict[str, bytes]  # contents by name, the vocabulary first

# A text on which two tokenizers that differ are very likely to disagree.
PROBE = (
    " It's 12345 o'clock:  the naïve café in 東京 is open 🙂\n\n"
    "def main(argv):\n\treturn  None \r\n"
)
USUAL_BOS = ("<|begin_of_text|>", "<s>", "<bos>", "[BOS]")
USUAL_EOS = ("<|end_of_text|>", "<|endoftext|>", "</s>", "<eos>", "[EOS]", "[SEP]")


class UnusableTokenizer(ConfigError):
    """A tokenizer has a known fault. The message goes on from the tokenizer's name."""


NO_EOS = (
    "has no known token to end documents with. Name one of its tokens in a tokenizer_config.json "
    'beside it, as {"eos_token": "..."}.'
)


class Tokenizer(ABC):
    """A document is `start_ids`, then its text's ids, then `end_ids`."""

    vocab_size: int
    eos_id: int
    bos_id: int | None = None
    files: Files = {}
    """What it was read from. A folder of copies loads the same tokenizer."""
    divisible = True
    """Whether the ids in one place are independent of text that is far away."""
    model_templates: dict[str, str] = {}
    """The chat templates of the model that it came with, by name. They replace its own."""

    @functools.cached_property
    def fingerprint(self) -> str:
        """A name for these ids. Checkpoints and token folders store it, so it must not change."""
        vocabulary = next(iter(self.files.values()), None)
        content = "" if vocabulary is None else hashlib.sha256(vocabulary).hexdigest()
        return digest(content, self.bos_id, self.eos_id)

    @property
    def start_ids(self) -> list[int]:
        """The ids before a document. A BOS that is also the EOS is there from the one before."""
        return [] if self.bos_id is None or self.bos_id == self.eos_id else [self.bos_id]

    @property
    def end_ids(self) -> list[int]:
        """The ids after a document. The last is always `eos_id`."""
        return [self.eos_id]

    def matching(self, fingerprint: str) -> "Tokenizer | None":
        """Return the reading of these files that has the fingerprint, or None if none has."""
        return self if fingerprint == self.fingerprint else None

    def encode(self, text: str) -> list[int]:
        return np.asarray(self.encode_batch([text])[0]).tolist()

    def decode(self, ids: Iterable[int]) -> str:
        """Return the ids' text. Ids in the padding of a model's vocabulary give none."""
        return self._decode([int(each) for each in ids if 0 <= each < self.vocab_size])

    @abstractmethod
    def encode_batch(self, texts: list[str]) -> Sequence[Ids]:
        """Encode the texts on all cores, without `start_ids` or `end_ids`."""

    @abstractmethod
    def _decode(self, ids: list[int]) -> str: ...


class ByteTokenizer(Tokenizer):
    vocab_size, eos_id = 257, 256

    def encode_batch(self, texts: list[str]) -> Sequence[Ids]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]

    def _decode(self, ids: list[int]) -> str:
        return bytes(each for each in ids if each < 256).decode(errors="replace")


class SentencePieceTokenizer(Tokenizer):
    def __init__(self, name: str, content: bytes) -> None:
        from sentencepiece import SentencePieceProcessor

        self.files, self.backend = {name: content}, SentencePieceProcessor()
        # The constructor would accept an empty file.
        self.backend.load_from_serialized_proto(content)
        self.vocab_size, self.eos_id = self.backend.vocab_size(), self.backend.eos_id()
        self.bos_id = self.backend.bos_id() if self.backend.bos_id() >= 0 else None
        if self.eos_id < 0:
            raise UnusableTokenizer(
                "has no end-of-sequence piece to end documents with. Train it with an eos_id."
            )
        with contextlib.suppress(RuntimeError):
            # Only a unigram model can do this. It breaks ties by the rounding of a score that
            # is summed over the whole text.
            self.backend.nbest_encode("a", nbest_size=2)
            self.divisible = False

    def encode_batch(self, texts: list[str]) -> Sequence[Ids]:
        return self.backend.encode(texts, return_type="numpy", num_threads=cores())

    def _decode(self, ids: list[int]) -> str:
        return self.backend.decode(ids)


class TiktokenTokenizer(Tokenizer):
    """The file holds only the merges. The split pattern and the special tokens are Llama 3's."""

    PATTERN = (
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
        r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )
    SPECIAL = (
        *("begin_of_text", "end_of_text", "reserved_special_token_0", "reserved_special_token_1"),
        *("finetune_right_pad_id", "reserved_special_token_2", "start_header_id", "end_header_id"),
        *(
            "eom_id",
            "eot_id",
            "python_tag",
            *(f"reserved_special_token_{n}" for n in range(3, 248)),
        ),
    )

    def __init__(self, name: str, content: bytes) -> None:
        from tiktoken import Encoding

        # tiktoken's own loader caches by path, and would miss a changed file.
        self.files, words = {name: content}, content.split()
        self.ranks = {
            base64.b64decode(token): int(rank)
            for token, rank in zip(words[::2], words[1::2], strict=True)
        }
        count = len(self.ranks)
        every_byte = all(bytes([each]) in self.ranks for each in range(256))
        if count > 128_000 or not every_byte or sorted(self.ranks.values()) != list(range(count)):
            raise UnusableTokenizer(
                "is a tiktoken file, but not of Llama 3's kind. Use the model's tokenizer.json."
            )
        self.special_tokens = {f"<|{each}|>": count + i for i, each in enumerate(self.SPECIAL)}
        self.backend = Encoding(
            name,
            pat_str=self.PATTERN,
            mergeable_ranks=self.ranks,
            special_tokens=self.special_tokens,
        )
        self.vocab_size, self.bos_id, self.eos_id = count + len(self.SPECIAL), count, count + 1

    def encode_batch(self, texts: list[str]) -> Sequence[Ids]:
        # tiktoken's own batch call does the same, but makes lists.
        with ThreadPoolExecutor(cores()) as pool:
            return list(pool.map(self._encode, texts))

    def _encode(self, text: str) -> np.ndarray:
        # tiktoken's pattern matcher overflows on a million spaces in a row, so such a run is cut.
        step = 400_000
        cuts = [
            0,
            *(at for at in range(step, len(text), step) if text[at - step : at].isspace()),
            len(text),
        ]
        parts = [
            self.backend.encode_to_numpy(text[low:high], disallowed_special=())
            for low, high in pairwise(cuts)
        ]
        return np.concatenate(parts)

    def _decode(self, ids: list[int]) -> str:
        return self.backend.decode(ids, errors="replace")


class TokenizersTokenizer(Tokenizer):
    """Hugging Face's tokenizers library does the work."""

    def __init__(self, serialized: str) -> None:
        self.serialized = serialized
        self.backend = self.new_backend()
        self.vocabulary: dict[str, int] = self.backend.get_vocab()
        self.vocab_size = max(self.vocabulary.values()) + 1

    def new_backend(self) -> "tokenizers.Tokenizer":
        import tokenizers

        backend = tokenizers.Tokenizer.from_str(self.serialized)
        backend.no_truncation()  # a saved file may ask to cut or pad every document
        backend.no_padding()
        return backend

    @property
    def added_tokens(self) -> set[str]:
        return {token.content for token in self.backend.get_added_tokens_decoder().values()}

    def encode_batch(self, texts: list[str]) -> Sequence[Ids]:
        encodings = self.backend.encode_batch_fast(texts, add_special_tokens=False)
        return [each.ids for each in encodings]

    def _decode(self, ids: list[int]) -> str:
        return self.backend.decode(ids, skip_special_tokens=False)


class JsonTokenizer(TokenizersTokenizer):
    """A tokenizer.json, whose BOS and EOS are the tokens with the usual names.

    Format 1 of checkpoints and token folders took the two names from any settings files beside it.
    Such files are given here only to get those ids again.
    """

    def __init__(self, files: Files) -> None:
        super().__init__(next(iter(files.values())).decode("utf-8-sig"))
        self.files, added = files, self.added_tokens
        settings: dict[str, Any] = {}
        for name in ("special_tokens_map.json", "tokenizer_config.json"):
            settings |= json.loads(files.get(name, "{}"))

        def find(key: str, usual: tuple[str, ...]) -> int | None:
            token: Any = settings.get(key, next((name for name in usual if name in added), None))
            return self.vocabulary.get(token["content"] if isinstance(token, dict) else token)

        self.bos_id, eos_id = find("bos_token", USUAL_BOS), find("eos_token", USUAL_EOS)
        if eos_id is None:
            raise UnusableTokenizer(NO_EOS)
        self.eos_id = eos_id


def bare_tokenizer(files: Files) -> Tokenizer:
    """Read the vocabulary by its own library's rules."""
    name, content = next(iter(files.items()))
    if name.lower().endswith(".json"):
        return JsonTokenizer(files)
    if is_tiktoken(content):
        return TiktokenTokenizer(name, content)
    return SentencePieceTokenizer(name, content)


def is_tiktoken(content: bytes) -> bool:
    return bool(re.match(rb"[A-Za-z0-9+/=]+ \d+\r?\n", content))


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
