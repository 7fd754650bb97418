"""Saving. Who writes which piece is planned once; then a save is one file per rank, a gather and a rename.

An asynchronous save stops training only to copy this rank's pieces into host buffers, which it holds for the whole run.
"""

import dataclasses
import json
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from titanlite.checkpoint import folder
from titanlite.checkpoint.store import Saved, checkpoint_folder, named_tensors, open_checkpoint
from titanlite.config import Config, Shape, to_toml
from titanlite.data import Loader, Tokenizer, merge_states
from titanlite.errors import ConfigError, RunError
from titanlite.log import logger
from titanlite.shims import dcp
from titanlite.shims.distributed import set_timeout
from titanlite.shims.tensors import local

SLOW_DISK = 50e6  # bytes per second and rank, assumed until a save has been timed
Tensors = dict[str, Tensor]


class Saver:
    """Every method is a collective, except `failed` and `close`."""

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
        tensors, self._to_hugging_face = named_tensors(weights, optimizer), to_hugging_face
        self.settings, self.folder = config.checkpoint, checkpoint_folder(config)
        self._loader = loader
        self._attached: list[Callable[[], dict[str, bytes]]] = []
        self.newest = step if resumed else None  # the step of the newest checkpoint
        self._start_step, self._launch = step, datetime.now().strftime("%Y%m%d-%H%M%S-%f")
        self.rank, self._group = 0, None
        if (
            dist.is_initialized()
        ):  # a group of its own, so that the writing thread never meets training's collectives
            timeout = timedelta(seconds=config.comm.init_timeout_seconds)
            self.rank, self._group = (
                dist.get_rank(),
                dist.new_group(backend="gloo", timeout=timeout),
            )
        self._launch = self._on_first_rank(lambda: self._launch)
        copies = {f"tokenizer/{name}": content for name, content in tokenizer.files.items()}
        self._files = copies | {"config.toml": to_toml(config).encode()}
        self.state = {
            "shape": dataclasses.asdict(shape),
            "global_batch": loader.global_batch,
            "tokenizer": tokenizer.fingerprint,
            "tokenizer_file": next(iter(copies), None),
        }
        self._mine, self._metadata = self._plan(tensors)
        pieces = [local(tensors[index.fqn]) for index in self._mine]
        self.seconds = sum(each.nbytes for each in pieces) / SLOW_DISK  # what a save takes
        self._buffers: list[Tensor] | None = None
        if self.settings.async_mode != "disabled":
            pinned = (
                self.settings.async_mode == "async_with_pinned_mem" and torch.cuda.is_available()
            )
            self._buffers = [
                torch.zeros(each.shape, dtype=each.dtype, pin_memory=pinned) for each in pieces
            ]
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._pending: Future[None] | None = None
        self._timings: list[float] = []

    def attach(self, files: Callable[[], dict[str, bytes]]) -> None:
        """Add files to every checkpoint. Rank 0 calls `files` as each save begins."""
        self._attached.append(files)

    def save(self, weights: Tensors, optimizer: Tensors, step: int, tokens_seen: int) -> None:
        self.wait()
        self.newest, state, tensors = (
            step,
            self._position(step, tokens_seen),
            named_tensors(weights, optimizer),
        )
        started, pieces = time.monotonic(), [local(tensors[index.fqn]) for index in self._mine]
        if self._buffers is None:
            return self._save(pieces, state, started)
        for buffer, piece in zip(self._buffers, pieces, strict=True):
            buffer.copy_(piece, non_blocking=True)
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        self._pending = self._thread.submit(self._save, self._buffers, state, started)

    def failed(self) -> bool:
        return (
            self._pending is not None
            and self._pending.done()
            and self._pending.exception() is not None
        )

    def wait(self) -> None:
        """Until the save in progress is published. If it failed, this raises."""
        pending, self._pending = self._pending, None
        if pending is not None:
            pending.result()

    def export(self, weights: Tensors, step: int, tokens_seen: int) -> None:
        """What the config asks for beside the last checkpoint, unless an earlier launch wrote it."""
        settings, weights, dtype = (
            self.settings,
            named_tensors(weights, {}),
            getattr(torch, self.settings.export_dtype),
        )
        if settings.exports_weights and self._lacks(f"weights-{step}"):
            mine, metadata = self._plan(weights)
            pieces = (local(weights[index.fqn]).to(dtype) for index in mine)
            for each in metadata.state_dict_metadata.values() if metadata else ():
                each.properties.dtype = dtype
            self._write(
                f"weights-{step}",
                zip(mine, pieces, strict=True),
                metadata,
                self._position(step, tokens_seen),
            )
        if settings.last_save_in_hf and self._lacks(f"hf-{step}"):
            if self._group is not None:
                set_timeout(self._group, timedelta(days=1))  # one rank converts the whole model
            source, out = self.folder / f"step-{step}", self.folder / f"hf-{step}"
            self._on_first_rank(
                lambda: self._to_hugging_face(open_checkpoint(source), out, settings.export_dtype)
            )

    def close(self) -> None:
        """A save in progress is finished even when the run has failed: it holds an earlier, sound step."""
        self._thread.shutdown()

    def _position(self, step: int, tokens_seen: int) -> dict[str, Any]:
        for files in self._attached if self.rank == 0 else ():
            self._files |= files()
        return {"step": step, "tokens_seen": tokens_seen, "data": self._loader.state_dict()}

    def _save(self, pieces: list[Tensor], state: dict[str, Any], started: float) -> None:
        self._write(
            f"step-{state['step']}", zip(self._mine, pieces, strict=True), self._metadata, state
        )
        self._timings.append(time.monotonic() - started)
        self.seconds = max(self._timings)

    def _write(
        self, name: str, pieces: Iterable[Any], metadata: Any, state: dict[str, Any]
    ) -> None:
        partial, shard, started = self._partial(name), f"__{self.rank}_0.distcp", time.monotonic()
        try:
            partial.mkdir(parents=True, exist_ok=True)
            places = dcp.write_pieces(partial / shard, _finite(pieces))
            outcome: Any = (shard, (partial / shard).stat().st_size, places, state["data"])
        except (OSError, ValueError) as error:
            outcome = f"{error} (rank {self.rank})"
        outcomes = self._gather(outcome)
        self._on_first_rank(lambda: self._publish(name, outcomes, metadata, state))
        logger.info("Saved %s in %.2f s.", self.folder / name, time.monotonic() - started)

    def _publish(
        self, name: str, outcomes: list[Any], metadata: Any, state: dict[str, Any]
    ) -> None:
        partial, resumable = self._partial(name), name.startswith("step-")
        try:
            if faults := [each for each in outcomes if isinstance(each, str)]:
                raise OSError(faults[0])
            shards, sizes, places, positions = zip(*outcomes, strict=True)
            state = (
                self.state
                | state
                | {"weights_only": not resumable, "data": merge_states(positions)}
            )
            files = {
                "state.json": json.dumps(state, indent=1).encode(),
                ".metadata": dcp.dump_metadata(
                    metadata, {k: v for each in places for k, v in each.items()}
                ),
            }
            folder.seal(partial, dict(zip(shards, sizes, strict=True)), self._files | files)
            if resumable and not self._timings:
                folder.set_aside(self.folder, self._start_step, f"superseded-{self._launch}")
            folder.publish(partial, self.folder / name)
        except (OSError, ConfigError) as error:
            raise RunError(
                f"{self.folder / name} could not be saved: {error}. Earlier checkpoints are unharmed: mend the cause, "
                "and launch the same command again."
            ) from None
        finally:
            shutil.rmtree(partial, ignore_errors=True)
        if resumable and self.settings.keep_latest_k:
            folder.retain(self.folder, self.settings.keep_latest_k)

    def _partial(self, name: str) -> Path:
        # With the launch in the name, a rank left over from a killed job cannot write into it.
        return self.folder / f"{folder.PARTIAL}{name}-{self._launch}"

    def _lacks(self, name: str) -> bool:
        return self._on_first_rank(lambda: not (self.folder / name).exists())

    def _plan(self, tensors: Tensors) -> tuple[list[Any], Any]:
        """This rank's pieces, and on rank 0 the description of them all."""
        plans = self._gather(dcp.local_plan(tensors))
        shares, metadata = dcp.share_out(plans) if self.rank == 0 else (None, None)
        mine: list[Any] = [shares[0] if shares else None]
        if self._group is not None:
            dist.scatter_object_list(mine, shares, group=self._group)
        return mine[0], metadata

    def _gather(self, value: Any) -> list[Any]:
        """Every rank's value, on rank 0."""
        values = [value] * (self._group.size() if self._group else 1)
        if self._group is not None:
            dist.gather_object(value, values if self.rank == 0 else None, group=self._group)
        return values

    def _on_first_rank(self, action: Callable[[], Any]) -> Any:
        """Its result, or its error, reaches every rank."""
        try:
            outcome = [action() if self.rank == 0 else None]
        except (RunError, ConfigError) as error:
            outcome = [error]
        if self._group is not None:
            dist.broadcast_object_list(outcome, group=self._group)
        if isinstance(outcome[0], Exception):
            raise outcome[0]
        return outcome[0]


def _finite(pieces: Iterable[Any]) -> Iterator[Any]:
    """The guard sees losses and gradients. An update can still overflow from finite ones."""
    for index, tensor in pieces:
        if tensor.numel() and not all(each.isfinite() for each in tensor.aminmax()):
            raise ValueError(f"{index.fqn} is not finite")
        yield index, tensor
