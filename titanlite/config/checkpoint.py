"""The [checkpoint] section."""

from typing import Literal

from pydantic import NonNegativeInt, PositiveInt

from titanlite.config.section import Names, Section


class Checkpoint(Section):
    """Saving and resuming."""

    enable: bool = True
    """Save checkpoints, and resume from the newest."""
    folder: str = "checkpoint"
    """Where checkpoints go, under job.dump_folder."""
    interval: PositiveInt = 500
    """Steps between saves."""
    async_mode: Literal["disabled", "async", "async_with_pinned_mem"] = "disabled"
    """Write in the background while training goes on."""
    keep_latest_k: NonNegativeInt = 10
    """How many checkpoints to keep; 0 keeps all."""
    load_step: int = -1
    """The step to resume from; -1 is the newest."""
    exclude_from_loading: Names = []
    """Parts of the checkpoint to start afresh."""
    initial_load_path: str | None = None
    """Start from these weights: a checkpoint, a Hugging Face folder or a Hub id."""
    initial_load_model_only: bool = True
    """Take only the weights from initial_load_path."""
    export_dtype: Literal["float16", "bfloat16", "float32"] = "float32"
    """The precision of exported weights."""
    last_save_model_only: bool = False
    """At the end, also write the weights alone."""
    last_save_in_hf: bool = False
    """At the end, also write a Hugging Face model."""
    enable_first_step_checkpoint: bool = False
    """Save after step 1 too, to find storage faults early."""
    load_only: bool = False
    """Resume, but never save."""
