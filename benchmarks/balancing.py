"""This experiment trains a small mixture of experts with and without its balancing loss.

It trains on the sample corpus, and shows how uneven the experts' loads become. Arguments are config
flags, which are added to every run.
"""

import sys
import tempfile
from statistics import mean

import titanlite
from benchmarks.markdown import print_header, print_row
from titanlite.config import load_config
from titanlite.log import logger
from titanlite.metrics.sinks import Row

JOB = (
    "--model.dim 96 --model.n_layers 4 --model.n_heads 4 --model.vocab_size 320 "
    "--model.n_experts 32 --model.experts_per_token 2 --model.expert_dim 64 "
    "--training.seq_len 128 --training.local_batch_size 16 --training.steps 300 "
    "--optimizer.lr 4e-3 --lr_scheduler.warmup_steps 30 --activation_checkpoint.mode none "
    "--validation.enable --validation.freq 10000 --validation.samples 256 "
    "--validation.generate_samples 0 --metrics.log_freq 5 --metrics.no-enable_tensorboard"
)
WEIGHTS = (0, 0.001, 0.01)
LAST_ROWS = 10  # one batch's load is noisy, so the figures are means over these


def train(weight: float, flags: list[str]) -> list[Row]:
    with tempfile.TemporaryDirectory() as folder:
        own = [f"--model.balance_loss={weight}", f"--job.dump_folder={folder}"]
        return titanlite.train(load_config([*JOB.split(), *flags, *own]))


def main() -> None:
    logger.disabled = True
    print_header("`balance_loss`", "`expert_load`", "`idle_experts`", "`val_loss`")
    for weight in WEIGHTS:
        rows = train(weight, sys.argv[1:])
        last = [row for row in rows if "expert_load" in row][-LAST_ROWS:]
        loads = (f"{mean(row[key] for row in last):.1f}" for key in ("expert_load", "idle_experts"))
        print_row(f"{weight:g}", *loads, f"{rows[-1]['val_loss']:.3f}")
