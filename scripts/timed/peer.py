"""One timed run of the unmodified torchtitan wheel, on random tokens."""

import dataclasses
import importlib.util
import os
import sys
import tempfile
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

from timed.clock import Clock
from timed.work import Work


def stand_in_for_cuda() -> None:
    """Without an accelerator torchtitan still calls torch.cuda, for the device's name and memory statistics."""
    if importlib.util.find_spec("triton") is None:
        sys.modules["torchtitan.models.moe.kernels"] = mock.MagicMock(__file__="")
    importlib.import_module("torchtitan.train")
    device = mock.Mock(**{"get_device_name.return_value": "cpu", "current_device.return_value": 0})
    device.get_device_properties.return_value.total_memory = 1
    device.memory_stats.return_value = {}
    for name, module in sys.modules.copy().items():
        if name.partition(".")[0] == "torchtitan":
            stand_ins = {"device_module": device, "device_type": "cpu"}
            vars(module).update(
                {key: value for key, value in stand_ins.items() if key in vars(module)}
            )


def describe(spec: Any, work: Work) -> Any:
    """torchtitan's train spec for this family, with our shape and random tokens."""
    from torchtitan.components.dataloader import ParallelAwareDataloader

    class Tokens(torch.utils.data.IterableDataset):
        def __iter__(self) -> Iterator[Any]:
            for row in torch.randint(
                work.vocab, (work.batch * (work.warmup + work.steps + 1), work.seq_len + 1)
            ):
                yield {"input": row[:-1]}, row[1:]

    shape = {
        "dim": work.dim,
        "n_layers": work.layers,
        "n_heads": work.heads,
        "n_kv_heads": work.kv_heads,
    }
    if work.family == "qwen3":
        shape |= {
            "head_dim": work.dim // work.heads,
            "hidden_dim": work.ffn,
            "enable_weight_tying": work.tied,
        }
    else:  # its Llama rounds the width up to a multiple of this
        shape |= {"multiple_of": work.ffn, "ffn_dim_multiplier": 0.05}  # type: ignore[dict-item]
    return dataclasses.replace(
        spec,
        model_args={
            "debugmodel": type(spec.model_args["debugmodel"])(vocab_size=work.vocab, **shape)
        },
        build_tokenizer_fn=None,
        build_dataloader_fn=lambda **_: ParallelAwareDataloader(
            Tokens(), 0, 1, batch_size=work.batch
        ),
    )


def main() -> None:
    clock = Clock()
    os.environ.update(
        RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT="0"
    )
    if clock.work.device == "cpu":
        stand_in_for_cuda()
    from torchtitan import train
    from torchtitan.protocols import train_spec

    class Timed(train.Trainer):
        def train_step(self, batches: Any) -> None:
            with clock.step():
                super().train_step(batches)

    spec = describe(train_spec.get_train_spec(clock.work.family), clock.work)
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(train_spec, "get_train_spec", lambda _: spec),
    ):
        trainer = Timed(
            train.ConfigManager().parse_args([*clock.work.flags, f"--job.dump_folder={folder}"])
        )
        trainer.train()
        trainer.close()
    torch.distributed.destroy_process_group()
    clock.finish(sum(each.numel() for each in trainer.model_parts[0].parameters()))


if __name__ == "__main__":
    main()
