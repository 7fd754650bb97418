"""This module has the three ways to observe training steps. Both trainers get the same ones."""

import contextlib
import dataclasses
import json
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Protocol

import torch
from torch._C._profiler import _RecordFunctionFast
from torch.profiler import ProfilerActivity

from benchmarks.profile_check import LABEL, device_times
from benchmarks.stand_in.counters import counting
from benchmarks.tables import Work
from benchmarks.worker.meter import Meter, have_inductor_count_bytes


class Gauge(Protocol):
    """A trainer runs each step inside `step()`. After the last, `result` can be saved as JSON."""

    result: dict[str, Any]

    def step(self) -> AbstractContextManager[None]: ...


class Clock:
    """This gauge times each step, and reads the peak memory."""

    def __init__(self, work: Work, pipe: str | None) -> None:
        self.work, self.pipe = work, Connection(int(pipe)) if pipe else None
        self.result: dict[str, Any] = {}
        self._seconds: list[float] = []

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        if self.pipe:  # wait until the other trainer has had its turn
            self.pipe.send("ready")
            self.pipe.recv()
        start = time.perf_counter()
        yield
        if self.work.device == "cuda":
            torch.cuda.synchronize()
        self._seconds.append(time.perf_counter() - start)
        # The trainers reset CUDA's peak whenever they log.
        self.result["gib"] = max(self.result.get("gib", 0), self._peak_bytes() / 2**30)
        if timed := self._seconds[self.work.warmup :]:
            self.result["tokens_per_second"] = self.work.rank_tokens / statistics.median(timed)

    def _peak_bytes(self) -> int:
        if self.work.device == "cuda":
            return torch.cuda.max_memory_reserved()
        unit = 1 if sys.platform == "darwin" else 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


class Modeller:
    """This gauge runs on the stand-in. Step 1 compiles, step 2 is counted and step 3 is priced."""

    def __init__(self) -> None:
        have_inductor_count_bytes()
        torch._inductor.config.triton.autotune_pointwise = False  # there are no times to tune on
        self.result: dict[str, Any] = {}
        self._steps: list[AbstractContextManager[None]] = [
            contextlib.nullcontext(),
            self._counted(),
            self._priced(),
        ]

    def step(self) -> AbstractContextManager[None]:
        return self._steps.pop(0)

    @contextlib.contextmanager
    def _counted(self) -> Iterator[None]:
        torch.cuda.reset_peak_memory_stats()
        with counting() as counts:
            yield
        gib = torch.cuda.max_memory_reserved() / 2**30
        self.result |= {"launches": counts.launches, "waits": counts.waits, "gib": gib}

    @contextlib.contextmanager
    def _priced(self) -> Iterator[None]:
        meter = Meter(self._count_launches)
        with counting() as counts, meter.watching():
            yield
        # Work that the meter cannot see would look free, and flatter the trainer that does it.
        launches = sum(each.launches for each in meter.kernels)
        matmuls = sum(each.kind.endswith("matmul") for each in meter.kernels)
        if launches < counts.launches or matmuls < counts.matmuls:
            sys.exit(
                f"Only {launches} of {counts.launches} launches and {matmuls} of {counts.matmuls} "
                "matmuls were priced. benchmarks/worker/meter.py has to learn the new operator."
            )
        self.result["kernels"] = [dataclasses.asdict(each) for each in meter.kernels]

    @staticmethod
    def _count_launches(call: Callable[[], Any]) -> tuple[Any, int]:
        with counting() as counts:
            result = call()
        return result, counts.launches


class Profiler:
    """This gauge runs on a real GPU. It prices the last step's kernels, and profiles them too."""

    def __init__(self, work: Work) -> None:
        have_inductor_count_bytes()
        self.result: dict[str, Any] = {}
        self._device, self._meter = work.device, Meter(self._label, work.device)
        earlier = [contextlib.nullcontext()] * (work.warmup + work.steps - 1)
        self._steps: list[AbstractContextManager[None]] = [*earlier, self._profiled()]

    def step(self) -> AbstractContextManager[None]:
        return self._steps.pop(0)

    def _label(self, call: Callable[[], Any]) -> tuple[Any, int]:
        """Mark the call in the trace, which will show how many launches it really made."""
        with _RecordFunctionFast(f"{LABEL}{len(self._meter.kernels)}"):
            return call(), 1

    @contextlib.contextmanager
    def _profiled(self) -> Iterator[None]:
        on_gpu = self._device == "cuda"
        activities = [ProfilerActivity.CPU] + [ProfilerActivity.CUDA] * on_gpu
        if on_gpu:
            torch.cuda.synchronize()  # or the trace would hold the previous step's last kernels
        with torch.profiler.profile(activities=activities) as profile, self._meter.watching():
            yield
        with tempfile.TemporaryDirectory() as folder:
            profile.export_chrome_trace(str(trace := Path(folder, "trace.json")))
            times = device_times(json.loads(trace.read_text())["traceEvents"], on_gpu=on_gpu)
        self.result = {
            "device": torch.cuda.get_device_name() if on_gpu else "CPU",
            "kernels": [dataclasses.asdict(each) for each in self._meter.kernels],
            "times": list(times.items()),
        }
