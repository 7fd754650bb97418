"""Implements `titanlite config`, which checks a job and prints it with every default filled in."""

from titanlite.cli import command_parser
from titanlite.config import load_config, to_toml


def main(argv: list[str]) -> None:
    _, flags = command_parser("config").parse_known_args(argv)
    print(to_toml(load_config(flags)), end="")
