"""This experiment finds how many tokens AdamW and Muon each need to reach one validation loss.

It trains on the sample corpus. Every length is a run of its own with a whole schedule, and the
learning rate is tuned for each length.
"""

import json
import tempfile
from pathlib import Path

import numpy as np

from titanlite.config import load_config
from titanlite.shims.noise import silence_libraries
from titanlite.trainer import train

JOB = (
    "--model.dim 128 --model.n_layers 4 --model.n_heads 4 --model.ffn_dim 384 "
    "--model.vocab_size 320 --validation.enable --validation.freq 10000 --validation.samples 256 "
    "--validation.generate_samples 0 --metrics.no-enable_tensorboard"
)
STEP_TOKENS = 8 * 128
LENGTHS = (100, 200, 400)


def validation_loss(optimizer: str, steps: int, lr: float) -> float:
    with tempfile.TemporaryDirectory() as folder:
        flags = f"--optimizer.name {optimizer} --optimizer.lr {lr} --training.steps {steps} {JOB}"
        train(
            load_config(
                [
                    *flags.split(),
                    f"--lr_scheduler.warmup_steps={steps // 10}",
                    "--job.dump_folder",
                    folder,
                ]
            )
        )
        return json.loads(Path(folder, "metrics.jsonl").read_text().splitlines()[-1])["val_loss"]


def tune(optimizer: str, steps: int, lr: float) -> tuple[float, float]:
    """Double or halve the rate until both neighbours are worse."""
    losses: dict[float, float] = {}
    while untried := [each for each in (lr / 2, lr, lr * 2) if each not in losses]:
        losses |= {each: validation_loss(optimizer, steps, each) for each in untried}
        lr = min(losses, key=losses.__getitem__)
    return lr, losses[lr]


def main() -> None:
    silence_libraries()
    print("| optimizer | tokens | best rate | validation loss |\n|---|--:|--:|--:|")
    curves: dict[str, list[float]] = {"AdamW": [], "Muon": []}
    for optimizer, losses in curves.items():
        lr = 4e-3
        for steps in LENGTHS:
            lr, loss = tune(optimizer, steps, lr)
            losses.append(loss)
            print(f"| {optimizer} | {steps * STEP_TOKENS:,} | {lr:g} | {loss:.3f} |", flush=True)
    target = max(losses[-1] for losses in curves.values())
    for optimizer, losses in curves.items():
        steps_needed = np.exp(np.interp(target, losses[::-1], np.log(LENGTHS[::-1])))
        print(f"{optimizer} reaches {target:.3f} after {steps_needed * STEP_TOKENS:,.0f} tokens.")
