import pytest
import torch
from flags import case, supported
from graphs import interpreted
from harness import build, policy_of, random_batch, step

from titanlite.build import build_parts
from titanlite.config import load_config
from titanlite.errors import ConfigError
from titanlite.float8.convert import is_float8
from titanlite.float8.health import cast_losses, measuring_health
from titanlite.parallel.spawn import run_ranks
from titanlite.parallel.world import World
from titanlite.shims.tensors import local


def converted(engine):
    return [name for name, module in engine.parts[0].named_modules() if is_float8(module)]


def test_the_blocks_are_converted_and_the_log_says_so(log):
    engine = build(
        case("rowwise", "--float8.filter_fqns output,attention.wk,layers.1.feed_forward.down")
    )
    kinds = ["attention.out", "feed_forward.gate_up", "feed_forward.down"]
    assert converted(engine) == [f"layers.{index}.{kind}" for index in "01" for kind in kinds][:-1]
    assert "converted 5 of 8" in log.text and "The head stays in high precision" in log.text
    assert "emulated" in log.text and "without compile will be slow" in log.text


def test_shapes_that_float8_cannot_take_are_left(log):
    assert len(converted(build(case("tensorwise", "--model.ffn_dim 120")))) == 6
    assert "64 x 120 is not a multiple of 16" in log.text


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--float8.filter_fqns attention.wz", "matches no layer"),
        ("--float8.filter_fqns auto_filter_small_kn", "would convert no layer"),
        ("--float8.head --float8.filter_fqns output", "Remove one"),
    ],
)
def test_filters_that_defeat_the_request_are_refused(flags, message):
    with pytest.raises(ConfigError, match=message):
        build(case("tensorwise", flags))


def test_the_automatic_filter_sees_a_ranks_own_shapes():
    flags = (
        "--model.flavor 8B --float8.recipe_name rowwise --float8.filter_fqns auto_filter_small_kn"
    )
    for degree, expected in ((1, 4), (8, 1)):
        config = load_config([*flags.split(), "--parallelism.tensor_parallel_degree", str(degree)])
        reasons = policy_of(config, 8).float8.reasons
        assert sum(why is None for why in reasons.values()) == 32 * expected


@pytest.mark.parametrize("name", ["tensorwise", "rowwise", "gw_hp", "tensorwise head8"])
def test_gradients_are_those_of_float32_to_float8s_precision(name):
    engines = [build(case(each)) for each in (name, "")]
    for engine in engines:
        engine.runner.train(random_batch(engine))
    errors = [
        ((ours.grad - exact.grad).norm() / exact.grad.norm()).item()
        for ours, exact in zip(*(each.parts[0].parameters() for each in engines), strict=True)
    ]
    assert 0.02 < max(errors) < 0.2


@pytest.mark.parametrize("name", ["tensorwise head8 qwen2", "rowwise op", "gw_hp full"])
def test_the_matmuls_meet_cudas_shape_and_stride_rules(name):
    """The meta device checks them, and a CPU does not."""
    config = case(f"bf16 {name}")
    policy = policy_of(config)
    (model,) = build_parts(config, policy, World(policy.layout, torch.device("cpu"), meshed=False))
    ids = torch.zeros(2, 32, dtype=torch.int64, device="meta")
    # In 2.11 the meta device lacks the bfloat16 head's matmul into float32, which CUDA has.
    labels = ids if config.float8.head or torch.__version__ >= "2.13" else None
    model(ids, ids, labels).sum().backward()
    assert all(each.grad.shape == each.shape for each in model.parameters())


@pytest.mark.parametrize("rowwise", [False, True])
def test_the_cpu_matmul_is_the_product_of_the_scaled_values(rowwise):
    from titanlite.shims.float8 import provide_cpu_matmul

    provide_cpu_matmul()
    a, b = torch.randn(32, 48).to(torch.float8_e5m2), torch.randn(16, 48).to(torch.float8_e4m3fn).T
    scale_a, scale_b = (torch.rand(32, 1), torch.rand(1, 16)) if rowwise else torch.rand(2)
    found = torch._scaled_mm(a, b, scale_a, scale_b, out_dtype=torch.float32)
    torch.testing.assert_close(found, (a.float() * scale_a) @ (b.float() * scale_b))


def test_cast_losses_worked_out_by_hand():
    found = cast_losses(torch.tensor([0.0, 3.0, 4.0, 12.0]), torch.tensor([0.0, 0.0, 0.0, 12.0]))
    assert found.tolist() == pytest.approx([2 / 3, 5 / 13])


def health(name, size=1, outlier=False):
    engine, twin = build(case(name), size), build(case(name), size)
    for each in (engine, twin) if outlier else ():
        each.weights()["layers.1.attention.out.weight"][0, 0] = 1e4
    with measuring_health(
        engine.parts, engine.policy.float8, engine.world.device, engine.world.max
    ) as tags:
        step(engine, 1)
    step(twin, 1)

    unchanged = all(
        torch.equal(local(a), local(b))
        for a, b in zip(*(e.weights().values() for e in (engine, twin)), strict=True)
    )
    return tags, unchanged


def test_health_finds_the_layer_that_an_outlier_ruins(log):
    tensorwise, rowwise = (
        health(name, outlier=True)[0] for name in ("tensorwise accumulate", "rowwise full")
    )
    tag = "float8_underflow/layers.1.attention.out.weight"
    assert len(tensorwise) == 2 * 4 * 3 * 2
    assert tensorwise[tag] > 0.9 and rowwise[tag] == pytest.approx(
        1 / 64, abs=0.002
    )  # it ruins one row of 64
    assert (
        0.02 < tensorwise["float8_error/layers.0.attention.qkv.weight"] < 0.03
    )  # three bits of mantissa
    assert 0.04 < tensorwise["float8_error/layers.0.attention.qkv.grad_output"] < 0.06  # two bits
    assert "underflow in layers.1.attention" in log.text


def health_in_layouts():

    with interpreted():
        names = (
            "fsdp tensorwise gather8 compile op",
            "tp tensorwise qwen3",
            "pp zerobubble rowwise",
            "cp rowwise full",
        )
        return [health(name, 2) for name in supported(names)]


def test_measuring_health_does_not_change_the_run():
    for tags, unchanged in run_ranks(2, health_in_layouts)[0]:
        assert unchanged and len(tags) in (48, 96) and max(tags.values()) < 0.1
