"""This module times tables on the hardware at hand, and prints their measured speeds.

A round runs each trainer once in each setting, in a fresh process. A machine's speed drifts, so on
a CPU the processes of a round take turns, one step at a time, and meet the same conditions. A GPU
has room for only one, so there they run one after another.
"""

import contextlib
import json
import multiprocessing
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import venv
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from benchmarks.markdown import print_row
from benchmarks.processes import (
    PEER,
    TRAINERS,
    ran_out_of_memory,
    worker_arguments,
    worker_variables,
)
from benchmarks.tables import Table, Work


@dataclass(frozen=True)
class Timing:
    """This is the result of one run. The speed is that of one rank's median step."""

    tokens_per_second: float
    gib: float
    parameters: int


# A round's results are keyed by trainer and setting. Those that ran out of memory are missing.
Round = dict[tuple[str, str], Timing]
COLUMNS = ("table", "speed-up (range)", "tokens/s a rank", "peak GiB")


def install_peer(folder: Path, wheels: Path | None) -> str:
    """Give torchtitan an environment that sees this one's packages, so both run on one torch."""
    python = str(folder / "bin" / "python")
    if not (folder / "installed").exists():
        venv.create(folder, clear=True)  # pip, too, is this environment's
        packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
        ours = [each for each in sys.path if each.endswith("-packages")]
        (packages / "shared.pth").write_text("\n".join(ours))
        source = ["--no-index", "--find-links", str(wheels)] if wheels else []
        subprocess.run([python, "-m", "pip", "install", "--quiet", *source, PEER], check=True)
        (folder / "installed").touch()
    return python


def measure(table: Table, pythons: dict[str, str], rounds: int) -> list[Round]:
    """Run each of the table's settings in each trainer, with its interpreter from `pythons`."""
    runs = [(trainer, setting) for setting in table.settings for trainer in table.trainers]
    compared = table.with_peer or table.baseline is not None
    together = table.first.device == "cpu" and table.first.ranks == 1 and compared
    results: list[Round] = []
    for _ in range(rounds):
        found: Round = {}
        for group in [runs] if together else [[each] for each in runs]:
            found |= _run_in_turns({each: table.settings[each[1]] for each in group}, pythons)
        results.append(found)
        runs = [each for each in reversed(runs) if each in found]  # neither always goes first
    sizes = {each.parameters for found in results for each in found.values()}
    if len(sizes) > 1 and not table.baseline:
        sys.exit(f"The trainers built different models, with {sizes} parameters.")
    return results


def _run_in_turns(works: dict[tuple[str, str], Work], pythons: dict[str, str]) -> Round:
    """Start a worker for each run, and let only one of them work at a time."""
    results: Round = {}
    workers = [_turns(run, work, pythons[run[0]], results) for run, work in works.items()]
    while workers:
        workers = [each for each in workers if next(each, False)]
    return results


def _turns(run: tuple[str, str], work: Work, python: str, results: Round) -> Iterator[bool]:
    """Run one worker, pausing it at each yield. At its end, add its timing to `results`."""
    trainer = run[0]
    with tempfile.TemporaryDirectory() as folder:
        result, log = Path(folder, "result.json"), Path(folder, "log")
        arguments = worker_arguments(trainer, "clock", work.for_trainer(trainer), result)
        here, there = multiprocessing.Pipe()
        if work.ranks > 1:
            torchrun = "-m torch.distributed.run --standalone --local-addr=127.0.0.1"
            arguments = [*torchrun.split(), f"--nproc-per-node={work.ranks}", *arguments]
        else:
            arguments.append(str(there.fileno()))
        variables = worker_variables()
        if work.device == "cpu":
            variables["CUDA_VISIBLE_DEVICES"] = ""
        with log.open("w") as output, there:
            worker = subprocess.Popen(
                [python, *arguments],
                env=variables,
                stdout=output,
                stderr=output,
                pass_fds=[there.fileno()],
            )
        # The worker asks before each step. The pipe closes when it ends.
        with worker, here, contextlib.suppress(EOFError, ConnectionError):
            while here.recv():
                yield True
                here.send("go")
        if not ran_out_of_memory(trainer, worker.returncode, log):
            results[run] = Timing(**json.loads(result.read_text()))


def print_rows(name: str, table: Table, rounds: list[Round]) -> None:
    """Print a row for each setting, and one that compares each trainer's fastest setting."""
    for setting in table.settings:
        speeds, peaks = [], []
        for trainer in table.trainers:
            if timings := [each[trainer, setting] for each in rounds if (trainer, setting) in each]:
                speed = statistics.median(each.tokens_per_second for each in timings)
                speeds.append(f"{speed:,.0f}")
                peaks.append(f"{statistics.median(each.gib for each in timings):.2f}")
            else:
                speeds.append("-")
                peaks.append("out of memory")
        speed_up = _speed_up(rounds, [setting])
        if table.baseline and setting != table.baseline:
            speed_up = _over_baseline(rounds, setting, table.baseline)
        print_row(f"`{name}:{setting}`", speed_up, " / ".join(speeds), " / ".join(peaks))
    if table.with_peer and len(table.settings) > 1:
        print_row(f"`{name}`, each at its best", _speed_up(rounds, table.settings), "", "")
    if table.mark:
        who, mark = table.mark
        best = [max(x.tokens_per_second for x in each.values()) for each in rounds if each]
        ratios = _summary([each / mark for each in best])
        print_row(f"`{name}` at its best, over {who} (published)", ratios, f"{mark:,}", "")


def _speed_up(rounds: list[Round], settings: Collection[str]) -> str:
    """Take the trainers' ratio within each round, and give the median with the range."""
    ratios = []
    for timings in rounds:
        best: dict[str, float] = {}
        for (trainer, setting), each in timings.items():
            if setting in settings:
                best[trainer] = max(best.get(trainer, 0), each.tokens_per_second)
        if len(best) == len(TRAINERS):
            ratios.append(best["ours"] / best["peer"])
    return _summary(ratios)


def _over_baseline(rounds: list[Round], setting: str, baseline: str) -> str:
    pairs = [(each.get(("ours", setting)), each.get(("ours", baseline))) for each in rounds]
    return _summary([a.tokens_per_second / b.tokens_per_second for a, b in pairs if a and b])


def _summary(ratios: list[float]) -> str:
    if not ratios:
        return ""
    return f"**{statistics.median(ratios):.2f}** ({min(ratios):.2f} to {max(ratios):.2f})"
