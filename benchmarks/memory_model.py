"""This check compares the planner's memory estimate with measurement. It fails beyond 10%.

python scripts/check_memory_model.py                                   # its own cases, on the CPU
python scripts/check_memory_model.py --measure --world-size 8 [flags]  # one job, on GPUs if present
python -m benchmarks.stand_in scripts/check_memory_model.py --stand-in  # torch's CUDA allocator
"""

import argparse
import multiprocessing
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import torch

from benchmarks.stand_in.ranks import first_of
from titanlite.build import build_engine, policy_for
from titanlite.cli import report
from titanlite.config import Config, Shape, load_config, model_shape
from titanlite.data import make_batch
from titanlite.errors import ConfigError
from titanlite.parallel.layout import Layout
from titanlite.parallel.spawn import run_ranks
from titanlite.parallel.world import World, local_device
from titanlite.planning.dry_run import PASSES, dry_run, trace_step
from titanlite.planning.memory import GIB, estimate_ranks
from titanlite.planning.workload import Workload, plan_workload
from titanlite.shims.noise import silence_libraries

TOLERANCE = 0.1
HEADER = "| job | ranks | tensors | estimate, GiB | measured, GiB | error |"
SMALL = (
    "--model.n_layers 4 --model.n_heads 8 --model.n_kv_heads 4 "
    "--training.seq_len 256 --training.local_batch_size 4"
)
SELECTIVE = "--activation_checkpoint.mode selective --activation_checkpoint.selective_ac_option"
# A case is a list of these phrases. One may end in a number, which becomes the flag's value.
FLAGS = {
    "small Llama": SMALL,
    "small Qwen3": f"--model.name qwen3 {SMALL}",
    "llama3_8b": "--job.config_file llama3_8b",
    "llama3_70b": "--job.config_file llama3_70b",
    "llama3_405b": "--job.config_file llama3_405b",
    "qwen3_1.7b": "--job.config_file qwen3_1.7b",
    "qwen3_30b_a3b": "--job.config_file qwen3_30b_a3b",
    "Qwen3 235B-A22B": "--job.config_file qwen3_30b_a3b --model.flavor 235B-A22B",
    "small mixture": f"--model.name qwen3 {SMALL} --model.n_experts 16 "
    "--model.experts_per_token 4 --model.expert_dim 192 --debug.moe_force_load_balance",
    "compiled": "--compile.enable",
    "not compiled": "--compile.no-enable",
    "bfloat16": "--training.mixed_precision_param bfloat16",
    "float8 with its head": "--float8.enable --float8.head",
    "float8 all-gather": "--float8.enable --float8.enable_fsdp_float8_all_gather",
    "rowwise float8": "--float8.recipe_name rowwise",
    "Muon with bfloat16 moments": "--optimizer.name Muon --optimizer.moment_dtype bfloat16",
    "CPU offload": "--training.enable_cpu_offload",
    "interleaved": "--parallelism.pipeline_parallel_schedule Interleaved1F1B",
    "gather once": "--training.gather_once_per_step",
    "reduce once": "--training.reduce_once_per_step",
    "no checkpointing": "--activation_checkpoint.mode none",
    "op checkpointing": f"{SELECTIVE} op",
    "lean checkpointing": f"{SELECTIVE} lean",
    "full checkpointing": "--activation_checkpoint.mode full",
    "every second block checkpointed": f"{SELECTIVE} 2",
    "tensor parallel": "--parallelism.tensor_parallel_degree",
    "context parallel": "--parallelism.context_parallel_degree",
    "pipeline parallel": "--parallelism.pipeline_parallel_degree",
    "expert parallel": "--parallelism.expert_parallel_degree",
    "replicas": "--parallelism.data_parallel_replicate_degree",
    "local batch": "--training.local_batch_size",
    "global batch": "--training.global_batch_size",
    "sequence length": "--training.seq_len",
    "layers": "--model.n_layers",
}
REAL = [
    (1, "small Llama, no checkpointing"),
    (1, "small Llama, bfloat16, op checkpointing, global batch 8"),
    (1, "small Qwen3, bfloat16, no checkpointing"),
    (1, "small Llama, compiled, lean checkpointing"),
    (2, "small Llama, full checkpointing, Muon with bfloat16 moments"),
    (2, "small Llama, tensor parallel 2, every second block checkpointed"),
    (2, "small Llama, context parallel 2, op checkpointing"),
    (2, "small Llama, pipeline parallel 2, no checkpointing"),
    (1, "small mixture, no checkpointing"),
    (2, "small mixture, expert parallel 2, op checkpointing"),
]
FAKE = [
    (1, "llama3_8b, layers 8, float8 with its head, no checkpointing"),
    (8, "llama3_8b"),
    (8, "llama3_8b, not compiled, op checkpointing"),
    (8, "llama3_8b, float8 all-gather, no checkpointing"),
    (8, "llama3_8b, rowwise float8, lean checkpointing, local batch 2"),
    (8, "llama3_8b, full checkpointing, CPU offload"),
    (16, "llama3_8b, replicas 2, full checkpointing, gather once, reduce once, global batch 32"),
    (8, "llama3_8b, context parallel 4, op checkpointing, sequence length 65536"),
    (8, "llama3_8b, pipeline parallel 4, op checkpointing, local batch 8"),
    (8, "qwen3_1.7b, Muon with bfloat16 moments"),
    (256, "llama3_70b"),
    (
        64,
        "llama3_70b, not compiled, tensor parallel 8, full checkpointing, local batch 8, "
        "global batch 64",
    ),
    (512, "llama3_405b"),
    (
        512,
        "llama3_405b, replicas 1, tensor parallel 8, pipeline parallel 16, interleaved, "
        "local batch 32",
    ),
    (8, "qwen3_30b_a3b"),
    (32, "qwen3_30b_a3b, not compiled, expert parallel 8, op checkpointing, local batch 2"),
    (256, "Qwen3 235B-A22B, expert parallel 4, local batch 4"),
]
STAND_IN = [
    (8, "qwen3_30b_a3b, global batch 512"),
    (8, "qwen3_30b_a3b, layers 6, expert parallel 8, no checkpointing"),
]
Row = tuple[str, int, str, float, float]  # the columns of HEADER, but for the error


