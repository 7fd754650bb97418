"""What run_train.sh runs: it checks the config once, then hands over to torchrun."""

import logging
import os
import sys

from titanlite.cli import command_parser, report
from titanlite.config import load_config
from titanlite.errors import ConfigError
from titanlite.log import logger, start_logging


def _count(variable: str, default: int, least: int = 1) -> int:
    value = os.environ.get(variable) or str(default)
    if not value.isdecimal() or int(value) < least:
        raise ConfigError(f'{variable}="{value}" must be a whole number, at least {least}.')
    return int(value)


def _rendezvous() -> list[str]:
    hosts, endpoint = _count("NNODES", 1), os.environ.get("RDZV_ENDPOINT")
    if endpoint is None and hosts > 1:
        raise ConfigError(f"NNODES={hosts} needs RDZV_ENDPOINT, the HOST:PORT of one of the hosts.")
    where = (
        ["--rdzv-endpoint", endpoint] if endpoint else ["--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    )
    return [
        "--nnodes",
        str(hosts),
        "--rdzv-backend",
        "c10d",
        "--rdzv-id",
        os.environ.get("RDZV_ID", "titanlite"),
        *where,
    ]


def launch(flags: list[str]) -> None:
    logger.setLevel(logging.ERROR)  # the ranks repeat any notes
    load_config(command_parser("train").parse_known_args(flags)[1])
    options = [*_rendezvous(), "--max-restarts", str(_count("MAX_RESTARTS", 0, least=0))]

    import torch
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    ranks = _count("NGPU", torch.cuda.device_count() or 1)
    if ranks > 1:
        os.environ.setdefault("OMP_NUM_THREADS", str(max(1, torch.get_num_threads() // ranks)))
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)  # a failing rank has said why
    try:
        torchrun.run(
            torchrun.parse_args([*options, "--nproc-per-node", str(ranks), "-m", "titanlite", "train", *flags])
        )
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        if failure.exitcode < 0:
            logger.error("Rank %d was killed by %s.", rank, failure.signal_name())
        sys.exit(failure.exitcode if failure.exitcode > 0 else 128 - failure.exitcode)


if __name__ == "__main__":
    start_logging(to_stdout=False)
    try:
        launch(sys.argv[1:])
    except ConfigError as error:
        report(error)
