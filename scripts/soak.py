"""Stops a run again and again, and checks that it leaves what an unbroken run leaves.

Each launch gets a random layout and kind of save. A random signal or a kill then strikes one rank
or all of them: in start-up, in a step, in a validation, in a save or in the final exports. When
the run is complete, its whole dump folder is compared with the unbroken run's, and the next begins.

The seed fixes the plan; where a stop lands depends on the machine. The ranks are forked from this
process, which spares each of them torch's import.
"""

import argparse
import contextlib
import gc
import logging
import multiprocessing
import os
import random
import re
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed._tools  # FSDP imports it lazily, which would cost each rank 0.2 s
from dump_folder import contents, differences

import titanlite.shims.preload
from titanlite import cli
from titanlite.config import load_config
from titanlite.log import logger
from titanlite.run.stopping import SIGNALS
from titanlite.shims.noise import silence_libraries

STEPS, BATCH = 48, 12
JOB = (
    "--model.dim 32 --model.n_layers 2 --model.n_heads 2 --model.ffn_dim 64 --model.vocab_size 260 "
    f"--training.seq_len 16 --training.global_batch_size {BATCH} --training.steps {STEPS} "
    "--metrics.log_freq 2 --validation.enable --validation.freq 3 --validation.samples 6 "
    "--validation.fraction 0.1 --validation.generate_samples 0 "
    "--checkpoint.enable --checkpoint.interval 4 "
    "--checkpoint.keep_latest_k 1 --checkpoint.last_save_model_only --checkpoint.last_save_in_hf"
)
# The ranks, how many of them share out the batch, and the axes of degree 2 that take the others.
LAYOUTS = [
    (1, 1, ""),
    (1, 1, ""),
    (1, 1, ""),
    (2, 2, ""),
    (2, 2, "data_parallel_replicate"),
    (2, 1, "tensor_parallel"),
    (2, 1, "context_parallel"),
    (2, 1, "pipeline_parallel"),
    (3, 3, ""),
    (4, 2, "tensor_parallel"),
]
TOLERANCE = 1e-4  # layouts round differently
PATIENCE_SECONDS = 300
PARTIAL = "checkpoint/.titanlite-partial-*"


@dataclass
class Stop:
    moment: str
    number: signal.Signals
    victims: list[int]
    delay: float  # seconds after the moment


