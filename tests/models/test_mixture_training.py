"""Training a mixture of experts on one device: splits, checkpointing, compile, precision, updates."""

import contextlib
import itertools

import numpy as np
import pytest
import torch
from chats import chat_file, chats, with_template
from flags import case
from graphs import calls, interpreted
from harness import build, metrics, policy_of, random_batch, step, token_file
from transformers.models.qwen3_moe.modeling_qwen3_moe import load_balancing_loss_func

import titanlite
from titanlite.config import model_shape
from titanlite.config.roles import stock_inventory
from titanlite.errors import ConfigError
from titanlite.models import IGNORE, Block, Mixture
from titanlite.optim import muon
from titanlite.parallel.layout import resolve_layout
from titanlite.parallel.policy import Machine, resolve_policy
from titanlite.trainer import Trainer

BLOCKS = "--compile.components model"
ROUTER, GATE_UP, DOWN = (
    f"layers.1.feed_forward.{each}" for each in ("router.weight", "experts.gate_up", "experts.down")
)


def backward(engine, batch=None):
    share = engine.runner.train(random_batch(engine) if batch is None else batch)
    engine.optimizer.fill_gradients()
    gradients = {name: each.grad for name, each in engine.optimizer.parameters.items()}
    return share, engine.runner.expert_loads, gradients


def assert_same(found, expected, tolerance=1e-5):
    torch.testing.assert_close(found[0], expected[0], rtol=tolerance, atol=0)
    assert found[1].tolist() == expected[1].tolist()
    for name, each in expected[2].items():
        assert (found[2][name] - each).norm() <= tolerance * each.norm(), name


def test_no_split_of_the_batch_changes_the_losses_the_loads_or_the_gradients():
    results = []
    for local in (8, 1):
        engine = build(
            case("moe", f"--training.global_batch_size 8 --training.local_batch_size {local}")
        )
        batch = random_batch(engine)
        labels = np.array(batch.labels)
        labels[0, :20] = labels[1, 9:] = labels[2] = IGNORE
        results.append(backward(engine, batch._replace(labels=labels)))
    assert_same(*results)
    assert results[0][1].sum(1).tolist() == [2 * (6 * 32 + 9)] * 2  # all but the padding


def test_packed_conversations_are_balanced_as_transformers_would_each_row(tmp_path):
    """Its loss, given one layer's scores for one row, is ours times the experts for each token."""
    job = ("--training.seq_len 96 --training.dataset", chat_file(tmp_path, chats(12)))
    config = case("moe none", *job, *with_template(), "--job.dump_folder", tmp_path / "run")
    with contextlib.closing(Trainer(config)) as trainer:
        engine, batch, scores = trainer.engine, next(trainer.loader), []
        for block in engine.parts[0].layers.values():
            block.feed_forward.router.register_forward_hook(lambda *call: scores.append(call[2]))
        found = backward(engine, batch)
        ends = [np.flatnonzero(row != IGNORE)[-1] + 1 for row in batch.labels]
        assert min(ends) < 90 and (batch.positions[0, : ends[0]] == 0).sum() > 1
        expected = sum(
            (labels != IGNORE).sum() * load_balancing_loss_func((row[:end],), 8, 2).item() / 2
            for layer in scores
            for row, labels, end in zip(layer.view(2, 96, 8), batch.labels, ends, strict=True)
        )
        assert found[0][2].item() == pytest.approx(0.05 * expected, rel=1e-5)
        assert found[1].sum(1).tolist() == [2 * sum(ends)] * 2
        # Other tokens as padding change no loss, no load and no gradient.
        engine.parts[0].zero_grad()
        padded = np.where(np.arange(96) < np.array(ends)[:, None], batch.inputs, 77)
        assert_same(backward(engine, batch._replace(inputs=padded)), found)


def test_the_balancing_loss_trains_the_router_and_is_not_in_the_loss():
    none, some, twice = (
        backward(build(case("moe", f"--model.balance_loss {weight}"))) for weight in (0, 1, 2)
    )
    assert none[0][0] == some[0][0] and none[0][2] == 0 and twice[0][2] == 2 * some[0][2]
    added = some[2][ROUTER] - none[2][ROUTER]
    assert added.norm() > none[2][ROUTER].norm()
    torch.testing.assert_close(twice[2][ROUTER] - none[2][ROUTER], 2 * added)


@pytest.mark.parametrize("mode", ["op", "lean", "full"])
def test_checkpointing_keeps_the_routing_and_counts_it_once(mode):
    """Recomputed scores are nudged to break a tie the other way, as other rounding could."""

    def run(mode):
        engine, passes = build(case(f"moe {mode}")), itertools.count()
        router = engine.parts[0].layers["1"].feed_forward.router
        router.weight.data.zero_()
        nudges = [1e-6 * torch.arange(8), -1e-6 * torch.arange(8)]
        router.register_forward_hook(lambda *call: call[2] + nudges[next(passes)])
        return backward(engine), next(passes)

    (found, passes), (expected, _) = run(mode), run("none")
    assert passes == 2 and expected[1][1].tolist() == [0] * 6 + [64, 64]
    assert_same(found, expected, 1e-4)


