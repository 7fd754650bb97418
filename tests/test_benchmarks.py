"""The benchmarks' arithmetic and their command line. tests/stand_in/ has what needs the stand-in."""

import shlex
import sys

import pytest
from harness import ROOT, titanlite

from benchmarks import acceptance, compare, measured, profile_check
from benchmarks.measured import Timing
from benchmarks.pricing import Kernel
from benchmarks.profile_check import LABEL
from benchmarks.stand_in.environment import prepare
from benchmarks.tables import TABLES
from benchmarks.worker.ours import flags_of
from titanlite.config import load_config


@pytest.mark.parametrize(
    ("kernel", "milliseconds"),
    [
        (Kernel("triton", "", bytes=2.8e9), 1.002),
        (Kernel("aten", "", bytes=0, launches=500), 1),
        (Kernel("matmul", "", bytes=2.8e9, flops=1.4e12), 2.002),
        (Kernel("matmul", "", bytes=8.4e9, flops=1.4e12), 3.002),
        (Kernel("float8 matmul", "", bytes=0, flops=1.3e12), 1.002),
        (Kernel("attention", "", bytes=0, flops=1.1e12), 2.002),
    ],
)
def test_prices(kernel, milliseconds):
    assert kernel.seconds * 1e3 == pytest.approx(milliseconds)


@pytest.mark.parametrize("name", TABLES)
def test_every_table_is_a_valid_job(name):
    for work in TABLES[name].settings.values():
        config = load_config(flags_of(work))
        tokens = config.training.global_batch_size * config.training.seq_len
        assert (tokens, config.float8.enable) == (work.rank_tokens * work.ranks, work.float8)


def test_the_peer_runs_the_same_job_beside_our_float8_head():
    head, plain = TABLES["llama3-8b-float8-head"].first, TABLES["llama3-8b-float8"].first
    assert head != plain == head.for_trainer("peer")


def test_choosing_settings():
    def settings(names, **options):
        return {k: [*each.settings] for k, each in compare.choose(names.split(), **options).items()}

    names = "llama3-1b-bf16 llmq-float8"
    assert settings(names, for_model=False) == {
        "llama3-1b-bf16": ["none", "op"],
        "llmq-float8": ["blocks", "head"],
    }
    assert settings(names, for_model=True)["llama3-1b-bf16"] == ["none"]
    both = "llama3-1b-bf16:op llama3-1b-bf16:none"
    assert settings(both, for_model=True) == {"llama3-1b-bf16": ["op", "none"]}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("llama9", "llama9 is not a table"),
        ("llmq-float8:op", "Use blocks, head"),
        ("--modelled cpu-32k", "Leave out --modelled"),
        ("--modelled --rounds 2", "--rounds does not go with --modelled"),
        ("--kernels 5", "--kernels needs --modelled"),
        ("--rounds 0", "at least 1"),
    ],
)
def test_bad_arguments_are_refused(arguments, message, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["benchmark.py", *shlex.split(arguments)])
    with pytest.raises(SystemExit) as refusal:
        compare.main()
    assert message in f"{refusal.value} {capsys.readouterr().err}"


def test_a_named_environment_without_cuda_is_refused_and_left_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("TITANLITE_CUDA_ENV", str(tmp_path))
    with pytest.raises(SystemExit, match="CUDA build of torch"):
        prepare()
    assert not list(tmp_path.iterdir())


def test_measured_ratios_are_taken_within_a_round_at_each_trainers_best(capsys):
    def found(none, op, peer):  # the peer runs out of memory without checkpointing
        speeds = {("ours", "none"): none, ("ours", "op"): op, ("peer", "op"): peer}
        return {run: Timing(each, 4 if run[0] == "peer" else 3, 1) for run, each in speeds.items()}

    rounds = [found(110, 90, 100), found(200, 260, 200), found(60, 50, 50)]
    measured.print_rows("job", TABLES["llama3-1b-bf16"], rounds)
    assert capsys.readouterr().out.splitlines() == [
        "| `job:none` |  | 110 / - | 3.00 / out of memory |",
        "| `job:op` | **1.00** (0.90 to 1.30) | 90 / 100 | 3.00 / 4.00 |",
        "| `job`, each at its best | **1.20** (1.10 to 1.30) |  |  |",
    ]


def test_the_best_setting_is_compared_with_a_published_mark(capsys):
    speeds = {"fsdp": 6_020, "expert-parallel": 3_000}
    found = {("ours", setting): Timing(each, 3, 1) for setting, each in speeds.items()}
    measured.print_rows("job", TABLES["qwen3-30b-a3b"], [found])
    assert capsys.readouterr().out.endswith("(published) | **0.50** (0.50 to 0.50) | 12,040 |  |\n")


