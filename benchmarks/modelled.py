"""This module runs tables on the stand-in CUDA driver, and prints their modelled times.

Modelled results are exact, so each is run once. It is also stored, which lets someone who tunes
titanlite rerun that side alone.
"""

import hashlib
import json
import subprocess
import sys
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks.markdown import print_header, print_row
from benchmarks.pricing import Kernel, elementwise_gigabytes, grouped, milliseconds
from benchmarks.processes import TRAINERS, ran_out_of_memory, worker_arguments
from benchmarks.stand_in.environment import StandIn, prepare
from benchmarks.tables import Table, Work


@dataclass(frozen=True)
class Step:
    """This is what one training step did on the stand-in."""

    kernels: list[Kernel]
    launches: int
    waits: int
    gib: float
    parameters: int
    file: Path  # it holds all this as JSON, and the worker's log lies beside it


# Each of these columns gives our figure, and then the peer's.
COLUMNS: dict[str, Callable[[Step], str]] = {
    "modelled ms": lambda step: f"{milliseconds(step.kernels):,.1f}",
    "launches": lambda step: f"{step.launches:,}",
    "waits": lambda step: f"{step.waits}",
    "elementwise GB": lambda step: f"{elementwise_gigabytes(step.kernels):,.0f}",
    "reserved GiB": lambda step: f"{step.gib:.1f}",
}


def report(tables: dict[str, Table], rerun: Collection[str], listed_kernels: int) -> None:
    """Print a row for each setting. A trainer that is not in `rerun` reuses its stored result."""
    stand_in = prepare()
    rows: dict[str, dict[str, Step | None]] = {}
    fresh: set[tuple[str, Work]] = set()  # two rows can share the peer's run
    print_header("table", "modelled speed-up", "modelled tokens/s a GPU", *COLUMNS)
    for name, table in tables.items():
        for setting, work in table.settings.items():
            steps = rows[label := f"{name}:{setting}"] = {}
            for trainer in table.trainers:
                run = (trainer, work.for_trainer(trainer))
                steps[trainer] = _step(stand_in, *run, again=trainer in rerun and run not in fresh)
                fresh.add(run)
            baseline = rows.get(f"{name}:{table.baseline}", {}) if setting != table.baseline else {}
            _print_comparison(label, work, steps, baseline.get("ours"))
    for label, steps in rows.items():
        for trainer, step in steps.items():
            if step and (muon := [each for each in step.kernels if "muon" in each.callers]):
                traffic = elementwise_gigabytes(muon)
                print(f"\nIn `{label}`, {traffic:.0f} GB of the elementwise traffic is Muon's.")
            if step and listed_kernels:
                print(f"\n## {TRAINERS[trainer]}, {label}\n\nEvery kernel is in {step.file}.")
                print_kernels(step.kernels, listed_kernels)


def _step(stand_in: StandIn, trainer: str, work: Work, *, again: bool) -> Step | None:
    """Run the work or read its stored result. Return None if it does not fit in memory."""
    work = replace(work, warmup=1, steps=2)
    digest = hashlib.sha256(repr(work).encode()).hexdigest()[:12]
    file = stand_in.folder / "results" / f"{trainer}-{digest}.json"
    if again or not file.exists():
        file.parent.mkdir(exist_ok=True)
        command = [stand_in.python, *worker_arguments(trainer, "model", work, file)]
        with (log := file.with_suffix(".log")).open("w") as output:
            done = subprocess.run(command, env=stand_in.variables, stdout=output, stderr=output)
        if ran_out_of_memory(trainer, done.returncode, log):
            file.unlink(missing_ok=True)
            return None
    result = json.loads(file.read_text())
    return Step([Kernel(**each) for each in result.pop("kernels")], **result, file=file)


def _print_comparison(
    label: str, work: Work, steps: dict[str, Step | None], baseline: Step | None
) -> None:
    ours, peer = steps["ours"], steps.get("peer")
    if ours and peer and ours.parameters != peer.parameters:
        sys.exit(f"The trainers built {ours.parameters:,} and {peer.parameters:,} parameters.")
    speed_up = tokens = ""
    if ours:
        tokens = f"{1e3 * work.rank_tokens / milliseconds(ours.kernels):,.0f}"
    if ours and (other := peer or baseline):
        speed_up = f"**{milliseconds(other.kernels) / milliseconds(ours.kernels):.3f}**"
    pairs = [
        " / ".join(figure(step) if step else "out of memory" for step in steps.values())
        for figure in COLUMNS.values()
    ]
    print_row(f"`{label}`", speed_up, tokens, *pairs)


def print_kernels(kernels: list[Kernel], limit: int) -> None:
    """Print the step's costs by kind of kernel, by the module that launched it, and by kernel."""
    keys: dict[str, Callable[[Kernel], str]] = {
        "kind": lambda each: each.kind,
        "launched from": lambda each: each.callers.rpartition(" ")[2] or "backward",
        "kernel": lambda each: each.name,
    }
    for title, key in keys.items():
        print()
        print_header(title, "modelled ms", "GB", "TFLOP", "launches")
        for name, group in list(grouped(kernels, key).items())[:limit]:
            print_row(
                name,
                f"{milliseconds(group):.2f}",
                f"{sum(each.bytes for each in group) / 1e9:.2f}",
                f"{sum(each.flops for each in group) / 1e12:.2f}",
                sum(each.launches for each in group),
            )
