"""The estimates against what the real trainer holds and sends, and the tracker against torch's allocator."""

import dataclasses
import json
import multiprocessing
import re
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
import torch.distributed as dist
from harness import ROOT, policy_of, tiny, titanlite, words
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass_type
from torch.utils._pytree import tree_leaves

from titanlite.config import load_config, model_shape
from titanlite.config.devices import DEVICES
from titanlite.models.declarations import model_inventory
from titanlite.planning.dry_run import dry_run, trace_step
from titanlite.planning.memory import GIB, estimate_ranks
from titanlite.planning.traffic import traffic
from titanlite.planning.workload import Workload, plan_workload
from titanlite.shims.distributed import resolve_group
from titanlite.shims.noise import silence_libraries
from titanlite.shims.tracking import track_memory


def frozen(*patterns):
    groups = ", ".join(f'{{match = "{each}", frozen = true}}' for each in patterns)
    return f"--optimizer.groups '[{groups}]'"


needs_2_13 = pytest.mark.skipif(torch.__version__ < "2.13", reason="expert parallelism needs it")
CHECK = (sys.executable, str(ROOT / "scripts/check_memory_model.py"))
BASE = "--model.flavor 8B --model.n_layers 2 --training.seq_len 8192 --training.local_batch_size 1"
TP, CP, PP, EP = (
    f"--parallelism.{each}_parallel_degree" for each in ("tensor", "context", "pipeline", "expert")
)
NONE = "--activation_checkpoint.mode none"
FULL = "--activation_checkpoint.mode full"
SELECTIVE = "--activation_checkpoint.mode selective --activation_checkpoint.selective_ac_option"
INTERLEAVED = "--parallelism.pipeline_parallel_schedule Interleaved1F1B"
THREE_PASSES = "--training.global_batch_size 24"
MUON = "--optimizer.name Muon --training.seq_len 128 --model.vocab_size 1024"
PIPED = f"{PP} 2 --training.local_batch_size 4 --parallelism.pipeline_parallel_schedule"
CASES = [
    (1, "--model.flavor 1B --training.seq_len 2048"),
    (1, MUON),  # the update is the peak
    (2, f"{MUON} --model.n_layers 4"),  # it takes two rounds of exchanges
    (8, frozen("embedding.*", "head.*")),
    (8, f"--model.n_layers 5 {frozen('embedding.*', 'layers.[012].*')}"),
    (4, f"{PIPED} GPipe"),
    (2, f"{PIPED} ZBVZeroBubble --model.n_layers 4 --activation_checkpoint.mode none"),
    (1, "--training.global_batch_size 2"),
    (8, f"{SELECTIVE} op"),
    (
        8,
        f"--model.flavor 1B {SELECTIVE} 2 {THREE_PASSES} --parallelism.data_parallel_replicate_degree 2",
    ),
    (8, f"{FULL} {THREE_PASSES} --training.gather_once_per_step --training.reduce_once_per_step"),
    (8, f"{FULL} --training.enable_cpu_offload --parallelism.fsdp_reshard_after_forward never"),
    (8, "--model.name qwen3 --optimizer.name Muon --optimizer.moment_dtype bfloat16"),
    (8, f"{TP} 2 {CP} 2 {FULL} --training.local_batch_size 4"),
    (8, f"{TP} 4 {SELECTIVE} lean --float8.enable --float8.enable_fsdp_float8_all_gather"),
    (32, f"{CP} 16 --training.seq_len 65536"),
    (4, f"{PP} 2 --training.local_batch_size 4"),
    (4, f"{PP} 2 --training.local_batch_size 4 --model.n_layers 4 {INTERLEAVED} {FULL}"),
]
# Three of 30B-A3B's layers. Activations are most of the peak, or with SHORT the experts' weights.
A3B = (
    "--model.name qwen3 --model.flavor 30B-A3B --model.n_layers 3 --model.vocab_size 4096 "
    "--training.seq_len 4096 --training.local_batch_size 8"
)
SHORT = f"{NONE} --training.seq_len 128"
LONG_PIPED = f"{NONE} {PP} 2 --model.n_layers 4 --training.seq_len 32768"
MIXTURES = [
    (64, f"{FULL} {EP} 32"),
    (64, f"{SELECTIVE} op {EP} 32"),
    (256, f"{SHORT} {EP} 2"),  # there are more ranks than experts
    (8, f"{SHORT} --model.n_experts 12 --model.expert_dim 4096"),  # FSDP pads them to 16
    (16, f"{LONG_PIPED} {EP} 4"),
]
MORE_MIXTURES = [
    (1, NONE),
    (1, f"{SHORT} --optimizer.name Muon"),
    (64, FULL),
    (64, f"{SELECTIVE} lean"),
    (64, f"{NONE} {EP} 32"),
    (8, f"{SHORT} {EP} 8 --optimizer.name Muon"),
    (8, f"{SHORT} {EP} 2 --parallelism.data_parallel_replicate_degree 2"),
    (8, f"{SHORT} {frozen('*.experts.*')}"),
    (8, f"{SHORT} --training.enable_cpu_offload"),
    (16, f"{FULL} {EP} 16 {TP} 2 {CP} 2"),
    (16, f"{SELECTIVE} op {EP} 16 {TP} 2 --float8.enable"),
    (16, f"{LONG_PIPED} {EP} 8 --parallelism.pipeline_parallel_schedule ZBVZeroBubble"),
    (64, f"{FULL} {EP} 32 --model.n_layers 6 --model.dense_layers 0,2,4"),
]


