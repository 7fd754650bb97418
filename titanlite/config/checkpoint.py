"""Declares the keys of the [checkpoint] section, which say how a run is saved and resumed."""

from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from titanlite.config.section import Names, Place, Section
from titanlite.errors import did_you_mean, either

_EXCLUDABLE = ("optimizer", "dataloader", "lr_scheduler")


class Checkpoint(Section):
    """Saving and resuming."""

    enable: bool = True
    """Save checkpoints, and resume from the newest."""
    folder: Place = "checkpoint"
    """Where checkpoints go: a path under job.dump_folder, or a URL such as s3://bucket/run."""
    interval: PositiveInt = 500
    """Steps between saves."""
    async_mode: Literal["disabled", "async", "async_with_pinned_mem"] = "disabled"
    """Write in the background, from a copy in host memory. Pinned memory makes the copy from a GPU
    faster."""
    keep_latest_k: NonNegativeInt = 10
    """How many checkpoints to keep; 0 keeps all."""
    load_step: Annotated[int, Field(ge=-1)] = -1
    """The step to go back to, once; -1 is the newest."""
    exclude_from_loading: Names = []
    """What to start afresh, once: optimizer, dataloader, or lr_scheduler, which has no state."""
    initial_load_path: str | None = None
    """Start from these weights: a checkpoint's path or URL, a Hugging Face folder or a Hub id."""
    initial_load_model_only: bool = True
    """Take only the weights from initial_load_path; false takes the optimizer, data position and
    step too."""
    initial_load_fresh: Names = []
    """Glob patterns for the weights that initial_load_path lacks, such as `layers.16.*`. They start
    from their initial values."""
    export_dtype: Literal["float16", "bfloat16", "float32"] = "float32"
    """The precision of the weights written at the end. Alone, a 16-bit one implies
    last_save_model_only."""
    last_save_model_only: bool = False
    """At the end, also write the weights alone, as weights-N."""
    last_save_in_hf: bool = False
    """At the end, also write a Hugging Face model, as hf-N."""
    enable_first_step_checkpoint: bool = False
    """Save after step 1 too, to find storage faults early."""
    load_only: bool = False
    """Resume, but never save."""

    @property
    def saves(self) -> bool:
        return self.enable and not self.load_only

    @property
    def exports_weights(self) -> bool:
        narrowed = self.export_dtype != "float32" and not self.last_save_in_hf
        return self.last_save_model_only or narrowed

    def problems(self) -> Iterator[str]:
        """Yield a message for each key that cannot take effect."""
        for name in self.exclude_from_loading:
            if name not in _EXCLUDABLE:
                yield (
                    f'checkpoint.exclude_from_loading has "{name}".'
                    f"{did_you_mean(name, _EXCLUDABLE)} Use {either(_EXCLUDABLE)}. To count steps "
                    "from 0 again, use checkpoint.initial_load_path."
                )
        if not self.enable and (self.load_step >= 0 or self.load_only):
            yield "checkpoint.load_step and checkpoint.load_only need checkpoint.enable = true."
        if not self.saves and self.last_save_in_hf:
            yield (
                "checkpoint.last_save_in_hf needs checkpoint.enable = true and "
                "checkpoint.load_only = false."
            )
        if not self.initial_load_model_only and not self.initial_load_path:
            yield "checkpoint.initial_load_model_only = false needs checkpoint.initial_load_path."
        if self.initial_load_fresh and not self.initial_load_path:
            yield "checkpoint.initial_load_fresh needs checkpoint.initial_load_path."
