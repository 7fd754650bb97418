"""`titanlite train`: train, as one process or as one rank under torchrun."""

import os
import signal

import titanlite.run.stopping  # noqa: F401  (it notes the time and the parent process, before torch's slow import)
from titanlite.cli import command_parser
from titanlite.config import load_config


def main(argv: list[str]) -> None:
    _, flags = command_parser("train").parse_known_args(argv)
    config = load_config(flags)
    if "PYTORCH_CUDA_ALLOC_CONF" not in os.environ:
        os.environ.setdefault(
            "PYTORCH_ALLOC_CONF", "expandable_segments:True"
        )  # less fragmentation
    signal.signal(
        signal.SIGINT, signal.SIG_DFL
    )  # until training starts, Ctrl-C ends it with no traceback

    from titanlite.trainer import train

    train(config)
