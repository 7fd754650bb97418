"""Writes a run's checkpoints, from all ranks together.

Which rank writes which piece of each tensor is planned once. In a save, each rank writes its pieces
into its own shard files. Rank 0 then adds the small files and completes the checkpoint. An
asynchronous save holds up training only to copy the pieces into host memory.
"""

import contextlib
import dataclasses
import json
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import datetime
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from titanlite.checkpoint.claim import check_shared, writable
from titanlite.checkpoint.folder import open_folder
from titanlite.checkpoint.format import Saved, Tensors, named_tensors, open_checkpoint, seal
from titanlite.checkpoint.ranks import Ranks
from titanlite.checkpoint.shards import ShardPlan
from titanlite.checkpoint.staging import HostCopy
from titanlite.checkpoint.store import checkpoint_folder, numbered
from titanlite.config import Config, Shape, to_toml
from titanlite.config.loading import without_secrets
from titanlite.data import Loader, Tokenizer, merge_states
from titanlite.errors import ConfigError, RunError
from titanlite.log import logger
from titanlite.redaction import redact

SLOW_DISK = 50e6  # bytes per second and rank, assumed until a save has been timed
Files = dict[str, bytes]


class Saver:
    """Saves one launch's checkpoints. Every rank makes one, and calls the same methods in turn.

    `step` is the step that the launch starts from, and `resumed` says whether the folder already
    has its checkpoint. `state` holds what goes into state.json, and callers may add to it.
    """

    def __init__(
        self,
        config: Config,
        shape: Shape,
        tokenizer: Tokenizer,
        loader: Loader,
        weights: Tensors,
        optimizer: Tensors,
        *,
        step: int,
        resumed: bool,
        to_hugging_face: Callable[[Saved, Path, str], None],
    ) -> None:
        self.settings, self._loader = config.checkpoint, loader
        self._to_hugging_face = to_hugging_face
        self._start_step = step
        self.newest = step if resumed else None  # the step of the newest checkpoint
        self._ranks = Ranks(config.comm.init_timeout_seconds)
        launch = self._ranks.on_first(lambda: datetime.now().strftime("%Y%m%d-%H%M%S-%f"))
        self._folder = open_folder(checkpoint_folder(config), launch)

        copies = {f"tokenizer/{name}": content for name, content in tokenizer.files.items()}
        self._files = copies | {"config.toml": to_toml(without_secrets(config)).encode()}
        self._attached: list[Callable[[], Files]] = []
        self.state: dict[str, Any] = {
            "shape": dataclasses.asdict(shape),
            "global_batch": loader.global_batch,
            "tokenizer": tokenizer.fingerprint,
            "tokenizer_file": next(iter(copies), None),
        }

        tensors = named_tensors(weights, optimizer)
        self._plan = ShardPlan(tensors, self._ranks)
        self._copy: HostCopy | None = None
        if (mode := self.settings.async_mode) != "disabled":
            pinned = mode == "async_with_pinned_mem" and torch.cuda.is_available()
            self._copy = HostCopy(self._plan.pieces(tensors), pinned=pinned)
        self.seconds = self._plan.bytes / SLOW_DISK  # how long a save takes
        self._timings: list[float] = []
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._pending: Future[None] | None = None
        self._unfinished = False  # on rank 0, whether the folder may hold part of a checkpoint
        check_shared(self._folder.location, self._ranks, self._plan.bytes)
        self._ranks.on_first(self._take_over)

    def attach(self, files: Callable[[], Files]) -> None:
        """Add files to every checkpoint. Rank 0 calls `files` as each save begins."""
        self._attached.append(files)

    def save(self, weights: Tensors, optimizer: Tensors, step: int, tokens_seen: int) -> None:
        """Write `step-N`, or begin to. An earlier save is finished first."""
        self.wait()
        self.newest, started = step, time.monotonic()
        state, files = self._snapshot(step, tokens_seen, weights_only=False)
        pieces = self._plan.pieces(named_tensors(weights, optimizer))
        if self._copy is None:
            self._save(pieces.__getitem__, state, files, started)
        else:
            self._copy.fill(pieces)
            self._pending = self._thread.submit(self._save, self._copy.read, state, files, started)

    def failed(self) -> bool:
        """Tell whether the save in the background has failed, without waiting for it."""
        pending = self._pending
        return pending is not None and pending.done() and pending.exception() is not None

    def wait(self) -> None:
        """Wait until the save in the background is complete, and raise its error if it failed."""
        pending, self._pending = self._pending, None
        if pending is not None:
            pending.result()

    def export(self, weights: Tensors, step: int, tokens_seen: int) -> None:
        """Write the `weights-N` and `hf-N` that the config asks for beside the last checkpoint."""
        settings = self.settings
        if not self._timings:  # an earlier launch saved the last step, and may have been killed
            self._ranks.on_first(lambda: self._finish_retention(step))
        if settings.exports_weights and self._lacks(name := f"weights-{step}"):
            tensors, dtype = named_tensors(weights, {}), getattr(torch, settings.export_dtype)
            plan = ShardPlan(tensors, self._ranks, dtype)
            state, files = self._snapshot(step, tokens_seen, weights_only=True)
            self._write(name, plan, plan.pieces(tensors).__getitem__, state, files)
        if settings.last_save_in_hf and self._lacks(name := f"hf-{step}"):

            def convert(out: Path) -> None:
                saved = open_checkpoint(self._folder.location / f"step-{step}")
                self._to_hugging_face(saved, out, settings.export_dtype)

            with self._ranks.patient():
                self._change(name, lambda: self._folder.add(name, convert), last=True)

    def close(self) -> None:
        """Finish a save in progress. It holds a sound step, even if a later one has failed."""
        self._thread.shutdown()
        self._remove_remains()  # of a save that was interrupted, or that lost a rank

    def _take_over(self) -> None:
        with writable(self._folder.location, "checkpoint.folder"):
            self._folder.take_over()

    def _snapshot(
        self, step: int, tokens_seen: int, *, weights_only: bool
    ) -> tuple[dict[str, Any], Files]:
        """Return the run's state and the small files as they are now, before training moves on."""
        files = dict(self._files)
        for attached in self._attached if self._ranks.rank == 0 else ():
            files |= attached()
        position = {"step": step, "tokens_seen": tokens_seen, "data": self._loader.state_dict()}
        return self.state | position | {"weights_only": weights_only}, files

    def _save(
        self, read: Callable[[str], Tensor], state: dict[str, Any], files: Files, started: float
    ) -> None:
        name = f"step-{state['step']}"
        if not self._timings:
            with self._ranks.patient():
                self._change(name, lambda: self._folder.set_aside(self._start_step))
        self._write(name, self._plan, read, state, files)
        if count := self.settings.keep_latest_k:
            self._ranks.on_first(lambda: self._folder.retain(count))
        self._timings.append(time.monotonic() - started)
        self.seconds = max(self._timings)

    def _write(
        self,
        name: str,
        plan: ShardPlan,
        read: Callable[[str], Tensor],
        state: dict[str, Any],
        files: Files,
    ) -> None:
        started, draft = time.monotonic(), self._folder.draft(name)
        self._change(name, lambda: self._folder.begin(name))
        try:
            outcome: Any = plan.write(draft, self._folder.shard_name, read), state["data"]
        except (OSError, RunError) as error:
            outcome = f"{str(error).rstrip('.')} (rank {self._ranks.rank})"
        outcomes = self._ranks.gather(outcome)

        def add_small_files() -> bytes:
            if faults := [each for each in outcomes if isinstance(each, str)]:
                raise OSError(faults[0])
            shards = [shard for written, _ in outcomes for shard in written]
            merged = state | {"data": merge_states([position for _, position in outcomes])}
            described = {
                "state.json": json.dumps(_redacted(merged), indent=1).encode(),
                ".metadata": plan.describe(shards),
            }
            return seal(draft, {each.name: each.size for each in shards}, files | described)

        self._change(name, lambda: self._folder.commit(name, add_small_files), last=True)
        logger.info("Saved %s in %.2f s.", self._folder.location / name, time.monotonic() - started)

    def _change(self, name: str, action: Callable[[], None], *, last: bool = False) -> None:
        """Have rank 0 do one part of saving `name`. A failure is cleaned up, and stops all."""

        def attempt() -> None:
            try:
                self._unfinished = True
                action()
                self._unfinished = not last
            except (OSError, ValueError, RunError) as error:
                self._remove_remains()
                raise RunError(
                    f"{self._folder.location / name} could not be saved: {str(error).rstrip('.')}. "
                    "Earlier checkpoints are unharmed: mend the cause, and launch the same command "
                    "again."
                ) from None

        self._ranks.on_first(attempt)

    def _remove_remains(self) -> None:
        if self._unfinished:
            self._unfinished = False
            with contextlib.suppress(OSError, RunError, ConfigError):  # or the next launch does it
                self._folder.clean()

    def _finish_retention(self, step: int) -> None:
        """Remove the old checkpoints that the launch which saved the last one meant to remove."""
        count, present = self.settings.keep_latest_k, numbered(self._folder.location)
        if count and len(present) > count and present[0][0] == step:
            last = open_checkpoint(present[0][1])
            if last.config.checkpoint.keep_latest_k == count:
                self._folder.retain(count)

    def _lacks(self, name: str) -> bool:
        path = self._folder.location / name
        if exists := self._ranks.on_first(path.exists):
            logger.warning(
                "%s is there from an earlier launch, and is not written again. To have it written "
                "with the present settings, remove it first.", path,
            )  # fmt: skip
        return not exists


def _redacted(value: Any) -> Any:
    """Return a JSON value in which no URL, such as a dataset's name, holds a password."""
    if isinstance(value, dict):
        return {key: _redacted(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_redacted(each) for each in value]
    return redact(value) if isinstance(value, str) else value
