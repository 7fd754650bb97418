"""This study finds how many tokens Muon needs to reach the final loss of a well-tuned AdamW.

Each optimizer gets the same number of runs to tune its rate and its groups, which are judged on the
validation split. The two winners then train with new seeds, and are scored on the test split. Every
loss is that of a finished schedule, because rankings change during the decay.

Finished runs are kept, so the same command goes on after an interruption.
"""

import argparse
import contextlib
import itertools
import json
import math
import statistics
import sys
from pathlib import Path
from typing import Any

import titanlite
from benchmarks import documentation_text
from benchmarks.markdown import print_header, print_row
from benchmarks.tuning import Point, coordinate_search, is_bracketed, length_to_reach
from titanlite.config import Config, load_config, model_shape
from titanlite.errors import RunError

JOB = "tiny_muon"  # it gives the model, the batch and the schedule
OPTIMIZERS = ("AdamW", "Muon")
# Each tuned setting has a starting value, and a factor between neighbouring values.
AXES = {"lr": (4e-3, 2), "embedding": (4, 4), "head": (1, 2), "decay": (0.1, 3)}
START = (0,) * len(AXES)
TUNING_RUNS = 13
SEEDS = (1, 2, 3)  # tuning uses 0
STEPS = 1000
LENGTHS = (250, 350, 500, 700, STEPS, 1400, 2000)  # of Muon's runs, in steps

Settings = dict[str, Any]  # by section.key


def values_at(point: Point) -> dict[str, float]:
    pairs = zip(AXES.items(), point, strict=True)
    return {name: start * factor**position for (name, (start, factor)), position in pairs}


def name_of(optimizer: str, point: Point) -> str:
    return "-".join([optimizer, *(f"{key}{x:.3g}" for key, x in values_at(point).items())])


def optimizer_settings(optimizer: str, point: Point) -> Settings:
    values = values_at(point)
    return {
        "optimizer.name": optimizer,
        "optimizer.lr": values["lr"],
        "optimizer.weight_decay": values["decay"],
        "optimizer.groups": [
            {"match": "embedding.*", "lr_scale": values["embedding"], "weight_decay": 0},
            {"match": "head.*", "lr_scale": values["head"]},
        ],
    }


class Study:
    """Trains the study's runs under one folder, each at most once."""

    def __init__(self, folder: Path, job: Config) -> None:
        self.runs = folder / "runs"
        self.job = job.replace(
            {
                "training.dataset": folder / "text",
                "training.steps": STEPS,
                "training.gc_freq": STEPS,
                "model.tokenizer_path": folder / "vocabulary.model",
                "checkpoint.enable": False,
                "validation.enable": True,
                "validation.freq": max(LENGTHS),  # so only after the last step
                "metrics.log_freq": 100,
                "metrics.enable_tensorboard": False,
            }
        )
        # The runs are found again by name, and a name tells only what is tuned.
        untuned = job.replace({"training.steps": STEPS} | optimizer_settings("AdamW", START))
        note, settings = folder / "job.json", untuned.flat(exclude_unset=True, exclude={"job"})
        if note.exists() and json.loads(note.read_text()) != settings:
            raise SystemExit(f"{folder} holds the runs of another job. Choose another --folder.")
        note.write_text(json.dumps(settings))

    def tuning_loss(self, optimizer: str, point: Point) -> float:
        settings = optimizer_settings(optimizer, point)
        settings |= {"validation.split": "validation", "validation.samples": 2048}
        try:
            return self._final_loss(f"tuning/{name_of(optimizer, point)}", settings)
        except RunError as error:
            if "diverged" not in str(error):
                raise
            return math.inf

    def test_loss(self, optimizer: str, point: Point, seed: int, steps: int) -> float:
        """Return the loss of a finished run. It is a decay branch, so lengths share one trunk."""
        name, fork = f"seed{seed}/{name_of(optimizer, point)}", self._fork(steps)
        settings = optimizer_settings(optimizer, point) | {"debug.seed": seed}
        checkpoint = self.runs / name / "trunk" / "checkpoint" / f"step-{fork}"
        if not checkpoint.exists():
            trunk = {
                "training.steps": fork,
                "lr_scheduler.decay_steps": 0,
                "validation.enable": False,
                "checkpoint.enable": True,
                "checkpoint.interval": math.gcd(*map(self._fork, LENGTHS)),
                "checkpoint.keep_latest_k": 0,
            }
            self._train(f"{name}/trunk", settings | trunk)
        branch = {
            "training.steps": steps,
            "lr_scheduler.decay_steps": steps - fork,
            "checkpoint.initial_load_path": checkpoint,
            "checkpoint.initial_load_model_only": False,
            "validation.split": "test",
            "validation.samples": 4096,
        }
        return self._final_loss(f"{name}/steps{steps}", settings | branch)

    def _fork(self, steps: int) -> int:
        """Return the last step before the decay of a run of this length."""
        return steps - round(steps * (self.job.lr_scheduler.decay_ratio or 0))

    def _final_loss(self, name: str, settings: Settings) -> float:
        metrics = self.runs / name / "metrics.jsonl"
        lines = metrics.read_text().splitlines() if metrics.exists() else []
        if lines and "val_loss" in (last := json.loads(lines[-1])):
            return last["val_loss"]
        return self._train(name, settings)[-1]["val_loss"]

    def _train(self, name: str, settings: Settings) -> list[dict[str, Any]]:
        config = self.job.replace(settings | {"job.dump_folder": self.runs / name})
        with contextlib.redirect_stdout(sys.stderr):  # stdout is for the tables
            return titanlite.train(config)


