"""This module runs titanlite's own trainer on random tokens."""

import contextlib
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.tables import Work
from benchmarks.worker.gauges import Gauge
from titanlite.config import load_config
from titanlite.optim import StepResult
from titanlite.trainer import Trainer


def flags_of(work: Work) -> list[str]:
    """Return titanlite's flags for the work, except for its files and folders."""
    model = work.model
    values = {
        "model.dim": model.dim,
        "model.n_layers": model.layers,
        "model.n_heads": model.heads,
        "model.n_kv_heads": model.kv_heads,
        "model.head_dim": model.head_dim or model.dim // model.heads,
        "model.ffn_dim": model.ffn,
        "model.vocab_size": model.vocab,
        "model.tie_embeddings": model.tied,
        "validation.generate_samples": 0,
        "metrics.enable_tensorboard": False,  # as in torchtitan
    }
    if model.experts:
        values |= {
            "model.n_experts": model.experts,
            "model.experts_per_token": model.per_token,
            "model.expert_dim": model.ffn // model.per_token,
        }
    flags = [f"--{key}={value}" for key, value in values.items()]
    return [*work.flags, *flags, *work.own_flags.split()]


def train(work: Work, gauge: Gauge) -> int:
    """Run every step under the gauge, and return the model's number of parameters."""

    class Gauged(Trainer):
        def train_step(self) -> StepResult:
            with gauge.step():
                return super().train_step()

    with tempfile.TemporaryDirectory() as folder:
        tokens = Path(folder, "tokens.npy")
        ids = np.random.default_rng(0).integers(work.model.vocab, size=2**20, dtype=np.uint32)
        np.save(tokens, ids)
        places = [f"--{key}={folder}" for key in ("job.dump_folder", "data.cache_folder")]
        config = load_config([*places, f"--training.dataset={tokens}", *flags_of(work)])
        with contextlib.closing(Gauged(config)) as trainer:
            trainer.run()
    return sum(each.numel() for each in trainer.engine.weights().values())
