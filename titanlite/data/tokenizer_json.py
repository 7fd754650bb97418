"""Converts any tokenizer to its equal in the tokenizers library, the form of a tokenizer.json.

An export writes that form. Conversations are encoded with it too, because only there does a chat
template's "</s>" become the special token, as it will in transformers.
"""

import re
from typing import Any

import tokenizers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers, processors

from titanlite.data.auto_tokenizer import AutoTokenizer
from titanlite.data.tokenizer import (
    PROBE,
    SentencePieceTokenizer,
    TiktokenTokenizer,
    Tokenizer,
    TokenizersTokenizer,
)
from titanlite.errors import ConfigError

_SPACE = "▁"


def as_tokenizer_json(tokenizer: Tokenizer) -> tokenizers.Tokenizer:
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
