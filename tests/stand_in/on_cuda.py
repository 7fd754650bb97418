"""This module trains a tiny job on the stand-in, and reports what its steps did."""

import contextlib
from dataclasses import dataclass

import torch
from flags import case
from harness import token_file

from benchmarks.stand_in.counters import Counts, counting
from benchmarks.stand_in.ranks import first_of
from benchmarks.worker.gauges import Modeller
from titanlite.shims.distributed import forget_meshes
from titanlite.trainer import Trainer

LAYERS = 2
# Every width is a multiple of 16 even when it is split, as float8 needs.
SIZE = (
    "--model.dim 128 --model.n_heads 4 --model.n_kv_heads 2 --model.head_dim 64 --model.ffn_dim 256 "
    "--model.vocab_size 512 --training.seq_len 256 --training.steps 5 --metrics.log_freq 100"
)


@dataclass
class Run:
    counts: Counts  # of one whole turn of the training loop, from one step's start to the next's
    kernels: list[dict]  # of one step

    def number_of(self, kind):
        return sum(each["kind"] == kind for each in self.kernels)

    def names(self, kind):
        return [each["name"] for each in self.kernels if each["kind"] == kind]


def config_for(folder, names, *flags):
    folder.mkdir(exist_ok=True)
    places = ["--job.dump_folder", folder / "run", "--training.dataset", token_file(folder)]
    return case(names, SIZE, *places, *flags)


def train(folder, names, *flags, ranks=1, priced=True):
    """Run the real trainer for five steps. Steps 2 and 3 must do exactly the same."""
    torch.compiler.reset()
    forget_meshes()
    # The modeller prices the last step, and fails if a launch escapes the meter.
    modeller, turns, turn = Modeller(), [], contextlib.ExitStack()

    class Counted(Trainer):
        def train_step(self):
            turn.close()
            turns.append(turn.enter_context(counting()))
            gauged = priced and len(turns) not in (2, 3)
            with modeller.step() if gauged else contextlib.nullcontext():
                return super().train_step()

    config = config_for(folder, names, *flags)
    with (
        first_of(ranks) if ranks > 1 else contextlib.nullcontext(),
        contextlib.closing(Counted(config)) as trainer,
    ):
        assert trainer.world.device.type == "cuda"
        trainer.run()
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
    # Pinned memory is left out: torch's cache of it grows when it likes.
    for each in turns:
        each.pinned_bytes = 0
    assert turns[1] == turns[2]
    return Run(turns[2], modeller.result["kernels"] if priced else [])
