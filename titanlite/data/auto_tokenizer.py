"""Gives text the ids that transformers' AutoTokenizer gives for the same files.

AutoTokenizer's rules are many, and change between releases, so they are not restated here. It
reads the files once, and what it builds is saved as a JSON record. That record is cached on
the host, because importing transformers takes seconds. It also goes into every checkpoint, so that
a run keeps its ids when transformers is upgraded.
"""

import codecs
import contextlib
import functools
import hashlib
import importlib.metadata
import json
import tempfile
import uuid
from pathlib import Path
from typing import Any

from titanlite.data.model_files import cache_folder
from titanlite.data.order import digest
from titanlite.data.tokenizer import (
    NO_EOS,
    PROBE,
    USUAL_EOS,
    Files,
    Tokenizer,
    TokenizersTokenizer,
    UnusableTokenizer,
    bare_tokenizer,
)
from titanlite.log import logger

# In the order of preference.
VOCABULARIES = (
    *("tokenizer.json", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model"),
    *("tiktoken.model", "vocab.json", "vocab.txt"),
)
RECORD, FORMAT = "titanlite_tokenizer.json", 1
FINGERPRINT_PREFIX = "auto-"
_SPACE = "▁"


class AutoTokenizer(TokenizersTokenizer):
    """A vocabulary with settings files beside it."""

    def __init__(self, files: Files, hub_id: str | None = None) -> None:
        record = _find_record(files, hub_id)
        self.files = files | {RECORD: record}
        fields = json.loads(record)
        super().__init__(fields["tokenizer"])
        self.bos_id, self.eos_id = fields["bos_id"], fields["eos_id"]
        self.splits_special_tokens = fields["split_special_tokens"]
        self.backend.encode_special_tokens = self.splits_special_tokens
        # What the post-processor puts around a text belongs to no sequence.
        encoding = self.backend.encode(PROBE)
        own = [index for index, each in enumerate(encoding.sequence_ids) if each is not None]
        if not own:
            raise UnusableTokenizer(
                "gives text no ids at all, as transformers reads it. Check that tokenizer_class in "
                "its tokenizer_config.json suits the vocabulary."
            )
        self._before, self._after = encoding.ids[: own[0]], encoding.ids[own[-1] + 1 :]
        self._split_into_words()

    @functools.cached_property
    def fingerprint(self) -> str:
        content = hashlib.sha256(self.serialized.encode()).hexdigest()
        return FINGERPRINT_PREFIX + digest(content, self.eos_id, self.splits_special_tokens)

    @property
    def start_ids(self) -> list[int]:
        return list(self._before)

    @property
    def end_ids(self) -> list[int]:
        ends_already = self._after[-1:] == [self.eos_id]
        return list(self._after) if ends_already else [*self._after, self.eos_id]

    def matching(self, fingerprint: str) -> Tokenizer | None:
        if fingerprint == self.fingerprint:
            return self
        earlier = earlier_tokenizer(self.files, fingerprint)
        if earlier and _sample_document(earlier) != _sample_document(self):
            logger.warning(
                "These token files were made by an earlier titanlite, whose ids for this tokenizer "
                "differ from transformers' (before a document, %s in place of %s). They are used "
                "as they are. Tokenize the text again for transformers' ids.",
                earlier.start_ids,
                self.start_ids,
            )
        return earlier

    def _split_into_words(self) -> None:
        """Make a converted SentencePiece model as fast as that library, with the same ids.

        It treats a whole text as one word, so its cache of words is never hit. If no token reaches
        from the end of a word into the next, no merge does, and the text may be split there.
        """
        from tokenizers import Regex, models, pre_tokenizers

        model, first = self.backend.model, self.backend.pre_tokenizer
        if (
            isinstance(model, models.BPE)
            and _SPACE in self.vocabulary
            and not (model.ignore_merges or model.dropout)
            and not (model.continuing_subword_prefix or model.end_of_word_suffix)
            and not any(_SPACE in token.lstrip(_SPACE) for token in self.vocabulary)
        ):
            words = pre_tokenizers.Split(Regex(f"{_SPACE}+[^{_SPACE}]*"), "isolated")
            steps = [words] if first is None else [first, words]
            self.backend.pre_tokenizer = pre_tokenizers.Sequence(steps)


def earlier_tokenizer(files: Files, fingerprint: str) -> Tokenizer | None:
    """Return the files as format 1 of checkpoints and token folders read them, if that fits."""
    if fingerprint.startswith(FINGERPRINT_PREFIX):
        return None
    try:
        return bare_tokenizer(files).matching(fingerprint)
    except Exception:  # files that could not be read that way made no ids
        return None


def transformers_files(files: Files) -> Files:
    """Return the files as transformers needs them: under its names, and without a BOM."""
    first = next(iter(files))
    usual = "tokenizer.json" if first.lower().endswith(".json") else "tokenizer.model"
    renamed = {first: first if first in VOCABULARIES else usual}
    theirs = {
        renamed.get(name, name): content.removeprefix(codecs.BOM_UTF8)
        for name, content in files.items()
        if name != RECORD
    }
    # A token may be given as {"content": "..."}, which transformers takes only with a "__type".
    settings = json.loads(theirs.get("tokenizer_config.json", "{}"))
    typed = {
        key: {"__type": "AddedToken"} | value
        for key, value in settings.items()
        if isinstance(value, dict) and "content" in value and "__type" not in value
    }
    if typed:
        theirs["tokenizer_config.json"] = json.dumps(settings | typed, indent=2).encode()
    return theirs


def write_files(files: Files, folder: Path) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)


