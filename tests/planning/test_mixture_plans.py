"""Plans for mixtures of experts, against published sizes, figures by hand and trying everything.

test_dry_run.py holds their memory and their traffic to traced steps.
"""

import dataclasses
import itertools
import json

import pytest
import torch
from harness import words

from benchmarks.tables import TABLES
from titanlite.cli import plan as command
from titanlite.config import load_config, model_shape
from titanlite.config.devices import parse_device
from titanlite.config.roles import Inventory, Role, describe_weight, stock_inventory
from titanlite.errors import ConfigError
from titanlite.models import Decoder
from titanlite.planning.memory import GIB, estimate_ranks, usable_gib
from titanlite.planning.search import Search
from titanlite.planning.speed import estimate_speed
from titanlite.planning.workload import plan_workload

pytestmark = pytest.mark.skipif(torch.__version__ < "2.13", reason="expert parallelism needs it")
A3B, A22B = "--job.config_file qwen3_30b_a3b", "--model.flavor 235B-A22B"
EP = "--parallelism.expert_parallel_degree"
EXPERTS = 48 * 128 * 3 * 2048 * 768  # the parameters of all of 30B-A3B's experts
OTHERS = 30_532_122_624 - EXPERTS


@pytest.fixture
def plan(capsys):
    def run(*flags, text=False):
        command.main(words(A3B, *flags, "" if text else "--json"))
        printed = capsys.readouterr().out
        return printed if text else json.loads(printed)

    return run


def job_of(size, *flags):
    config = load_config(words(A3B, *flags))
    return plan_workload(config, model_shape(config.model), size)


@pytest.mark.parametrize(("flags", "total", "active"), [("", 30.5, 3.3), (A22B, 235, 22)])
def test_the_sizes_are_the_published_ones_and_the_built_models(plan, flags, total, active):
    found, shape = plan(flags, "--world-size 64"), job_of(64, flags).shape
    assert found["parameters"] / 1e9 == pytest.approx(total, rel=0.002)
    assert found["active_parameters"] / 1e9 == pytest.approx(active, rel=0.02)
    with torch.device("meta"):
        built = list(Decoder(shape).parameters())
    used = sum(each[:8].numel() if each.ndim == 3 else each.numel() for each in built)
    assert found["parameters"] == sum(each.numel() for each in built)
    assert found["active_parameters"] == used
    attention = 12 * shape.n_layers * shape.n_heads * 128 * 4096
    assert found["flops_per_token"] == 6 * (used - 151936 * shape.dim) + attention


@pytest.mark.parametrize(
    ("size", "flags", "stored", "shards"),
    [
        (8, "", 16, 8),
        (8, f"{EP} 8 --parallelism.data_parallel_replicate_degree 8", 16, 1),
        (64, f"{EP} 8 --parallelism.data_parallel_replicate_degree 8", 16, 8),
        (256, f"{EP} 8", 1, 256),
        (24, "", 6, 24),  # the fullest ranks have 6 of the 128
    ],
)
def test_a_rank_stores_whole_experts(plan, size, flags, stored, shards):
    weights = plan(flags, f"--world-size {size}")["memory_gib"]["weights"]
    assert weights == pytest.approx(4 * (EXPERTS * stored / 128 + OTHERS / shards) / GIB)


def test_a_stack_in_a_dense_models_own_block_is_counted():
    config = load_config(["--model.flavor=1B"])
    shape = model_shape(config.model)
    stack = describe_weight("layers.0.stack", (8, 2**12, 2**13), Role(experts=True))
    inventory = Inventory(stock_inventory(shape).weights | {"layers.0.stack": stack})
    plain, own = (plan_workload(config, shape, 2, None, each) for each in (None, inventory))
    assert estimate_ranks(own)[0].weights - estimate_ranks(plain)[0].weights == pytest.approx(0.5)


@pytest.mark.parametrize(("size", "rate"), [(8, 1e7), (16, 2e6)])
def test_the_exchanges_bytes_and_time_by_hand(size, rate):
    """Across two hosts, half of the rows take the network, and that decides the time."""
    device = "memory_gib=80,bf16_tflops=300,link_gbs=0.01,network_gbs=0.001"
    sent = estimate_speed(job_of(size, f"{EP} {size}"), parse_device(device)).traffic["expert"]
    # Rows go there and back in forward and in backward, and there once more to be recomputed.
    rows = 48 * 4 * 4096 * 8
    whole = rows * (5 * 2048 * 2 + 3 * 4)
    assert sent.sent == pytest.approx(whole * (size - 1) / size)
    crossing = sent.sent if size == 8 else whole
    assert sent.seconds == pytest.approx(crossing / (0.75 * rate), rel=1e-4)


