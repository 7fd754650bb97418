"""torchrun's agent, and what it leaves to the ranks after a restart."""

import contextlib
import os
import signal
import subprocess
import sys
import time
import uuid
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist


def pass_signals_on(signals: Sequence[int]) -> None:
    """torchrun's own handlers kill the ranks 30 s after a signal, saved or not, and leave other hosts waiting."""
    from torch.distributed.elastic.multiprocessing.api import SubprocessContext

    start, received = SubprocessContext._start, []
    ranks: list[subprocess.Popen[bytes]] = []

    def forward(number: int, frame: object) -> None:
        received.append(number)
        if not (running := [each for each in ranks if each.returncode is None]):
            sys.exit(128 + number)
        for each in running:
            with contextlib.suppress(ProcessLookupError):
                os.kill(each.pid, number)

    def start_ranks(context: Any) -> None:
        if received:  # a rank that a signal ended as it started is no reason for a restart
            sys.exit(128 + received[0])
        start(context)
        ranks[:] = [each.proc for each in context.subprocess_handlers.values()]
        for number in signals:
            signal.signal(number, forward)

    SubprocessContext._start = start_ranks  # type: ignore[method-assign,assignment]


def allow_hosts_to_rejoin() -> None:
    """A launcher announces its store only in its first round, so a host that came back would wait for it in vain."""
    os.environ.setdefault("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")


def fresh_store(timeout: timedelta) -> dict[str, Any]:
    """Arguments for init_process_group, with a store that no earlier attempt has written to.

    torchrun keeps its store across restarts, and ranks would dial the dead addresses in it. Hosts disagree on the
    number of restarts, so rank 0 names the attempt. It answers every ticket, since it cannot tell the stale ones.
    """
    store, rank, size = next(dist.rendezvous("env://", timeout=timeout))
    ticket, name, answered = store.add("titanlite/tickets", 1), uuid.uuid4().hex, 0
    if rank == 0:
        deadline = time.monotonic() + timeout.total_seconds()
        while store.add(f"{name}/joined", 0) < size - 1:
            if time.monotonic() > deadline:
                raise dist.DistStoreError(f"Not all {size} ranks had started after {timeout}.")
            issued = store.add("titanlite/tickets", 0)
            for each in range(answered + 1, issued + 1):
                store.set(f"titanlite/attempt/{each}", name)
            answered = issued
            time.sleep(0.02)
    else:
        name = store.get(f"titanlite/attempt/{ticket}").decode()
        store.add(f"{name}/joined", 1)
    return {"store": dist.PrefixStore(name, store), "rank": rank, "world_size": size}
