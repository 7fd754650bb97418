"""One timed run of titanlite's own trainer, on random tokens."""

import contextlib
import tempfile
from pathlib import Path

import numpy as np

from timed.clock import Clock
from titanlite.config import load_config
from titanlite.optim import StepResult
from titanlite.trainer import Trainer


def main() -> None:
    clock = Clock()
    work = clock.work

    class Timed(Trainer):
        def train_step(self) -> StepResult:
            with clock.step():
                return super().train_step()

    with tempfile.TemporaryDirectory() as folder:
        tokens = Path(folder, "tokens.npy")
        np.save(tokens, np.random.default_rng(0).integers(work.vocab, size=2**20, dtype=np.uint32))
        values = {
            "job.dump_folder": folder,
            "data.cache_folder": folder,
            "training.dataset": tokens,
            "model.dim": work.dim,
            "model.n_layers": work.layers,
            "model.n_heads": work.heads,
            "model.n_kv_heads": work.kv_heads,
            "model.head_dim": work.dim // work.heads,
            "model.ffn_dim": work.ffn,
            "model.vocab_size": work.vocab,
            "model.tie_embeddings": work.tied,
            "validation.generate_samples": 0,
            "metrics.enable_tensorboard": False,  # as in torchtitan
        }
        flags = [
            *work.flags,
            *(f"--{key}={value}" for key, value in values.items()),
            *work.own_flags.split(),
        ]
        with contextlib.closing(Timed(load_config(flags))) as trainer:
            trainer.run()
    clock.finish(sum(each.numel() for each in trainer.engine.weights().values()))


if __name__ == "__main__":
    main()
