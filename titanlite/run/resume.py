"""Where a launch starts: its own newest sound checkpoint, or else checkpoint.initial_load_path, or else step 0."""

import dataclasses
import hashlib
import json
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist
from torch import Tensor

from titanlite.checkpoint.store import (
    Damaged,
    Saved,
    checkpoint_folder,
    find_checkpoint,
    named_tensors,
    none_sound,
    numbered,
    open_checkpoint,
    pass_over,
    sound_checkpoints,
)
from titanlite.config import Config, model_shape
from titanlite.data import Loader, Tokenizer
from titanlite.errors import ConfigError, either, show
from titanlite.huggingface.adoption import adopt
from titanlite.huggingface.export import check_exportable
from titanlite.huggingface.pretrained import from_checkpoint, open_pretrained
from titanlite.log import logger
from titanlite.optim import learning_rate
from titanlite.redaction import redact
from titanlite.run import changes
from titanlite.run.changes import changes_since, steers
from titanlite.shims.tensors import local


class StartingPoint:
    """Made before the process group and the model, so that what it refuses is refused at once."""

    def __init__(self, config: Config) -> None:
        settings, self.folder = config.checkpoint, checkpoint_folder(config)
        if not settings.enable and numbered(self.folder):
            logger.warning(
                "checkpoint.enable is off, so this run does not resume from those in %s.",
                self.folder,
            )
        self._older: Iterator[Saved] = (
            sound_checkpoints(self.folder) if settings.enable else iter(())
        )
        self.saved, self.pretrained = next(self._older, None), None
        self.resumed, self.went_back = self.saved is not None, False
        if source := settings.initial_load_path:
            if self.saved and source != (origin := self.saved.config.checkpoint.initial_load_path):
                raise ConfigError(
                    f'checkpoint.initial_load_path = "{source}" cannot apply: {self.folder} holds a run that began '
                    f"from {origin or 'random weights'}. Choose another job.dump_folder, or to resume that run, "
                    "give the key the value that it had."
                )
            # Once the run has a checkpoint, the original is no longer needed.
            self.pretrained = (
                from_checkpoint(self.saved, resumed=True)
                if self.saved
                else open_pretrained(source, fetch=True)
            )
        self.config, self.shape = (
            adopt(config, self.pretrained)
            if self.pretrained
            else (config, model_shape(config.model))
        )
        if settings.load_step >= 0:
            self._go_back(settings.load_step)
        elif source and not self.saved and not settings.initial_load_model_only:
            self.saved = find_checkpoint(source)
            if self.saved is None:
                raise ConfigError(
                    f"{source} has only weights. Set checkpoint.initial_load_model_only = true."
                )
        if self.saved:
            self._refuse_another_run(self.saved)
        if settings.last_save_in_hf:
            check_exportable(self.config.model, self.shape)
        self.step = self.tokens_seen = 0
        self.excluded: list[str] = []

    @property
    def global_batch(self) -> int | None:
        return self.saved.state["global_batch"] if self.saved else None

    def course(self, global_batch: int) -> str:
        """Return a digest that is equal for launches that train the same steps, in any layout."""
        values = changes.settings(self.config, self.shape, global_batch)
        steering = {key: value for key, value in values.items() if steers(key)}
        steering["origin"] = redact(self.config.checkpoint.initial_load_path or "")
        return hashlib.sha256(json.dumps(steering, sort_keys=True).encode()).hexdigest()[:32]

    def check_tokenizer(self, tokenizer: Tokenizer) -> None:
        if (
            self.saved
            and self.saved.state["tokenizer"] != tokenizer.fingerprint
            and not self.config.data.allow_changes
        ):
            raise ConfigError(
                f'model.tokenizer_path = "{self.config.model.tokenizer}" is not the tokenizer of {self.saved.path}. '
                f'Use model.tokenizer_path = "{self.saved.tokenizer_path}", or start a run in another job.dump_folder.'
            )

    def restore(
        self, weights: dict[str, Tensor], optimizer: dict[str, Tensor], loader: Loader
    ) -> None:
        """Loads whatever there is to load, and sets the step and the tokens seen. A collective."""
        saved = self._load_newest(weights, optimizer)
        if saved is None:
            if self.pretrained:
                self.pretrained.load_weights(weights)
            origin = self.config.checkpoint.initial_load_path
            if origin or self.config.checkpoint.enable:
                logger.info(
                    "No checkpoint to resume: starting at step 0, from %s.",
                    origin or "random weights",
                )
            return
        logger.info("Resuming from %s, after step %d.", saved.path, saved.step)
        self.excluded, left_out = (
            sorted(self.config.checkpoint.exclude_from_loading),
            self._left_out(saved),
        )
        if self.excluded:
            what = (
                "starts afresh"
                if left_out
                else "started afresh in an earlier launch, and is now resumed"
            )
            logger.warning(
                "checkpoint.exclude_from_loading: %s %s.", " and ".join(self.excluded), what
            )
        if "dataloader" not in left_out:
            loader.load_state_dict(saved.state["data"])
        if changed := changes_since(saved, self.config, self.shape):
            logger.warning(
                "Settings have changed since that checkpoint: %s.", "; ".join(changed.values())
            )
        before, now = (learning_rate(each, saved.step) for each in (saved.config, self.config))
        if before != now:
            logger.warning(
                "The learning rate at step %d was %.3g, and is %.3g in the new schedule, whose length is "
                "lr_scheduler.total_steps or else training.steps.", saved.step, before, now,
            )  # fmt: skip
        self.step, self.tokens_seen = saved.step, saved.state["tokens_seen"]

    def _load_newest(
        self, weights: dict[str, Tensor], optimizer: dict[str, Tensor]
    ) -> Saved | None:
        """Damage inside a tensor shows only to the rank that reads it. Then all go on to an older checkpoint."""
        while True:
            saved, fault = self.saved, None
            try:
                if saved:
                    saved.load(
                        named_tensors(
                            weights, {} if "optimizer" in self._left_out(saved) else optimizer
                        )
                    )
            except Damaged as damaged:
                fault = damaged.cause
            origin = (
                saved.path.name if saved else self.pretrained.name if self.pretrained else "none"
            )
            origins, faults = zip(*_from_all_ranks((origin, fault)), strict=True)
            if len(seen := sorted(set(origins))) > 1:
                raise ConfigError(
                    f"The ranks see different checkpoints ({either(seen)}). All hosts must share {self.folder}."
                )
            if saved is None or not any(faults):
                return saved
            damage = Damaged(saved.path, next(filter(None, faults)))
            if not self.resumed or saved.step == self.config.checkpoint.load_step:
                raise damage
            pass_over(damage)
            self.saved = next(self._older, None)
            if self.saved is None:
                raise none_sound(self.folder, damage)
            self._refuse_another_run(self.saved)
            for each in optimizer.values():
                local(each).zero_()

    def _go_back(self, step: int) -> None:
        """Only once: the same command, launched again after a failure, must not throw away what it has done."""
        newest, present = self.saved, dict(numbered(self.folder))
        if (
            newest
            and newest.step > step
            and newest.config.checkpoint.load_step == step
            and self._repeats(newest)
        ):
            return logger.warning(
                "checkpoint.load_step = %d was applied in an earlier launch of this run.", step
            )
        if step not in present:
            remedy = (
                f"Use {either(sorted(present))}, or -1 for the newest."
                if present
                else "It has no checkpoint."
            )
            raise ConfigError(f"checkpoint.load_step = {step} is not in {self.folder}. {remedy}")
        self.saved = open_checkpoint(present[step])
        self.went_back = step < max(present)

    def _left_out(self, saved: Saved) -> list[str]:
        """Only once, like going back."""
        asked = sorted(self.config.checkpoint.exclude_from_loading)
        return (
            []
            if self.resumed and saved.state["excluded"] == asked and self._repeats(saved)
            else asked
        )

    def _repeats(self, saved: Saved) -> bool:
        return not any(map(steers, changes_since(saved, self.config, self.shape)))

    def _refuse_another_run(self, saved: Saved) -> None:
        old, new = (
            {f"model.{key}": value for key, value in dataclasses.asdict(shape).items()}
            | {"model.block": model.block, "model.converters": model.converters}
            for shape, model in ((saved.shape, saved.config.model), (self.shape, self.config.model))
        )
        if self.resumed and (different := _differences(old, new)):
            raise ConfigError(
                f"{saved.path} holds another model: {'; '.join(different.values())}. Undo that to resume, or start a "
                "new run in another job.dump_folder."
            )
        was, now = saved.config.optimizer.name, self.config.optimizer.name
        if was != now and "optimizer" not in self._left_out(saved):
            raise ConfigError(
                f'optimizer.name = "{now}" cannot use the {was} state in {saved.path}. Undo that, or start the '
                "optimizer afresh with --checkpoint.exclude_from_loading optimizer."
            )
        if saved.state["weights_only"] and "optimizer" not in self._left_out(saved):
            raise ConfigError(
                f"{saved.path} has only weights. Set checkpoint.initial_load_model_only = true."
            )


def _differences(old: dict[str, Any], new: dict[str, Any]) -> dict[str, str]:
    return {
        key: f"{key} was {show(old[key])} and is {show(new[key])}"
        for key in new
        if old[key] != new[key]
    }


def _from_all_ranks(value: Any) -> list[Any]:
    values = [value] * (dist.get_world_size() if dist.is_initialized() else 1)
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values
