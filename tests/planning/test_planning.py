"""The estimates, against figures worked out by hand; the search, against trying everything; and the command."""

import itertools
import json
import random
import re
import sys

import pytest
import torch
from harness import policy_of, tiny, titanlite, words

from titanlite.cli import plan as command
from titanlite.config import load_config, model_shape
from titanlite.config.devices import DEVICES, find_device, parse_device
from titanlite.config.loading import shipped_configs
from titanlite.errors import ConfigError
from titanlite.parallel.layout import resolve_layout
from titanlite.planning.memory import GIB, estimate_ranks, usable_gib
from titanlite.planning.search import Search
from titanlite.planning.speed import estimate_speed
from titanlite.planning.workload import plan_workload
from titanlite.run.memory import log_estimate, log_measured

H100 = DEVICES["h100-80gb"]
EIGHT_B = (
    "--model.flavor 8B --training.seq_len 8192 --training.local_batch_size 1 --compile.enable --training.steps 1000 "
    "--validation.no-enable"
)
FULL = "--activation_checkpoint.mode full"


@pytest.fixture
def plan(capsys):
    def run(*flags, text=False):
        command.main(words(*flags, "" if text else "--json"))
        printed = capsys.readouterr().out
        return printed if text else json.loads(printed)

    return run


def job_of(size, *flags):
    config = load_config(words(*flags))
    return plan_workload(config, model_shape(config.model), size)


def test_llama3_8b_on_8_gpus(plan):
    found = plan(EIGHT_B, FULL, "--world-size 8 --device h100-80gb")
    parts = found["memory_gib"]
    assert (found["parameters"], found["fits"]) == (8_030_261_248, True)
    assert found["flops_per_token"] == 6 * (8_030_261_248 - 128256 * 4096) + 12 * 32 * 4096 * 8192
    assert parts["weights"] == pytest.approx(8_030_261_248 * 4 / 8 / GIB, rel=1e-5)
    assert parts["weights"] == pytest.approx(3.77, rel=0.01)  # as torchtitan logs it
    assert parts["optimizer"] == 2 * parts["weights"]
    assert parts.pop("total") == pytest.approx(sum(parts.values()))
    # Two gathers in bfloat16, one of them without the head, and a reduction in float32; a rank sends 7/8 of each.
    sent = (8 * 8_030_261_248 - 2 * 128256 * 4096) * 7 / 8
    idle = dict.fromkeys(["tensor", "context", "replicate", "pipeline"], 0)
    assert found["sent_bytes_per_step"] == idle | {"shard": pytest.approx(sent, rel=1e-5)}
    assert found["mfu"] == pytest.approx(100 * found["tps"] * found["flops_per_token"] / 989e12)
    assert found["days"] == pytest.approx(1000 * 8192 / found["tps"] / 86400)


def test_offloading_moves_the_state_to_the_host(plan):
    assert not plan(EIGHT_B, FULL)["fits"]
    found = plan(EIGHT_B, FULL, "--training.enable_cpu_offload")
    assert found["fits"] and found["memory_gib"]["weights"] == 0
    assert found["host_gib"] == pytest.approx(16 * 8_030_261_248 / GIB, rel=1e-5)


def test_each_checkpointing_mode_trades_speed_for_memory():
    selective = "--activation_checkpoint.mode selective --activation_checkpoint.selective_ac_option"
    modes = ["--activation_checkpoint.mode none", f"{selective} op", f"{selective} lean", FULL]
    jobs = [job_of(8, EIGHT_B, mode) for mode in modes]
    for more, less in itertools.pairwise(jobs):
        assert estimate_ranks(more)[0].total > estimate_ranks(less)[0].total
        assert estimate_speed(more, H100).tps > estimate_speed(less, H100).tps


@pytest.mark.parametrize(
    ("flags", "published"),
    [
        ("--model.flavor 8B --training.seq_len 8192 --training.local_batch_size 1", 2904),
        (f"--model.flavor 70B --training.seq_len 8192 --training.local_batch_size 1 {FULL}", 331),
        (
            "--model.name llama2 --model.flavor 13B --training.seq_len 4096 --training.local_batch_size 2",
            1914,
        ),
    ],
)
def test_speed_is_near_torchtitans_on_64_a100s(flags, published):
    job = job_of(64, "--activation_checkpoint.mode selective", flags)
    assert estimate_speed(job, DEVICES["a100-80gb"]).tps == pytest.approx(published, rel=0.15)