def test_on_a_cpu_the_trainers_take_turns(tmp_path, monkeypatch):
    """A stand-in for each worker notes each step that it takes."""
    worker, notes = tmp_path / "worker.py", tmp_path / "notes"
    worker.write_text(f"""
import json, sys
from multiprocessing.connection import Connection
trainer, result, pipe = sys.argv[1], sys.argv[2], Connection(int(sys.argv[3]))
for step in range(3):
    pipe.send("ready"), pipe.recv()
    with open({str(notes)!r}, "a") as file:
        file.write(trainer[0])
with open(result, "w") as file:
    json.dump(dict(tokens_per_second=4, gib=1, parameters=7), file)
""")
    monkeypatch.setattr(
        measured, "worker_arguments", lambda trainer, _, work, file: [worker, trainer, file]
    )
    rounds = measured.measure(TABLES["cpu-32k"], dict.fromkeys(["ours", "peer"], sys.executable), 2)
    assert notes.read_text() == "opopop" + "popopo"
    assert rounds == [{(each, "none"): Timing(4, 1, 7) for each in ("ours", "peer")}] * 2


def test_kernels_are_matched_to_calls_by_correlation_and_not_by_time():
    def event(category, start, duration, name="", correlation=None):
        details = {"correlation": correlation}
        return {"cat": category, "name": name, "ts": start, "dur": duration, "args": details}

    events = [
        {"ph": "M", "name": "process_name"},
        event("cuda_runtime", 1, 1, correlation=5),  # before any call
        event("cpu_op", 30, 10, f"{LABEL}2"),
        event("cpu_op", 10, 10, f"{LABEL}0"),
        event("cpu_op", 11, 8, "aten::mm"),
        event("cpu_op", 22, 1, f"{LABEL}1"),  # a view
        event("cuda_runtime", 12, 1, correlation=6),
        event("cuda_runtime", 15, 1, correlation=7),
        event("cuda_runtime", 25, 1, correlation=8),  # between two calls
        event("cuda_driver", 31, 1, correlation=9),
        event("gpu_memcpy", 3, 250, correlation=5),
        event("gpu_memset", 32, 1000, correlation=6),  # it runs during the last call
        event("kernel", 1032, 2000, correlation=7),
        event("kernel", 3032, 500, correlation=8),
        event("kernel", 3532, 4000, correlation=9),
    ]
    times = profile_check.device_times(events, on_gpu=True)
    assert times == {None: [0.25, 0.5], 0: [1, 2], 2: [4]}
    calls = [Kernel("matmul", "mm", 0), Kernel("aten", "view", 1e9), Kernel("triton", "silu", 0)]
    paired = [
        (each.name, each.launches, time) for each, time in profile_check.pair_up(calls, times)
    ]
    assert paired == [("launches that the meter missed", 0, 0.75), ("mm", 2, 3), ("silu", 1, 4)]


@pytest.mark.parametrize(
    ("measured_ms", "misses"),
    [
        ((100, 10, 0.1), []),
        ((110, 14, 1), []),  # the last is far off, but too small to matter
        ((100, 16, 0.1), ["norm"]),
        ((100, 6, 0.1), ["norm"]),
        ((100, 10, 5), ["tiny"]),
        ((130, 10, 0.1), ["the whole step"]),
        ((80, 10, 0.1), ["the whole step"]),
    ],
)
def test_the_verdict_on_a_profile(measured_ms, misses, capsys):
    kernels = [  # modelled at 100, 10 and 0.1 ms
        Kernel("matmul", "mm", bytes=0, flops=70e12),
        Kernel("triton", "norm", bytes=28e9),
        Kernel("aten", "tiny", bytes=0.28e9),
    ]
    assert profile_check.compare(list(zip(kernels, measured_ms, strict=True))) == misses
    assert f"| matmul | {70e3 / measured_ms[0]:.4g} TFLOP/s |" in capsys.readouterr().out


def test_an_empty_profile_is_no_pass():
    with pytest.raises(SystemExit, match="no kernels"):
        profile_check.compare([])


def test_acceptance_covers_the_profile_and_every_gpu_table():
    gpu_tables = {name for name in TABLES if not name.startswith("cpu")}
    assert {"profile", *gpu_tables} <= acceptance.commands(toy=False, wheels=None).keys()


@pytest.mark.slow
def test_the_profile_check_runs_through_torchs_profiler():
    program = (sys.executable, "-m", "benchmarks.profile_check")
    done = titanlite("llama3-8b-bf16 --toy", program=program, cwd=ROOT)
    assert "| the whole step |" in done.stdout and "| mm 32x64x512 float32 |" in done.stdout
