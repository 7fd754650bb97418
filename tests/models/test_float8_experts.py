"""The experts in float8, against torchao's rowwise linear layer on one expert at a time."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from flags import case
from graphs import calls, interpreted
from harness import build, metrics, policy_of, step, token_file
from test_mixture_training import BLOCKS, assert_same, backward

import titanlite
from titanlite.config import model_shape
from titanlite.errors import ConfigError
from titanlite.float8.experts import convert_experts
from titanlite.models.experts import Experts


def rowwise(x, weight):
    from torchao.float8 import Float8LinearConfig
    from torchao.float8.float8_linear import Float8Linear

    config = dataclasses.replace(Float8LinearConfig.from_recipe_name("rowwise"), emulate=True)
    layer = Float8Linear.from_float(torch.nn.Linear(*weight.shape[::-1], bias=False), config)
    return torch.func.functional_call(layer, {"weight": weight}, x)


@pytest.mark.parametrize("counts", [[0, 1, 16, 17, 0, 40, 3, 0], [0] * 7 + [5], [32] * 8])
def test_results_and_gradients_are_those_of_torchaos_linear_layer(counts):
    torch.manual_seed(0)
    experts = Experts(model_shape(case("moe").model))
    for stack in experts.parameters():
        stack.data.normal_(std=0.1)
    # Rows of many sizes show whether one expert's scales leak into another's.
    rows = (torch.randn(sum(counts), 64) * torch.randn(sum(counts), 1).exp()).requires_grad_()
    weights, upstream = torch.rand(len(rows), requires_grad=True), torch.randn_like(rows)
    results = []
    for index, (x, scale) in enumerate(zip(rows.split(counts), weights.split(counts), strict=True)):
        if len(x):
            gate, up = rowwise(x, experts.gate_up[index]).chunk(2, dim=1)
            results.append(rowwise(F.silu(gate) * up * scale[:, None], experts.down[index]))
    convert_experts(experts, emulated=True)
    found, expected = (
        [y, *torch.autograd.grad(y, [rows, weights, *experts.parameters()], upstream)]
        for y in (experts(rows, torch.tensor(counts), weights), torch.cat(results))
    )
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours - theirs).norm() <= 1e-5 * theirs.norm()


def test_a_run_converts_the_experts_that_are_not_filtered(log):
    flags = "--model.n_layers 3 --model.dense_layers 0 --float8.filter_fqns attention,layers.1"
    engine = build(case("moe forced tensorwise experts8", f"{flags},gate_up,down"))
    assert engine.policy.float8.experts == {"layers.2.feed_forward.experts"}
    assert "experts, rowwise: 1." in log.text and "Without float8.experts" not in log.text
    exact = backward(build(case("moe forced", "--model.n_layers 3 --model.dense_layers 0")))[2]
    name = "layers.2.feed_forward.experts.gate_up"
    assert 0.02 < (backward(engine)[2][name] - exact[name]).norm() / exact[name].norm() < 0.15


def test_the_health_report_and_sampling_leave_the_run_alone(tmp_path, log):
    job = ("--training.steps 2 --training.dataset", token_file(tmp_path))
    job += ("--model.tokenizer_path bytes",)
    watched = "--float8.health_freq 1 --validation.generate_samples 1"
    for folder, flags in (("plain", ""), ("watched", watched)):
        place = ("--job.dump_folder", tmp_path / folder)
        titanlite.train(case("moe tensorwise experts8", *job, *place, flags))
    assert "Float8 health" in log.text and "Sample 1" in log.text
    for key in ("loss", "balance_loss", "expert_load"):
        assert metrics(tmp_path / "watched", key) == metrics(tmp_path / "plain", key)


@pytest.mark.slow
@pytest.mark.parametrize(("mode", "recomputed"), [("op", 0), ("full", 1)])
def test_one_graph_serves_every_routing(mode, recomputed):
    names = f"moe starved tensorwise experts8 {mode}"
    with interpreted() as graphs:
        engine = build(case(f"{names} compile", BLOCKS))
        assert_same(backward(engine), backward(build(case(names))), 0.02)
        step(engine, 1)
    assert [len(calls(each, "grouped_mm")) for each in graphs] == [2, 4 + recomputed]


@pytest.mark.parametrize(
    ("names", "flags", "message"),
    [
        ("", "", "float8.experts is for a model with experts"),
        ("moe", "--model.expert_dim 24", "expert_dim = 24 to be a multiple of 16"),
        ("moe", "--float8.filter_fqns experts", "leaves out all"),
    ],
)
def test_what_cannot_be_converted_is_refused(names, flags, message):
    with pytest.raises(ConfigError, match=message):
        policy_of(case(f"{names} tensorwise experts8", flags))
