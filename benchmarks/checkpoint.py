"""This benchmark measures how long a save holds up training, in each `checkpoint.async_mode`.

It takes config flags, and runs alone or under torchrun. The stall is the time that the loop spends
in a save. A writing thread also takes CPU time from the steps that it overlaps, so the whole cost
is measured too: the length of an interval with a save, less that of an interval without one.
"""

import contextlib
import logging
import statistics
import sys
import tempfile
import time

from titanlite.config import Config, load_config
from titanlite.log import logger, rank_logs
from titanlite.parallel.world import disconnect
from titanlite.shims.noise import silence_libraries
from titanlite.trainer import Trainer

JOB = "--model.dim 512 --model.ffn_dim 1536 --training.local_batch_size 1 --training.seq_len 64"
ROUNDS, STEPS = 7, 3


def interval(trainer: Trainer, *, saving: bool) -> tuple[float, float]:
    """Return the seconds that a save takes, and those of the save and the steps after it."""
    assert trainer.saver is not None
    trainer.train_step().loss.item()
    start = time.perf_counter()
    if saving:
        trainer.save()
    stall = time.perf_counter() - start
    for _ in range(STEPS):
        trainer.train_step().loss.item()
    trainer.saver.wait()
    return stall, time.perf_counter() - start


def measure(config: Config) -> tuple[float, float, int]:
    with contextlib.closing(Trainer(config)) as trainer:
        rounds = [
            (interval(trainer, saving=True), interval(trainer, saving=False)) for _ in range(ROUNDS)
        ]
    stall = statistics.median(saving[0] for saving, _ in rounds)
    return (
        stall,
        statistics.median(saving[1] - bare[1] for saving, bare in rounds),
        trainer.engine.shape.parameters,
    )


def compare_modes(flags: list[str], scratch: str) -> None:
    """Print a line for each mode. Several ranks need a --job.dump_folder that they share."""
    config = load_config([*JOB.split(), f"--job.dump_folder={scratch}", *flags])
    results = {}
    for mode in ("disabled", "async", "async_with_pinned_mem"):
        keys = {
            "enable": True,
            "async_mode": mode,
            "keep_latest_k": 1,
            "folder": f"benchmark-{mode}",
        }
        results[mode] = stall, cost, parameters = measure(
            config.replace({f"checkpoint.{k}": keys[k] for k in keys})
        )
        if rank_logs():
            print(
                f"{parameters:,} parameters, async_mode {mode}: stall {stall * 1e3:.0f} ms "
                f"({stall / results['disabled'][0]:.2f} of a synchronous one), "
                f"whole cost {cost * 1e3:.0f} ms"
            )
    disconnect()


def main() -> None:
    silence_libraries()
    logger.setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as folder:
        compare_modes(sys.argv[1:], folder)
