"""This benchmark measures the memory that `titanlite average` takes, for models of two depths.

Each average runs in a fresh process, so that its peak is its own.
"""

import multiprocessing
import tempfile

from benchmarks.export import MIB, peak

# SGD has no state to save. The embedding, which is the largest tensor, takes 62.5 MiB.
JOB = (
    "--model.dim 512 --model.ffn_dim 1536 --model.vocab_size 32000 --training.seq_len 8 "
    "--training.local_batch_size 1 --optimizer.name torch.optim:SGD --lr_scheduler.warmup_steps 0 "
    "--checkpoint.enable --checkpoint.interval 1 --validation.generate_samples 0 "
    "--metrics.no-enable_tensorboard"
)
CASES = ((4, 2), (4, 8), (32, 2))  # layers and checkpoints


def make_checkpoints(folder: str) -> None:
    from titanlite.config import load_config
    from titanlite.trainer import train

    for layers, count in dict(CASES).items():
        flags = [f"--model.n_layers={layers}", f"--training.steps={count}"]
        flags += [f"--job.dump_folder={folder}/{layers}", f"--data.cache_folder={folder}/cache"]
        train(load_config([*JOB.split(), *flags]))


def measure(folder: str, layers: int, count: int) -> tuple[float, float]:
    """Return the size of the model, and how much the average adds to the peak, in MiB."""
    from titanlite.checkpoint.format import open_checkpoint
    from titanlite.checkpoint.location import locate
    from titanlite.checkpoint.store import numbered
    from titanlite.study.average import average

    before = peak()
    paths = numbered(f"{folder}/{layers}/checkpoint")[:count]
    sources = [open_checkpoint(path) for _, path in paths]
    average(sources, locate(f"{folder}/mean-{layers}-{count}"))
    return 4 * sources[0].shape.parameters / MIB, (peak() - before) / MIB


def main() -> None:
    with (
        tempfile.TemporaryDirectory() as folder,
        multiprocessing.get_context("spawn").Pool(1, None, (), 1) as pool,
    ):
        pool.apply(make_checkpoints, [folder])
        for layers, count in CASES:
            model, grown = pool.apply(measure, [folder, layers, count])
            print(f"{count} checkpoints of {model:.0f} MiB: the peak grew by {grown:.0f} MiB")