def _sample_document(tokenizer: Tokenizer) -> list[int]:
    return tokenizer.start_ids + tokenizer.encode(PROBE) + tokenizer.end_ids


def _find_record(files: Files, hub_id: str | None) -> bytes:
    """Return the record that came with the files, or else the cached one, or else a new one."""
    theirs = transformers_files(files)
    made_from = digest(sorted((n, hashlib.sha256(c).hexdigest()) for n, c in theirs.items()))

    def fits(record: bytes) -> bool:
        with contextlib.suppress(ValueError, KeyError, TypeError):
            fields = json.loads(record)
            return (fields["format"], fields["made_from"]) == (FORMAT, made_from)
        return False

    if fits(files.get(RECORD, b"")):
        return files[RECORD]
    releases = [importlib.metadata.version(each) for each in ("transformers", "tokenizers")]
    entry = cache_folder("tokenizers") / f"{digest(made_from, hub_id, releases)}.json"
    with contextlib.suppress(OSError):
        if fits(record := entry.read_bytes()):
            return record
    fields = {"format": FORMAT, "made_from": made_from} | _ask_transformers(theirs, hub_id)
    record, partial = json.dumps(fields).encode(), entry.with_suffix(f".{uuid.uuid4().hex}")
    with contextlib.suppress(OSError):  # without the cache, the next launch only takes longer
        entry.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.write_bytes(record)
            partial.replace(entry)
        finally:
            partial.unlink(missing_ok=True)
    return record


def _ask_transformers(files: Files, hub_id: str | None) -> dict[str, Any]:
    """Have AutoTokenizer read copies of the files, and return what it made of them."""
    import transformers

    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # its warnings would name the temporary folder
    try:
        with tempfile.TemporaryDirectory() as scratch:
            write_files(files, Path(scratch))
            config = None
            if hub_id:  # it corrects the settings of a few models, which it knows by their ids
                with contextlib.suppress(ValueError, OSError):
                    config = transformers.AutoConfig.from_pretrained(scratch)
                    config.name_or_path = hub_id
            theirs: Any = transformers.AutoTokenizer.from_pretrained(
                scratch, config=config, trust_remote_code=False
            )
    except ValueError as error:
        if "trust_remote_code" not in str(error):
            raise
        raise UnusableTokenizer(
            "needs code of its own (auto_map in its tokenizer_config.json), which titanlite does "
            "not run. Save it as a plain tokenizer.json, or remove that key."
        ) from None
    finally:
        transformers.logging.set_verbosity(verbosity)
    if not hasattr(theirs, "backend_tokenizer"):
        raise UnusableTokenizer(
            f"is a {type(theirs).__name__}, which has no form as a tokenizer.json. Copy its "
            "vocabulary file to a folder of its own, and name that."
        )
    return {
        "bos_id": theirs.bos_token_id,
        "eos_id": _end_token(theirs, json.loads(files.get("config.json", "{}"))),
        "split_special_tokens": bool(theirs.split_special_tokens),
        "tokenizer": theirs.backend_tokenizer.to_str(),
    }


def _end_token(theirs: Any, config: dict[str, Any]) -> int:
    """Return the EOS, or else an added token with a usual name, or else the model's stop token."""
    if theirs.eos_token_id is not None:
        return theirs.eos_token_id
    added, stops = theirs.get_added_vocab(), config.get("eos_token_id")
    usual = [added[name] for name in USUAL_EOS if name in added]
    for each in usual + (stops if isinstance(stops, list) else [stops]):
        if each in added.values():
            return each
    raise UnusableTokenizer(NO_EOS)