class Launch:
    """Runs `titanlite train` on some ranks, and treats them as torchrun would."""

    def __init__(self, flags: list[str], size: int, scratch: Path) -> None:
        self._log, store = scratch / "log", scratch / "store"
        self._log.write_text("")
        store.unlink(missing_ok=True)
        fork = multiprocessing.get_context("fork")
        self.ranks = [
            fork.Process(target=self._rank, args=(flags, rank, size, store)) for rank in range(size)
        ]
        for each in self.ranks:
            each.start()

    @property
    def text(self) -> str:
        return self._log.read_text()

    def wait_for(self, condition: Callable[[], object]) -> bool:
        """Wait until the condition holds, and return False if the ranks end first."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while any(each.is_alive() for each in self.ranks):
            if condition():
                return True
            if time.monotonic() > deadline:
                self.send(signal.SIGKILL)
                sys.exit(f"A launch hung:\n{self.text}")
            time.sleep(0.008)
        return False

    def send(self, number: int, ranks: list[int] | None = None) -> None:
        for rank, each in enumerate(self.ranks):
            if each.is_alive() and each.pid and (ranks is None or rank in ranks):
                os.kill(each.pid, number)

    def statuses(self) -> list[int | None]:
        if self.wait_for(lambda: any(each.exitcode for each in self.ranks)):
            self.send(signal.SIGTERM)
            self.wait_for(lambda: False)
        return [each.exitcode for each in self.ranks]

    def _rank(self, flags: list[str], rank: int, size: int, store: Path) -> None:
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(size))
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        with self._log.open("a") as log:
            for stream in (sys.stdout, sys.stderr):
                os.dup2(log.fileno(), stream.fileno())
        if size > 1:
            with contextlib.suppress(RuntimeError):  # another rank has been stopped already
                meeting = dist.FileStore(str(store), size)
                dist.init_process_group("gloo", store=meeting, rank=rank, world_size=size)
            if not dist.is_initialized():
                os._exit(1)
        try:
            cli.main(["train", *flags])
        except SystemExit as ended:
            os._exit(int(ended.code or 0))


class Soak:
    def __init__(self, scratch: Path, seed: int, max_ranks: int) -> None:
        self.scratch, self.folder, self.chance = scratch, scratch / "run", random.Random(seed)
        text = scratch / "text.jsonl"
        text.write_text("".join(f'{{"text": "{n} squared is {n * n}."}}\n' for n in range(2000)))
        self.flags = [
            *JOB.split(),
            f"--job.dump_folder={self.folder}",
            f"--training.dataset={text}",
            f"--data.cache_folder={scratch / 'cache'}",
        ]
        self.layouts = [each for each in LAYOUTS if each[0] <= max_ranks]
        self.landed: Counter[str] = Counter()
        self.sent: Counter[str] = Counter()
        self.runs, self.worst = 0, 0.0
        self.older_remains: set[Path] = set()
        # Running it here also imports, for the forked ranks, whatever a run needs.
        titanlite.train(load_config([*self.flags, f"--training.local_batch_size={BATCH}"]))
        self.unbroken = contents(self.folder)
        gc.collect()
        gc.freeze()  # or each rank's first collection would copy all of this process's memory

    def broken_run(self, stops: int) -> None:
        """Take a run to its end, stopping each launch until the total reaches `stops`."""
        shutil.rmtree(self.folder)
        while not self._launch(stopped=self.landed.total() < stops):
            pass
        found = dict(differences(contents(self.folder), self.unbroken))
        if wrong := [f"{where}: {gap:.1e}" for where, gap in found.items() if not gap <= TOLERANCE]:
            sys.exit("\n  ".join(["The dump folder differs from the unbroken run's:", *wrong]))
        self.runs, self.worst = self.runs + 1, max([self.worst, *found.values()])
        print(f"Run {self.runs} matches. The greatest difference is now {self.worst:.1e}.")

    def _launch(self, *, stopped: bool) -> bool:
        """Launch the run once, and tell whether it is now complete."""
        size, data, axis = self.chance.choice(self.layouts)
        flags = [
            *self.flags,
            *([f"--parallelism.{axis}_degree=2"] if axis else []),
            f"--parallelism.pipeline_parallel_microbatch_size={BATCH // 4}",
            f"--training.local_batch_size={BATCH // data // self.chance.choice([1, 2])}",
            f"--checkpoint.async_mode={self.chance.choice(['disabled', 'async'])}",
        ]
        before, stop = self._newest(), self._plan_stop(size)
        self.older_remains = set(self.folder.glob(PARTIAL))
        launch = Launch(flags, size, self.scratch)
        if stopped and (stopped := launch.wait_for(self._trigger(stop.moment, launch))):
            time.sleep(stop.delay)
            training = "step:" in launch.text
            launch.send(stop.number, stop.victims)
        statuses, text = launch.statuses(), launch.text
        complete = not any(statuses) and "Stopped after step" not in text

        def require(holds: object, fault: str) -> None:
            if not holds:
                sys.exit(f"{fault} ({stop}, {flags[len(self.flags) :]}, {statuses}):\n{text}")

        require("Traceback" not in text, "A launch printed a traceback")
        require(stopped or complete, "A launch failed by itself")
        require(self._newest() >= before, "A launch lost a checkpoint")
        if complete:
            return True
        if stop.number != signal.SIGKILL:
            if must_save := training and self._newest() < STEPS:
                saved = f"Stopped after step {self._newest()}," in text
                require(saved and not any(statuses), "A signal did not save and leave cleanly")
            # Outside training the ranks leave one by one, and the next launch tidies up after them.
            if must_save or (size == 1 and stop.moment == "in an export"):
                require(not self._remains(), "A signal left remains")
        self.landed[stop.moment] += 1
        self.sent["kills" if stop.number == signal.SIGKILL else "signals"] += 1
        print(
            f"stop {self.landed.total()}: {stop.number.name} to {len(stop.victims)} of {size} "
            f"ranks {axis and f'({axis}) '}{stop.moment}; newest checkpoint: {self._newest()}",
            flush=True,
        )
        return False

    def _plan_stop(self, size: int) -> Stop:
        chance = self.chance
        moments = ["in start-up", "after a step", "after a validation", "in a save"]
        if self._newest() >= STEPS - 4 and chance.random() < 0.7:
            moments = ["in an export"]
        moment = chance.choice(moments)
        return Stop(
            moment,
            chance.choice([signal.SIGKILL, chance.choice(SIGNALS)]),
            chance.choice([list(range(size)), [chance.randrange(size)]]),
            chance.random() * {"in start-up": 0.3, "after a step": 0.05}.get(moment, 0.01),
        )

    def _trigger(self, moment: str, launch: Launch) -> Callable[[], object]:
        lines, export = self.chance.randint(1, 3), self.chance.choice(["weights", "hf"])
        return {
            "in start-up": lambda: True,
            "after a step": lambda: len(re.findall(r"\d step:", launch.text)) >= lines,
            "after a validation": lambda: "validate step:" in launch.text,
            "in a save": lambda: "step:" in launch.text and self._remains(),
            "in an export": lambda: any(export in each.name for each in self._remains()),
        }[moment]

    def _remains(self) -> list[Path]:
        """List what the launch in progress has half written."""
        return [each for each in self.folder.glob(PARTIAL) if each not in self.older_remains]

    def _newest(self) -> int:
        steps = [int(path.name.split("-")[1]) for path in self.folder.glob("checkpoint/step-*")]
        return max(steps, default=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stops", "--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--max-ranks", type=int, choices=range(1, 5), default=4)
    options = parser.parse_args()
    os.environ.update(CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    silence_libraries()
    logger.setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as scratch:
        soak = Soak(Path(scratch), options.seed, options.max_ranks)
        while soak.landed.total() < options.stops:
            soak.broken_run(options.stops)

    def listed(counts: Counter[str]) -> str:
        return ", ".join(f"{count} {what}" for what, count in counts.most_common())

    print(f"{soak.landed.total()} stops in {soak.runs} runs: {listed(soak.sent + soak.landed)}.")
    print(f"Every dump folder matched. No number differed by more than {soak.worst:.1e}.")


if __name__ == "__main__":
    main()
