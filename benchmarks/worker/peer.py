"""This module runs the unmodified torchtitan wheel on random tokens."""

import dataclasses
import importlib.util
import os
import sys
import tempfile
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

from benchmarks.tables import Work
from benchmarks.worker.gauges import Gauge


def train(work: Work, gauge: Gauge) -> int:
    """Run every step under the gauge, and return the model's number of parameters."""
    if work.ranks == 1:  # torchtitan expects torchrun even then
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    if work.device == "cpu":
        _answer_for_cuda()
    from torchtitan.protocols import train_spec
    from torchtitan.train import ConfigManager, Trainer

    class Gauged(Trainer):
        def train_step(self, batches: Any) -> None:
            with gauge.step():
                super().train_step(batches)

    spec = _with_work(train_spec.get_train_spec(work.model.family), work)
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(train_spec, "get_train_spec", lambda _: spec),
    ):
        trainer = Gauged(ConfigManager().parse_args([*work.flags, f"--job.dump_folder={folder}"]))
        trainer.train()
        trainer.close()
    torch.distributed.destroy_process_group()
    return sum(each.numel() for each in trainer.model_parts[0].parameters())


def _answer_for_cuda() -> None:
    """Let torchtitan start on a CPU. It asks torch.cuda for the device's name and memory."""
    if importlib.util.find_spec("triton") is None:
        sys.modules["torchtitan.models.moe.kernels"] = mock.MagicMock(__file__="")
    importlib.import_module("torchtitan.train")
    device = mock.Mock(**{"get_device_name.return_value": "cpu", "current_device.return_value": 0})
    device.get_device_properties.return_value.total_memory = 1
    device.memory_stats.return_value = {}
    answers = {"device_module": device, "device_type": "cpu"}
    for name, module in sys.modules.copy().items():
        if name.partition(".")[0] == "torchtitan":
            vars(module).update({key: answers[key] for key in answers.keys() & vars(module)})


def _with_work(spec: Any, work: Work) -> Any:
    """Give torchtitan's description of a model family our shape, and random tokens."""
    from torchtitan.components.dataloader import ParallelAwareDataloader

    model, rows = work.model, work.batch * work.accumulation * (work.warmup + work.steps + 1)

    class Tokens(torch.utils.data.IterableDataset):
        def __iter__(self) -> Iterator[Any]:
            for row in torch.randint(model.vocab, (rows, work.seq_len + 1)):
                yield {"input": row[:-1]}, row[1:]

    shape: dict[str, float] = {
        "vocab_size": model.vocab,
        "dim": model.dim,
        "n_layers": model.layers,
        "n_heads": model.heads,
        "n_kv_heads": model.kv_heads,
    }
    if model.family == "qwen3":
        shape["head_dim"] = model.dim // model.heads
        shape |= {"hidden_dim": model.ffn, "enable_weight_tying": model.tied}
    else:  # its Llama rounds a tiny width up to a multiple of ours
        shape |= {"multiple_of": model.ffn, "ffn_dim_multiplier": 0.05}
    return dataclasses.replace(
        spec,
        model_args={"debugmodel": type(spec.model_args["debugmodel"])(**shape)},
        build_tokenizer_fn=None,
        build_dataloader_fn=lambda **_: ParallelAwareDataloader(
            Tokens(), 0, 1, batch_size=work.batch
        ),
    )
