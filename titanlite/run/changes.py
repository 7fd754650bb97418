"""Compares a launch's settings with those that a checkpoint was written under.

Settings are compared by what they come to, so that writing a default out in full, or a flavor as
its sizes, is no change. A setting "steers" a run if it changes what is trained. The others, such
as the layout, only change how.
"""

import dataclasses
from typing import Any

from titanlite.checkpoint.store import Saved, without_credentials
from titanlite.config import Config, Shape
from titanlite.errors import show

# Labels, and the paths of things that are compared by their content.
_UNCOMPARED = (
    "job.config_file",
    "job.description",
    "job.dump_folder",
    "checkpoint.folder",
    "model.name",
    "model.flavor",
    "model.tokenizer_path",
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
    "float8.health_freq",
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
)


def steers(key: str) -> bool:
    """Tell whether a setting changes what is trained."""
    return not key.startswith(_INCIDENTAL)


def settings(config: Config, shape: Shape, global_batch: int) -> dict[str, Any]:
    """Return a run's settings by `section.key`, with its shape and global batch filled in."""
    values = without_credentials(config.flat())
    values |= {f"model.{key}": value for key, value in dataclasses.asdict(shape).items()}
    values["training.global_batch_size"] = global_batch
    return {key: value for key, value in values.items() if key not in _UNCOMPARED}


def changes_since(saved: Saved, config: Config, shape: Shape) -> dict[str, str]:
    """Return, for each key that has changed, a phrase with its old and its new value."""
    batch, asked = saved.state["global_batch"], config.training.global_batch_size
    old = settings(saved.config, saved.shape, batch)
    new = settings(config, shape, batch if asked == -1 else asked)
    if _schedule_length(saved.config) == _schedule_length(config):
        del new["lr_scheduler.total_steps"]
    return {
        key: f"{key} was {show(old[key])} and is {show(value)}"
        for key, value in new.items()
        if old[key] != value
    }


def _schedule_length(config: Config) -> int:
    return config.lr_scheduler.total_steps or config.training.steps