def test_float8_advice(plan):
    advice = plan(EIGHT_B, "--world-size 8")["float8"]
    assert (
        advice["recipe"] == "tensorwise"
        and advice["speedups"]["tensorwise"] > advice["speedups"]["rowwise"] > 1
    )
    gain = (
        plan(EIGHT_B, "--world-size 8", *advice["flags"])["tps"]
        / plan(EIGHT_B, "--world-size 8")["tps"]
    )
    assert gain == pytest.approx(advice["speedups"]["tensorwise"])
    assert "no float8 matmul" in plan(EIGHT_B, "--world-size 8 --device a100-80gb", text=True)
    assert "Float8 should not pay" in plan("", text=True)
    # 3 ranks cannot gather these rows in float8, which is no reason against float8 itself.
    advice = plan(EIGHT_B, "--world-size 3")["float8"]
    assert (
        advice["recipe"] == "tensorwise"
        and "--float8.enable_fsdp_float8_all_gather" not in advice["flags"]
    )


def test_a_candidates_flags_give_that_candidate(plan):
    choose = random.Random(0).choice
    for _ in range(4):
        model = choose(
            ["--model.flavor 8B", "--model.flavor 1B", "--model.name qwen3 --model.flavor 14B"]
        )
        extra = choose(
            ["", "--float8.enable --float8.enable_fsdp_float8_all_gather", "--optimizer.name Muon"]
        )
        flags = f"{EIGHT_B} {model} {extra} --world-size {choose([8, 12, 16])} --training.global_batch_size 48"
        flags += f" --device {choose(['h100-80gb', 'a100-40gb', 'l40s'])}"
        candidates = plan(flags, "--search")["candidates"]
        assert [each["tps"] for each in candidates] == sorted(
            (each["tps"] for each in candidates), reverse=True
        )
        for each in candidates:
            again = plan(flags, *each["flags"])
            assert (again["fits"], again["tps"]) == (each["fits"], each["tps"])
            assert (again["memory_gib"]["total"], again["layout"]["global_batch"]) == (
                each["memory_gib"],
                48,
            )


def test_no_setting_beats_the_searchs_answer():
    config = load_config(words(EIGHT_B, "--training.global_batch_size 16"))
    shape, device, fastest = model_shape(config.model), parse_device("a100-40gb,link_gbs=60"), 0
    degrees = [
        f"parallelism.{each}_degree"
        for each in ("tensor_parallel", "context_parallel", "pipeline_parallel")
    ]
    keys = [*degrees, "training.local_batch_size", "activation_checkpoint.selective_ac_option"]
    for *values, once in itertools.product(
        *[(1, 2, 4)] * 3, (1, 2, 16), ("op", "lean", "1"), (False, True)
    ):
        changes = {"activation_checkpoint.mode": "selective", "training.gather_once_per_step": once}
        try:
            job = plan_workload(
                config.replace(changes | dict(zip(keys, values, strict=True))), shape, 8
            )
        except ConfigError:
            continue
        if max(each.total for each in estimate_ranks(job)) <= usable_gib(device.memory_gib):
            fastest = max(fastest, estimate_speed(job, device).tps)
    best = Search(config, shape, device).best(8)[0]
    assert best.fits and best.tps >= fastest > 0


@pytest.mark.parametrize("batch", [-1, 64])
def test_when_nothing_fits_it_names_the_smallest_world(plan, batch):
    flags = f"{EIGHT_B} --model.flavor 70B --training.global_batch_size={batch} --search"
    found = plan(flags, "--world-size 8")
    smallest = found["smallest_world_size"]
    assert not found["fits"] and [each["fits"] for each in found["candidates"]] == [False]
    assert smallest * 79.1 > 16 * found["parameters"] / GIB
    assert plan(flags, f"--world-size {smallest}")["candidates"][0]["fits"]
    assert not plan(flags, f"--world-size {smallest - 8}")["candidates"][0]["fits"]
    assert f"The smallest world size that would is {smallest}." in plan(
        flags, "--world-size 8", text=True
    )


def test_a_job_that_no_cluster_holds(plan):
    assert "Nothing fits at any world size" in plan(
        EIGHT_B, "--training.seq_len 67108864 --search", text=True
    )


@pytest.mark.parametrize(
    "flags",
    [
        "--parallelism.tensor_parallel_degree 4",
        "--training.global_batch_size 7",
        "--parallelism.pipeline_parallel_degree 2",
    ],
)
def test_an_invalid_layout_gets_the_trainers_error(plan, flags):
    config = load_config(words(EIGHT_B, flags))
    with pytest.raises(ConfigError) as trainers:
        resolve_layout(config, model_shape(config.model), 6)
    with pytest.raises(ConfigError) as ours:
        plan(EIGHT_B, flags, "--world-size 6")
    assert ours.value.problems == trainers.value.problems


