"""The estimates, against figures worked out by hand; the search, against trying everything; and the command."""

import itertools
import json
import random
import re
import shlex
import sys

import pytest
import torch
from harness import ROOT, TINY, build, policy_of, random_batch, tiny, titanlite, token_file, words
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.memory_model import FAKE, flags_of
from titanlite import train
from titanlite.cli import plan as command
from titanlite.config import load_config, model_shape
from titanlite.config.devices import DEVICES, find_device, parse_device
from titanlite.config.loading import shipped_configs
from titanlite.errors import ConfigError
from titanlite.planning.memory import GIB, estimate_ranks, usable_gib
from titanlite.planning.search import Search
from titanlite.planning.speed import estimate_speed
from titanlite.planning.workload import Workload, plan_workload
from titanlite.run.memory import log_estimate, log_measured

H100 = DEVICES["h100-80gb"]
EIGHT_B = (
    "--model.flavor 8B --training.seq_len 8192 --training.local_batch_size 1 --compile.enable --training.steps 1000 "
    "--validation.no-enable"
)
FULL = "--activation_checkpoint.mode full"
MIXTURE = "--model.n_experts 12 --model.experts_per_token 3 --model.expert_dim 24"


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
    assert found["tokens"] == 1000 * 8 * 8192
    assert found["gpu_hours"] == pytest.approx(found["tokens"] / found["tps"] / 3600)
    assert found["checkpoint_bytes"] == 12 * 8_030_261_248
    printed = plan(
        EIGHT_B, FULL, "--world-size 8 --checkpoint.enable --checkpoint.interval 300", text=True
    )
    assert "65,536,000 tokens" in printed and "7 to 27% above" in printed
    assert "A checkpoint takes 89.7 GiB, and the 4 that are kept take 359.0 GiB." in printed


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--optimizer.name Muon --model.name qwen3 --model.tie_embeddings",
        "--optimizer.name Muon --optimizer.moment_dtype bfloat16",
        f"--optimizer.name Muon {MIXTURE}",
        """--optimizer.groups '[{match = "embedding.*", frozen = true}, {match = "*.down.*", frozen = true}]'""",
    ],
)
def test_the_checkpoints_size_against_a_real_one(plan, tmp_path, flags):
    job = words(
        TINY, flags, "--model.dim 512 --training.steps 1 --checkpoint.enable --validation.no-enable"
    )
    job += words("--training.dataset", token_file(tmp_path), "--job.dump_folder", tmp_path / "run")
    train(load_config(job))
    files = (tmp_path / "run/checkpoint/step-1").iterdir()
    real = sum(each.stat().st_size for each in files)
    assert 0.97 * real < plan(*map(shlex.quote, job))["checkpoint_bytes"] < real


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
    """The assumed rates were chosen with these figures in view, so this only guards the rates."""
    job = job_of(64, "--activation_checkpoint.mode selective", flags)
    assert estimate_speed(job, DEVICES["a100-80gb"]).tps == pytest.approx(published, rel=0.15)


class Arithmetic(TorchDispatchMode):
    """Counts the FLOPs of the matmuls and of the causal attention that really run."""

    def __init__(self):
        super().__init__()
        self.matmuls = self.attention = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function._opname == "grouped_mm":
            self.matmuls += 2 * args[0].numel() * args[1].shape[-1] / 0.85  # their assumed rate
        elif function._opname in ("mm", "addmm_"):
            self.matmuls += 2 * args[-2].numel() * args[-1].shape[1]
        elif "flash_attention" in function._opname:
            # Each of its matmuls covers half of the square: two in forward, and five in backward.
            matmuls = 5 if "backward" in function._opname else 2
            self.attention += matmuls * args[0].numel() * args[0].shape[2]
        return function(*args, **kwargs or {})


@pytest.mark.parametrize(
    "flags",
    [
        "--activation_checkpoint.mode none --training.global_batch_size 6",
        "--activation_checkpoint.mode selective --activation_checkpoint.selective_ac_option op",
        "--activation_checkpoint.mode selective --activation_checkpoint.selective_ac_option lean",
        FULL,
        """--optimizer.groups '[{match = "head.*", frozen = true}]'""",
        f"{MIXTURE} --activation_checkpoint.mode none --model.dense_layers 0",
        f"{MIXTURE} --activation_checkpoint.mode selective --activation_checkpoint.selective_ac_option op",
        f"{MIXTURE} --activation_checkpoint.mode selective --activation_checkpoint.selective_ac_option lean",
        f"{MIXTURE} {FULL}",
        f"""{MIXTURE} --optimizer.groups '[{{match = "*.experts.*", frozen = true}}]'""",
    ],
)
def test_the_time_of_a_step_follows_the_arithmetic_that_it_does(flags):
    engine = build(tiny(flags))
    with Arithmetic() as counted:
        engine.runner.train(random_batch(engine))
    # Only arithmetic takes time on this device, which does 1,000 FLOPs a second in float32.
    device = parse_device("memory_gib=1,bf16_tflops=1.6e-8,sustained=1,memory_gbs=1e6")
    seconds = estimate_speed(Workload(engine.config, engine.policy), device).seconds
    assert 1000 * seconds == pytest.approx(counted.matmuls + counted.attention / 0.7)