@pytest.fixture(scope="module")
def in_another_process():
    """A fake process group, and code compiled for it, must not reach other tests."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield lambda *call: pool.submit(*call).result()


class Wire(TorchDispatchMode):
    """The bytes that this rank would send, by axis. Where two axes have the same ranks, the operator tells."""

    def __init__(self, job):
        super().__init__()
        self.layout, self.has_experts, self.sent = job.layout, job.shape.n_experts > 0, Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if any(map(is_traceable_wrapper_subclass_type, types)):
            return NotImplemented
        result, name, layout = function(*args, **kwargs or {}), str(function), self.layout
        if name.startswith(("titanlite.dispatch", "titanlite.combine")):
            size = sum(each.nbytes for each in result)
            self.sent["expert"] += size * (layout.expert - 1) / layout.expert
        if "c10d" not in name or any(each in name for each in ("wait", "wrap", "recv")):
            return result
        size = max(
            each.numel() * each.element_size()
            for each in tree_leaves((args, result))
            if torch.is_tensor(each)
        )
        if "coalesced" in name:  # a list of whole tensors, and one of shards
            size = sum(each.numel() * each.element_size() for each in args[0])
        if "send" in name:
            self.sent["pipeline"] += size
            return result
        boxed = next((each for each in args if isinstance(each, torch.ScriptObject)), None)
        group = resolve_group(args[-1]) if boxed is None else dist.ProcessGroup.unbox(boxed)
        ranks = dist.get_process_group_ranks(group)
        if "all_to_all_single" in name:
            axis = "context"
        elif layout.tensor > 1 and ranks == list(range(ranks[0], ranks[0] + layout.tensor)):
            axis = "tensor"
        else:
            copies = max(layout.replicate, layout.expert_replicate * self.has_experts)
            axis = "replicate" if "allreduce" in name and copies > 1 else "shard"
        self.sent[axis] += size * (len(ranks) - 1) / len(ranks) * (2 if "allreduce" in name else 1)
        return result


def trace_cases(base, cases):
    silence_libraries()
    results = []
    for size, flags in cases:
        config = load_config(words(base, flags))
        job = plan_workload(config, model_shape(config.model), size)
        rank = job.layout.pipeline - 1
        with Wire(job) as wire:
            results.append((dry_run(config, job.policy, rank), wire.sent))
    return results


@pytest.mark.xdist_group("traced")
@pytest.mark.parametrize(
    ("base", "cases"),
    [
        pytest.param(BASE, CASES[::2], id="dense"),
        pytest.param(BASE, CASES[1::2], id="more dense", marks=pytest.mark.slow),
        pytest.param(A3B, MIXTURES, id="mixtures", marks=needs_2_13),
        pytest.param(A3B, MORE_MIXTURES, id="more mixtures", marks=[needs_2_13, pytest.mark.slow]),
    ],
)
def test_estimates_match_traced_steps(in_another_process, base, cases):
    traced = in_another_process(trace_cases, base, cases)
    for (size, flags), (peak, sent) in zip(cases, traced, strict=True):
        config = load_config(words(base, flags))
        job = plan_workload(config, model_shape(config.model), size)
        assert estimate_ranks(job)[-1].total == pytest.approx(peak / GIB, rel=0.1), flags
        for axis, expected in traffic(job, job.ranks[-1], DEVICES["h100-80gb"]).items():
            assert expected.sent == pytest.approx(sent[axis], rel=0.05, abs=2**20), (axis, flags)


def trace_other_blocks():
    """Return the peaks with the stock block, with a sliding window, and with a user's block."""
    peaks, window = [], {"sliding_window": 1024, "windowed_layers": (0,)}
    for flags, changes in (("", {}), ("", window), ("--model.block lab:LabBlock", {})):
        config = load_config(words(BASE, flags, f"{TP} 2 {FULL} --compile.enable"))
        shape = dataclasses.replace(model_shape(config.model), **changes)
        policy = plan_workload(config, shape, 4, None, model_inventory(config.model, shape)).policy
        eager = dict.fromkeys(["compile_blocks", "compile_loss", "compile_update"], False)
        peaks.append(dry_run(config, dataclasses.replace(policy, **eager)))  # to save time
    return peaks