def tune(study: Study, optimizer: str, runs: int) -> Point:
    """Print each of the optimizer's tuning runs, and return the best settings."""
    print(f"\nTuning {optimizer}. The head's and the embedding's rates are multiples of lr.\n")
    print_header("run", *AXES, "validation loss")
    losses: dict[Point, float] = {}
    search = coordinate_search(lambda point: study.tuning_loss(optimizer, point), len(AXES))
    for point, loss in itertools.islice(search, runs):
        losses[point] = loss
        print_row(len(losses), *(f"{x:.3g}" for x in values_at(point).values()), f"{loss:.4f}")
    best = min(losses, key=losses.__getitem__)
    print(f"\nThe best is {name_of(optimizer, best)}.")
    for axis, name in enumerate(AXES):
        if not is_bracketed(losses, axis, best[axis]):
            print(f"Its {name} has not beaten both neighbouring values. Raise --tuning-runs.")
    return best


def tokens_to_adamw(study: Study, best: dict[str, Point], seed: int) -> float:
    """Print one seed's row, and return the share of AdamW's tokens that Muon needs."""
    target, curve = study.test_loss("AdamW", best["AdamW"], seed, STEPS), {}

    def muon_loss(steps: int) -> float:
        curve[steps] = study.test_loss("Muon", best["Muon"], seed, steps)
        return curve[steps]

    steps = length_to_reach(target, muon_loss, LENGTHS, STEPS)
    size = study.job.training.global_batch_size * study.job.training.seq_len
    losses = ", ".join(f"{loss:.4f} at {length}" for length, loss in curve.items())
    print_row(seed, f"{target:.4f}", losses, f"{steps * size:,.0f}", f"{steps / STEPS:.3f}")
    return steps / STEPS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--docs", type=Path, default="/usr/share/doc", help="where Debian's packages put the text")
    add("--folder", type=Path, default="outputs/optimizer_study", help="where the runs are kept")
    add("--tuning-runs", type=int, default=TUNING_RUNS, help="the budget of each optimizer")
    options = parser.parse_args()
    if options.tuning_runs < 1:
        parser.error("--tuning-runs must be at least 1")
    job = load_config([f"--job.config_file={JOB}"])
    documentation_text.prepare(options.docs, options.folder, model_shape(job.model).vocab_size)

    study = Study(options.folder, job)
    best = {name: tune(study, name, options.tuning_runs) for name in OPTIMIZERS}
    print(f"\nTest losses, and the tokens with which Muon reaches AdamW's at {STEPS} steps.\n")
    print_header("seed", "AdamW", "Muon, by steps", "Muon's tokens", "of AdamW's")
    shares = [tokens_to_adamw(study, best, seed) for seed in SEEDS]
    print(
        f"\nMuon needs {statistics.mean(shares):.2f} of AdamW's tokens, and from {min(shares):.2f} "
        f"to {max(shares):.2f} over the seeds."
    )
