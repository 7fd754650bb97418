"""Four kinds of tokenizer behind one interface. Each gives the ids that its own library gives."""

import base64
import contextlib
import hashlib
import json
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from titanlite.data import hub
from titanlite.data.order import digest
from titanlite.errors import ConfigError, did_you_mean, either

Ids = Sequence[int] | np.ndarray
MODEL_FILES = ("tokenizer.json", "tokenizer.model", "spiece.model", "original/tokenizer.model")
SETTINGS_FILES = ("special_tokens_map.json", "tokenizer_config.json")  # the later one wins


class Tokenizer(ABC):
    vocab_size: int
    eos_id: int
    bos_id: int | None = None
    files: tuple[Path, ...] = ()
    """What it was read from: the vocabulary, then any settings files. A folder of copies loads the same tokenizer."""
    divisible = True
    """Whether the ids in one place are independent of text that is far away."""
    _content = ""

    @property
    def fingerprint(self) -> str:
        return digest(self._content, self.bos_id, self.eos_id)

    @property
    def start_ids(self) -> list[int]:
        """What precedes each document. A BOS that is also the EOS is already there, from the document before."""
        return [] if self.bos_id is None or self.bos_id == self.eos_id else [self.bos_id]

    def encode(self, text: str) -> list[int]:
        return np.asarray(self.encode_batch([text])[0]).tolist()

    def decode(self, ids: Iterable[int]) -> str:
        """A model's vocabulary may be padded past the tokenizer's. Such ids give no text."""
        return self._decode([int(each) for each in ids if 0 <= each < self.vocab_size])

    @abstractmethod
    def encode_batch(self, texts: list[str]) -> Sequence[Ids]:
        """On all cores, with no BOS or EOS."""

    @abstractmethod
    def _decode(self, ids: list[int]) -> str: ...

    def _read(self, path: Path) -> bytes:
        content = path.read_bytes()
        self.files, self._content = (path,), hashlib.sha256(content).hexdigest()
        return content


class ByteTokenizer(Tokenizer):
    vocab_size, eos_id = 257, 256

    def encode_batch(self, texts: list[str]) -> Sequence[Ids]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]

    def _decode(self, ids: list[int]) -> str:
        return bytes(each for each in ids if each < 256).decode(errors="replace")


class SentencePieceTokenizer(Tokenizer):
    def __init__(self, path: Path) -> None:
        from sentencepiece import SentencePieceProcessor

        self.backend = SentencePieceProcessor()
        self.backend.load_from_serialized_proto(
            self._read(path)
        )  # the constructor would accept an empty file
        self.vocab_size, self.eos_id = self.backend.vocab_size(), self.backend.eos_id()
        self.bos_id = self.backend.bos_id() if self.backend.bos_id() >= 0 else None
        if self.eos_id < 0:
            raise ConfigError(
                f"{path} has no end-of-sequence piece to end documents with. Train it with an eos_id."
            )
        with contextlib.suppress(RuntimeError):
            # Only a unigram model can do this. It breaks ties by the rounding of a score summed over the whole text.
            self.backend.nbest_encode("a", nbest_size=2)
            self.divisible = False

    def encode_batch(self, texts: list[str]) -> Sequence[Ids]:
        return self.backend.encode(texts, return_type="numpy", num_threads=cores())

    def _decode(self, ids: list[int]) -> str:
        return self.backend.decode(ids)


class TiktokenTokenizer(Tokenizer):
    """The file holds only the merges. The split pattern and the 256 special tokens are Llama 3's."""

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

    def __init__(self, path: Path) -> None:
        from tiktoken import Encoding

        # tiktoken's own loader caches by path, and would miss a changed file.
        words = self._read(path).split()
        self.ranks = {
            base64.b64decode(token): int(rank)
            for token, rank in zip(words[::2], words[1::2], strict=True)
        }
        count = len(self.ranks)
        every_byte = all(bytes([each]) in self.ranks for each in range(256))
        if count > 128_000 or not every_byte or sorted(self.ranks.values()) != list(range(count)):
            raise ConfigError(
                f"{path} is a tiktoken file, but not of Llama 3's kind. Use the model's tokenizer.json."
            )
        self.special_tokens = {f"<|{name}|>": count + i for i, name in enumerate(self.SPECIAL)}
        self.backend = Encoding(
            path.name,
            pat_str=self.PATTERN,
            mergeable_ranks=self.ranks,
            special_tokens=self.special_tokens,
        )
        self.vocab_size, self.bos_id, self.eos_id = count + len(self.SPECIAL), count, count + 1

    def encode_batch(self, texts: list[str]) -> Sequence[Ids]:
        with ThreadPoolExecutor(
            cores()
        ) as pool:  # as in tiktoken's batch call, which would make lists
            return list(pool.map(self._encode, texts))

    def _encode(self, text: str) -> np.ndarray:
        step = 400_000  # tiktoken's pattern matcher overflows on a million spaces in a row, so such a run is cut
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