@pytest.mark.xdist_group("traced")
def test_a_dry_run_of_windows_and_of_a_users_block(in_another_process):
    stock, windowed, own = in_another_process(trace_other_blocks)
    assert windowed == stock  # a CPU's dense mask would add 64 MiB
    # Each of the two blocks adds 4 square matrices that only FSDP shards, with 12 bytes of state.
    assert own > stock + 2 * 4 * 4096**2 * 12 / 2


def test_the_tracker_follows_views_resizing_and_freeing():
    with track_memory() as tracker:
        first = torch.zeros(1000)
        view = first[10:].view(-1, 10)
        del first
        second = torch.zeros(500, dtype=torch.float64)
        ignored = tracker.identify([second])
        torch.empty(10**6, device="meta")
        view.untyped_storage().resize_(0)
        del second
        view.untyped_storage().resize_(6000)
    assert (tracker.peak(), tracker.peak(ignoring=ignored)) == (8000, 6000)


def test_a_real_step_against_the_allocator_and_the_estimate():
    config = tiny(
        "--model.dim 128 --model.ffn_dim 512 --training.seq_len 256 --training.local_batch_size 4"
    )
    policy = policy_of(config)
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
    ) as profile:
        tracked = trace_step(config, policy)
    events = [
        each for each in profile.profiler.kineto_results.events() if each.name() == "[memory]"
    ]
    allocated = torch.tensor(
        [each.nbytes() for each in sorted(events, key=lambda each: each.start_ns())]
    ).cumsum(0)
    assert tracked == pytest.approx(allocated.max().item(), rel=0.03)
    assert estimate_ranks(Workload(config, policy))[0].total == pytest.approx(
        tracked / GIB, rel=0.1
    )


def test_the_command_traces_a_compiled_step():
    printed = titanlite(
        "plan --job.config_file llama3_70b --model.n_layers 4 --world-size 256 --dry-run"
    ).stdout
    estimate, traced = (
        float(re.search(rf"{row} +([\d.]+)", printed)[1]) for row in ("total", "in a dry run")
    )
    assert estimate == pytest.approx(traced, rel=0.1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "size"), [("llama3_70b", 256), ("llama3_405b", 512), ("qwen3_30b_a3b", 8)]
)
def test_a_dry_run_of_a_shipped_config(name, size):
    plan = json.loads(
        titanlite(f"plan --job.config_file {name} --world-size {size} --dry-run --json").stdout
    )
    assert plan["fits"] and plan["memory_gib"]["total"] == pytest.approx(
        plan["traced_gib"], rel=0.1
    )


@pytest.mark.slow
def test_the_memory_model_holds_in_every_case():
    assert titanlite(program=CHECK).stdout.count("%") >= 12


@pytest.mark.gpu
def test_the_estimate_matches_a_gpus_peak():
    assert (
        "| GPU |"
        in titanlite(
            "--measure --job.config_file qwen3_0.6b --model.n_layers 4", program=CHECK
        ).stdout
    )
