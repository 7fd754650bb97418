"""Opens the data that a config names, and refuses before the first step whatever can be known to be wrong."""

import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path

from titanlite.config import Config
from titanlite.config.data import Source
from titanlite.data import sources
from titanlite.data.cache import Cache
from titanlite.data.folder import MANIFEST, read_folder
from titanlite.data.loader import Loader, OpenedSource
from titanlite.data.stream import Stream
from titanlite.data.tokenizer import Tokenizer
from titanlite.data.tokens import Tokens
from titanlite.data.validation import HeldOut
from titanlite.errors import ConfigError
from titanlite.log import logger


@dataclasses.dataclass(frozen=True)
class Corpus:
    config: Config
    tokenizer: Tokenizer
    parts: Sequence[OpenedSource]
    held_out: HeldOut | None
    """None unless validation.enable is set."""
    separator: int | None

    def train_loader(self, *, global_batch_size: int, dp_rank: int, dp_size: int) -> Loader:
        for line in self.table(self.config.training.steps * global_batch_size):
            logger.info("%s", line)
        return Loader(self.parts, self.config, global_batch_size, dp_rank, dp_size, self.separator)

    def table(self, samples: int | None = None) -> list[str]:
        """Each source's size, and how often a run of this many sequences goes through it."""
        rows = [["data", "share", "documents", "blank", "tokens", "epochs"]]
        for part in self.parts:
            share = part.weight / sum(each.weight for each in self.parts)
            counts = (
                [f"{n:,}" for n in dataclasses.astuple(part.counts)] if part.counts else ["-", "-"]
            )
            size = ["streamed", "-"]
            if isinstance(part.content, Tokens):
                windows = (len(part.content) - 1) // self.config.training.seq_len
                epochs = (samples or 0) * share / windows
                size = [
                    f"{len(part.content):,}",
                    f"{epochs:,.2f}" if epochs >= 0.1 else f"{epochs:.2g}",
                ]
            rows.append([part.name, f"{share:.1%}", *counts, *size])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)][
            : 6 if samples else 5
        ]
        return [
            "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])])
            for row in rows
        ]


def open_data(config: Config, tokenizer: Tokenizer, *, vocab_size: int) -> Corpus:
    """Safe to call from many processes at once. It needs no process group, and should come before one exists."""
    validation = sources.validation_source(config) if config.validation.enable else None
    whole = _open_training(config, tokenizer, vocab_size)
    parts = [_side(part, config, held_out=False) for part in whole]
    seq_len = config.training.seq_len
    for part in parts:
        size = (
            len(part.content)
            if isinstance(part.content, Tokens)
            else part.content.count_tokens(seq_len + 1)
        )
        if size <= seq_len:
            raise ConfigError(
                f"{part.name} has {size:,} tokens to train on, and one sample of training.seq_len = "
                f"{seq_len} takes {seq_len + 1}. Add data, or lower training.seq_len."
            )
    if not config.validation.enable:
        return Corpus(config, tokenizer, parts, None, _separator(parts, config))
    if validation and (shared := _shared_files(validation, config)):
        logger.warning(
            "%s is in both the training and the validation data, so it is not held out.",
            min(shared),
        )
    held = _open_held_out(config, tokenizer, vocab_size, whole)
    separator = _separator([*parts, *held], config)
    return Corpus(config, tokenizer, parts, HeldOut(held, config, separator), separator)


def open_validation(config: Config, tokenizer: Tokenizer, *, vocab_size: int) -> HeldOut:
    """Opens no training data, unless validation.fraction is what is held out."""
    parts = _open_held_out(config, tokenizer, vocab_size, [])
    return HeldOut(parts, config, _separator(parts, config))


def _open_held_out(
    config: Config, tokenizer: Tokenizer, vocab_size: int, training: list[OpenedSource]
) -> list[OpenedSource]:
    if source := sources.validation_source(config):
        return [_open(source, config, tokenizer, vocab_size, "validation")]
    return [
        _side(part, config, held_out=True)
        for part in training or _open_training(config, tokenizer, vocab_size)
    ]


def _open_training(config: Config, tokenizer: Tokenizer, vocab_size: int) -> list[OpenedSource]:
    return [
        _open(source, config, tokenizer, vocab_size, "train")
        for source in sources.training_sources(config)
    ]


def _open(
    source: Source, config: Config, tokenizer: Tokenizer, vocab_size: int, default_split: str
) -> OpenedSource:
    name, column, cache = source.path, str(source.text_column), Cache(config.data.cache_folder)
    folder = Path(name).expanduser()
    files = (
        []
        if (folder / MANIFEST).is_file()
        else sources.files_of(source, default_split, cache, config.data.retries)
    )
    if files and files[0].kind == ".npy":
        shards = [cache.checked(file.name) for file in files]
        for shard in shards:
            if shard.low < 0 or shard.high >= vocab_size:
                raise ConfigError(
                    f"{shard.path} holds the token id {shard.low if shard.low < 0 else shard.high}, and the model's "
                    f"ids run from 0 to {vocab_size - 1}. Raise model.vocab_size, or use this model's token files."
                )
        return OpenedSource(name, source.weight, Tokens(shards), None, config.data.separator_id)
    if tokenizer.vocab_size > vocab_size:
        raise ConfigError(
            f'The tokenizer "{config.model.tokenizer}" has {tokenizer.vocab_size:,} ids, and the model\'s vocabulary '
            f"only {vocab_size:,}. Set model.vocab_size to at least {tokenizer.vocab_size}."
        )
    if sources.is_remote(source):
        return OpenedSource(
            name,
            source.weight,
            Stream(name, files, column, tokenizer),
            tokenizer.fingerprint,
            tokenizer.eos_id,
        )
    if files:
        shards, counts = cache.tokenized(name, files, column, tokenizer)
    else:
        shards, counts, tokenizer = read_folder(folder, tokenizer, cache)
    if not counts.documents:
        raise ConfigError(
            f"{name} has no text: it is empty, or every row is blank. Check the path and text_column."
        )
    return OpenedSource(
        name, source.weight, Tokens(shards), tokenizer.fingerprint, tokenizer.eos_id, counts
    )


def _side(part: OpenedSource, config: Config, held_out: bool) -> OpenedSource:
    """Local data holds out its end. A stream has no known end, and holds out documents by a hash of their text."""
    fraction, content = config.validation.fraction, part.content
    if isinstance(content, Stream):
        return dataclasses.replace(
            part, content=dataclasses.replace(content, fraction=fraction, held_out=held_out)
        )
    cut = len(content) - math.floor(len(content) * fraction + 0.5)
    return dataclasses.replace(
        part, content=Tokens(content.shards, *((cut, None) if held_out else (0, cut)))
    )


def _separator(parts: Sequence[OpenedSource], config: Config) -> int | None:
    separators = {part.separator for part in parts}
    separator = separators.pop() if len(separators) == 1 else None
    if separator is None and config.model.document_masking:
        raise ConfigError(
            "model.document_masking needs one id that ends every document. Set data.separator_id to the one in the "
            ".npy files; beside text, it must be the tokenizer's EOS."
        )
    return separator


def _shared_files(validation: Source, config: Config) -> set[Path]:
    def paths(source: Source) -> set[Path]:
        if source.path in sources.SAMPLES or sources.is_remote(source):
            return set()
        return {Path(name).resolve() for name in sources.matching(source.path)}

    return paths(validation) & set().union(*map(paths, sources.training_sources(config)))