@pytest.mark.parametrize(
    ("names", "recomputed"),
    [
        ("full", 1),
        pytest.param("bf16 op", 0, marks=pytest.mark.slow),
        *(
            pytest.param(*each, marks=pytest.mark.slow)
            for each in [("none", 0), ("bf16 none", 0), ("bf16 lean", 1), ("bf16 full", 1)]
        ),
        pytest.param("bf16 tensorwise op", 0, marks=pytest.mark.slow),
    ],
)
def test_one_graph_serves_every_block_and_routing(names, recomputed):
    with interpreted() as graphs:
        engine = build(case(f"moe compile {names}", BLOCKS))
        found = backward(engine)
        if "bf16" not in names:
            assert_same(found, backward(build(case(f"moe {names}"))))
        assert step(engine, 1).expert_loads.tolist() != found[1].tolist()
    assert len(graphs) == 2
    grouped = [len(calls(each, "grouped_mm")) for each in graphs]
    assert grouped == [2, 4 + recomputed]
    assert [len(calls(each, "topk")) for each in graphs] == [1, 0]


@pytest.mark.slow
@pytest.mark.parametrize("names", ["op", "bf16 none muon"])
def test_inductors_code_gives_the_eager_gradients(names):
    torch.compiler.reset()
    found, expected = (backward(build(case(f"moe {names} {x}"))) for x in ("compile", ""))
    if "bf16" not in names:
        return assert_same(found, expected)
    for name, each in expected[2].items():  # a few tokens are routed differently
        assert (found[2][name] - each).norm() < 0.2 * each.norm(), name


def test_the_router_stays_in_float32_under_bfloat16():
    engine, seen = build(case("moe bf16 none")), []
    mixture = engine.parts[0].layers["1"].feed_forward
    exact = mixture.router.weight.detach().double()
    mixture.router.register_forward_hook(lambda _, inputs, logits: seen.extend([*inputs, logits]))
    mixture.experts.register_forward_hook(lambda layer, *_: seen.append(layer.down.dtype))
    step(engine, 1)
    x, logits, experts = seen
    assert (logits.dtype, experts) == (torch.float32, torch.bfloat16)
    torch.testing.assert_close(logits.double(), x.double() @ exact.T, atol=1e-6, rtol=0)


@pytest.mark.parametrize("batched", [8, 3])
def test_muon_takes_each_matrix_of_each_expert_alone(batched, monkeypatch):
    monkeypatch.setattr(muon, "MUON_ROUND", batched * 96 * 64)
    engine = build(case("moe starved muon", "--training.max_norm 0 --optimizer.weight_decay 0.1"))
    weights = engine.weights()

    def matrices(tensors):
        return [*tensors[GATE_UP].view(16, 48, 64), *tensors[DOWN]]

    plain = [each.clone() for each in matrices(weights)]
    momenta = [torch.zeros_like(each) for each in plain]
    for number in (1, 2):
        share, loads, gradients = backward(engine, random_batch(engine, number))
        for weight, momentum, gradient in zip(plain, momenta, matrices(gradients), strict=True):
            momentum.mul_(0.95).add_(gradient)
            x = (gradient + 0.95 * momentum).double()
            x = x / x.norm().clamp(min=1e-30)
            for _ in range(5):
                x = 3.4445 * x - 4.7750 * x @ x.T @ x + 2.0315 * x @ x.T @ x @ x.T @ x
            weight -= 0.01 * (0.2 * 64**0.5 * x.float() + 0.1 * weight)
        engine.update(number, 0.01, share)
    assert 0 in loads[1]
    torch.testing.assert_close(matrices(weights), plain, atol=2e-6, rtol=0)
    state = engine.optimizer.state()
    assert f"{ROUTER}.exp_avg" in state and f"{DOWN}.momentum" in state


@pytest.mark.parametrize("optimizer", ["", "muon"])
def test_groups_freeze_routers_and_the_copies_follow_the_experts(optimizer):
    groups = '[{match = "*.router.*", frozen = true}, {match = "*.experts.down", frozen = true}]'
    engine = build(case(f"moe bf16 {optimizer}", f"--optimizer.groups '{groups}'"))
    before = {name: each.clone() for name, each in engine.weights().items()}
    step(engine, 1)
    moved = [not torch.equal(before[x], engine.weights()[x]) for x in (ROUTER, GATE_UP, DOWN)]
    assert moved == [False, True, False]
    stack = engine.parts[0].get_parameter(GATE_UP)
    assert torch.equal(engine.runner.copies.by_weight[stack].current(), stack.bfloat16())


