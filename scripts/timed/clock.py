"""The one clock and memory gauge for both trainers."""

import contextlib
import json
import os
import resource
import statistics
import sys
import time
from collections.abc import Iterator

import torch

from timed.work import Work


class Clock:
    def __init__(self) -> None:
        self.work = Work(**json.loads(sys.argv[1]))
        self.seconds: list[float] = []
        self.peak = 0
        if self.work.device == "cpu":
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        elif not torch.cuda.is_available():
            sys.exit("This table needs a GPU. --toy tries it on a CPU.")

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        if self.work.device == "cuda":
            torch.cuda.synchronize()
            self.peak = max(self.peak, torch.cuda.max_memory_reserved())
        else:
            self.peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
                1 if sys.platform == "darwin" else 1024
            )
        self.seconds.append(time.perf_counter() - start)

    def finish(self, parameters: int) -> None:
        work = self.work
        tps = (
            work.batch
            * work.accumulation
            * work.seq_len
            / statistics.median(self.seconds[work.warmup :])
        )
        print(json.dumps({"tps": tps, "gib": self.peak / 2**30, "parameters": parameters}))
