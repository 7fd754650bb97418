"""`titanlite show` prints one training sequence as the model sees it. It comes from the loader."""

import contextlib
import os
import sys

from titanlite.cli import command_parser, tokenizer_of, with_model
from titanlite.config import load_config
from titanlite.errors import ConfigError


def main(argv: list[str]) -> None:
    parser = command_parser("show")
    add = parser.add_argument
    add("--step", type=int, default=1, metavar="N", help="the step, from 1 (default: 1)")
    add("--row", type=int, default=0, metavar="R", help="its sequence, from 0 (default: 0)")
    add("--tokens", action="store_true", help="list each token with its id, position and label")
    options, flags = parser.parse_known_args(argv)
    config, shape = with_model(load_config(flags))
    training = config.training
    size = training.global_batch_size
    size = size if size > 0 else training.local_batch_size  # as one process would train
    if options.step < 1:
        raise ConfigError(f"--step {options.step} must be at least 1.")
    if not 0 <= options.row < size:
        raise ConfigError(
            f"--row {options.row} is not among a step's {size} sequences. Use 0 to {size - 1}, or "
            "give the job's training.global_batch_size."
        )

    from titanlite.data import open_data, viewing

    tokenizer = tokenizer_of(config)
    config = config.replace({"validation.enable": False, "data.prefetch": 0})
    corpus = open_data(config, tokenizer, vocab_size=shape.vocab_size)
    loader = corpus.train_loader(global_batch_size=size, dp_rank=options.row, dp_size=size)
    with contextlib.closing(loader):
        loader.skip(options.step - 1)
        source, batch = loader.source_of(options.row), next(loader)
    print(f"Step {options.step}, row {options.row} of {size}, from {source.name}.")
    colour = sys.stdout.isatty() and not config.metrics.disable_color_printing
    known = source.tokenizer or config.model.tokenizer_path  # token files do not say what made them
    view = viewing.View(batch, tokenizer if known else None, packed=source.chat is not None)
    lines = view.table() if options.tokens else view.text(colour and "NO_COLOR" not in os.environ)
    print(*lines, sep="\n")
