"""Works around torchrun's treatment of arguments and signals, and of ranks that it restarts."""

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

from titanlite.shims.patching import patch


def torchrun(options: list[str], arguments: list[str], signals: Sequence[int]) -> None:
    """Run torchrun in this process. The ranks get the arguments, and these signals, unchanged."""
    from torch.distributed import run

    parsed = run.parse_args(options)
    # torchrun treats each argument as a string.Template, in which "$$" stands for "$".
    parsed.training_script_args = [each.replace("$", "$$") for each in arguments]
    # Its own handlers kill the ranks 30 s after a signal, saved or not, and print a traceback.
    # Given a name that is no signal, it installs none.
    parsed.signals_to_handle = "none"
    _pass_signals_on(signals)
    run.run(parsed)


def _pass_signals_on(signals: Sequence[int]) -> None:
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
        early: list[int] = []  # signals wait until there are ranks to pass them to
        for number in signals:
            signal.signal(number, lambda number, frame: early.append(number))
        start(context)
        ranks[:] = [each.proc for each in context.subprocess_handlers.values()]
        for number in signals:
            signal.signal(number, forward)
        for number in early:
            forward(number, None)

    patch(SubprocessContext, "_start", start_ranks)


def allow_hosts_to_rejoin() -> None:
    """Let a host come back after a failure.

    By default the ranks share a launcher's store, which it announces only in its first round. A
    host that came back would wait for that announcement in vain.
    """
    os.environ.setdefault("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")


def fresh_store(timeout: timedelta) -> dict[str, Any]:
    """Return arguments for init_process_group, with a store that no earlier attempt has used.

    torchrun keeps its store across restarts, and ranks would dial the dead addresses in it. Hosts
    disagree on the number of restarts, so rank 0 names the attempt. Each rank draws a ticket, and
    rank 0 answers every ticket with the name, since it cannot tell which are stale.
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
