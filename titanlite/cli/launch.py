"""What run_train.sh runs: it checks the config once, then hands over to torchrun."""

import logging
import os
import re
import signal
import sys

from titanlite.cli import command_parser, report
from titanlite.config import load_config
from titanlite.errors import ConfigError, RunError
from titanlite.log import logger, start_logging
from titanlite.run.stopping import SIGNALS

_LOOPBACK = ["--local-addr", "127.0.0.1"]


def _count(variable: str, default: int, least: int = 1) -> int:
    value = os.environ.get(variable) or str(default)
    if not value.isdecimal() or int(value) < least:
        raise ConfigError(f'{variable}="{value}" must be a whole number, at least {least}.')
    return int(value)


def _rendezvous() -> list[str]:
    hosts, endpoint = _count("NNODES", 1), os.environ.get("RDZV_ENDPOINT")
    options = [
        "--nnodes",
        str(hosts),
        "--rdzv-backend",
        "c10d",
        "--rdzv-id",
        os.environ.get("RDZV_ID") or "titanlite",
    ]
    if endpoint:
        if (
            not re.fullmatch(r"([\w.-]+|\[[\w:]+\]):[1-9]\d{0,4}", endpoint)
            or int(endpoint.split(":")[-1]) > 65535
        ):
            raise ConfigError(f'RDZV_ENDPOINT="{endpoint}" must be HOST:PORT, such as node1:29500.')
        # The default is this host's name, which need not resolve when every launcher is on this host.
        return [
            *options,
            "--rdzv-endpoint",
            endpoint,
            *(_LOOPBACK if endpoint.startswith("127.") else []),
        ]
    if hosts > 1:
        raise ConfigError(f"NNODES={hosts} needs RDZV_ENDPOINT, the HOST:PORT of one of the hosts.")
    return [*options, "--rdzv-endpoint", "127.0.0.1:0", *_LOOPBACK]


def launch(flags: list[str]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    logger.setLevel(logging.ERROR)  # the ranks repeat any notes
    load_config(command_parser("train").parse_known_args(flags)[1])
    options = [*_rendezvous(), "--max-restarts", str(_count("MAX_RESTARTS", 0, least=0))]

    import torch
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.elastic.rendezvous import RendezvousError

    from titanlite.shims.launcher import allow_hosts_to_rejoin, pass_signals_on

    ranks = _count("NGPU", torch.cuda.device_count() or 1)
    if ranks > 1:
        os.environ.setdefault("OMP_NUM_THREADS", str(max(1, torch.get_num_threads() // ranks)))
    logging.getLogger("torch.distributed.elastic").setLevel(
        logging.CRITICAL
    )  # a failing rank has said why
    pass_signals_on(SIGNALS)
    if _count("NNODES", 1) > 1:
        allow_hosts_to_rejoin()
    try:
        torchrun.run(
            torchrun.parse_args(
                [*options, "--nproc-per-node", str(ranks), "-m", "titanlite", "train", *flags]
            )
        )
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        if failure.exitcode < 0:
            advice = " If the host ran out of memory, see `titanlite plan`." * (
                failure.exitcode == -signal.SIGKILL
            )
            logger.error("Rank %d was killed by %s.%s", rank, failure.signal_name(), advice)
        sys.exit(failure.exitcode if failure.exitcode > 0 else 128 - failure.exitcode)
    except (RendezvousError, torch.distributed.DistError) as error:
        raise RunError(
            f"The hosts could not meet: {str(error) or type(error).__name__} Check that every host runs the same "
            "command, with the same NNODES, RDZV_ENDPOINT and RDZV_ID."
        ) from None


if __name__ == "__main__":
    start_logging(to_stdout=False)
    try:
        launch(sys.argv[1:])
    except (ConfigError, RunError) as error:
        report(error)
