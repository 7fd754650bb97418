"""Implements `titanlite train`, which trains as one process or as one rank under torchrun."""

import os

from titanlite.cli import command_parser
from titanlite.config import load_config


def main(argv: list[str]) -> None:
    _, flags = command_parser("train").parse_known_args(argv)
    config = load_config(flags)
    if "PYTORCH_CUDA_ALLOC_CONF" not in os.environ:  # this setting lessens fragmentation
        os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")

    from titanlite.trainer import train

    train(config)
