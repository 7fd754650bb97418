"""`titanlite verify` keeps every feature, and its limits catch real faults even under float8."""

import functools
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from flags import OLD_TORCH, case, spreads_experts
from harness import policy_of, titanlite, words

from titanlite import build
from titanlite.build import policy_for
from titanlite.config import load_config
from titanlite.models.mixture import Router
from titanlite.parallel import experts, tensor
from titanlite.parallel.layout import resolve_layout
from titanlite.parallel.spawn import run_ranks
from titanlite.verify.compare import compare, idle_reference, limits, may_be_a_tie
from titanlite.verify.measure import LOADS, WITH_IDLE_EXPERTS, measure, plain_config
from titanlite.verify.shrink import shrink

CPU = torch.device("cpu")


def misplacing_rows(parallelize):
    """Async TP once split a reduce-scatter's rows by batch: a rank got the right values for the wrong tokens."""

    def faulty(module, *arguments, **options):
        parallelize(module, *arguments, **options)
        if getattr(module, "in_features", 0) == 128 and module.out_features == 64:
            module.register_forward_hook(lambda _, inputs, output: output.roll(len(output) // 2, 0))

    return faulty


def dropping_a_reduction(reading_locally):
    """A norm's gradient stays each rank's own."""

    def read(module):
        weight = module._parameters["weight"]
        return weight if weight.device_mesh.ndim > 1 else weight.to_local()

    return lambda kind, keys: type(kind.__name__, (kind,), {"weight": property(read)})


TARGETS = {misplacing_rows: "parallelize_module", dropping_a_reduction: "_reading_locally"}
FAULTS = [
    (fault, name)
    for fault in (misplacing_rows, dropping_a_reduction)
    for name in ("", "tensorwise", "rowwise")
]


def averaging_expert_gradients(apply_fsdp):
    """torchtitan once divided the experts' gradients by another number than the others'."""

    def faulty(model, *arguments):
        apply_fsdp(model, *arguments)
        for block in model.layers.values():
            block._get_fsdp_state()._fsdp_param_groups[1].gradient_divide_factor = 2.0

    return faulty


def not_reducing_the_router(reading_locally):
    """Under tensor parallelism, a router's gradient stays that of each rank's own tokens."""
    faulty = dropping_a_reduction(reading_locally)
    return lambda kind, keys: (faulty if kind is Router else reading_locally)(kind, keys)


def misrouting(plan_exchange):
    """Rows stay in the order in which they arrived, so most meet another expert of their rank."""

    def faulty(*arguments):
        counts, orders, sizes = plan_exchange(*arguments)
        return counts, orders.sort().values, sizes

    return faulty


def balancing_each_rank(total):
    """A rank takes the counts of its own slice of a sequence, scaled up, for the sequence's."""
    return lambda x, mesh: x * mesh.size() if x.ndim == 2 else total(x, mesh)


# Each fault, what it replaces, its case, and the parameters whose gradients must show it.
EXPERT_FAULTS = [
    (averaging_expert_gradients, build, "apply_fsdp", "moe ep", "experts"),
    (not_reducing_the_router, tensor, "_reading_locally", "moe tp ep", "router"),
    (misrouting, experts, "plan_exchange", "moe ep", "experts"),
    (balancing_each_rank, experts, "total", "moe cp batch1", "router"),
]
WEAK = "--model.balance_loss 0.001"  # the default, under which a fault of that loss is small


def run_faults():
    results = []
    for fault, name in FAULTS:
        with mock.patch.object(tensor, TARGETS[fault], fault(getattr(tensor, TARGETS[fault]))):
            results.append(measure(case(f"tp {name}"), dist.get_world_size()))
    for fault, owner, target, name, _ in [] if OLD_TORCH else EXPERT_FAULTS:
        with mock.patch.object(owner, target, fault(getattr(owner, target))):
            results.append(measure(case(name, WEAK), dist.get_world_size()))
    return results


@functools.cache
def faulty_runs():
    """For each fault, the measures of both ranks."""
    return list(zip(*run_ranks(2, run_faults), strict=True))


@spreads_experts
@pytest.mark.xdist_group("faults")
@pytest.mark.parametrize("index", range(len(EXPERT_FAULTS)))
def test_seeded_faults_of_a_mixture_fail_in_float32(index):
    *_, name, culprit = EXPERT_FAULTS[index]
    config, ranks = case(name, WEAK), faulty_runs()[len(FAULTS) + index]
    reference = measure(plain_config(config, 2, CPU), 1)
    reference["gradients"] = {k: v for k, v in reference["gradients"].items() if culprit in k}
    found = {each.kind: each for each in compare(ranks, reference, limits(config, CPU))}
    assert found["gradients"].value > 100 * found["gradients"].limit


def test_a_fault_that_only_an_idle_expert_shows_fails(monkeypatch):
    """A kernel that skips an expert with no rows would leave its gradient uninitialized."""
    config, grouped_mm = case("moe"), F.grouped_mm

    def faulty(left, right, offs):
        idle = offs.diff(prepend=offs.new_zeros(1)) == 0
        result = grouped_mm(left, right, offs=offs)
        return result + idle.view(-1, 1, 1) if result.ndim == 3 else result

    reference = measure(config, 1)
    monkeypatch.setattr(F, "grouped_mm", faulty)
    found = compare([measure(config, 1)], reference, limits(config, CPU))
    passed = {each.kind: each.passed for each in found}
    assert passed["gradients"] and not passed[WITH_IDLE_EXPERTS]


def test_only_a_few_changed_choices_count_as_a_tie():
    def measures(first, second, gradient=1.0):
        loads = {"step 1": torch.tensor(first), "step 2": torch.tensor(second)}
        return {LOADS: loads, "gradients": {"a": torch.tensor([gradient])}}

    even, moved = [500, 500], [499, 501]
    cases = [
        (measures(even, even), False),
        (measures(moved, even, 2.0), True),
        (measures(even, moved), True),
        (measures([400, 600], even), False),
        (measures(even, moved, 2.0), False),  # the gradients were wrong before any choice changed
    ]
    for found, tie in cases:
        assert may_be_a_tie([found], measures(even, even), 1e-5) == tie


@spreads_experts
@pytest.mark.parametrize(
    ("ranks", "flags", "expected"),
    [
        (8, "--parallelism.expert_parallel_degree 8", ("shard 2, expert 2", 8, 1, 1)),
        (64, "--parallelism.expert_parallel_degree 8", ("shard 4, expert 2", 8, 2, 1)),
        (8, "--parallelism.tensor_parallel_degree 4", ("shard 2 x tensor 2", 8, 4, 1)),
        (256, "--parallelism.expert_parallel_degree 8", ("shard 8, expert 2", 4, 2, 2)),
        (256, "", ("shard 8", 4, 4, 2)),
    ],
)
def test_shrinking_keeps_a_mixture_and_how_it_is_spread(ranks, flags, expected):
    config = load_config(words("--model.name qwen3 --model.flavor 30B-A3B", flags))
    config = config.replace({"model.dense_layers": [0, 47]})
    small, shape, ranks = shrink(config, policy_of(config, ranks))
    layout = resolve_layout(small, shape, ranks)
    assert (str(layout), shape.n_experts, layout.expert_shard, layout.expert_replicate) == expected
    assert (shape.experts_per_token, shape.sparse_layers) == (2, [1])


@spreads_experts
@pytest.mark.slow
def test_the_command_passes_expert_parallelism():
    flags = "--model.name qwen3 --model.flavor 30B-A3B --parallelism.expert_parallel_degree 8"
    done = titanlite("verify --world-size 8 --optimizer.name Muon", flags)
    for text in ("shard 2, expert 2", "tokens of each expert", "routed in turn", "PASSED"):
        assert text in done.stdout


@pytest.mark.xdist_group("faults")
def test_seeded_faults_exceed_the_limits():
    for (fault, name), ranks in zip(FAULTS, faulty_runs(), strict=False):
        config = case(f"tp {name}")
        found = {
            each.kind: each
            for each in compare(
                ranks, measure(plain_config(config, 2, CPU), 1), limits(config, CPU)
            )
        }
        assert found["gradients"].value > max(0.4, found["gradients"].limit), (fault, name)


def test_a_missing_or_nan_tensor_fails():
    reference = {"gradients": {"a": torch.ones(2), "b": torch.ones(2)}}
    for found in ({"a": torch.ones(2)}, {"a": torch.ones(2), "b": torch.full((2,), torch.nan)}):
        (deviation,) = compare([{"gradients": found}], reference, {"gradients": 1})
        assert (deviation.name, deviation.passed) == ("b", False)


def test_shrinking_keeps_every_feature():
    config = load_config(
        words(
            "--job.config_file llama3_405b --parallelism.context_parallel_degree 2 --optimizer.name Muon",
            "--parallelism.data_parallel_replicate_degree 1 --parallelism.tensor_parallel_degree 8",
            "--parallelism.pipeline_parallel_degree 4 --parallelism.pipeline_parallel_schedule Interleaved1F1B",
            "--training.local_batch_size 8 --activation_checkpoint.mode full",
            "--float8.recipe_name rowwise --float8.filter_fqns attention.wk,layers.125.feed_forward.w2",
            "--training.global_batch_size 1024 --model.qk_norm",
        )
    )
    small, shape, ranks = shrink(config, policy_of(config, 1024))
    layout = resolve_layout(small, shape, ranks)
    assert (str(layout), layout.accumulation) == ("pipeline 2 x shard 2 x context 2 x tensor 2", 2)
    assert (
        shape.qk_norm and shape.parameters < 2e6 and shape.n_kv_heads == 2
    )  # so KV heads are still copied
    assert (small.optimizer.name, small.compile, small.activation_checkpoint.mode) == (
        "Muon",
        config.compile,
        "full",
    )
    kept = [
        name for name, why in policy_for(small, shape, layout, CPU).float8.reasons.items() if why
    ]
    assert sorted(kept) == sorted(
        [f"layers.{n}.attention.qkv" for n in range(4)] + ["layers.0.feed_forward.down"]
    )


def test_the_command_passes_a_sound_layout():
    flags = "--job.config_file qwen3_8b --compile.no-enable --parallelism.tensor_parallel_degree 8"
    done = titanlite("verify --world-size 8", flags)
    assert (
        "Running tensor 2 on the CPU" in done.stdout
        and "In bfloat16" in done.stdout
        and "PASSED" in done.stdout
    )


def rank_dependent(model):
    model.norm.register_forward_hook(
        lambda _, inputs, output: output * (1 + 0.01 * dist.get_rank())
    )


@pytest.mark.slow
def test_the_command_fails_an_unsound_one():
    path = {"PYTHONPATH": ":".join(sys.path)}
    done = titanlite(
        f"verify --world-size 2 --model.converters {__name__}:rank_dependent", status=1, env=path
    )
    assert "FAILED at" in done.stdout and "Do not launch" in done.stderr


def test_a_reference_that_proves_nothing_fails():
    sound = measure(case(""), 1)
    assert idle_reference(sound) is None
    # A device that computes nothing gives zeros, and every layout agrees with those.
    zeros = {
        kind: {name: each * 0 for name, each in table.items()} for kind, table in sound.items()
    }
    assert all(each.passed for each in compare([zeros], zeros, limits(case(""), CPU)))
    assert "its loss is 0" in idle_reference(zeros)
    # Weight decay moves this matrix, though no gradient reaches it.
    unused = measure(case("", f"--model.converters {__name__}:add_unused"), 1)
    assert "did not train layers.1.spare" in idle_reference(unused)


def add_unused(model):
    model.layers["1"].spare = torch.nn.Parameter(torch.ones(4, 4))


@pytest.mark.parametrize("name", ["", "muon"])
def test_a_fault_of_the_update_shows_against_torch_though_every_layout_shares_it(name, monkeypatch):
    from titanlite.optim.adamw import AdamW
    from titanlite.optim.muon import Muon

    rule = Muon if name else AdamW
    update = rule.update
    monkeypatch.setattr(
        rule, "update", lambda self, step: update(self, step._replace(lr=1.2 * step.lr))
    )
    found = measure(case(name), 1)
    failed = [
        each.kind for each in compare([found], found, limits(case(name), CPU)) if not each.passed
    ]
    assert failed == ["updates, against torch.optim"]


def test_a_scalar_is_judged_in_float32_only():
    found, reference = ({"gradients": {"gain": torch.tensor([each])}} for each in (2.0, 1.0))
    verdicts = [
        compare([found], reference, {"gradients": limit})[0].passed for limit in (1e-5, 0.05)
    ]
    assert verdicts == [False, True]
