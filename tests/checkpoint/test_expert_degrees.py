"""A mixture's whole run, with each step under another expert degree, against one process."""

import json

import pytest
import torch
from flags import FLAGS, spreads_experts
from harness import token_file
from runs import run
from safetensors.torch import load_file

import titanlite
from titanlite.parallel.spawn import run_ranks

OPTIMIZERS = {"AdamW": "--optimizer.eps 1e-3", "Muon": "--optimizer.eps 1e-3 --optimizer.name Muon"}
# With 10 experts, four ranks hold 3, 2, 3 and 2 of them, or else 3, 3, 3 and 1. Of eight, some have none.
MIXTURE = f"{FLAGS['moe']} {FLAGS['experts10']} --model.name qwen3 --training.steps"
LAYOUTS = ["ep", "fsdp", "ep tp", "ep ddp offload"]
OBSERVED = "--validation.enable --validation.samples 4 --validation.fraction 0.1"
EXPORTED = "--checkpoint.last_save_model_only --checkpoint.last_save_in_hf"
STACK = "layers.1.feed_forward.experts.gate_up"


class Probe(titanlite.Callback):
    """Logs sums that weigh each expert differently, so experts in another order would show."""

    def before_update(self, run, gradients):
        for name, tensor in (("weight", run.weights[STACK]), ("gradient", gradients[STACK])):
            run.log({name: tensor.flatten(1).norm(dim=1) @ torch.arange(1.0, 11.0)})


def launch(folder, optimizer, step, *more):
    common = f"{OPTIMIZERS[optimizer]} {OBSERVED} --job.callbacks {__name__}:Probe"
    run(folder, f"{MIXTURE} {step}", common, "--training.global_batch_size 8", *more)


def one_step_in_each_layout(folder, optimizer, layouts):
    for step, names in enumerate(layouts, 2):
        last = EXPORTED if names == layouts[-1] else ""
        launch(folder, optimizer, step, last, *(FLAGS[each] for each in names.split()))


def rows(folder):
    found = {}
    for line in (folder / "metrics.jsonl").read_text().splitlines():
        row = json.loads(line)
        found |= {(row["step"], key): value for key, value in row.items()}
    return found


@spreads_experts
@pytest.mark.parametrize(
    ("ranks", "optimizer", "layouts"),
    [
        (2, "Muon", ["ep", "tp"]),
        pytest.param(4, "AdamW", LAYOUTS, marks=pytest.mark.slow),
        pytest.param(8, "Muon", ["ep"], marks=pytest.mark.slow),
    ],
)
def test_a_run_moves_between_expert_degrees_and_one_process(tmp_path, ranks, optimizer, layouts):
    whole, moved, last = tmp_path / "whole", tmp_path / "moved", len(layouts) + 1
    token_file(tmp_path, vocab=256)
    launch(whole, optimizer, last, EXPORTED, "--validation.freq 1")
    launch(moved, optimizer, 1)
    run_ranks(ranks, one_step_in_each_layout, moved, optimizer, layouts)
    for folder in (whole, moved):
        launch(folder, optimizer, last + 1)

    compared = "loss balance_loss grad_norm val_loss expert_load/1 idle_experts weight gradient"
    found, expected = rows(moved), rows(whole)
    for key in ((step, name) for step in range(1, last + 2) for name in compared.split()):
        assert found[key] == pytest.approx(expected[key], rel=1e-5), key
    exports = [
        load_file(each / f"checkpoint/hf-{last}/model.safetensors") for each in (moved, whole)
    ]
    torch.testing.assert_close(*exports, rtol=1e-5, atol=1e-6)
