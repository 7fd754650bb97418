"""Decides where a launch starts, and loads that state.

A launch resumes from the newest sound checkpoint in its own folder. If there is none, it starts
from checkpoint.initial_load_path, and otherwise from new weights. The same command must be safe to
launch again after any failure, so `load_step` and `exclude_from_loading` act only once.
"""

import contextlib
import dataclasses
import hashlib
import json
import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch.distributed as dist

from titanlite.build import Engine
from titanlite.checkpoint import store
from titanlite.checkpoint.format import Damaged, Saved, named_tensors, open_checkpoint
from titanlite.config import Config, model_shape
from titanlite.config.length import describe_budget, with_steps
from titanlite.data import Loader, Tokenizer
from titanlite.errors import ConfigError, RunError, either
from titanlite.huggingface.adoption import adopt
from titanlite.huggingface.export import check_exportable
from titanlite.huggingface.pretrained import Pretrained, from_checkpoint, open_pretrained
from titanlite.log import logger
from titanlite.redaction import redact
from titanlite.run import branching, changes, matching
from titanlite.storage import is_url


class StartingPoint:
    """The state that a launch begins from.

    It is chosen before the process group and the model exist, so that what it refuses is refused
    at once. `config` and `shape` are the ones to train with, since an initial model brings its own.
    """

    def __init__(self, config: Config) -> None:
        settings = config.checkpoint
        self.step = self.tokens_seen = 0
        self._candidates = _own_checkpoints(config)
        self.saved = next(self._candidates, None)  # what the step and the optimizer come from
        self.resumed = self.saved is not None  # whether that is in this run's own folder
        self.went_back = False
        self.pretrained = self._initial_model(config)
        if self.pretrained:
            self.config, self.shape = adopt(config, self.pretrained)
        else:
            self.config, self.shape = config, model_shape(config.model)
        self.requested = self.config  # it keeps training.tokens, which `count_steps` replaces
        if settings.load_step >= 0:
            self._go_back(settings.load_step)
        elif not self.resumed:
            self.saved = branching.open_parent(config)
        if self.saved:
            self._refuse_another_run(self.saved)
        if settings.last_save_in_hf:
            check_exportable(self.config.model, self.shape)

    @property
    def global_batch(self) -> int | None:
        return self.saved.state["global_batch"] if self.saved else None

    def count_steps(self, global_batch: int) -> None:
        """Turn training.tokens into `config.training.steps`, and log how."""
        done = (self.saved.step, self.saved.state["tokens_seen"]) if self.saved else (0, 0)
        before, self.config = self.config, with_steps(self.requested, global_batch, *done)
        if self.config != before:
            logger.info("%s", describe_budget(self.requested, global_batch, *done))

    def course(self, global_batch: int) -> str:
        """Return a digest that is equal for launches that train the same steps, in any layout."""
        values = changes.settings(self.config, self.shape, global_batch)
        steering = {key: value for key, value in values.items() if changes.steers(key)}
        steering["origin"] = _spelling(self.config.checkpoint.initial_load_path)
        text = json.dumps(steering, sort_keys=True, default=str)
        return hashlib.sha256(text.encode()).hexdigest()[:32]

    def check_tokenizer(self, tokenizer: Tokenizer) -> None:
        """Refuse to go on from a checkpoint with another tokenizer than its own."""
        saved, config = self.saved, self.config
        changed = saved and saved.state["tokenizer"] != tokenizer.fingerprint
        if saved and changed and not config.data.allow_changes:
            raise ConfigError(
                f'model.tokenizer_path = "{config.model.tokenizer}" is not the tokenizer of '
                f'{saved.path}. Use model.tokenizer_path = "{saved.tokenizer_path}", or start a '
                "run in another job.dump_folder."
            )

    def restore(self, engine: Engine, loader: Loader) -> None:
        """Give the weights, the optimizer and the loader their first state. A collective."""
        self._check_ranks_agree()
        if self.saved:
            saved = self._load_newest(engine)
            self.count_steps(loader.global_batch)  # damage may have led to an older checkpoint
            self._continue_from(saved, loader)
        else:
            if self.pretrained:
                self._warm_start(self.pretrained, engine)
            else:
                engine.initialize()
            if self.pretrained or self.config.checkpoint.enable:
                origin = redact(self.config.checkpoint.initial_load_path or "random weights")
                logger.info("No checkpoint to resume: starting at step 0, from %s.", origin)
            if self.pretrained and self.pretrained.saved:
                branching.report_weights_alone(self.pretrained.saved)
        engine.weights_changed()
        changes.report_short_schedule(self.config, self.step)

    def _initial_model(self, config: Config) -> Pretrained | None:
        """Open checkpoint.initial_load_path, or the run's own checkpoint, which replaces it."""
        if not (source := config.checkpoint.initial_load_path):
            return None
        if self.saved is None:
            return open_pretrained(source, fetch=True)
        if _spelling(source) != _spelling(origin := self.saved.config.checkpoint.initial_load_path):
            raise ConfigError(
                f'checkpoint.initial_load_path = "{redact(source)}" cannot apply: '
                f"{store.checkpoint_folder(config)} holds a run that began from "
                f"{origin or 'random weights'}. Choose another folder, or to resume that run, give "
                "the key the value that it had."
            )
        return from_checkpoint(self.saved, resumed=True)

    def _go_back(self, step: int) -> None:
        newest, folder = self.saved, store.checkpoint_folder(self.config)
        applied = newest and newest.step > step and newest.config.checkpoint.load_step == step
        if newest and applied and not self._steering_changes(newest):
            logger.warning(
                "checkpoint.load_step = %d was applied in an earlier launch of this run.", step
            )
            return
        if step not in (present := dict(store.numbered(folder))):
            remedy = "It has no checkpoint. To start from another run's, name that step's folder "
            remedy += "in checkpoint.initial_load_path."
            if present:
                remedy = f"Use {either(sorted(present))}, or -1 for the newest."
            raise ConfigError(f"checkpoint.load_step = {step} is not in {folder}. {remedy}")
        if newest and applied:
            again = "; ".join(self._steering_changes(newest))
            logger.warning("checkpoint.load_step = %d acts again, because %s.", step, again)
        self.saved, self.went_back = open_checkpoint(present[step]), step < max(present)

    def _left_out(self, saved: Saved) -> set[str]:
        """Return what exclude_from_loading names, unless this run has already acted on it."""
        asked, before = (
            set(each.checkpoint.exclude_from_loading) for each in (self.config, saved.config)
        )
        applied = self.resumed and asked <= before and not self._steering_changes(saved)
        return set() if applied else asked

    def _steering_changes(self, saved: Saved) -> list[str]:
        changed = changes.changes_since(saved, self.config, self.shape)
        return [phrase for key, phrase in changed.items() if changes.steers(key)]

    def _refuse_another_run(self, saved: Saved) -> None:
        changed = changes.changes_since(saved, self.config, self.shape)
        fixed = [*dataclasses.asdict(self.shape), "block", "converters"]
        different = [changed[f"model.{key}"] for key in fixed if f"model.{key}" in changed]
        if self.resumed and different:
            raise ConfigError(
                f"{saved.path} holds another model: {'; '.join(different)}. Undo that to resume, "
                "or start a new run in another folder."
            )
        if "optimizer" in self._left_out(saved):
            return
        if (was := saved.config.optimizer.name) != (now := self.config.optimizer.name):
            raise ConfigError(
                f'optimizer.name = "{now}" cannot use the {was} state in {saved.path}. Undo that, '
                "or start the optimizer afresh with --checkpoint.exclude_from_loading optimizer."
            )
        if saved.state["weights_only"]:
            raise ConfigError(
                f"{saved.path} has only weights. Set checkpoint.initial_load_model_only = true, "
                "or to keep its step and data position, start the optimizer afresh with "
                "--checkpoint.exclude_from_loading optimizer."
            )

    def _check_ranks_agree(self) -> None:
        origin = self.saved.path if self.saved else self.pretrained
        if len(seen := sorted(set(_from_all_ranks(origin.name if origin else "none")))) > 1:
            raise ConfigError(
                f"The ranks see different checkpoints ({either(seen)}). All hosts must share "
                f"{store.checkpoint_folder(self.config)}."
            )

    def _load_newest(self, engine: Engine) -> Saved:
        """Load the chosen checkpoint or, if a tensor turns out to be damaged, an older one."""
        while True:
            assert self.saved is not None
            try:
                self._load(self.saved, engine)
                return self.saved
            except Damaged as damage:
                if not self.resumed or self.saved.step == self.config.checkpoint.load_step:
                    raise
                store.pass_over(damage)
                self.saved = next(self._candidates, None)
                if self.saved is None:
                    raise store.none_sound(store.checkpoint_folder(self.config), damage) from None
            self._check_ranks_agree()
            self._refuse_another_run(self.saved)

    def _load(self, saved: Saved, engine: Engine) -> None:
        weights, state, source = engine.weights(), engine.optimizer.state(), str(saved.path)
        names, state_sizes = _whole_model(engine)
        if self.resumed:
            matching.check_same_weights(names, saved.weight_names(), source)
        else:
            weights = self._start_new_weights(engine, saved.weight_names(), source)
        if "optimizer" in self._left_out(saved):
            state = {}
        elif frozen := matching.newly_frozen(state_sizes, saved.sizes("optimizer"), names, source):
            logger.warning(
                "The optimizer state of %s is dropped, since they are no longer trained.",
                matching.listed(frozen),
            )
        _on_all_ranks(partial(saved.load_weights, weights))
        load_state = partial(saved.load, named_tensors({}, state))
        if "optimizer" in self.config.checkpoint.exclude_from_loading:
            # After damage, an older checkpoint may need the optimizer's initial state, untouched.
            _on_all_ranks(partial(load_state, only_check=True))
        _on_all_ranks(load_state)

    def _warm_start(self, pretrained: Pretrained, engine: Engine) -> None:
        held = pretrained.weight_names()
        if pretrained.shape.tie_embeddings and not self.shape.tie_embeddings:
            held = held | {"head.weight"}  # it starts as a copy of the embedding
        weights = self._start_new_weights(engine, held, pretrained.name)
        _on_all_ranks(partial(pretrained.load_weights, weights))

    def _start_new_weights(self, engine: Engine, held: set[str], source: str) -> dict[str, Any]:
        """Initialize what checkpoint.initial_load_fresh names, and return the weights to load."""
        patterns = self.config.checkpoint.initial_load_fresh
        fresh = matching.fresh_weights(_whole_model(engine)[0], held, patterns, source)
        if fresh:
            logger.info("Starting from their initial values: %s.", matching.listed(fresh, 24))
            engine.initialize(fresh)
        return {name: each for name, each in engine.weights().items() if name not in fresh}

    def _continue_from(self, saved: Saved, loader: Loader) -> None:
        logger.info("Resuming from %s, after step %d.", saved.path, saved.step)
        left_out = self._left_out(saved)
        if "dataloader" not in left_out:
            loader.load_state_dict(saved.state["data"])
        self.step, self.tokens_seen = saved.step, saved.state["tokens_seen"]
        config = self.config.replace({"training.global_batch_size": loader.global_batch})
        changes.report_exclusion(config, saved.step, acts=bool(left_out))
        changes.report_changes(saved, config, self.shape, own=self.resumed)
        if not self.resumed:
            branching.report_branch(saved, config)


