"""The smallest runs that a study can be made of. A step has 32 tokens."""

import re
from pathlib import Path

from harness import TINY, token_file, words

import titanlite
from titanlite.config import load_config

JOB = (
    "--model.dim 16 --model.n_heads 2 --model.n_kv_heads 2 --model.head_dim 8 --model.ffn_dim 32 "
    "--training.seq_len 8 --training.global_batch_size 4 --training.steps 6 --checkpoint.enable "
    "--checkpoint.interval 2 --lr_scheduler.decay_steps 0 --data.prefetch 0 --validation.enable "
    "--validation.fraction 0.1 --validation.samples 2 --validation.freq 3"
)


def flags(folder, *more):
    """All runs under one parent read the same tokens."""
    data = Path(folder).parent / "tokens.npy"
    data = data if data.exists() else token_file(data.parent)
    job, more = f"{TINY} {JOB}", words(*more)
    if "--training.tokens" in more:  # a length can be given in only one way
        job = re.sub(r"--training.steps \d+", "", job)
    return words(job, "--training.dataset", data, "--job.dump_folder", Path(folder)) + more


def train(folder, *more, callbacks=()):
    titanlite.train(load_config(flags(folder, *more)), callbacks)
    return folder


def branch(folder, parent, *more):
    whole = "--checkpoint.no-initial_load_model_only --checkpoint.initial_load_path"
    return train(folder, whole, parent, *more)
