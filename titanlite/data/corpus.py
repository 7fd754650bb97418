"""Opens all the data that a config names, and refuses before the first step what is wrong with it.

This is where the rest of titanlite enters the package. It also writes the start-up table.
"""

import dataclasses
from collections.abc import Sequence

from titanlite.config import Config
from titanlite.config.data import Source
from titanlite.data import sources
from titanlite.data.chat import ChatEncoder
from titanlite.data.conversations import Conversations
from titanlite.data.loader import Loader
from titanlite.data.opening import OpenedSource, open_source
from titanlite.data.tokenizer import Tokenizer
from titanlite.data.tokens import Tokens
from titanlite.data.validation import HeldOut
from titanlite.errors import ConfigError
from titanlite.log import logger


@dataclasses.dataclass(frozen=True)
class Corpus:
    """Holds a job's training sources and its validation data."""

    config: Config
    tokenizer: Tokenizer
    parts: Sequence[OpenedSource]
    held_out: HeldOut | None
    """The data of val_loss. None without validation, or if that has only named sets or tasks."""
    sets: dict[str, HeldOut] = dataclasses.field(default_factory=dict)

    @property
    def knows_tokenizer(self) -> bool:
        """Tell whether the tokenizer is the data's. Token files do not say what made them."""
        return bool(self.config.model.tokenizer_path or any(x.tokenizer for x in self.parts))

    @property
    def chat(self) -> ChatEncoder | None:
        """Return what renders the conversations that are trained on, if there are any."""
        return next((part.chat for part in self.parts if part.chat), None)

    @property
    def has_conversations(self) -> bool:
        """Tell whether the job trains or validates on any."""
        held = filter(None, [self.held_out, *self.sets.values()])
        return bool(self.chat) or any(each.has_conversations for each in held)

    def train_loader(self, *, global_batch_size: int, dp_rank: int, dp_size: int) -> Loader:
        return Loader(self.parts, self.config, global_batch_size, dp_rank, dp_size)

    def log_table(self, loader: Loader, steps_left: int) -> None:
        """Log the start-up table. Call it once the loader has its saved position, if any."""
        for line in self.table(loader.samples_after(max(0, steps_left))):
            logger.info("%s", line)
        for part in self.parts:
            if packed := part.packed(self.config):
                packed.warn_if_many_are_too_long(part.name, "training")

    def table(self, samples: Sequence[int] | None = None) -> list[str]:
        """Return each source's size, its epochs after so many samples, and the splits left out."""
        total = sum(part.weight for part in self.parts)
        rows = [["data", "share", "documents", "blank", "tokens", *["epochs"] * bool(samples)]]
        notes = []
        for number, part in enumerate(self.parts):
            counts = [f"{n:,}" for n in dataclasses.astuple(part.counts)] if part.counts else "--"
            size = f"{len(part.content):,}" if isinstance(part.content, Tokens) else "streamed"
            if (packed := part.packed(self.config)) is not None:
                size = f"{packed.summary.tokens:,}"
                notes.append(f"Packed from {part.name}: {packed.describe()}")
            epochs = [self._epochs(part, samples[number])] if samples else []
            rows.append([part.name, f"{part.weight / total:.1%}", *counts, size, *epochs])
        first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
        lines = ["  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]) for row in rows]
        return (
            lines
            + notes
            + [
                f"Not trained on, in {part.name}: {'; '.join(part.selection.other_splits)}."
                for part in self.parts
                if part.selection.other_splits
            ]
        )

    def _epochs(self, part: OpenedSource, samples: int) -> str:
        if packed := part.packed(self.config):
            epochs = samples / len(packed)
        elif isinstance(part.content, Tokens):
            epochs = samples / ((len(part.content) - 1) // self.config.training.seq_len)
        else:
            return "-"
        return f"{epochs:,.2f}" if epochs >= 0.1 else f"{epochs:.2g}"


def open_data(
    config: Config, tokenizer: Tokenizer, *, vocab_size: int, any_length: bool = False
) -> Corpus:
    """Open the training and validation data. Many processes may call this at once.

    Call it before a process group exists, so that a long tokenization cannot time other ranks out.
    With `any_length`, a source need not suit training.seq_len.
    """
    if unnamed := config.validation.enable and sources.has_unnamed_validation(config):
        sources.validation_source(config)  # what is cheap to refuse comes first
    whole = _open_training(config, tokenizer, vocab_size)
    parts = [part.side(config.validation.fraction, held_out=False) for part in whole]
    for part in parts:
        _check_size(part, config, any_length)
    sets = {}
    if config.validation.enable:
        sets = open_sets(config, tokenizer, vocab_size=vocab_size, training=parts)
        if not sets and not unnamed:
            logger.info("Validation has only tasks. For a loss too, set validation.dataset.")
    if not unnamed:
        return Corpus(config, tokenizer, parts, None, sets)
    held = _open_held_out(config, tokenizer, vocab_size, whole)
    if not config.validation.fraction:
        _warn_of_overlap(parts, held)
    return Corpus(config, tokenizer, parts, HeldOut(held, config), sets)


def open_validation(config: Config, tokenizer: Tokenizer, *, vocab_size: int) -> HeldOut:
    """Open the validation data, and the training data only if a fraction of it is held out."""
    return HeldOut(_open_held_out(config, tokenizer, vocab_size, []), config)


def open_sets(
    config: Config, tokenizer: Tokenizer, *, vocab_size: int, training: Sequence[OpenedSource] = ()
) -> dict[str, HeldOut]:
    """Open each of [[validation.sets]], and warn of any that the `training` data has too."""
    sets = {}
    for name, source in sources.validation_sets(config).items():
        held = _open_validation_source(source, config, tokenizer, vocab_size)
        _warn_of_overlap(list(training), held)
        sets[name] = HeldOut(held, config)
    return sets


def _open_training(config: Config, tokenizer: Tokenizer, vocab_size: int) -> list[OpenedSource]:
    return [
        open_source(source, "train", config, tokenizer, vocab_size)
        for source in sources.training_sources(config)
    ]


def _open_held_out(
    config: Config, tokenizer: Tokenizer, vocab_size: int, training: list[OpenedSource]
) -> list[OpenedSource]:
    if source := sources.validation_source(config):
        return _open_validation_source(source, config, tokenizer, vocab_size)
    return [
        part.side(config.validation.fraction, held_out=True)
        for part in training or _open_training(config, tokenizer, vocab_size)
    ]


def _open_validation_source(
    source: Source, config: Config, tokenizer: Tokenizer, vocab_size: int
) -> list[OpenedSource]:
    part = open_source(source, "validation", config, tokenizer, vocab_size)
    if others := part.selection.other_splits:
        logger.info("Not validated on, in %s: %s.", part.name, "; ".join(others))
    return [part]


def _check_size(part: OpenedSource, config: Config, any_length: bool) -> None:
    content, seq_len = part.content, 1 if any_length else config.training.seq_len
    if isinstance(content, Conversations):
        if not len(content):
            raise ConfigError(
                f"{part.name} has no conversation to train on: it is empty, every row is blank, or "
                "validation.fraction holds them all out. Add data."
            )
        if not any_length:
            content.packed(seq_len, scatter=config.data.shuffle).check(part.name, "training")
        return
    size = len(content) if isinstance(content, Tokens) else content.count_tokens(seq_len + 1)
    if size <= seq_len:
        raise ConfigError(
            f"{part.name} has {size:,} tokens to train on, and one sample of training.seq_len = "
            f"{seq_len} takes {seq_len + 1}. Add data, or lower training.seq_len."
        )


def _warn_of_overlap(training: list[OpenedSource], held: list[OpenedSource]) -> None:
    trained_on = {file.identity for part in training for file in part.selection.files}
    files = (file for part in held for file in part.selection.files)
    if shared := next((file for file in files if file.identity in trained_on), None):
        logger.warning(
            "%s is in both the training and the validation data, so it is not held out.",
            shared.name,
        )
