"""This benchmark measures the memory that an export takes, for several shard sizes.

Each export runs in a fresh process, so that its peak is its own.
"""

import multiprocessing
import resource
import sys
import tempfile
from pathlib import Path

MIB = 1 << 20
JOB = (
    "--model.dim 1024 --model.n_layers 8 --model.ffn_dim 2816 --training.seq_len 16 "
    "--training.local_batch_size 1 --training.steps 1 --checkpoint.enable "
    "--validation.no-enable --metrics.no-enable_tensorboard"
)


def make_checkpoint(folder: str) -> None:
    from titanlite.config import load_config
    from titanlite.trainer import train

    train(
        load_config(
            [*JOB.split(), "--job.dump_folder", folder, "--data.cache_folder", f"{folder}/cache"]
        )
    )


def peak() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )


def measure(folder: str, shard_mib: int) -> str:
    from titanlite.checkpoint.store import find_checkpoint
    from titanlite.huggingface import export
    from titanlite.models import create_model

    saved, export.SHARD_BYTES = find_checkpoint(folder), shard_mib * MIB
    assert saved is not None
    create_model(saved.config.model, saved.shape)  # torch imports more on first use
    before = peak()
    export.export(saved, Path(folder, f"hf-{shard_mib}"), "float32")
    grown, model = (peak() - before) / MIB, 4 * saved.shape.parameters / MIB
    return f"model {model:.0f} MiB, shards of {shard_mib} MiB: the peak grew by {grown:.0f} MiB"


def main() -> None:
    with (
        tempfile.TemporaryDirectory() as folder,
        multiprocessing.get_context("spawn").Pool(1, None, (), 1) as pool,
    ):
        pool.apply(make_checkpoint, [folder])
        for shard_mib in (64, 128, 512):
            print(pool.apply(measure, [folder, shard_mib]))
