"""Tiny runs that save, and ways to break them."""

import contextlib
import json
from pathlib import Path

from harness import TINY, metrics, token_file, words

from titanlite.config import load_config
from titanlite.trainer import Trainer

SAVING = (
    "--checkpoint.enable --checkpoint.interval 2 --training.steps 6 --lr_scheduler.total_steps 6 "
    "--training.global_batch_size 4 --activation_checkpoint.mode none --optimizer.lr 2e-3 "
    "--lr_scheduler.decay_ratio 1"
)


def flags(folder, *more):
    """All runs under one parent read the same tokens."""
    data = Path(folder).parent / "tokens.npy"
    data = data if data.exists() else token_file(data.parent)
    return words(TINY, SAVING, "--training.dataset", data, "--job.dump_folder", Path(folder), *more)


def run(folder, *more, before_step=None):
    """`before_step(trainer, step)` injects a fault."""
    with contextlib.closing(Trainer(load_config(flags(folder, *more)))) as trainer:
        step = trainer.train_step
        if before_step:
            trainer.train_step = lambda: (before_step(trainer, trainer.step + 1), step())[1]
        trainer.run()
    return trainer


def losses(folder):
    """Of steps 1, 2, …, each of which must stand once."""
    lines = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    steps = [each["step"] for each in lines if "loss" in each]
    assert steps == list(range(1, len(steps) + 1))
    return list(metrics(folder).values())


def listing(folder):
    return sorted(
        each.name for each in Path(folder, "checkpoint").iterdir() if each.name != ".titanlite-lock"
    )


def flip(path, share=0.5):
    content = bytearray(path.read_bytes())
    content[int(share * len(content))] ^= 1
    path.write_bytes(content)


def poison(*steps, rank=0, factor=float("nan")):
    """Multiplies one gradient, on one rank, and leaves the loss alone."""

    def before_step(trainer, step):
        runner = trainer.engine.runner

        def train(rows):
            del runner.train
            share = runner.train(rows)
            gradient = next(trainer.engine.parts[0].parameters()).grad
            getattr(gradient, "_local_tensor", gradient).mul_(factor)
            return share

        if step in steps and trainer.world.rank == rank:
            runner.train = train

    return before_step
