"""Implements the `titanlite` command. Each subcommand is a module here with a `main(argv)`.

Every subcommand runs inside `run_command`, which turns bad input, failures of the operating
system and signals into one line of text and an exit status. Only a bug gives a traceback.
"""

import argparse
import importlib
import io
import os
import signal
import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from titanlite.cli.interrupts import run_interruptibly
from titanlite.errors import ConfigError, RunError, did_you_mean, from_os_error
from titanlite.log import Console, discard_output, logger, rank_logs, start_logging
from titanlite.run.stopping import handling_signals
from titanlite.shims.noise import silence_libraries

if TYPE_CHECKING:  # it is slow to import, and a Ctrl-C before `main` starts prints a traceback
    from titanlite.config import Config, Shape
    from titanlite.data import Tokenizer

COMMANDS = {
    "train": "Train a model.",
    "config": "Print the resolved config as TOML, in today's keys.",
    "plan": "Estimate memory and speed, and search for the best layout.",
    "verify": "Check a layout's loss and gradients against one process.",
    "tokenize": "Tokenize data ahead of time, or train a vocabulary.",
    "show": "Print one sequence as the model sees it, with the trained tokens marked.",
    "evaluate": "Measure a model's loss, and its scores on tasks.",
    "generate": "Sample text from a model.",
    "export": "Write a checkpoint as a Hugging Face model.",
    "average": "Write the mean of several checkpoints' weights.",
    "compare": "Show runs side by side: their settings, metrics and curves.",
}
MODEL_HELP = "a run's folder, a step's folder, a Hugging Face folder or a Hub id"


def main(argv: list[str] | None = None) -> None:
    command, *rest = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if isinstance(sys.stdout, io.TextIOWrapper):  # TOML and samples are UTF-8 in any locale
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    start_logging(to_stdout=command == "train")
    run_command(lambda: _dispatch(command, rest))


def _dispatch(command: str, argv: list[str]) -> None:
    if command in ("-h", "--help"):
        lines = (f"  {name:<10}{purpose}" for name, purpose in COMMANDS.items())
        return print("usage: titanlite COMMAND [--help]\n", *lines, sep="\n")
    if command not in COMMANDS:
        nearest = did_you_mean(command, COMMANDS)
        raise ConfigError(f'"{command}" is not a command.{nearest} See titanlite --help.')
    silence_libraries()
    importlib.import_module(f"titanlite.cli.{command}").main(argv)


def run_command(command: Callable[[], object]) -> None:
    """Call the command. If it fails through no bug, exit with a message and no traceback."""
    if not isinstance(sys.stderr, Console):  # libraries' warnings and tracebacks quote URLs too
        sys.stderr = Console(sys.stderr)
    try:
        run_interruptibly(command)
        sys.stdout.flush()  # if it is broken, that shows here and not at exit
    except (ConfigError, RunError) as error:
        report(error)
    except BrokenPipeError:  # as in `titanlite config | head`, which needs no message
        discard_output(sys.stdout)
        sys.exit(128 + signal.SIGPIPE)
    except OSError as error:
        report(from_os_error(error))
    except MemoryError:
        report(RunError("This host has run out of memory."))
    finally:
        Console(sys.stdout).flush()


def report(error: ConfigError | RunError) -> None:
    """Print the error, and exit with its status."""
    if not rank_logs():  # most errors strike every rank: let one say so, and torchrun end the rest
        with handling_signals(lambda number, frame: os._exit(128 + number)):
            time.sleep(2)
    start_logging(to_stdout=False)
    logger.error("%s", error)
    if "TORCHELASTIC_RUN_ID" in os.environ:
        # Other ranks may be inside a collective, and an orderly exit would wait for them.
        Console(sys.stdout).flush()
        os._exit(error.exit_status)
    sys.exit(error.exit_status)


def plain_parser(command: str) -> argparse.ArgumentParser:
    """Make the parser of a command that takes no config flags."""
    return argparse.ArgumentParser(
        prog=f"titanlite {command}", description=COMMANDS[command], allow_abbrev=False
    )


def command_parser(command: str) -> argparse.ArgumentParser:
    """Make the parser of a command that takes config flags, which `parse_known_args` returns."""
    usage = "%(prog)s [options] [--job.config_file FILE] [--section.key VALUE ...]"
    return _ConfigParser(
        prog=f"titanlite {command}", usage=usage, description=COMMANDS[command], allow_abbrev=False
    )


class _ConfigParser(argparse.ArgumentParser):
    def format_help(self) -> str:
        from titanlite.config.reference import flags_help

        return f"{super().format_help()}\n{flags_help()}\n"

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        """Keep argparse from reading a config flag's value, such as "-hi" or "--", as its own."""
        from titanlite.config.flags import FLAG

        words: list[str] = []
        for word in sys.argv[1:] if args is None else args:
            last = FLAG.fullmatch(words[-1]) if words else None
            awaited = last and "." in last["name"] and last["value"] is None
            if awaited and word.startswith("-") and word != "-h" and not FLAG.fullmatch(word):
                words[-1] += f"={word}"
            else:
                words.append(word)
        return super().parse_known_args(words, namespace)


def with_model(config: "Config") -> tuple["Config", "Shape"]:
    """Return the config and the shape that training would start with.

    This imports torch only if checkpoint.initial_load_path names a model.
    """
    from titanlite.config import model_shape

    if config.checkpoint.initial_load_path is None:
        return config, model_shape(config.model)
    from titanlite.huggingface.adoption import adopt
    from titanlite.huggingface.pretrained import open_pretrained

    return adopt(config, open_pretrained(config.checkpoint.initial_load_path))


def with_masking(config: "Config") -> tuple["Config", bool]:
    """Return the config with the mask that conversations will turn on, and whether it has any."""
    from titanlite.data.opening import finds_conversations

    if not finds_conversations(config):
        return config, False
    logger.info("The data holds conversations, which are masked as by model.document_masking.")
    return config.replace({"model.document_masking": True}), True


def tokenizer_of(config: "Config") -> "Tokenizer":
    """Load the tokenizer that training would start with, from what `with_model` returned."""
    from titanlite.data import load_tokenizer

    if source := config.checkpoint.initial_load_path:  # a checkpoint keeps the ids that it learnt
        from titanlite.huggingface.pretrained import open_pretrained

        return open_pretrained(source).read_tokenizer(config.model.tokenizer)
    return load_tokenizer(config.model.tokenizer)