def test_a_search_goes_on_past_an_invalid_layout(plan, log):
    found = plan(EIGHT_B, "--training.global_batch_size 4 --world-size 8 --search")
    assert "cannot be shared by 8" in log.text and found["tps"] == found["candidates"][0]["tps"]


@pytest.mark.parametrize("name", sorted(set(shipped_configs()) - {"debug_model"}))
def test_shipped_configs_fit_and_are_near_the_best(name):
    path = shipped_configs()[name]
    size = int(path.read_text().splitlines()[1].split()[2])  # "# For 8 GPUs of 80 GB"
    job = job_of(size, "--job.config_file", path)
    assert max(each.total for each in estimate_ranks(job)) < 0.95 * usable_gib(H100.memory_gib)
    assert (
        estimate_speed(job, H100).tps
        > 0.98 * Search(job.config, job.shape, H100).best(size, 1)[0].tps
    )


def test_devices():
    assert all(parse_device(name.upper()) == device for name, device in DEVICES.items())
    assert parse_device("H100") == find_device("NVIDIA H100 80GB HBM3") == H100
    assert find_device("NVIDIA A100-SXM4-40GB") == DEVICES["a100-40gb"]
    slower = parse_device("h100-80gb, network_gbs=25, per_host=4")
    assert (slower.network_gbs, slower.per_host, slower.bf16_tflops) == (25, 4, 989)
    own = parse_device("memory_gib=48,bf16_tflops=300")
    assert (own.memory_gib, own.bf16_tflops, own.float8_tflops) == (48, 300, None)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--device h100-40gb", "is not a known device"),
        ("--device h100-80g", "Did you mean h100-80gb"),
        ("--device memory_gib=48", "bf16_tflops=300"),
        ("--device ''", "is not a known device"),
        ("--device h200,memory=48", "Did you mean memory_g"),
        ("--device h200,memory_gib=nan", "positive number"),
        ("--device h200,per_host=2.5", "whole number"),
        ("--device h200,sustained=70", "up to 1"),
        ("--world-size 0", "from 1 to 16384"),
        ("--world-size 1000000000", "from 1 to 16384"),
        ("--float8.enable --float8.filter_fqns nonesuch", "matches no layer"),
    ],
)
def test_bad_input(plan, flags, message):
    with pytest.raises(ConfigError, match=message):
        plan(flags)


def test_a_pretrained_model_gives_the_shape(plan, tmp_path):
    sizes = {
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
    }
    table = sizes | {"model_type": "llama", "vocab_size": 320, "tie_word_embeddings": True}
    (tmp_path / "config.json").write_text(json.dumps(table))
    found = plan("--checkpoint.initial_load_path", tmp_path, "--model.tokenizer_path bytes")
    assert found["parameters"] == 2 * (4 * 64 * 64 + 3 * 64 * 128 + 2 * 64) + 64 + 320 * 64


def test_planning_needs_no_torch():
    program = "import sys, titanlite.cli as cli; cli.main(); assert 'torch' not in sys.modules"
    flags = "plan --job.config_file llama3_70b --float8.enable --world-size 64 --search"
    printed = titanlite(flags, program=(sys.executable, "-c", program)).stdout
    for expected in (
        "Estimated memory",
        "It fits",
        "Estimated speed",
        "Assumed: 70% of 989 TFLOPS",
        "\n5. ",
    ):
        assert expected in printed


def test_a_traced_peak_overrules_the_estimate(plan, monkeypatch):
    monkeypatch.setattr(
        "titanlite.planning.dry_run.dry_run", lambda *_: 100 * GIB
    )  # as a block of the user's own may cause
    assert plan("")["fits"] and not plan("--dry-run")["fits"]


def test_the_trainers_lines(log, monkeypatch):
    config, cpu = tiny(), torch.device("cpu")
    for report in (log_estimate, log_measured):
        report(config, policy_of(config), cpu)
    assert "estimated to peak" in log.text and "peaked at" in log.text
    assert "out of memory" not in log.text
    # The second of two stages has half of the layers, with 16 bytes of state for each parameter,
    # and 4 for its gathered copy.
    monkeypatch.setenv("RANK", "1")
    flags = "--model.flavor 405B --model.n_layers 1000 --training.local_batch_size 2"
    config = load_config(words(EIGHT_B, FULL, flags, "--parallelism.pipeline_parallel_degree 2"))
    log_estimate(config, policy_of(config, 2), cpu)
    assert "will probably run out of memory" in log.text
    state = 500 * (16384 * (128 + 16 + 128) * 128 + 3 * 16384 * 53248) * (16 + 4) / GIB
    estimate = float(re.findall(r"peak at ([\d.]+) GiB", log.text)[-1])
    assert estimate == pytest.approx(state, rel=0.03)
