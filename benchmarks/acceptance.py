"""This command runs every check that needs a real GPU.

python scripts/gpu_acceptance.py [PART ...] [--wheels FOLDER] [--out FOLDER]

Each part is sized to take under 8 minutes. With --wheels, none needs a network.
"""

import argparse
import json
import math
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.processes import ROOT, worker_variables
from benchmarks.tables import TABLES

RECIPES = ("tensorwise", "rowwise", "rowwise_with_gw_hp")
MEDIUM = (
    "--model.dim 1024 --model.n_layers 8 --model.n_heads 8 --model.ffn_dim 3072 "
    "--training.seq_len 1024 --training.local_batch_size 16 --training.steps 300 "
    "--optimizer.lr 5e-4 --lr_scheduler.warmup_steps 50 --compile.enable --validation.samples 128"
)
TOY = (
    "--model.dim 64 --model.n_layers 2 --model.n_heads 4 --training.steps 10 "
    "--validation.samples 16"
)
COMMON = (
    "--training.mixed_precision_param bfloat16 --validation.enable --validation.freq 1000 "
    "--validation.generate_samples 0 --metrics.log_freq 100"
)
# These parts need more than one GPU, so they run only if they are named.
ON_REQUEST = ["tests-two-gpus", *(name for name, each in TABLES.items() if each.first.ranks > 1)]


def final_loss(flags: str) -> float:
    """Train, and return the loss on held-out text. It is NaN if the run fails or diverges."""
    with tempfile.TemporaryDirectory() as folder:
        arguments = [*f"-m titanlite train {COMMON} {flags}".split(), "--job.dump_folder", folder]
        if subprocess.run([sys.executable, *arguments], cwd=ROOT).returncode:
            return math.nan
        return json.loads(Path(folder, "metrics.jsonl").read_text().splitlines()[-1])["val_loss"]


def converges(flags: str) -> bool:
    """Tell whether every float8 recipe ends within 1% of bfloat16's loss."""
    baseline = final_loss(flags)
    gaps = {
        recipe: final_loss(f"{flags} --float8.recipe_name {recipe}") / baseline - 1
        for recipe in RECIPES
    }
    print(
        f"bfloat16 ends at {baseline:.4f};",
        ", ".join(f"{recipe} {gap:+.2%}" for recipe, gap in gaps.items()),
    )
    return all(abs(gap) <= 0.01 for gap in gaps.values())


def commands(toy: bool, wheels: Path | None) -> dict[str, list[str]]:
    """Return each part's arguments for Python."""
    size = ["--toy"] * toy
    peer = ["--wheels", str(wheels.resolve())] if wheels else []
    tests = ["-m", "pytest", "--gpu", "tests/test_gpu.py", "-k"]
    parts = {
        "tests": [*tests, "not nccl"],
        "tests-two-gpus": [*tests, "nccl"],
        "convergence": ["scripts/gpu_acceptance.py", "--converge", *size],
        "memory": ["scripts/check_memory_model.py", "--measure", *(TOY if toy else MEDIUM).split()],
        "profile": ["-m", "benchmarks.profile_check", *size],
    }
    for name, table in TABLES.items():
        if table.first.device == "cuda":
            rounds = 2 if table.with_peer and not toy else 1
            parts[name] = ["scripts/benchmark.py", name, "--rounds", str(rounds), *size, *peer]
    return parts


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument(
        "parts",
        nargs="*",
        metavar="PART",
        help=f"{', '.join(commands(False, None))} (default: all that need one GPU)",
    )
    parser.add_argument(
        "--wheels", type=Path, help="a folder with torchtitan 0.2.2 and what it needs"
    )
    parser.add_argument(
        "--out", type=Path, default=ROOT / "outputs" / "acceptance", help="for each part's log"
    )
    parser.add_argument("--toy", action="store_true", help="tiny sizes, on a CPU")
    parser.add_argument("--converge", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.converge:
        sys.exit(not converges(TOY if options.toy else MEDIUM))
    known = commands(options.toy, options.wheels)
    if unknown := set(options.parts) - set(known):
        parser.error(f"{unknown.pop()} is not a part. Use {', '.join(known)}.")
    environment = worker_variables()
    if options.toy:
        environment |= {"TITANLITE_TOY": "1", "CUDA_VISIBLE_DEVICES": ""}
    options.out.mkdir(parents=True, exist_ok=True)
    failures = 0
    for name in options.parts or [each for each in known if each not in ON_REQUEST]:
        start, log = time.monotonic(), options.out / f"{name}.log"
        # The log is written as the part goes, so one that is cut short still leaves its figures.
        with log.open("w") as file:
            command = [sys.executable, "-u", *known[name]]
            status = subprocess.run(
                command, cwd=ROOT, env=environment, stdout=file, stderr=file
            ).returncode
        print(*log.read_text().splitlines()[-20:], sep="\n")
        outcome, seconds = "FAILED" if status else "finished", time.monotonic() - start
        print(f"== {name} {outcome} in {seconds:.0f} s; see {log}", flush=True)
        failures += status != 0
    sys.exit(failures > 0)
