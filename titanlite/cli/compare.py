"""`titanlite compare` shows runs side by side. It does not import torch."""

import math
import os
import shutil
import sys
from pathlib import Path

from titanlite.cli import plain_parser
from titanlite.errors import ConfigError
from titanlite.log import logger
from titanlite.storage import is_url

AXES = {"tokens": "tokens", "time": "seconds", "device-time": "device_seconds", "steps": "steps"}


def main(argv: list[str]) -> None:
    parser = plain_parser("compare")
    parser.add_argument(
        "runs",
        metavar="RUN",
        nargs="+",
        help="a run's folder, a checkpoint, or a file that `titanlite evaluate --json` has printed",
    )
    parser.add_argument("--plot", metavar="FILE", help="draw the curves into a .png, .svg or .pdf")
    parser.add_argument("--x", choices=AXES, help="what to plot against (default: tokens)")
    parser.add_argument(
        "--metric",
        metavar="NAME",
        action="append",
        default=[],
        help="show only this metric; it may be a pattern such as 'task/*', and may be repeated "
        "(default: the whole model's in the table, and loss and val_loss in the plot)",
    )
    options = parser.parse_intermixed_args(argv)
    if options.x and options.plot is None:
        raise ConfigError(f"--x {options.x} chooses the axis of a plot. Add --plot FILE.")
    if is_url(options.plot):
        raise ConfigError(f'--plot "{options.plot}" is not a local file. Name one.')

    from titanlite.study.comparison import gather, metric_names
    from titanlite.study.table import render

    entries = gather(options.runs)
    metrics = metric_names(entries, options.metric)
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else math.inf
    print(render(entries, metrics, width), flush=True)
    if options.plot is not None:
        os.environ["MPLBACKEND"] = "agg"  # a notebook's commands inherit one that may be missing
        from titanlite.study.plot import write_plot

        losses = [each for each in metrics if each in ("loss", "val_loss")] or metrics[:1]
        path = Path(os.path.expanduser(options.plot))
        write_plot(
            entries, metrics if options.metric else losses, AXES[options.x or "tokens"], path
        )
        logger.info("Wrote %s.", path)
