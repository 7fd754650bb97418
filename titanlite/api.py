"""Provides `titanlite.train`, which trains from within a program or a notebook.

The command line owns its process, and a notebook does not. So whatever a run changes in the process
is put back here: logging, warnings, torch's settings and the process groups. The trainer itself
puts back the signal handlers and the garbage collector.
"""

import contextlib
import logging
import os
import time
import warnings
from collections.abc import Iterable, Iterator

import torch
import torch.distributed as dist

from titanlite import trainer
from titanlite.config import Config, load_config
from titanlite.config.loading import check_config
from titanlite.errors import ConfigError
from titanlite.log import logging_for_a_while
from titanlite.metrics.sinks import Row
from titanlite.run.callbacks import Callback
from titanlite.shims.noise import silence_libraries


def train(config: Config | str | os.PathLike[str], callbacks: Iterable[Callback] = ()) -> list[Row]:
    """Train, or resume, the run that the config describes, and return the rows of metrics.jsonl.

    `config` is a Config, the path of a TOML file, or the name of a shipped config. Under torchrun,
    or in a process group of your own, every rank makes this call.
    """
    launched = time.time()
    with _rank_in_environment(), logging_for_a_while(), _quiet_libraries():
        checked = _load(config)
        if dist.is_initialized() and "cpu" not in dist.get_backend_config():
            raise ConfigError(
                "The ranks agree on stopping and saving through host tensors, which this process "
                'group cannot send. Give init_process_group the backend "cpu:gloo,cuda:nccl".'
            )
        with _torch_settings_restored(checked):
            return trainer.train(checked, callbacks, launched)


def _load(config: object) -> Config:
    if isinstance(config, Config):
        return check_config(config)
    if isinstance(config, str | os.PathLike) and os.fspath(config):
        return load_config([f"--job.config_file={os.fspath(config)}"])
    raise ConfigError(
        f"titanlite.train cannot take {config!r} as its config. Give a titanlite.config.Config, "
        "the path of a TOML file, or the name of a shipped config."
    )


@contextlib.contextmanager
def _rank_in_environment() -> Iterator[None]:
    """Describe the caller's own process group in the variables that torchrun would have set."""
    ours = {}
    if dist.is_initialized():
        ours = {"RANK": str(dist.get_rank()), "WORLD_SIZE": str(dist.get_world_size())}
    theirs = {name: os.environ[name] for name in ours if name in os.environ}
    os.environ.update(ours)
    try:
        yield
    finally:
        for name in ours:
            del os.environ[name]
        os.environ.update(theirs)


@contextlib.contextmanager
def _quiet_libraries() -> Iterator[None]:
    def levels() -> dict[logging.Logger, int]:
        loggers = list(logging.root.manager.loggerDict.values())
        return {each: each.level for each in loggers if isinstance(each, logging.Logger)}

    before = levels()
    with warnings.catch_warnings():
        silence_libraries()
        silenced = [each for each, level in levels().items() if level != before.get(each, 0)]
        try:
            yield
        finally:
            for each in silenced:
                each.setLevel(before.get(each, logging.NOTSET))


@contextlib.contextmanager
def _torch_settings_restored(config: Config) -> Iterator[None]:
    deterministic = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    try:
        yield
    finally:
        if config.debug.deterministic:
            torch.use_deterministic_algorithms(deterministic, warn_only=warn_only)
        if config.compile.enable:  # or a sweep over shapes would reach the limit on recompiling
            torch.compiler.reset()
