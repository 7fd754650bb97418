"""This check compares the planner's memory estimate with measurement. It fails beyond 10%.

python scripts/check_memory_model.py                                   # its own cases, on the CPU
python scripts/check_memory_model.py --measure --world-size 8 [flags]  # one job, on GPUs if present
"""

import argparse
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import torch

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
SMALL = (
    "--model.n_layers 4 --model.n_heads 8 --model.n_kv_heads 4 "
    "--training.seq_len 256 --training.local_batch_size 4"
)
SELECTIVE = "--activation_checkpoint.mode selective --activation_checkpoint.selective_ac_option"
WORDS = {
    "8B": "--job.config_file llama3_8b",
    "70B": "--job.config_file llama3_70b",
    "405B": "--job.config_file llama3_405b",
    "Qwen3-1.7B": "--job.config_file qwen3_1.7b",
    "small": SMALL,
    "small-Qwen3": f"--model.name qwen3 {SMALL}",
    "compiled": "--compile.enable",
    "eager": "--compile.no-enable",
    "bfloat16": "--training.mixed_precision_param bfloat16",
    "float8": "--float8.enable",
    "float8-gather": "--float8.enable --float8.enable_fsdp_float8_all_gather",
    "rowwise": "--float8.recipe_name rowwise",
    "Muon": "--optimizer.name Muon --optimizer.moment_dtype bfloat16",
    "offload": "--training.enable_cpu_offload",
    "interleaved": "--parallelism.pipeline_parallel_schedule Interleaved1F1B",
    "once": "--training.gather_once_per_step --training.reduce_once_per_step",
    "none": "--activation_checkpoint.mode none",
    "full": "--activation_checkpoint.mode full",
    **{each: f"{SELECTIVE} {each}" for each in ("op", "lean", "2")},
    "tp": "--parallelism.tensor_parallel_degree",
    "cp": "--parallelism.context_parallel_degree",
    "pp": "--parallelism.pipeline_parallel_degree",
    "replicate": "--parallelism.data_parallel_replicate_degree",
    "local": "--training.local_batch_size",
    "global": "--training.global_batch_size",
    "seq": "--training.seq_len",
}
REAL = [
    (1, "small none"),
    (1, "small bfloat16 op global=8"),
    (1, "small-Qwen3 bfloat16 none"),
    (1, "small compiled lean"),
    (2, "small full Muon"),
    (2, "small tp=2 2"),
    (2, "small cp=2 op"),
    (2, "small pp=2 none"),
]
FAKE = [
    (8, "8B"),
    (8, "8B eager op"),
    (8, "8B float8-gather none"),
    (8, "8B rowwise lean local=2"),
    (8, "8B full offload"),
    (16, "8B replicate=2 full once global=32"),
    (8, "8B cp=4 op seq=65536"),
    (8, "8B pp=4 op local=8"),
    (8, "Qwen3-1.7B Muon"),
    (256, "70B"),
    (64, "70B eager tp=8 full local=8 global=64"),
    (512, "405B"),
    (512, "405B replicate=1 tp=8 pp=16 interleaved local=32"),
]


def expand(case: str) -> list[str]:
    pairs = (word.partition("=") for word in case.split())
    return [flag for name, _, value in pairs for flag in f"{WORDS[name]} {value}".split()]


def _job(size: int, flags: list[str]) -> Workload:
    config = load_config(flags)
    return plan_workload(config, model_shape(config.model), size)


def on_fake_tensors(size: int, flags: list[str]) -> tuple[float, float]:
    """Return the estimate and the peak of the fullest rank, in GiB."""
    silence_libraries()
    job = _job(size, flags)
    estimate, rank = max((each.total, rank) for rank, each in enumerate(estimate_ranks(job)))
    return estimate, dry_run(job.config, job.policy, rank) / GIB


def for_real(size: int, flags: list[str], *, gpus: bool) -> tuple[float, float]:
    job = _job(size, flags)
    peak = max(run_ranks(size, _real_peak, job.config, job.shape, job.layout, gpus=gpus))
    if not gpus:
        job = Workload(
            job.config, policy_for(job.config, job.shape, job.layout, torch.device("cpu"))
        )
    return max(each.total for each in estimate_ranks(job)), peak / GIB


def _real_peak(config: Config, shape: Shape, layout: Layout) -> int:
    if (device := local_device()).type == "cpu":
        return trace_step(config, policy_for(config, shape, layout, device))
    world = World(
        layout, device, meshed=layout.world_size > 1 or config.training.enable_cpu_offload
    )
    engine = build_engine(config, shape, world)
    engine.initialize()
    size = (min(layout.accumulation, PASSES) * layout.local_batch, config.training.seq_len + 1)
    for step in (1, 2):
        torch.cuda.reset_peak_memory_stats()  # the first step also holds the compiler's benchmarks
        rows = np.random.default_rng(step).integers(shape.vocab_size, size=size)
        engine.update(step, config.optimizer.lr, engine.runner.train(make_batch(rows)))
    return torch.cuda.max_memory_allocated()


def show(case: str, size: int, tensors: str, estimate: float, peak: float) -> bool:
    error = estimate / peak - 1
    print(
        f"| {case} | {size} | {tensors} | {estimate:.4g} | {peak:.4g} | {error:+.1%} |", flush=True
    )
    return abs(error) <= TOLERANCE


def check() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument(
        "--measure", action="store_true", help="run the job that the other flags describe"
    )
    parser.add_argument("--world-size", type=int, default=1, help="its number of ranks")
    options, flags = parser.parse_known_args()
    if flags and not options.measure:
        parser.error("config flags need --measure")
    print(
        "| job | ranks | tensors | estimate, GiB | measured, GiB | error |\n"
        "|---|--:|---|--:|--:|--:|"
    )
    if options.measure:
        size, gpus = options.world_size, torch.cuda.is_available()
        close = [
            show(
                " ".join(flags), size, "GPU" if gpus else "real", *for_real(size, flags, gpus=gpus)
            )
        ]
    else:
        close = [
            show(case, size, "real", *for_real(size, expand(case), gpus=False))
            for size, case in REAL
        ]
        with ProcessPoolExecutor(
            1, multiprocessing.get_context("forkserver"), max_tasks_per_child=1
        ) as pool:
            for size, case in FAKE:
                close.append(
                    show(
                        case,
                        size,
                        "fake",
                        *pool.submit(on_fake_tensors, size, expand(case)).result(),
                    )
                )
    sys.exit(0 if all(close) else 1)


def main() -> None:
    try:
        check()
    except ConfigError as error:
        report(error)
