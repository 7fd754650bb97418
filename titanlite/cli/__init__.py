"""The `titanlite` command. Each subcommand is a module here with a `main(argv)`."""

import argparse
import importlib
import io
import os
import sys
import time

from titanlite.config import Config, Shape, model_shape
from titanlite.config.reference import flags_help
from titanlite.errors import ConfigError, RunError, did_you_mean
from titanlite.log import logger, rank_logs, start_logging
from titanlite.shims.noise import silence_libraries

COMMANDS = {
    "train": "Train a model.",
    "config": "Print the resolved config as TOML, in today's keys.",
    "plan": "Estimate memory and speed, and search for the best layout.",
    "verify": "Check a layout's loss and gradients against one process.",
    "tokenize": "Tokenize data ahead of time, or train a vocabulary.",
    "evaluate": "Measure a model's loss and perplexity.",
    "generate": "Sample text from a model.",
    "export": "Write a checkpoint as a Hugging Face model.",
}
MODEL_HELP = "a run's folder, a step's folder, a Hugging Face folder or a Hub id"


def main(argv: list[str] | None = None) -> None:
    command, *rest = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if command in ("-h", "--help"):
        print(
            "usage: titanlite COMMAND [--help]\n",
            *(f"  {k:<10}{v}" for k, v in COMMANDS.items()),
            sep="\n",
        )
        return
    if isinstance(sys.stdout, io.TextIOWrapper):  # TOML and samples are UTF-8 in any locale
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    start_logging(to_stdout=command == "train")
    silence_libraries()
    try:
        if command not in COMMANDS:
            raise ConfigError(
                f'"{command}" is not a command.{did_you_mean(command, COMMANDS)} See titanlite --help.'
            )
        importlib.import_module(f"titanlite.cli.{command}").main(rest)
    except (ConfigError, RunError) as error:
        report(error)


def report(error: ConfigError | RunError) -> None:
    if not rank_logs():
        time.sleep(2)  # most errors strike every rank: let one say so, and torchrun end the rest
    start_logging(to_stdout=False)
    logger.error("%s", error)
    if (
        "TORCHELASTIC_RUN_ID" in os.environ
    ):  # other ranks may be inside a collective, and teardown would wait on them
        sys.stdout.flush()
        os._exit(error.exit_status)
    sys.exit(error.exit_status)


def plain_parser(command: str) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(
        prog=f"titanlite {command}", description=COMMANDS[command], allow_abbrev=False
    )


def command_parser(command: str) -> argparse.ArgumentParser:
    """For commands that take config flags, which `parse_known_args` leaves over."""

    class Parser(argparse.ArgumentParser):
        def format_help(self) -> str:
            return f"{super().format_help()}\n{flags_help()}\n"

    usage = "%(prog)s [options] [--job.config_file FILE] [--section.key VALUE ...]"
    return Parser(
        prog=f"titanlite {command}", usage=usage, description=COMMANDS[command], allow_abbrev=False
    )


def with_model(config: Config) -> tuple[Config, Shape]:
    """The config and shape that training would start with. Only checkpoint.initial_load_path makes it import torch."""
    if config.checkpoint.initial_load_path is None:
        return config, model_shape(config.model)
    from titanlite.huggingface.pretrained import adopt, open_pretrained

    return adopt(config, open_pretrained(config.checkpoint.initial_load_path))
