"""Writes a tokenizer as files from which AutoTokenizer gives the ids of training.

A tokenizer that came with transformers' settings is copied as it is. Any other is converted to a
tokenizer.json.
"""

import contextlib
import re
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers, processors

from titanlite.data import load_tokenizer
from titanlite.data.auto_tokenizer import AutoTokenizer, transformers_files, write_files
from titanlite.data.model_files import dump_json, parse_json
from titanlite.data.tokenizer import (
    PROBE,
    Files,
    SentencePieceTokenizer,
    TiktokenTokenizer,
    Tokenizer,
    TokenizersTokenizer,
)
from titanlite.errors import ConfigError

_SPACE = "▁"
_OWN_CLASS = b"""from transformers import PreTrainedTokenizerFast


class AsSaved(PreTrainedTokenizerFast):
    pass
"""


def write_tokenizer(tokenizer: Tokenizer, folder: Path, model_type: str) -> None:
    """Write the tokenizer into a folder that already has the model's config.json."""
    if isinstance(tokenizer, AutoTokenizer):
        files = transformers_files(tokenizer.files)
        files.pop("config.json", None)
        write_files(files, folder)
        # The model's class, a Hub id and transformers' release all bear on how the files are read.
        with contextlib.suppress(ConfigError):
            if load_tokenizer(str(folder)).fingerprint == tokenizer.fingerprint:
                return
        for name in files:
            (folder / name).unlink()
    write_files(_converted(tokenizer, model_type), folder)


def chat_templates(tokenizer: Tokenizer) -> Files:
    """Return the tokenizer's chat templates as .jinja files, wherever it keeps them."""
    if files := {n: c for n, c in tokenizer.files.items() if n.endswith(".jinja")}:
        return files
    templates = _settings(tokenizer).get("chat_template") or {}
    if isinstance(templates, str):
        templates = {"default": templates}
    elif isinstance(templates, list):
        templates = {each["name"]: each["template"] for each in templates}
    for name, text in templates.items():
        stem = f"additional_chat_templates/{Path(name).name}"
        files[f"{'chat_template' if name == 'default' else stem}.jinja"] = text.encode()
    return files


def _settings(tokenizer: Tokenizer) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for name in ("tokenizer_config.json", "special_tokens_map.json"):
        if "added_tokens_decoder" not in settings:  # with that, transformers skips the older file
            settings |= parse_json(tokenizer.files.get(name, b"{}"), name)
    return settings


def _converted(tokenizer: Tokenizer, model_type: str) -> Files:
    """Return a tokenizer.json, with settings under which transformers takes it as it is."""
    backend, settings = _backend(tokenizer), _settings(tokenizer)
    for key in ("auto_map", "add_prefix_space", "added_tokens_decoder"):
        settings.pop(key, None)  # tokenizer.json already shows their effect
    settings |= {
        # Any other class would replace parts of tokenizer.json with its own.
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": None if tokenizer.bos_id is None else backend.id_to_token(tokenizer.bos_id),
        "eos_token": backend.id_to_token(tokenizer.eos_id),
        "add_bos_token": bool(tokenizer.start_ids),
        "add_eos_token": backend.encode("a").ids[-1:] == [tokenizer.eos_id],
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
    }
    files = chat_templates(tokenizer) | {"tokenizer.json": backend.to_str(pretty=True).encode()}
    if model_type == "qwen2":
        # transformers 5 gives every qwen2 model Qwen's tokenizer class, unless there is an
        # auto_map. It runs the file only under trust_remote_code, with the same result.
        settings["auto_map"] = {"AutoTokenizer": [None, "tokenization.AsSaved"]}
        files["tokenization.py"] = _OWN_CLASS
    return files | {"tokenizer_config.json": dump_json(settings)}


