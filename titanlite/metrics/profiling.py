"""Profiler traces and memory snapshots."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch.profiler import ProfilerAction

from titanlite.config import Config
from titanlite.log import logger
from titanlite.shims.memory import dump_snapshot, record_allocations


@contextlib.contextmanager
def profiling(
    config: Config, device: torch.device, rank: int, start_step: int
) -> Iterator[Callable[[int], None]]:
    """Yields a function to call after each step."""
    settings, now = config.profiling, start_step
    snapshots = settings.enable_memory_snapshot
    # A CPU has no allocator history. There, a snapshot is a trace that records every allocation.
    traced_memory = snapshots and device.type == "cpu"

    def path(folder: str, name: str) -> Path:
        file = Path(config.job.dump_folder, folder, f"iteration_{now}", f"rank{rank}_{name}")
        file.parent.mkdir(parents=True, exist_ok=True)
        logger.info("Writing %s", file)
        return file

    def schedule(steps_done: int) -> ProfilerAction:
        to_go = -(start_step + steps_done + 1) % settings.profile_freq
        if to_go < settings.profiler_active:
            return ProfilerAction.RECORD if to_go else ProfilerAction.RECORD_AND_SAVE
        return (
            ProfilerAction.WARMUP
            if to_go < settings.profiler_active + settings.profiler_warmup
            else ProfilerAction.NONE
        )

    def save(profiler: torch.profiler.profile) -> None:
        if now > start_step and now % settings.profile_freq == 0 and not finished:
            folder = (
                settings.save_traces_folder
                if settings.enable_profiling
                else settings.save_memory_snapshot_folder
            )
            profiler.export_chrome_trace(str(path(folder, "trace.json")))

    def after_step(step: int) -> None:
        nonlocal now
        now = step
        if profiler is not None:
            profiler.step()
        if snapshots and not traced_memory and step % settings.profile_freq == 0:
            dump_snapshot(path(settings.save_memory_snapshot_folder, "memory_snapshot.pickle"))

    profiler, finished = None, False
    if settings.enable_profiling or traced_memory:
        profiler = torch.profiler.profile(
            schedule=schedule, on_trace_ready=save, record_shapes=True, profile_memory=traced_memory
        )
    if snapshots and not traced_memory:
        record_allocations()
    with profiler or contextlib.nullcontext():
        try:
            yield after_step
        except torch.OutOfMemoryError:
            if snapshots and not traced_memory:
                dump_snapshot(path(settings.save_memory_snapshot_folder, "out_of_memory.pickle"))
            raise
        finally:
            finished = True
