"""Writes profiler traces and memory snapshots, every profiling.profile_freq steps.

Both are side outputs: after a failure there is one warning, and training goes on without them.
"""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch.profiler import ProfilerAction

from titanlite.config import Config
from titanlite.log import logger
from titanlite.metrics.sinks import side_output
from titanlite.shims.memory import dump_snapshot, record_allocations


@contextlib.contextmanager
def profiling(
    config: Config, device: torch.device, rank: int, start_step: int
) -> Iterator[Callable[[int], None]]:
    """Profile within the block, which must call the yielded function after each step."""
    profiler = _Profiler(config, device, rank, start_step)
    try:
        yield profiler.after_step
    except torch.OutOfMemoryError:
        profiler.snapshot("out_of_memory.pickle")
        raise
    finally:
        profiler.stop_tracing()


class _Profiler:
    def __init__(self, config: Config, device: torch.device, rank: int, start_step: int) -> None:
        self._settings = settings = config.profiling
        self._dump_folder, self._rank = config.job.dump_folder, rank
        self._start_step = self._step = start_step
        # A CPU has no allocator history. There, a snapshot is a trace with every allocation in it.
        traced_memory = settings.enable_memory_snapshot and device.type == "cpu"
        self._takes_snapshots = self._writes_traces = False
        self._tracer: torch.profiler.profile | None = None
        if settings.enable_memory_snapshot and not traced_memory:
            with side_output("The memory snapshot"):
                record_allocations()
                self._takes_snapshots = True
        if settings.enable_profiling or traced_memory:
            with side_output("The profiler"):
                tracer = torch.profiler.profile(
                    schedule=self._schedule,
                    on_trace_ready=self._write_trace,
                    record_shapes=True,
                    profile_memory=traced_memory,
                )
                tracer.start()
                self._tracer, self._writes_traces = tracer, True

    def after_step(self, step: int) -> None:
        self._step = step
        # Stopping a profiler that has failed between two of its states crashes the process.
        tracer, self._tracer = self._tracer, None
        if tracer is not None:
            with side_output("The profiler"):
                tracer.step()
                self._tracer = tracer
        if not self._writes_traces:
            self.stop_tracing()
        if step % self._settings.profile_freq == 0:
            self.snapshot("memory_snapshot.pickle")

    def snapshot(self, name: str) -> None:
        if self._takes_snapshots:
            self._takes_snapshots = False
            with side_output("The memory snapshot"):
                dump_snapshot(self._file(self._settings.save_memory_snapshot_folder, name))
                self._takes_snapshots = True

    def stop_tracing(self) -> None:
        """Stop the profiler, and drop the trace that it may have begun."""
        tracer, self._tracer, self._writes_traces = self._tracer, None, False
        if tracer is not None:
            with side_output("The profiler"):
                tracer.stop()

    def _schedule(self, steps_done: int) -> ProfilerAction:
        settings = self._settings
        to_go = -(self._start_step + steps_done + 1) % settings.profile_freq
        if to_go < settings.profiler_active:
            return ProfilerAction.RECORD if to_go else ProfilerAction.RECORD_AND_SAVE
        warming = to_go < settings.profiler_active + settings.profiler_warmup
        return ProfilerAction.WARMUP if warming else ProfilerAction.NONE

    def _write_trace(self, tracer: torch.profiler.profile) -> None:
        if not self._writes_traces:
            return
        self._writes_traces, settings = False, self._settings
        folder = settings.save_memory_snapshot_folder
        if settings.enable_profiling:
            folder = settings.save_traces_folder
        with side_output("The profiler"):
            file = self._file(folder, "trace.json")
            tracer.export_chrome_trace(str(file))
            if not file.is_file():  # torch only logs such a failure
                raise OSError(f"{file} could not be written")
            self._writes_traces = True

    def _file(self, folder: str, name: str) -> Path:
        file = Path(
            self._dump_folder, folder, f"iteration_{self._step}", f"rank{self._rank}_{name}"
        )
        file.parent.mkdir(parents=True, exist_ok=True)
        logger.info("Writing %s", file)
        return file
