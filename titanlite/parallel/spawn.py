"""Runs a function on several ranks of this host, without torchrun.

`titanlite verify` and the tests use it.
"""

import os
import tempfile
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing as multiprocessing

from titanlite.errors import ConfigError, RunError
from titanlite.parallel.world import backend_for, local_device
from titanlite.shims.noise import silence_libraries


def run_ranks(
    size: int, function: Callable[..., Any], *arguments: Any, gpus: bool = False
) -> list[Any]:
    """Return what `function(*arguments)` returns on each rank of a new process group."""
    # Forking from a server that has imported torch saves each rank several seconds, and memory.
    multiprocessing.set_forkserver_preload(["titanlite.shims.preload"])
    hidden = {} if gpus else {"CUDA_VISIBLE_DEVICES": ""}
    with tempfile.TemporaryDirectory() as folder:
        work = (size, Path(folder), dict(os.environ) | hidden, function, arguments)
        try:
            multiprocessing.start_processes(_rank, work, nprocs=size, start_method="forkserver")
        except multiprocessing.ProcessRaisedException:
            for refusal in Path(folder).glob("error-*"):
                raise torch.load(refusal, weights_only=False) from None
            raise
        results = [Path(folder, f"result-{rank}") for rank in range(size)]
        return [torch.load(each, weights_only=False) for each in results]


def _rank(
    rank: int,
    size: int,
    folder: Path,
    environment: dict[str, str],
    function: Callable[..., Any],
    arguments: Any,
) -> None:
    os.environ.clear()
    os.environ.update(environment, RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
    silence_libraries()
    torch.set_num_threads(max(1, torch.get_num_threads() // size))
    store = dist.FileStore(str(folder / "store"), size)
    backend, timeout = backend_for(local_device()), timedelta(minutes=15)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
    try:
        torch.save(function(*arguments), folder / f"result-{rank}")
    except (ConfigError, RunError) as error:
        torch.save(error, folder / f"partial-{rank}")
        (folder / f"partial-{rank}").rename(folder / f"error-{rank}")
        raise
    dist.all_reduce(torch.zeros(1))  # a rank that leaves early breaks the others' last collective
    dist.destroy_process_group()
