"""A mixture's whole run, with each step under another expert degree, against one process."""

import json

import pytest
import torch
from flags import FLAGS
from harness import token_file
from runs import run
from safetensors.torch import load_file

import titanlite
from titanlite.parallel.spawn import run_ranks

OPTIMIZERS = {"AdamW": "--optimizer.eps 1e-3", "Muon": "--optimizer.eps 1e-3 --optimizer.name Muon"}
# With 10 experts, four ranks hold 3, 2, 3 and 2 of them, or else 3, 3, 3 and 1.
MIXTURE = f"{FLAGS['moe']} {FLAGS['experts10']} --model.name qwen3 --training.steps"
LAYOUTS = {2: "ep", 3: "fsdp", 4: "ep tp", 5: "ep ddp offload"}
OBSERVED = "--validation.enable --validation.samples 4 --validation.fraction 0.1"
EXPORTED = "--checkpoint.last_save_model_only --checkpoint.last_save_in_hf"
SAMPLED = "--validation.generate_samples 1 --model.tokenizer_path bytes"
STACK = "layers.1.feed_forward.experts.gate_up"


class Probe(titanlite.Callback):
    """Logs sums that weigh each expert differently, so experts in another order would show."""

    def before_update(self, run, gradients):
        for name, tensor in (("weight", run.weights[STACK]), ("gradient", gradients[STACK])):
            run.log({name: tensor.flatten(1).norm(dim=1) @ torch.arange(1.0, 11.0)})


def launch(folder, optimizer, step, *more):
    last = f"{EXPORTED} {SAMPLED}" if step == 5 else ""
    common = f"{OPTIMIZERS[optimizer]} {OBSERVED} --job.callbacks {__name__}:Probe"
    run(folder / optimizer, f"{MIXTURE} {step}", common, last, *more)


def one_step_in_each_layout(folder):
    for optimizer in OPTIMIZERS:
        for step, names in LAYOUTS.items():
            launch(folder, optimizer, step, *(FLAGS[each] for each in names.split()))


def rows(folder):
    found = {}
    for line in (folder / "metrics.jsonl").read_text().splitlines():
        row = json.loads(line)
        found |= {(row["step"], key): value for key, value in row.items()}
    return found


def test_a_run_moves_between_expert_degrees_and_one_process(tmp_path):
    whole, moved = tmp_path / "whole", tmp_path / "moved"
    for folder in (whole, moved):
        folder.mkdir()
        token_file(folder, vocab=256)
    for optimizer in OPTIMIZERS:
        launch(whole, optimizer, 5, "--validation.freq 1")
        launch(moved, optimizer, 1)
    run_ranks(4, one_step_in_each_layout, moved)

    compared = "loss balance_loss grad_norm val_loss expert_load/1 idle_experts weight gradient"
    for optimizer in OPTIMIZERS:
        for folder in (whole, moved):
            launch(folder, optimizer, 6)
        found, expected = rows(moved / optimizer), rows(whole / optimizer)
        for key in ((step, name) for step in range(1, 7) for name in compared.split()):
            assert found[key] == pytest.approx(expected[key], rel=1e-5), (optimizer, key)
        assert found[5, "samples/1"] == expected[5, "samples/1"]
        exports = [
            load_file(each / optimizer / "checkpoint/hf-5/model.safetensors")
            for each in (moved, whole)
        ]
        torch.testing.assert_close(*exports, rtol=1e-5, atol=1e-6)
