"""This command runs one trainer under one gauge. benchmarks/processes.py writes its arguments."""

import contextlib
import importlib
import json
import os
import sys
from pathlib import Path

import torch

from benchmarks.tables import Model, Work
from benchmarks.worker.gauges import Clock, Gauge, Modeller, Profiler
from titanlite.shims.memory import keep_freed_host_memory


def main(trainer: str, kind: str, described: str, result: str, pipe: str | None = None) -> None:
    fields = json.loads(described)
    work = Work(Model(**fields.pop("model")), **fields)
    with contextlib.ExitStack() as resources:
        if kind == "model" and work.ranks > 1:
            from benchmarks.stand_in.ranks import first_of

            resources.enter_context(first_of(work.ranks))
        elif work.device == "cpu":
            keep_freed_host_memory()  # titanlite does this by itself, and the peer gets it too
        elif (found := torch.cuda.device_count()) < work.ranks:
            sys.exit(
                f"This machine has {found} GPUs, and the table needs {work.ranks}. "
                "--modelled runs it without any, and --toy tries it on a CPU."
            )
        gauge: Gauge = (
            Clock(work, pipe)
            if kind == "clock"
            else Modeller()
            if kind == "model"
            else Profiler(work)
        )
        parameters = importlib.import_module(f"benchmarks.worker.{trainer}").train(work, gauge)
        if os.environ.get("RANK", "0") == "0":
            Path(result).write_text(json.dumps(gauge.result | {"parameters": parameters}))


if __name__ == "__main__":
    main(*sys.argv[1:])