@pytest.mark.parametrize("names", ["moe", "moe own"])
def test_each_expert_starts_as_a_dense_layer_would(names):
    weights = build(case(names)).weights()
    for name, deviation in ((ROUTER, 0.02), (GATE_UP, 0.02), (DOWN, 0.01)):
        assert weights[name].std().item() == pytest.approx(deviation, rel=0.1)
    assert len(weights[GATE_UP].unique(dim=0)) == 8


def test_float8_converts_attention_and_says_what_it_leaves(log):
    engine = build(case("moe tensorwise", "--float8.filter_fqns output,router.gate"))
    kinds = {name.split(".", 2)[2] for name in engine.policy.float8.layers}
    assert kinds == {"attention.qkv", "attention.out"} and "Without float8.experts" in log.text
    expected = step(build(case("moe")), 1).grad_norm.item()
    assert step(engine, 1).grad_norm.item() == pytest.approx(expected, rel=0.02)


def test_each_layers_load_is_logged_and_validation_leaves_it_alone(tmp_path, log):
    data = token_file(tmp_path)
    validation = ["--validation.enable --validation.freq 1 --validation.steps 1"]
    for folder, flags in (
        ("plain", []),
        ("validated", [*validation, "--validation.dataset", data]),
    ):
        places = ["--job.dump_folder", tmp_path / folder, "--training.dataset", data]
        more = "--model.n_layers 3 --model.dense_layers 0 --training.steps 2"
        rows = titanlite.train(case("moe starved", more, *places, *flags))
    assert "active for each token" in log.text
    assert "expert_load: " in log.text and "expert_load/" not in log.text
    first = rows[0]
    assert [first[f"idle_experts{x}"] for x in ("/1", "/2", "")] == [5, 5, 10]
    assert "expert_load/0" not in first
    # Three experts share the tokens, and none can get more than half of the assignments.
    assert 8 / 3 <= first["expert_load"] == max(first["expert_load/1"], first["expert_load/2"]) <= 4
    for key in ("expert_load/1", "balance_loss", "loss"):
        assert metrics(tmp_path / "plain", key) == metrics(tmp_path / "validated", key)


def test_forced_routing_is_even():
    assert step(build(case("moe forced")), 1).expert_loads.tolist() == [[16] * 8] * 2


def test_a_users_block_balances_its_mixture_beside_a_dense_layer():
    result = step(build(case("moe own", "--model.dense_layers 0")), 1)
    assert result.expert_loads.sum(1).tolist() == [0, 128]
    assert result.extras["balance_loss"].item() == pytest.approx(0.05, rel=0.2)


class Forgetful(Block):
    def forward(self, x, context):
        return x + self.feed(x, context)[0]


class Unindexed(Block):
    def __init__(self, shape):
        super().__init__(shape)


class Namesake(Block):
    extra_losses = ("balance_loss", "expert_load")

    def forward(self, x, context):
        x = super().forward(x, context)
        return x, {"balance_loss": x[:, 0] * 0 + 1, "expert_load": x[:, 0] * 0 + 2}


def test_a_dense_models_own_losses_may_have_a_mixtures_names():
    extras = step(build(case("", f"--model.block {__name__}:Namesake")), 1).extras
    assert extras == {"balance_loss": 2, "expert_load": 4}  # summed over the two layers


class Wider(Block):
    def __init__(self, shape):
        super().__init__(shape)
        self.feed_forward = Mixture(type(shape)(**vars(shape) | {"experts_per_token": 3}))


@pytest.mark.parametrize(
    ("names", "flags", "message"),
    [
        ("moe", f"--model.block {__name__}:Forgetful", "did not return the losses of its mixture"),
        ("moe", f"--model.block {__name__}:Namesake", '"balance_loss", a metric\'s name'),
        ("moe lab", "", "as it would a dense layer"),
        ("moe", f"--model.block {__name__}:Unindexed --model.dense_layers 1", "pass both on"),
        ("moe", f"--model.block {__name__}:Wider", "Mixture with experts_per_token = 3"),
        ("", f"--model.block {__name__}:Wider", "needs model.n_experts"),
    ],
)
def test_a_block_that_misuses_the_mixture_is_refused(names, flags, message):
    with pytest.raises(ConfigError, match=message):
        step(build(case(names, flags)), 1)


def test_widths_that_the_grouped_matmul_cannot_take_are_refused():
    with pytest.raises(ConfigError, match=r"expert_dim = 12 is not a multiple of 8.*Use 16"):
        policy_of(case("moe bf16", "--model.expert_dim 12"))
    with pytest.raises(ConfigError, match="dim = 66 is not a multiple of 4"):
        policy_of(case("moe", "--model.dim 66"))
    assert step(build(case("moe", "--model.expert_dim 12")), 1).loss.isfinite()


def test_a_gpu_is_refused_more_experts_than_its_kernel_takes():
    config = case("moe", "--model.n_experts 1024")
    shape = model_shape(config.model)
    job = (config, shape, stock_inventory(shape), resolve_layout(config, shape, 1), Machine())
    with pytest.raises(ConfigError, match=r"at most 1,023 experts.*would run 1,024"):
        resolve_policy(*job)
