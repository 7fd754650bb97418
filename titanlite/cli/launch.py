"""Starts the ranks of a job on this host. run_train.sh runs this module.

It checks the config once, reads the layout of hosts from the environment, and hands over to
torchrun, which starts `titanlite train` for each rank and restarts the ranks if one fails.
"""

import logging
import os
import re
import signal
import sys

from titanlite.cli import command_parser, run_command
from titanlite.errors import ConfigError, RunError
from titanlite.log import logger, start_logging
from titanlite.run.stopping import heeded_signals

# torchrun's default address is this host's name, which need not resolve for a job on one host.
_LOOPBACK = ["--local-addr", "127.0.0.1"]
MOST_COUNT = 100_000  # of hosts, and of restarts
MOST_LOCAL_RANKS = 256


def launch(flags: list[str]) -> None:
    from titanlite.config import load_config

    logger.setLevel(logging.ERROR)  # the ranks repeat any notes
    load_config(command_parser("train").parse_known_args(flags)[1])
    hosts, restarts = _count("NNODES", 1), _count("MAX_RESTARTS", 0, least=0)
    options = [*_rendezvous(hosts), "--max-restarts", str(restarts)]

    import torch
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.elastic.rendezvous import RendezvousError

    from titanlite.shims.launcher import allow_hosts_to_rejoin, torchrun

    ranks = _count("NGPU", torch.cuda.device_count() or 1, most=MOST_LOCAL_RANKS)
    if ranks > 1:
        os.environ.setdefault("OMP_NUM_THREADS", str(max(1, torch.get_num_threads() // ranks)))
    # A rank that fails has said why.
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    if hosts > 1:
        allow_hosts_to_rejoin()
    options += ["--nproc-per-node", str(ranks), "-m", "titanlite"]
    try:
        torchrun(options, ["train", *flags], heeded_signals())
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        if failure.exitcode == -signal.SIGKILL:
            advice = "If the host ran out of memory, see `titanlite plan`."
            logger.error("Rank %d was killed by SIGKILL. %s", rank, advice)
        elif failure.exitcode < 0:
            logger.error("Rank %d was killed by %s.", rank, failure.signal_name())
        sys.exit(failure.exitcode if failure.exitcode > 0 else 128 - failure.exitcode)
    except (RendezvousError, torch.distributed.DistError) as error:
        raise RunError(
            f"The hosts could not meet: {str(error) or type(error).__name__} Check that every "
            "host runs the same command, with the same NNODES, RDZV_ENDPOINT and RDZV_ID."
        ) from None


def _count(variable: str, default: int, least: int = 1, most: int = MOST_COUNT) -> int:
    value = os.environ.get(variable) or str(default)
    if not re.fullmatch(r"\d{1,9}", value) or not least <= int(value) <= most:
        raise ConfigError(f'{variable}="{value}" must be a whole number from {least} to {most:,}.')
    return int(value)


def _rendezvous(hosts: int) -> list[str]:
    """Return torchrun's options for where the hosts meet."""
    endpoint, name = os.environ.get("RDZV_ENDPOINT"), os.environ.get("RDZV_ID") or "titanlite"
    options = [f"--nnodes={hosts}", "--rdzv-backend=c10d", f"--rdzv-id={name}"]
    if not endpoint:
        if hosts > 1:
            raise ConfigError(
                f"NNODES={hosts} needs RDZV_ENDPOINT, the HOST:PORT of one of the hosts."
            )
        return [*options, "--rdzv-endpoint=127.0.0.1:0", *_LOOPBACK]
    match = re.fullmatch(r"(?:[\w.-]+|\[[\w:]+\]):([1-9]\d{0,4})", endpoint)
    if not match or int(match[1]) > 65535:
        raise ConfigError(f'RDZV_ENDPOINT="{endpoint}" must be HOST:PORT, such as node1:29500.')
    address = _LOOPBACK if endpoint.startswith("127.") else []
    return [*options, f"--rdzv-endpoint={endpoint}", *address]


if __name__ == "__main__":
    start_logging(to_stdout=False)
    run_command(lambda: launch(sys.argv[1:]))