def _own_checkpoints(config: Config) -> Iterator[Saved]:
    """Yield the checkpoints that the run may resume from, newest first."""
    if config.checkpoint.enable:
        yield from store.sound_checkpoints(store.checkpoint_folder(config))
    elif not is_url(config.checkpoint.folder):
        with contextlib.suppress(ConfigError):
            if store.numbered(folder := store.checkpoint_folder(config)):
                logger.warning(
                    "checkpoint.enable is off, so this run does not resume from those in %s.",
                    folder,
                )


def _spelling(source: str | None) -> str | None:
    """Return one form for the ways to write a path, such as ./base/ and base."""
    return source and os.path.normpath(os.path.expanduser(redact(source)))


def _whole_model(engine: Engine) -> tuple[set[str], matching.Sizes]:
    """Return the weights' names and the optimizer state's sizes, over all pipeline stages."""
    mine = set(engine.weights()), {k: v.shape for k, v in engine.optimizer.state().items()}
    if engine.world.layout.pipeline == 1:
        return mine
    stages = [each for each in _from_all_ranks(None if engine.world.data_rank else mine) if each]
    names = {name for weights, _ in stages for name in weights}
    return names, {key: size for _, sizes in stages for key, size in sizes.items()}


def _on_all_ranks(action: Callable[[], None]) -> None:
    """Call `action`, and raise on every rank if it fails on any, as a damaged piece makes it."""
    fault = None
    try:
        action()
    except (ConfigError, RunError) as error:
        fault = error
    if first := next(filter(None, _from_all_ranks(fault)), None):
        raise first


def _from_all_ranks(value: Any) -> list[Any]:
    values = [value] * (dist.get_world_size() if dist.is_initialized() else 1)
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values
