"""Failures that are no fault of the code, and get a message in place of a traceback."""

import contextlib
import errno
import re
from collections.abc import Iterator

import torch
import torch.distributed as dist

from titanlite.config import Config
from titanlite.errors import RunError


@contextlib.contextmanager
def explained(config: Config) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise RunError(
            f"A write failed: {error}. Make room, and launch the same command again."
        ) from None
    except (RuntimeError, MemoryError) as error:
        cause = str(error).partition("\n")[0]
        if (
            isinstance(error, torch.OutOfMemoryError | MemoryError)
            or "can't allocate memory" in cause
        ):
            raise RunError(f"Out of memory. {cause}\n{memory_advice(config)}") from None
        if isinstance(error, dist.DistError) or re.search(
            r"gloo/transport|Gloo connectFullMesh", cause
        ):
            raise RunError(
                f"Lost contact with another rank, which failed, or did not answer within the [comm] timeouts: {cause}"
            ) from None
        raise


def memory_advice(config: Config) -> str:
    """The settings that save memory and are not yet in use, roughly the cheapest first."""
    training, parallelism, recompute = (
        config.training,
        config.parallelism,
        config.activation_checkpoint,
    )
    pipelined, batch = parallelism.pipeline_parallel_degree > 1, training.local_batch_size
    lean = recompute.mode == "full" or (
        recompute.mode == "selective" and recompute.selective_ac_option == "lean"
    )
    advice = {
        "--training.no-reduce_once_per_step": training.reduce_once_per_step,
        "--training.no-gather_once_per_step": training.gather_once_per_step,
        f"--training.local_batch_size {batch // 2}, with training.global_batch_size set to keep the step's size": (
            batch > 1 and not pipelined
        ),
        "--parallelism.pipeline_parallel_microbatch_size 1": (
            pipelined and parallelism.pipeline_parallel_microbatch_size > 1
        ),
        "--compile.enable": not config.compile.enable,
        "--parallelism.fsdp_reshard_after_forward always": parallelism.fsdp_reshard_after_forward
        == "never",
        "--parallelism.data_parallel_replicate_degree 1": parallelism.data_parallel_replicate_degree
        > 1,
        "--activation_checkpoint.mode selective --activation_checkpoint.selective_ac_option lean": not lean,
        "--activation_checkpoint.mode full": recompute.mode != "full",
        "--optimizer.moment_dtype bfloat16, which changes the numerics": config.optimizer.moment_dtype
        == "float32",
        "--training.enable_cpu_offload": torch.cuda.is_available()
        and not training.enable_cpu_offload,
        "more ranks, or a higher parallelism.tensor_parallel_degree or context_parallel_degree": True,
    }
    lines = [f"  {each}" for each, applies in advice.items() if applies]
    return "\n".join(
        ["These would help:", *lines, "`titanlite plan --search` finds settings that fit."]
    )
