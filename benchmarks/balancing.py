"""This experiment trains a small mixture of experts with and without its balancing loss.

It trains on the documentation of Python and Linux, and shows how uneven the experts' loads become.
"""

import argparse
import tempfile
from pathlib import Path
from statistics import mean

import titanlite
from benchmarks import documentation_text
from benchmarks.markdown import print_header, print_row
from titanlite.config import Config, load_config
from titanlite.log import logger

VOCAB_SIZE = 1024
JOB = (
    f"--model.dim 64 --model.n_layers 4 --model.n_heads 2 --model.vocab_size {VOCAB_SIZE} "
    "--model.n_experts 32 --model.experts_per_token 2 --model.expert_dim 48 "
    "--training.seq_len 128 --training.local_batch_size 8 --training.steps 400 "
    "--optimizer.lr 4e-3 --lr_scheduler.warmup_steps 40 --activation_checkpoint.mode none "
    '--optimizer.groups=[{match="embedding.*",lr_scale=10}] '
    "--validation.enable --validation.split validation --validation.freq 10000 "
    "--validation.samples 512 --validation.generate_samples 0 "
    "--metrics.log_freq 5 --metrics.no-enable_tensorboard"
)
WEIGHTS = (0, 0.001, 0.01)
LAST_ROWS = 10  # one batch's load is noisy, so the figures are means over these
FORMATS = {"expert_load": ".1f", "idle_experts": ".1f", "val_loss": ".3f"}


def outcome(job: Config, weight: float) -> dict[str, float]:
    """Train one run, and return its metrics at the end."""
    with tempfile.TemporaryDirectory() as folder:
        own = {"model.balance_loss": weight, "job.dump_folder": folder}
        rows = titanlite.train(job.replace(own))
    return {key: mean([row[key] for row in rows if key in row][-LAST_ROWS:]) for key in FORMATS}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to every run.")
    add = parser.add_argument
    add("--docs", type=Path, default="/usr/share/doc", help="where Debian's packages put the text")
    add("--folder", type=Path, default="outputs/balancing", help="where the prepared text is kept")
    options, flags = parser.parse_known_args()
    documentation_text.prepare(options.docs, options.folder, VOCAB_SIZE)
    text = [
        f"--training.dataset={options.folder / 'text'}",
        f"--model.tokenizer_path={options.folder / 'vocabulary.model'}",
    ]
    job = load_config([*JOB.split(), *text, *flags])

    logger.disabled = True
    print_header("`balance_loss`", *(f"`{key}`" for key in FORMATS))
    for weight in WEIGHTS:
        found = outcome(job, weight)
        print_row(f"{weight:g}", *(f"{found[key]:{form}}" for key, form in FORMATS.items()))
