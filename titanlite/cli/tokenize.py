"""Runs `titanlite tokenize`, which prepares tokens ahead of a run, or trains a vocabulary."""

import os
import sys
from pathlib import Path

from titanlite.cli import command_parser, tokenizer_of, with_model
from titanlite.config import Config, load_config
from titanlite.errors import ConfigError
from titanlite.log import logger
from titanlite.storage import is_url

DEFAULT_VOCAB_SIZE = 32_000
MAX_VOCAB_SIZE = 1_000_000


def main(argv: list[str]) -> None:
    parser = command_parser("tokenize")
    what = parser.add_mutually_exclusive_group()
    what.add_argument("--out", metavar="FOLDER", help="also write the tokens here, as a dataset")
    what.add_argument("--train-vocab", metavar="FILE", help="train a SentencePiece .model instead")
    parser.add_argument(
        "--vocab-size",
        type=int,
        metavar="N",
        help=f"that vocabulary's size (default {DEFAULT_VOCAB_SIZE})",
    )
    options, flags = parser.parse_known_args(argv)
    if options.vocab_size is not None and options.train_vocab is None:
        raise ConfigError(
            "--vocab-size is the size of a new vocabulary. Add --train-vocab FILE.model, or remove "
            "it."
        )
    config = load_config(flags)
    if options.train_vocab is not None:
        size = DEFAULT_VOCAB_SIZE if options.vocab_size is None else options.vocab_size
        _train(config, _output(options.train_vocab, "--train-vocab"), size)
    else:
        out = None if options.out is None else _output(options.out, "--out")
        _tokenize(with_model(config)[0], out)


def _output(name: str, flag: str) -> Path:
    """Return the path that a flag names. One that cannot be written is refused before any work."""
    if not name or is_url(name):
        raise ConfigError(f'{flag} "{name}" must be a local path. Copy the result afterwards.')
    path = Path(os.path.expanduser(name))
    nearest = next(each for each in (path, *path.parents) if os.path.lexists(each))
    is_file = nearest == path and os.path.isfile(path)  # each flag has its own words for that
    if not is_file and not (os.path.isdir(nearest) and os.access(nearest, os.W_OK | os.X_OK)):
        raise ConfigError(
            f"{flag} {path} cannot be written, since {nearest} is not a folder that you can write "
            "to. Choose another place."
        )
    return path


def _train(config: Config, path: Path, size: int) -> None:
    from titanlite.data.cache import publishing
    from titanlite.data.vocabulary import train_vocabulary

    # Nothing is overwritten, since a model is useless without the vocabulary that it learnt.
    if path.exists() or path.suffix.lower() != ".model":
        raise ConfigError(f"--train-vocab {path} must name a .model file that does not exist yet.")
    if not 0 < size <= MAX_VOCAB_SIZE:
        raise ConfigError(f"--vocab-size {size} must be from 1 to {MAX_VOCAB_SIZE:,}.")
    logger.info("Training a vocabulary of %s pieces.", f"{size:,}")
    model = train_vocabulary(config, size)
    path.parent.mkdir(parents=True, exist_ok=True)
    with publishing(path) as file:
        file.write(model)
    print(f"Wrote {path}. Train with --model.tokenizer_path {path} --model.vocab_size {size}")


def _tokenize(config: Config, out: Path | None) -> None:
    from titanlite.data import open_data
    from titanlite.data.conversations import Conversations
    from titanlite.data.folder import check_is_free, write_conversation_folder, write_folder
    from titanlite.data.stream import Stream

    one_source = (
        "--out writes one source of text, from files, or one of conversations. Name it with "
        "--training.dataset."
    )
    if out:
        check_is_free(out)
        if len(config.data.sources) > 1:
            raise ConfigError(one_source)
    tokenizer = tokenizer_of(config)
    # Tokens do not depend on the model or the sequence length, which training checks them against.
    corpus = open_data(config, tokenizer, vocab_size=sys.maxsize, any_length=True)
    print(*corpus.table(), sep="\n")
    if out:
        (part,) = corpus.parts
        content, flags = part.content, f"--model.tokenizer_path {config.model.tokenizer}"
        if isinstance(content, Stream) or not part.tokenizer or not part.counts:
            raise ConfigError(one_source)
        if isinstance(content, Conversations):
            assert part.chat is not None
            write_conversation_folder(out, content.shards, part.counts, part.tokenizer, part.chat)
            flags += " and the same data.chat_template" if config.data.chat_template else ""
        else:
            write_folder(out, content.shards, part.counts, part.tokenizer)
        print(f"Wrote {out}. Train with --training.dataset {out} {flags}")
