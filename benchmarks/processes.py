"""This module starts the benchmark's workers. Each is a fresh process that runs one trainer."""

import dataclasses
import json
import os
from pathlib import Path

from benchmarks.tables import Work

ROOT = Path(__file__).resolve().parents[1]
PEER = "torchtitan==0.2.2"
TRAINERS = {"ours": "titanlite", "peer": "torchtitan"}


def worker_variables() -> dict[str, str]:
    """Return the environment variables that both trainers get."""
    paths = filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    variables.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")
    return variables


def worker_arguments(trainer: str, gauge: str, work: Work, result: Path) -> list[str]:
    """Return the arguments for Python that run `work`, and write the gauge's result as JSON."""
    described = json.dumps(dataclasses.asdict(work))
    return ["-m", "benchmarks.worker", trainer, gauge, described, str(result)]


def ran_out_of_memory(trainer: str, status: int, log: Path) -> bool:
    """Tell how a worker ended. Any other failure ends the benchmark, with the end of the log."""
    if status == 0:
        return False
    text = log.read_text(errors="replace")
    if "out of memory" in text.lower():
        return True
    raise SystemExit(f"{text[-4000:]}\n{TRAINERS[trainer]} failed with status {status}.")