def flags_of(case: str) -> list[str]:
    words = []
    for phrase in case.split(", "):
        name, _, number = (phrase, "", "") if phrase in FLAGS else phrase.rpartition(" ")
        words += f"{FLAGS[name]} {number}".split()
    return words


def _workload(size: int, flags: list[str]) -> Workload:
    config = load_config(flags)
    return plan_workload(config, model_shape(config.model), size)


def on_fake_tensors(size: int, flags: list[str]) -> tuple[float, float]:
    """Return the estimate and the traced peak of the fullest rank, in GiB."""
    silence_libraries()
    work = _workload(size, flags)
    estimate, rank = max((each.total, rank) for rank, each in enumerate(estimate_ranks(work)))
    return estimate, dry_run(work.config, work.policy, rank) / GIB


def for_real(size: int, flags: list[str], *, gpus: bool) -> tuple[float, float]:
    """Return the estimate and the measured peak of the fullest rank, in GiB."""
    work = _workload(size, flags)
    config, shape, layout = work.config, work.shape, work.layout
    peak = max(run_ranks(size, _real_peak, config, shape, layout, gpus=gpus))
    if not gpus:
        work = Workload(config, policy_for(config, shape, layout, torch.device("cpu")))
    return max(each.total for each in estimate_ranks(work)), peak / GIB


def _real_peak(config: Config, shape: Shape, layout: Layout) -> int:
    if (device := local_device()).type == "cpu":
        return trace_step(config, policy_for(config, shape, layout, device))
    meshed = layout.world_size > 1 or config.training.enable_cpu_offload
    engine = build_engine(config, shape, World(layout, device, meshed=meshed))
    engine.initialize()
    size = (min(layout.accumulation, PASSES) * layout.local_batch, config.training.seq_len + 1)
    for step in (1, 2):
        torch.cuda.reset_peak_memory_stats()  # the first step also holds the compiler's benchmarks
        rows = np.random.default_rng(step).integers(shape.vocab_size, size=size)
        engine.update(step, config.optimizer.lr, engine.runner.train(make_batch(rows)))
    return torch.cuda.max_memory_allocated()


def on_the_stand_in(size: int, flags: list[str]) -> tuple[float, float]:
    """Return the estimate and the CUDA allocator's peak for the first rank, in GiB."""
    silence_libraries()
    work = _workload(size, flags)
    # Every score reads as zero there, which would send all tokens to the same few experts.
    config = work.config.replace({"debug.moe_force_load_balance": work.shape.n_experts > 0})
    with first_of(size):
        peak = _real_peak(config, work.shape, work.layout)
    return estimate_ranks(work)[0].total, peak / GIB


def _each_in_a_process(
    cases: list[tuple[int, str]], tensors: str, run: Callable[..., tuple[float, float]]
) -> Iterator[Row]:
    # Code that was compiled for fake tensors, or for absent ranks, must not outlive its case.
    context = multiprocessing.get_context("forkserver")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        for size, case in cases:
            yield case, size, tensors, *pool.submit(run, size, flags_of(case)).result()


def _own_cases() -> Iterator[Row]:
    for size, case in REAL:
        yield case, size, "real", *for_real(size, flags_of(case), gpus=False)
    yield from _each_in_a_process(FAKE, "fake", on_fake_tensors)


def _one_job(size: int, flags: list[str]) -> Iterator[Row]:
    gpus = torch.cuda.is_available()
    yield " ".join(flags), size, "GPU" if gpus else "real", *for_real(size, flags, gpus=gpus)


def check() -> None:
    formatter = argparse.RawTextHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    add = parser.add_argument
    add("--measure", action="store_true", help="run the job that the other flags describe")
    add("--world-size", type=int, default=1, help="its number of ranks")
    add("--stand-in", action="store_true", help="run the cases for the stand-in CUDA driver")
    options, flags = parser.parse_known_args()
    if flags and not options.measure:
        parser.error("config flags need --measure")
    if options.stand_in and (options.measure or not torch.cuda.is_available()):
        parser.error("--stand-in runs its own cases, under `python -m benchmarks.stand_in`")
    print(f"{HEADER}\n|---|--:|---|--:|--:|--:|")
    rows = _one_job(options.world_size, flags) if options.measure else _own_cases()
    if options.stand_in:
        rows = _each_in_a_process(STAND_IN, "stand-in", on_the_stand_in)
    worst = 0.0
    for case, size, tensors, estimate, peak in rows:
        error = estimate / peak - 1
        worst = max(worst, abs(error))
        figures = f"{estimate:.4g} | {peak:.4g} | {error:+.1%}"
        print(f"| {case} | {size} | {tensors} | {figures} |", flush=True)
    sys.exit(0 if worst <= TOLERANCE else 1)


def main() -> None:
    try:
        check()
    except ConfigError as error:
        report(error)
