"""`titanlite tokenize`: fill the token cache ahead of a run, write a token folder, or train a vocabulary."""

import sys
from pathlib import Path

from titanlite.cli import command_parser, with_model
from titanlite.config import Config, load_config
from titanlite.errors import ConfigError
from titanlite.log import logger


def main(argv: list[str]) -> None:
    parser = command_parser("tokenize")
    what = parser.add_mutually_exclusive_group()
    what.add_argument(
        "--out", type=Path, metavar="FOLDER", help="also write the tokens here, to use as a dataset"
    )
    what.add_argument(
        "--train-vocab", type=Path, metavar="FILE", help="train a SentencePiece .model instead"
    )
    parser.add_argument(
        "--vocab-size", type=int, metavar="N", help="that vocabulary's size (default 32000)"
    )
    options, flags = parser.parse_known_args(argv)
    if options.vocab_size is not None and not options.train_vocab:
        raise ConfigError(
            "--vocab-size is the size of a new vocabulary. Add --train-vocab FILE.model, or remove it."
        )
    config = load_config(flags)
    try:
        if options.train_vocab:
            _train(
                config,
                options.train_vocab,
                32_000 if options.vocab_size is None else options.vocab_size,
            )
        else:
            _tokenize(with_model(config)[0], options.out)
    except OSError as error:
        raise ConfigError(
            f"The output cannot be written ({error}). Choose another place."
        ) from None


def _train(config: Config, path: Path, size: int) -> None:
    from titanlite.data.vocabulary import train_vocabulary

    if (
        path.exists() or path.suffix.lower() != ".model"
    ):  # a model is useless without the vocabulary it learnt
        raise ConfigError(f"--train-vocab {path} must name a .model file that does not exist yet.")
    path.parent.mkdir(parents=True, exist_ok=True)
    logger.info("Training a vocabulary of %s pieces.", f"{size:,}")
    path.write_bytes(train_vocabulary(config, size))
    print(f"Wrote {path}. Train with --model.tokenizer_path {path} --model.vocab_size {size}")


def _tokenize(config: Config, out: Path | None) -> None:
    from titanlite.data import load_tokenizer, open_data
    from titanlite.data.folder import write_folder
    from titanlite.data.tokens import Tokens

    if out and out.exists() and any(out.iterdir()):
        raise ConfigError(f"--out {out} is not empty. Name a new folder.")
    if source := config.checkpoint.initial_load_path:  # a checkpoint keeps the ids that it learnt
        from titanlite.huggingface.pretrained import open_pretrained

        tokenizer = open_pretrained(source).read_tokenizer(config.model.tokenizer)
    else:
        tokenizer = load_tokenizer(config.model.tokenizer)
    # Tokens do not depend on the model or the sequence length, which training checks them against.
    any_length = {
        "training.seq_len": 1,
        "validation.seq_len": config.validation.seq_len or config.training.seq_len,
    }
    corpus = open_data(config.replace(dict(any_length)), tokenizer, vocab_size=sys.maxsize)
    print(*corpus.table(), sep="\n")
    if out:
        part, *others = corpus.parts
        if others or not isinstance(part.content, Tokens) or part.counts is None:
            raise ConfigError(
                "--out writes one source of local text. Name it with --training.dataset."
            )
        write_folder(out, part.content.shards, part.counts, tokenizer)
        print(
            f"Wrote {out}. Train with --training.dataset {out} --model.tokenizer_path {config.model.tokenizer}"
        )
