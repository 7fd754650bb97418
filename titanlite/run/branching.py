"""Opens the checkpoint that a run branches from, and tells the user what the run takes over.

A branch takes the optimizer, the data position and the step too, and counts on from that step.
Both that and the default, which takes the weights alone, are easily mistaken for the other.
"""

from titanlite.checkpoint.format import Saved
from titanlite.checkpoint.store import find_checkpoint
from titanlite.config import Config
from titanlite.errors import ConfigError
from titanlite.log import logger
from titanlite.optim import learning_rate


def open_parent(config: Config) -> Saved | None:
    """Return the checkpoint that the config branches from, or None if it is no branch."""
    source = config.checkpoint.initial_load_path
    if not source or config.checkpoint.initial_load_model_only:
        return None
    if (parent := find_checkpoint(source)) is None:
        raise ConfigError(
            f"{source} has only weights. Set checkpoint.initial_load_model_only = true."
        )
    key, asked, done = "steps", config.training.steps, parent.step
    if config.training.tokens:
        key, asked, done = "tokens", config.training.tokens, parent.state["tokens_seen"]
    if asked < done:  # the length was given without the parent's
        raise ConfigError(
            f"training.{key} = {asked} is less than the {done:,} {key} of {parent.path}, and a "
            f"branch counts on from there. To train {asked:,} more, use {done + asked}."
        )
    return parent


def report_branch(parent: Saved, config: Config) -> None:
    """Log the steps and the rates that the branch is going to train with."""
    first, last = parent.step + 1, config.training.steps
    if first <= last:
        logger.info(
            f"This branch trains steps {first:,} to {last:,}, after its parent's "
            f"{parent.state['tokens_seen']:,} tokens. Its learning rate goes from "
            f"{learning_rate(config, first):.3g} to {learning_rate(config, last):.3g}."
        )


def report_weights_alone(parent: Saved) -> None:
    """Log what a run leaves behind of a checkpoint that it could have branched from."""
    if not parent.state["weights_only"]:
        logger.info(
            "Only the weights are taken, so the optimizer, the schedule and the data start again. "
            "To go on from step %d as a branch, set checkpoint.initial_load_model_only = false.",
            parent.step,
        )
