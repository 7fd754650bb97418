"""Explains the failures of a run that are no fault of the code, in place of a traceback."""

import contextlib
import re
from collections.abc import Iterator

import torch
import torch.distributed as dist

from titanlite.config import Config
from titanlite.errors import NO_ROOM, RunError, from_os_error

_OUT_OF_MEMORY = r"can't allocate memory|Storage size calculation overflowed|std::bad_alloc"


@contextlib.contextmanager
def explained(config: Config) -> Iterator[None]:
    """Turn a full disk, a lack of memory or the loss of another rank into a RunError."""
    try:
        yield
    except OSError as error:
        if error.errno not in NO_ROOM:
            raise
        raise from_os_error(error) from None
    except (RuntimeError, MemoryError) as error:
        cause = str(error).partition("\n")[0]
        typed = isinstance(error, torch.OutOfMemoryError | MemoryError)
        if typed or re.search(_OUT_OF_MEMORY, cause):
            raise RunError(f"Out of memory. {cause}\n{memory_advice(config)}") from None
        if is_interruption(error):
            raise RunError(
                "Lost contact with another rank, which failed, or did not answer within the "
                f"[comm] timeouts: {cause}"
            ) from None
        raise


def is_interruption(error: BaseException) -> bool:
    """Tell whether a run was cut short from outside: by a signal, or by the loss of a rank."""
    in_gloo = re.search(r"gloo/transport|Gloo connectFullMesh", str(error).partition("\n")[0])
    return isinstance(error, KeyboardInterrupt | dist.DistError) or bool(in_gloo)


def memory_advice(config: Config) -> str:
    """List the settings that save memory and are not yet in use, roughly the cheapest first."""
    lines = [f"  {each}" for each in _savings(config)]
    search = "`titanlite plan --search` finds settings that fit."
    return "\n".join(["These would help:", *lines, search])


def _savings(config: Config) -> Iterator[str]:
    training, parallelism = config.training, config.parallelism
    recompute, pipelined = config.activation_checkpoint, parallelism.pipeline_parallel_degree > 1
    if training.reduce_once_per_step:
        yield "--training.no-reduce_once_per_step"
    if training.gather_once_per_step:
        yield "--training.no-gather_once_per_step"
    if training.local_batch_size > 1 and not pipelined:
        yield (
            f"--training.local_batch_size {training.local_batch_size // 2}, with "
            "training.global_batch_size set to keep the step's size"
        )
    if pipelined and parallelism.pipeline_parallel_microbatch_size > 1:
        yield "--parallelism.pipeline_parallel_microbatch_size 1"
    if not config.compile.enable:
        yield "--compile.enable"
    if parallelism.fsdp_reshard_after_forward == "never":
        yield "--parallelism.fsdp_reshard_after_forward always"
    if parallelism.data_parallel_replicate_degree > 1:
        yield "--parallelism.data_parallel_replicate_degree 1"
    if recompute.mode != "full":
        if (recompute.mode, recompute.selective_ac_option) != ("selective", "lean"):
            yield (
                "--activation_checkpoint.mode selective "
                "--activation_checkpoint.selective_ac_option lean"
            )
        yield "--activation_checkpoint.mode full"
    if config.optimizer.moment_dtype == "float32":
        yield "--optimizer.moment_dtype bfloat16, which changes the numerics"
    if torch.cuda.is_available() and not training.enable_cpu_offload:
        yield "--training.enable_cpu_offload"
    yield "more ranks, or a higher parallelism.tensor_parallel_degree or context_parallel_degree"