def _backend(tokenizer: Tokenizer) -> tokenizers.Tokenizer:
    """Return the tokenizer's equal in the tokenizers library, which also adds its `start_ids`."""
    if isinstance(tokenizer, AutoTokenizer):
        return tokenizer.new_backend()
    if isinstance(tokenizer, TokenizersTokenizer):
        backend = tokenizer.new_backend()
    elif isinstance(tokenizer, SentencePieceTokenizer):
        backend = _sentencepiece(tokenizer)
    elif isinstance(tokenizer, TiktokenTokenizer):
        backend = _byte_level(tokenizer.ranks, list(tokenizer.special_tokens), tokenizer.PATTERN)
    else:
        backend = _byte_level({bytes([each]): each for each in range(256)}, ["<|endoftext|>"], None)
    if backend.encode("").ids != tokenizer.start_ids:
        start = [(backend.id_to_token(each), each) for each in tokenizer.start_ids]
        first, second = (
            [*(f"{token}:{n}" for token, _ in start), f"${part}:{n}"] for n, part in enumerate("AB")
        )
        backend.post_processor = processors.TemplateProcessing(first, first + second, start)
    if backend.encode(PROBE).ids != tokenizer.start_ids + tokenizer.encode(PROBE):
        raise ConfigError(
            f"The tokenizer {next(iter(tokenizer.files))} has no equal as a tokenizer.json. Name "
            "one with --tokenizer."
        )
    return backend


def _merges(ranks: dict[str, float]) -> list[tuple[str, str]]:
    """Return every way to make a piece of two others, the best piece first.

    SentencePiece and tiktoken both join whichever neighbours make the best piece.
    """
    pairs = [(piece[:cut], piece[cut:]) for piece in ranks for cut in range(len(piece) - 1, 0, -1)]
    return sorted(
        (pair for pair in pairs if pair[0] in ranks and pair[1] in ranks),
        key=lambda p: ranks[p[0] + p[1]],
    )


def _byte_level(
    ranks: dict[bytes, int], special: list[str], pattern: str | None
) -> tokenizers.Tokenizer:
    # A printable byte stands for itself, and the others take the characters from 256 on.
    printable = set(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = {
        byte: 256 + n
        for n, byte in enumerate(each for each in range(256) if chr(each) not in printable)
    }
    vocabulary = {
        token.decode("latin-1").translate(stand_ins): rank for token, rank in ranks.items()
    }
    backend = tokenizers.Tokenizer(
        models.BPE(vocabulary, _merges(dict(vocabulary)), ignore_merges=True)
    )
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated")] if pattern else []
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer, backend.decoder = (
        pre_tokenizers.Sequence([*splits, to_bytes]),
        decoders.ByteLevel(),
    )
    backend.add_special_tokens(special)
    return backend


def _sentencepiece(tokenizer: SentencePieceTokenizer) -> tokenizers.Tokenizer:
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

    proto = ModelProto.FromString(tokenizer.backend.serialized_model_proto())
    trained, rules, kinds = proto.trainer_spec, proto.normalizer_spec, ModelProto.SentencePiece
    pieces, unknown = proto.pieces, tokenizer.backend.unk_id()
    whole = sorted(
        (each.piece for each in pieces if each.type == kinds.USER_DEFINED), key=len, reverse=True
    )
    model: models.Model
    if trained.model_type == trained.UNIGRAM:
        # Pieces that text cannot spell, such as <0x41>, get a score that keeps them from use.
        spelt = (kinds.NORMAL, kinds.USER_DEFINED)
        scores = [(each.piece, each.score if each.type in spelt else -1e3) for each in pieces]
        model = models.Unigram(scores, unknown, trained.byte_fallback)
    else:
        model = models.BPE(
            {each.piece: index for index, each in enumerate(pieces)},
            _merges({each.piece: -each.score for each in pieces if each.type == kinds.NORMAL}),
            unk_token=pieces[unknown].piece,
            fuse_unk=True,
            byte_fallback=trained.byte_fallback,
            ignore_merges=bool(whole),
        )
    backend = tokenizers.Tokenizer(model)
    steps: list[Any] = (
        [normalizers.Precompiled(rules.precompiled_charsmap)] if rules.precompiled_charsmap else []
    )
    if rules.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex(r"\A +| +\z|(?<= ) +"), ""))
    prefix = [normalizers.Prepend(_SPACE)] if rules.add_dummy_prefix else []
    backend.normalizer = normalizers.Sequence([*steps, *prefix, normalizers.Replace(" ", _SPACE)])
    if whole:
        backend.pre_tokenizer = pre_tokenizers.Split(
            Regex("|".join(map(re.escape, whole))), "isolated"
        )
    text = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*text, decoders.Strip(" ", left=len(prefix))])
    backend.add_special_tokens(
        [each.piece for each in pieces if each.type in (kinds.CONTROL, kinds.UNKNOWN)]
    )
    return backend
