"""Tells the user what a run takes over when it starts from another run's checkpoint.

A branch takes the optimizer, the data position and the step too, and counts on from that step.
Both that and the default, which takes the weights alone, are easily mistaken for the other.
"""

from titanlite.checkpoint.format import Saved
from titanlite.config import Config
from titanlite.errors import ConfigError
from titanlite.log import logger
from titanlite.optim import learning_rate


def refuse_earlier_end(parent: Saved, requested: Config, last_step: int) -> None:
    """Refuse a branch that ends before it begins. Its length was given without the parent's."""
    if last_step >= parent.step:
        return
    key, asked, done = "steps", last_step, parent.step
    if requested.training.tokens:
        key, asked, done = "tokens", requested.training.tokens, parent.state["tokens_seen"]
    raise ConfigError(
        f"training.{key} = {asked} is less than the {done:,} {key} of {parent.path}, and a branch "
        f"counts on from there. To train {asked:,} more, use {done + asked}."
    )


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
