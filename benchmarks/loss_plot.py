"""This experiment runs the default job in four ways, and draws the README's docs/loss.png."""

import json
import os
import subprocess
import tempfile
from pathlib import Path

from matplotlib.figure import Figure

ROOT = Path(__file__).resolve().parents[1]
RUNS = {
    "one process": (1, ""),
    "FSDP2, 2 ranks": (2, ""),
    "tensor parallel, 2 ranks": (2, "--parallelism.tensor_parallel_degree 2"),
    "float8 rowwise, compiled": (1, "--compile.enable --float8.recipe_name rowwise"),
}


def losses(ranks: int, flags: str) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        common = [
            "--training.global_batch_size=8",
            "--metrics.log_freq=1",
            f"--job.dump_folder={folder}",
        ]
        command = [str(ROOT / "run_train.sh"), *common, *flags.split()]
        subprocess.run(command, env=os.environ | {"NGPU": str(ranks)}, check=True)
        records = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
        return [each["loss"] for each in records if "loss" in each]


def main() -> None:
    curves = {name: losses(*run) for name, run in RUNS.items()}
    figure, reference = Figure(figsize=(9, 3.2), layout="constrained"), curves["one process"]
    left, right = figure.subplots(1, 2)
    steps = range(1, len(reference) + 1)
    for index, (name, curve) in enumerate(curves.items()):
        left.plot(steps, curve, label=name, color=f"C{index}", linewidth=4 - index)
        gaps = [abs(ours - theirs) for ours, theirs in zip(curve, reference, strict=True)]
        if index:
            right.semilogy(steps, [gap or None for gap in gaps], ".", color=f"C{index}")
            print(f"{name}: at most {max(gaps):.1e} from one process")
    left.set(xlabel="step", ylabel="training loss", title="The default job")
    right.set(xlabel="step", title="Distance from one process")
    left.legend(frameon=False)
    figure.savefig(ROOT / "docs" / "loss.png", dpi=100)
