"""Compares a launch's settings with its checkpoint's, and tells the user what follows from them.

Settings are compared by what they come to, so that writing a default out in full, or a flavor as
its sizes, is no change. A setting "steers" a run if it changes what is trained. The others, such
as the layout, only change how.
"""

import dataclasses
from typing import Any

from titanlite.checkpoint.format import Saved
from titanlite.config import Config, Shape
from titanlite.config.length import decay_steps, schedule_steps, with_steps
from titanlite.config.loading import without_secrets
from titanlite.errors import show
from titanlite.log import logger
from titanlite.optim import learning_rate

# Labels, and the paths of things that are compared by their content.
_UNCOMPARED = (
    "job.config_file",
    "job.description",
    "job.dump_folder",
    "checkpoint.folder",
    "model.name",
    "model.flavor",
    "model.tokenizer_path",
    "data.chat_template",
)
# A key that begins with none of these steers the run.
_INCIDENTAL = (
    "activation_checkpoint.",
    "checkpoint.",
    "comm.",
    "compile.",
    "job.",
    "metrics.",
    "parallelism.",
    "profiling.",
    "validation.",
    "data.allow_changes",
    "data.cache_folder",
    "data.prefetch",
    "data.retries",
    "debug.deterministic",
    "float8.enable_fsdp_float8_all_gather",
    "float8.health_freq",
    "float8.precompute_float8_dynamic_scale_for_fsdp",
    "model.attention_backend",
    "model.print_after_conversion",
    "training.enable_cpu_offload",
    "training.gather_once_per_step",
    "training.gc_freq",
    "training.local_batch_size",
    "training.loss_chunk_tokens",
    "training.max_skipped_steps",
    "training.reduce_once_per_step",
    "training.steps",
    "training.time_limit_minutes",
    "training.tokens",
)


def steers(key: str) -> bool:
    """Tell whether a setting changes what is trained."""
    return not key.startswith(_INCIDENTAL)


def settings(config: Config, shape: Shape, global_batch: int) -> dict[str, Any]:
    """Return a run's settings by `section.key`, with its shape and global batch filled in."""
    values = without_secrets(config).flat()
    values |= {f"model.{key}": value for key, value in dataclasses.asdict(shape).items()}
    values["training.global_batch_size"] = global_batch
    return {key: value for key, value in values.items() if key not in _UNCOMPARED}


def changes_since(saved: Saved, config: Config, shape: Shape) -> dict[str, str]:
    """Return, for each key that has changed, a phrase with its old and its new value."""
    batch, asked = saved.state["global_batch"], config.training.global_batch_size
    old = settings(saved.config, saved.shape, batch)
    batch = batch if asked == -1 else asked
    config = with_steps(config, batch, saved.step, saved.state["tokens_seen"])
    new = settings(config, shape, batch)
    if schedule_steps(saved.config) == schedule_steps(config):
        del new["lr_scheduler.total_steps"]
    if decay_steps(saved.config) == decay_steps(config):
        del new["lr_scheduler.decay_ratio"], new["lr_scheduler.decay_steps"]
    return {
        key: f"{key} was {show(old[key])} and is {show(value)}"
        for key, value in new.items()
        if old[key] != value
    }


def report_exclusion(config: Config, step: int, *, acts: bool) -> None:
    """Say what checkpoint.exclude_from_loading does in a launch that goes on after `step`."""
    if not (named := " and ".join(sorted(config.checkpoint.exclude_from_loading))):
        return
    if not acts:
        outcome = "started afresh in an earlier launch, and is now resumed"
    elif step >= config.training.steps:
        outcome = f"does not start afresh, because the run has already reached step {step}"
    else:
        outcome = "starts afresh"
    logger.warning("checkpoint.exclude_from_loading: %s %s.", named, outcome)


def report_changes(saved: Saved, config: Config, shape: Shape, *, own: bool) -> None:
    """Log the changed settings, and say which cannot take effect. `own` is false for a branch."""
    changed = changes_since(saved, config, shape)
    changed.pop("checkpoint.initial_load_path", None)  # another one has been refused
    too_late = [changed.pop(key) for key in list(changed) if "initial_load" in key]
    if own and too_late and config.checkpoint.initial_load_path:
        logger.warning(
            "These have no effect, because the run has a checkpoint of its own:%s", _lines(too_late)
        )
    steering = [phrase for key, phrase in changed.items() if steers(key)]
    if others := [phrase for key, phrase in changed.items() if not steers(key)]:
        logger.info("Changed since that checkpoint:%s", _lines(others))
    if saved.step >= config.training.steps:
        if steering:
            logger.warning(
                "Nothing is trained with these changed settings, because the run has already "
                f"reached step {saved.step}:{_lines(steering)}\nTo train with them, choose another "
                "job.dump_folder, go back with checkpoint.load_step, or raise training.steps "
                "or training.tokens."
            )
        return
    if steering:
        logger.warning("Settings have changed that steer training:%s", _lines(steering))
    before, now = (learning_rate(each, saved.step) for each in (saved.config, config))
    if before != now:
        logger.warning(
            f"The learning rate at step {saved.step} was {before:.3g}, and is {now:.3g} in the new "
            "schedule, whose length is lr_scheduler.total_steps or else training.steps."
        )


def report_short_schedule(config: Config, step: int) -> None:
    """Warn if the launch, which starts after `step`, will train past the end of its schedule."""
    length, last = schedule_steps(config), config.training.steps
    if last > (end := max(length, step)):
        rate = learning_rate(config, last)
        logger.warning(
            f"lr_scheduler.total_steps = {length} ends before training.steps = {last}, so from "
            f"step {end + 1} on the learning rate is {rate:.3g}"
            f"{'' if rate else ' and no weight changes'}. To stretch the schedule, raise that key."
        )


def _lines(phrases: list[str]) -> str:
    return "".join(f"\n  {phrase}" for phrase in phrases)