class JsonTokenizer(Tokenizer):
    """Hugging Face's tokenizer.json. The settings files beside it say which tokens are BOS and EOS."""

    def __init__(self, path: Path) -> None:
        import tokenizers

        self.backend = tokenizers.Tokenizer.from_str(self._read(path).decode("utf-8-sig"))
        self.backend.no_truncation()  # a saved file may ask for these, which would cut or pad every document
        self.backend.no_padding()
        vocabulary = self.backend.get_vocab()
        self.vocab_size = max(vocabulary.values()) + 1
        self.files += tuple(
            path.with_name(name) for name in SETTINGS_FILES if path.with_name(name).is_file()
        )
        settings = {
            key: value
            for file in self.files[1:]
            for key, value in json.loads(file.read_bytes()).items()
        }
        added = {token.content for token in self.backend.get_added_tokens_decoder().values()}

        def find(key: str, *usual: str) -> int | None:
            token: Any = settings.get(key, next((name for name in usual if name in added), None))
            return vocabulary.get(token["content"] if isinstance(token, dict) else token)

        self.bos_id = find("bos_token", "<|begin_of_text|>", "<s>", "<bos>", "[BOS]")
        eos_id = find(
            "eos_token", "<|end_of_text|>", "<|endoftext|>", "</s>", "<eos>", "[EOS]", "[SEP]"
        )
        if eos_id is None:
            raise ConfigError(
                f"{path} has no known token to end documents with. Name one of its tokens in a tokenizer_config.json "
                'beside it, as {"eos_token": "..."}.'
            )
        self.eos_id = eos_id

    def encode_batch(self, texts: list[str]) -> Sequence[Ids]:
        return [
            each.ids for each in self.backend.encode_batch_fast(texts, add_special_tokens=False)
        ]

    def _decode(self, ids: list[int]) -> str:
        return self.backend.decode(ids, skip_special_tokens=False)


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def load_tokenizer(path: str) -> Tokenizer:
    if path.lower() == "bytes":
        return ByteTokenizer()
    file = _find(path)
    try:
        if file.suffix.lower() == ".json":
            return JsonTokenizer(file)
        if re.match(rb"[A-Za-z0-9+/=]+ \d+\r?\n", file.read_bytes()):
            return TiktokenTokenizer(file)
        return SentencePieceTokenizer(file)
    except ConfigError:
        raise
    except Exception as error:  # tokenizers raises the bare class
        raise ConfigError(
            f"{file} cannot be read as a tokenizer ({error}). model.tokenizer_path takes a tokenizer.json, or a "
            "SentencePiece or tiktoken .model."
        ) from None


def _find(name: str) -> Path:
    path, slip = Path(name).expanduser(), did_you_mean(name, ["bytes"])
    if path.is_file():
        return path
    if not path.is_dir():
        if (
            slip
            or not hub.could_be_id(name)
            or path.suffix.lower() in (".json", ".model", ".tiktoken")
        ):
            raise ConfigError(
                f'model.tokenizer_path = "{name}" does not exist.{slip} '
                "Give bytes, a tokenizer's file or folder, or a Hub id such as Qwen/Qwen3-0.6B."
            )
        path = hub.model_files(
            name, [*MODEL_FILES, *SETTINGS_FILES], f'model.tokenizer_path = "{name}"'
        )
    for each in MODEL_FILES:
        if (path / each).is_file():
            return path / each
    others = [each for each in path.iterdir() if each.is_file() and each.name not in SETTINGS_FILES]
    if len(others) == 1:  # a vocabulary under a name of the user's own
        return others[0]
    raise ConfigError(
        f'model.tokenizer_path = "{name}" holds no {either(MODEL_FILES)}. Name the file itself.'
    )