def test_the_time_of_communication_by_hand():
    """With arithmetic out of the way, a step lasts as long as its bytes take on a slow link."""
    device = parse_device("memory_gib=80,bf16_tflops=1e6,memory_gbs=1e6,link_gbs=0.01")
    # Of 8 replicas each sends 7/8 of its float32 gradients twice, at 75% of 10 MB/s.
    job = job_of(8, EIGHT_B, "--parallelism.data_parallel_replicate_degree 8")
    seconds = 2 * 7 / 8 * 4 * 8_030_261_248 / 7.5e6
    assert estimate_speed(job, device).seconds == pytest.approx(seconds, rel=1e-4)


def test_the_gain_of_float8_by_hand(plan):
    """Where moving bytes is free, only the blocks' matmuls get faster, by 2 x 0.95 or 2 x 0.85."""
    device = "--device memory_gib=80,bf16_tflops=1,float8_tflops=2,memory_gbs=1e6"
    speedups = plan(EIGHT_B, "--activation_checkpoint.mode none", device)["float8"]["speedups"]
    blocks = 6 * 32 * 4096 * (6144 + 4096 + 3 * 14336)  # FLOPs for each token
    rest = 6 * 128256 * 4096 + 32 * 7 * 4096 * 8192 / 0.7  # the head, and attention
    for recipe, faster in (("tensorwise", 1.9), ("rowwise", 1.7)):
        expected = (blocks + rest) / (blocks / faster + rest)
        assert speedups[recipe] == pytest.approx(expected, rel=1e-3)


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


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise", "rowwise_with_gw_hp"])
def test_float8_is_not_advised_when_it_is_on(plan, recipe):
    plain = f"{EIGHT_B} --world-size 8"
    job = f"{plain} --float8.enable --float8.recipe_name {recipe}"
    printed, found = plan(job, text=True), plan(job)
    assert f"Float8 is on, with {recipe} scales" in printed and "--" not in printed
    assert found["float8"]["flags"] == []
    assert found["float8"]["speedups"] == {recipe: pytest.approx(found["tps"] / plan(plain)["tps"])}
    assert plan(job, "--compile.no-enable")["float8"]["flags"] == ["--compile.enable", "true"]


def test_the_search_leaves_a_margin_if_it_can(plan):
    """On a device that only just holds the fastest setting, it picks a leaner one."""
    job = f"{EIGHT_B} --model.flavor 1B --search --device"

    def device_for(gib):
        return f"h100-80gb,memory_gib={(gib * 1.01 + 2) / 0.95}"

    fastest = plan(job, "h100-80gb")["candidates"][0]
    found = plan(job, device_for(fastest["memory_gib"]))
    assert max(each["memory_gib"] for each in found["candidates"]) <= 0.95 * found["usable_gib"]
    leanest = plan(job, device_for(1))["candidates"][0]
    printed = plan(job, device_for(leanest["memory_gib"]), *leanest["flags"], text=True)
    assert "None leaves 5%" in printed and "a real run may still run out" in printed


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
        if max(each.total for each in estimate_ranks(job)) <= 0.95 * usable_gib(device.memory_gib):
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


def test_a_search_goes_on_past_an_invalid_layout(plan, log):
    found = plan(EIGHT_B, "--training.global_batch_size 4 --world-size 8 --search")
    assert "cannot be shared by 8" in log.text and found["tps"] == found["candidates"][0]["tps"]


@pytest.mark.parametrize("name", sorted(set(shipped_configs()) - {"debug_model", "tiny_muon"}))
def test_shipped_configs_fit_and_are_near_the_best(name):
    """This guards the configs. The tests around it hold the estimates to other references."""
    path = shipped_configs()[name]
    size = int(path.read_text().splitlines()[1].split()[2])  # "# For 8 GPUs of 80 GB"
    job = job_of(size, "--job.config_file", path)
    assert max(each.total for each in estimate_ranks(job)) < 0.95 * usable_gib(H100.memory_gib)
    best = Search(job.config, job.shape, H100).best(size, 1)[0]
    assert estimate_speed(job, H100).tps > 0.98 * best.tps


@pytest.mark.parametrize(("size", "case"), FAKE)
def test_whole_models_against_their_traced_peaks(size, case):
    """The peaks are those that scripts/check_memory_model.py measured for the manual."""
    row = rf"\| {re.escape(case)} \| {size} \| fake \| [\d.]+ \| ([\d.]+) "
    traced = float(re.search(row, (ROOT / "docs/planning.md").read_text())[1])
    estimates = estimate_ranks(job_of(size, *flags_of(case)))
    assert max(each.total for each in estimates) == pytest.approx(traced, rel=0.05)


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
