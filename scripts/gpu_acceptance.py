"""Everything that needs a GPU, in parts that are each meant to take under 8 minutes. It needs no network.

python scripts/gpu_acceptance.py [PART ...] [--wheels FOLDER] [--out FOLDER]
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from timed.work import TABLES

ROOT = Path(__file__).resolve().parents[1]
RECIPES = ("tensorwise", "rowwise", "rowwise_with_gw_hp")
MEDIUM = (
    "--model.dim 1024 --model.n_layers 8 --model.n_heads 8 --model.ffn_dim 3072 --training.seq_len 1024 "
    "--training.local_batch_size 16 --training.steps 300 --optimizer.lr 5e-4 --lr_scheduler.warmup_steps 50 "
    "--compile.enable --validation.samples 128"
)
TOY = "--model.dim 64 --model.n_layers 2 --model.n_heads 4 --training.steps 10 --validation.samples 16"


def final_loss(flags: str) -> float:
    """On held-out text. A run that meets a NaN exits with an error."""
    with tempfile.TemporaryDirectory() as folder:
        common = (
            "--training.mixed_precision_param bfloat16 --validation.enable --validation.freq 1000"
        )
        command = f"-m titanlite train {common} --validation.generate_samples 0 --metrics.log_freq 100 {flags}"
        if subprocess.run(
            [sys.executable, *command.split(), "--job.dump_folder", folder], cwd=ROOT
        ).returncode:
            return math.nan
        return json.loads(Path(folder, "metrics.jsonl").read_text().splitlines()[-1])["val_loss"]


def converges(flags: str) -> bool:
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
    size = ["--toy"] * toy
    peer = ["--wheels", str(wheels.resolve())] if wheels else []
    tests = ["-m", "pytest", "--gpu", "tests/test_gpu.py", "-k"]
    parts = {
        "tests": [*tests, "not nccl"],
        "tests-two-gpus": [*tests, "nccl"],
        "convergence": [__file__, "--converge", *size],
        "memory": ["scripts/check_memory_model.py", "--measure", *(TOY if toy else MEDIUM).split()],
    }
    for name, table in TABLES.items():
        if not name.startswith("cpu"):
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
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])
    }
    if options.toy:
        environment |= {"TITANLITE_TOY": "1", "CUDA_VISIBLE_DEVICES": ""}
    options.out.mkdir(parents=True, exist_ok=True)
    failures = 0
    for name in options.parts or [each for each in known if each != "tests-two-gpus"]:
        start, log = time.monotonic(), options.out / f"{name}.log"
        with log.open(
            "w"
        ) as file:  # written as it goes, so a part that is cut short still leaves its figures
            command = [sys.executable, "-u", *known[name]]
            status = subprocess.run(
                command, cwd=ROOT, env=environment, stdout=file, stderr=file
            ).returncode
        print(*log.read_text().splitlines()[-20:], sep="\n")
        print(
            f"== {name} {'FAILED' if status else 'finished'} in {time.monotonic() - start:.0f} s; see {log}",
            flush=True,
        )
        failures += status != 0
    sys.exit(failures > 0)


if __name__ == "__main__":
    main()
