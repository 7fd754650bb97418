"""The smallest runs that still log, validate and save."""

import json
from pathlib import Path

from harness import TINY, token_file, words

from titanlite import Callback
from titanlite.config import load_config

SMALL = (
    "--model.dim 16 --model.n_heads 2 --model.n_kv_heads 2 --model.head_dim 8 --model.ffn_dim 32 "
    "--training.seq_len 8 --training.global_batch_size 4 --training.steps 6 --checkpoint.enable "
    "--checkpoint.interval 2 --lr_scheduler.total_steps 8 --data.prefetch 0"
)
VALIDATED = (
    "--validation.enable --validation.fraction 0.1 --validation.samples 2 --validation.freq 2"
)
LOSS_TAG = "loss_metrics/global_avg_loss"


def small_flags(folder, *more):
    """All runs under one parent read the same tokens."""
    data = Path(folder).parent / "tokens.npy"
    data = data if data.exists() else token_file(data.parent)
    return words(TINY, SMALL, "--training.dataset", data, "--job.dump_folder", Path(folder), *more)


def small(folder, *more):
    return load_config(small_flags(folder, *more))


def rows(folder, name="metrics.jsonl"):
    return [json.loads(line) for line in Path(folder, name).read_text().splitlines()]


def column(rows, key="loss"):
    return [(row["step"], row[key]) for row in rows if key in row]


def checkpoints(folder):
    return sorted(int(each.name[5:]) for each in Path(folder).glob("checkpoint/step-*"))


class At(Callback):
    """Calls `action(run)` after that step."""

    def __init__(self, step, action):
        self.step, self.action = step, action

    def after_step(self, run, result):
        if run.step == self.step:
            self.action(run)


def crash(run):
    """Ends the launch as a second Ctrl-C does, without a save."""
    raise KeyboardInterrupt
