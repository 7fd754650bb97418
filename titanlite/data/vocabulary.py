"""Trains a SentencePiece vocabulary on a run's text.

It needs no unknown token: it keeps case and whitespace, and falls back on bytes.
"""

import io
import re
from collections.abc import Iterator

from titanlite.config import Config
from titanlite.data import sources
from titanlite.data.formats import read_rows
from titanlite.data.order import permute
from titanlite.data.tokenizer import cores
from titanlite.errors import ConfigError

MAX_CHARS = 100_000_000  # the trainer holds all its input in memory
_LINE = re.compile(r".{1,1000}")  # it skips longer lines


def train_vocabulary(config: Config, size: int) -> bytes:
    from sentencepiece import SentencePieceTrainer

    lines, model = list(_lines(config)), io.BytesIO()
    if not lines:
        raise ConfigError(
            "The training data has no text to learn a vocabulary from. Check the path and "
            "text_column."
        )
    try:
        SentencePieceTrainer.train(
            sentence_iterator=iter(lines),
            model_writer=model,
            vocab_size=size,
            model_type="bpe",
            byte_fallback=True,
            split_digits=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            allow_whitespace_only_pieces=True,
            num_threads=cores(),
            minloglevel=2,
        )
    except (RuntimeError, ValueError) as error:
        reason = str(error).rpartition("] ")[2].partition(" Increase")[0].strip()
        raise ConfigError(
            f"--vocab-size {size} does not suit this text: {reason} Choose another size."
        ) from None
    return model.getvalue()


def _lines(config: Config) -> Iterator[str]:
    """Yield each source's text up to its share of the limit, from files in a seeded order."""
    mixture = sources.training_sources(config)
    for source in mixture:
        selection = sources.files_of(source, "train", config)
        files = selection.files
        if selection.holds != "text":
            holds = "conversations" if selection.holds == "conversations" else "token ids"
            raise ConfigError(
                f"{source.path} holds {holds}, and a vocabulary is learnt from text. Name the text."
            )
        left = int(MAX_CHARS * source.weight / sum(each.weight for each in mixture))
        shuffled = (files[permute(i, len(files), config.debug.seed)] for i in range(len(files)))
        for text in (
            text for file in shuffled for text in read_rows(file, str(source.text_column)) if text
        ):
            yield from _LINE.findall(text[:left])
            if (left := left - len(text)) <= 0:
                break
