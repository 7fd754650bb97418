"""Kills a run with SIGKILL at random moments, changing the number of ranks and the kind of save as it goes.

It passes if the run ends with an unbroken run's losses, and no launch went back past a published checkpoint. The seed
fixes the plan; where a kill lands within a step depends on the machine. Ranks are forked, to spare torch's import.
"""

import argparse
import json
import logging
import multiprocessing
import os
import random
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist

import titanlite.shims.preload  # noqa: F401
from titanlite.checkpoint.folder import PARTIAL
from titanlite.checkpoint.store import numbered
from titanlite.config import Config, load_config
from titanlite.log import logger
from titanlite.shims.noise import silence_libraries
from titanlite.trainer import train

JOB = (
    "--model.dim 32 --model.n_layers 2 --model.n_heads 2 --model.ffn_dim 64 --model.vocab_size 260 "
    "--training.seq_len 32 --training.local_batch_size 2 --training.global_batch_size 12 --metrics.log_freq 1 "
    "--metrics.no-enable_tensorboard --checkpoint.enable --checkpoint.interval 2 --checkpoint.keep_latest_k 1"
)
STEPS_PER_KILL = 4
TOLERANCE = 1e-3  # layouts round differently, and training amplifies that


def rank_main(config: Config, rank: int, size: int, store: Path) -> None:
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size))
    if size > 1:
        dist.init_process_group(
            "gloo", store=dist.FileStore(str(store), size), rank=rank, world_size=size
        )
    train(config)


def launch(
    config: Config, size: int, kill_when: Callable[[], bool] = lambda: False, delay: float = 0
) -> bool:
    """Whether it was killed. Any other failure ends the soak."""
    with tempfile.TemporaryDirectory() as folder:
        fork = multiprocessing.get_context("fork")
        ranks = [
            fork.Process(target=rank_main, args=(config, n, size, Path(folder, "store")))
            for n in range(size)
        ]
        for each in ranks:
            each.start()
        while (
            not kill_when()
            and not any(each.exitcode for each in ranks)
            and any(each.is_alive() for each in ranks)
        ):
            time.sleep(0.005)
        time.sleep(delay)
        statuses = [each.exitcode for each in ranks]
        for each in ranks:
            each.kill()
        for each in ranks:
            each.join()
    if any(statuses):
        sys.exit(f"A launch of {size} ranks failed, with statuses {statuses}.")
    return None in statuses


def losses(folder: Path) -> list[tuple[int, float]]:
    lines = file.read_text().split("\n")[:-1] if (file := folder / "metrics.jsonl").exists() else []
    return [(record["step"], record["loss"]) for record in map(json.loads, lines)]


def soak(root: Path, kills: int, seed: int, max_ranks: int) -> None:
    chance, steps, broken = random.Random(seed), STEPS_PER_KILL * kills + 30, root / "broken"
    config = load_config([*JOB.split(), f"--training.steps={steps}", f"--job.dump_folder={broken}"])
    launch(
        config.replace({"job.dump_folder": str(root / "unbroken"), "checkpoint.enable": False}), 1
    )
    landed: Counter[str] = Counter()
    newest = 0
    for kill in range(1, kills + 1):
        size, mode = chance.randint(1, max_ranks), chance.choice(["disabled", "async"])
        # A kill comes a random time after the launch, or after one of the next steps is logged.
        early, logged, delay = chance.random() < 0.2, len(losses(broken)), chance.random()
        target = 0 if early else logged + chance.randint(1, STEPS_PER_KILL - 1)
        job = config.replace({"checkpoint.async_mode": mode})
        if not launch(
            job,
            size,
            lambda n=target: len(losses(broken)) >= n,  # type: ignore
            delay * (0.4 if early else 0.04),
        ):  # type: ignore[misc]
            sys.exit(f"The run was complete before kill {kill}.")
        before, newest = (
            newest,
            max((step for step, _ in numbered(broken / "checkpoint")), default=0),
        )
        if newest < before or len(losses(broken)) < newest:
            sys.exit(
                f"Kill {kill} lost work: the newest checkpoint was of step {before}, and is of step {newest}."
            )
        where = (
            "in start-up"
            if early
            else "in a save"
            if any(broken.glob(f"checkpoint/{PARTIAL}*"))
            else "in a step"
        )
        landed[where] += 1
        print(
            f"kill {kill}: {size} ranks, async_mode {mode}, {where}; newest checkpoint: step {newest}",
            flush=True,
        )
    launch(config, 1)
    got, wanted = losses(broken), losses(root / "unbroken")
    if [step for step, _ in got] != list(range(1, steps + 1)):
        sys.exit("metrics.jsonl does not have each step once.")
    worst = max(abs(ours - theirs) for (_, ours), (_, theirs) in zip(got, wanted, strict=True))
    print(
        f"{kills} kills ({', '.join(f'{n} {where}' for where, n in landed.items())}) in {steps} steps."
    )
    print(
        f"The loss fell from {wanted[0][1]:.3f} to {wanted[-1][1]:.3f}, and differs by at most {worst:.1e}."
    )
    if not worst <= TOLERANCE:
        sys.exit(f"That is more than {TOLERANCE}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--max-ranks", type=int, choices=range(1, 5), default=3)
    options = parser.parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    torch.set_num_threads(1)
    silence_libraries()
    logger.setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as scratch:
        soak(Path(scratch), options.kills, options.seed, options.max_ranks)