def test_the_gain_of_float8_experts_by_hand():
    """Where moving bytes is free, their three matmuls get faster by 2 x 0.85."""
    device = parse_device("memory_gib=80,bf16_tflops=1,float8_tflops=2,memory_gbs=1e6,sustained=1")
    flags = "--activation_checkpoint.mode none --float8.enable"
    wide, narrow = (
        estimate_speed(job_of(1, flags, more), device).tps for more in ("", "--float8.experts")
    )
    flops = 6 * EXPERTS * 8 / 128 / 0.85  # for each token, at the grouped matmuls' rate
    assert 1 / wide - 1 / narrow == pytest.approx(flops * (1 - 1 / 1.7) / 1e12, rel=1e-3)


def test_the_text_names_what_it_assumes(plan):
    printed = plan(f"--world-size 8 {EP} 8", text=True)
    assert "30,532,122,624 parameters, 3,353,032,704 of them active" in printed
    assert "Layout: shard 8, expert 8" in printed and "balanced routing" in printed
    assert "more than their share" in printed and " hours for 10,000 steps" in printed
    assert "more than their share" not in plan("--world-size 8", text=True)


@pytest.mark.parametrize(
    ("size", "device", "exchanges"),
    [(8, "h100-80gb", False), (16, "a100-40gb,network_gbs=3", True)],
)
def test_no_setting_beats_the_searchs_answer(size, device, exchanges):
    """The search skips layouts by bounds on their speed and their memory, and this skips none."""
    job = job_of(size, "--model.n_layers 12 --training.global_batch_size 64")
    device, fastest = parse_device(device), 0
    kinds = ("tensor_parallel", "pipeline_parallel", "expert_parallel", "data_parallel_replicate")
    keys = [f"parallelism.{each}_degree" for each in kinds]
    keys += ["training.local_batch_size", "activation_checkpoint.selective_ac_option"]
    for values in itertools.product((1, 2), (1, 2), (1, 2, 8), (1, 2), (2, 8), ("op", "lean", "1")):
        changes = {"activation_checkpoint.mode": "selective"} | dict(zip(keys, values, strict=True))
        try:
            each = plan_workload(job.config.replace(changes), job.shape, size)
        except ConfigError:
            continue
        if max(rank.total for rank in estimate_ranks(each)) <= 0.95 * usable_gib(device.memory_gib):
            fastest = max(fastest, estimate_speed(each, device).tps)
    best = Search(job.config, job.shape, device).best(size, 1)[0]
    assert best.fits and best.tps >= fastest > 0
    assert (best.work.layout.expert > 1) == exchanges


def test_a_candidates_flags_give_that_candidate(plan):
    flags = "--world-size 24 --model.n_layers 6 --model.dense_layers 0 --device l40s"
    candidates = plan(flags, "--search")["candidates"]
    assert any(EP in each["flags"] for each in candidates)
    for each in candidates:
        again = plan(flags, *each["flags"])
        assert (again["tps"], again["memory_gib"]["total"]) == (each["tps"], each["memory_gib"])


@pytest.mark.slow
def test_the_smallest_world_for_the_larger_flavor(plan):
    found = plan(A22B, "--world-size 8 --search")
    smallest = found["smallest_world_size"]
    assert smallest * 79.1 > 16 * found["parameters"] / GIB
    for size, fits in ((smallest, True), (smallest - 8, False)):
        assert plan(A22B, f"--world-size {size} --search")["candidates"][0]["fits"] == fits


@pytest.mark.parametrize("setting", TABLES["qwen3-30b-a3b"].settings)
def test_the_acceptance_job_is_the_published_marks_and_fits(plan, setting):
    """NeMo Automodel's row has 8 GPUs, 512 sequences of 4,096 tokens, and microbatches of 4."""
    work, shape = TABLES["qwen3-30b-a3b"].settings[setting], job_of(8).shape
    found = plan(*work.flags, work.own_flags, f"--world-size {work.ranks}")
    layout = found["layout"]
    assert (work.ranks, layout["global_batch"], work.seq_len, layout["microbatch"]) == (
        8,
        512,
        4096,
        4,
    )
    sizes = shape.dim, shape.n_layers, shape.n_heads, shape.n_kv_heads, 8 * shape.expert_dim
    others = shape.vocab_size, False, shape.head_dim, shape.n_experts, shape.experts_per_token
    assert dataclasses.astuple(work.model) == ("qwen3", *sizes, *others)
    assert found["memory_gib"]["total"] < 0.95 * found["usable_gib"]
