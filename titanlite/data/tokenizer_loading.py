"""Finds the files that model.tokenizer_path names, and decides by whose rules they are read.

A vocabulary with settings beside it is read as transformers reads that folder. A bare vocabulary
file is read as its own library reads it.
"""

import functools
import json
import os
from pathlib import Path

from titanlite import storage
from titanlite.data import hub
from titanlite.data.auto_tokenizer import RECORD, VOCABULARIES, AutoTokenizer, earlier_tokenizer
from titanlite.data.model_files import Folder, open_folder, parse_json
from titanlite.data.tokenizer import (
    ByteTokenizer,
    Files,
    Tokenizer,
    UnusableTokenizer,
    bare_tokenizer,
    is_tiktoken,
)
from titanlite.errors import ConfigError, did_you_mean, either
from titanlite.redaction import redact

_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
_TEMPLATES = "additional_chat_templates"
_METAS_VOCABULARY = "original/tokenizer.model"
_SUFFIXES = (".json", ".model", ".tiktoken")
# The keys of a model's config.json that bear on its tokenizer.
_CONFIG_KEYS = ("model_type", "model_name", "tokenizer_class", "eos_token_id")


def load_tokenizer(path: str, fingerprint: str | None = None) -> Tokenizer:
    """Load "bytes", or the tokenizer in a file, a folder, a URL or a Hub id.

    `fingerprint` is the one that a checkpoint stored. If it shows that the run read these files by
    the rule of checkpoint format 1, they are read so again, and the run keeps its ids.
    """
    if path.lower() == "bytes":
        return ByteTokenizer()
    what = f'model.tokenizer_path = "{redact(path)}"'
    try:
        folder, vocabulary = _locate(path, what)
        files = _collect(folder, vocabulary)
        return _read(tuple(files.items()), folder.hub_id, fingerprint)
    except UnusableTokenizer as error:
        raise ConfigError(f"{redact(path)} {error}") from None
    except ConfigError:
        raise
    except Exception as error:  # tokenizers raises the bare class
        raise ConfigError(
            f"{redact(path)} cannot be read as a tokenizer ({storage.describe(error)}). "
            "model.tokenizer_path takes a tokenizer.json, a SentencePiece or tiktoken .model, or "
            "a folder that transformers' AutoTokenizer loads."
        ) from None


def find_vocabulary(folder: Folder) -> str | None:
    """Return the name of the folder's vocabulary file, if it has one under a usual name."""
    return next((name for name in (*VOCABULARIES, _METAS_VOCABULARY) if folder.path(name)), None)


@functools.lru_cache(2)  # a warm start looks at the same tokenizers several times
def _read(
    items: tuple[tuple[str, bytes], ...], hub_id: str | None, fingerprint: str | None
) -> Tokenizer:
    files = dict(items)
    if len(files) == 1:
        return bare_tokenizer(files)
    earlier = earlier_tokenizer(files, fingerprint) if fingerprint else None
    return earlier or AutoTokenizer(files, hub_id)


def _locate(path: str, what: str) -> tuple[Folder, str]:
    """Return the folder that holds the vocabulary, and the vocabulary's name in it."""
    local, is_url = Path(os.path.expanduser(path)), storage.is_url(path)
    parent, name = os.path.split(path)
    if is_url or local.is_file():
        folder = open_folder(parent, what) if is_url else Folder(parent or ".")
        if name and folder.path(name):
            return folder, name
    elif not local.is_dir():
        slip = did_you_mean(path, ["bytes"])
        if slip or not hub.could_be_id(path) or local.suffix.lower() in _SUFFIXES:
            raise ConfigError(
                f"{what} does not exist.{slip} Give bytes, a tokenizer's file or folder, or a Hub "
                "id such as Qwen/Qwen3-0.6B."
            )
    folder = open_folder(path, what)
    if vocabulary := find_vocabulary(folder):
        return folder, vocabulary
    known = (*_SETTINGS, "config.json", "chat_template.jinja", RECORD)
    others = [] if folder.hub_id else [each for each in folder.names() if each not in known]
    if len(others) == 1:  # a vocabulary under a name of the user's own
        return folder, others[0]
    raise ConfigError(
        f"{what} holds no {either(VOCABULARIES[:3])}. Check the name, or give the file itself."
    )


def _collect(folder: Folder, vocabulary: str) -> Files:
    """Return the vocabulary, and whatever lies beside it that belongs to it."""
    [content] = folder.read(vocabulary).values()
    bare, preferred = {Path(vocabulary).name: content}, find_vocabulary(folder)
    # A file of the user's own may share its folder with another tokenizer.
    is_guest = preferred and vocabulary not in VOCABULARIES and not vocabulary.endswith(".json")
    if is_guest:
        return bare
    settings, config = folder.read(*_SETTINGS), _model_settings(folder)
    # A model's config.json alone speaks only for a vocabulary that transformers would find and
    # read. It does not know the special tokens of Llama 3's tiktoken file.
    if not settings and (not config or vocabulary not in VOCABULARIES or is_tiktoken(content)):
        return bare
    others = [*VOCABULARIES] if vocabulary == preferred else []
    others += ["merges.txt", "chat_template.jinja", *([] if folder.hub_id else [RECORD])]
    templates = [name for name in folder.names(_TEMPLATES) if name.endswith(".jinja")]
    others += [f"{_TEMPLATES}/{name}" for name in templates]
    tables = {name: parse_json(each, f"{folder}/{name}") for name, each in settings.items()}
    code = folder.read_modules(tables.get("tokenizer_config.json", {}))
    return bare | settings | config | folder.read(*others) | code


def _model_settings(folder: Folder) -> Files:
    """Return a config.json with only what bears on the tokenizer, or nothing if nothing does."""
    table = parse_json(
        folder.read("config.json").get("config.json", b"{}"), f"{folder}/config.json"
    )
    kept = {key: table[key] for key in _CONFIG_KEYS if key in table}
    return {"config.json": json.dumps(kept).encode()} if kept else {}
