"""Draws a comparison: a panel for each metric, a colour for each run, and ancestors in grey."""

import bisect
import io
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from titanlite.errors import ConfigError
from titanlite.metrics.sinks import replace_file
from titanlite.study.ancestry import compared_run
from titanlite.study.comparison import Entry

MOST_PANELS = 24
_LOSSES = ("loss", "val_loss", "val_perplexity", "bits_per_byte")
_UNITS = ((3600, "hours"), (60, "minutes"), (1, "seconds"))


def write_plot(entries: Sequence[Entry], metrics: Sequence[str], axis: str, path: Path) -> None:
    """Write the plot, whole or not at all, in the format that the file's suffix names."""
    kind = path.suffix.removeprefix(".").lower()
    if kind not in FigureCanvasBase.get_supported_filetypes() or kind == "pgf":  # that needs TeX
        raise ConfigError(f'--plot "{path}" names no image format. End it in .png, .svg or .pdf.')
    image = io.BytesIO()
    with rc_context({"text.parse_math": False}):  # a run's name may hold dollar signs
        draw(entries, metrics, axis).savefig(image, format=kind, dpi=130)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        replace_file(path, image.getvalue())
    except OSError as error:
        raise ConfigError(f'--plot "{path}" cannot be written: {error.strerror}.') from None


def draw(entries: Sequence[Entry], metrics: Sequence[str], axis: str) -> Figure:
    """Return the figure. `axis` is one of curves.AXES."""
    if not metrics:
        raise ConfigError("There is nothing to plot, because these runs have no rows yet.")
    if len(metrics) > MOST_PANELS:
        raise ConfigError(f"--metric matches {len(metrics)} metrics. A plot takes {MOST_PANELS}.")
    columns = len(metrics) if len(metrics) <= 3 else min(4, math.ceil(math.sqrt(len(metrics))))
    rows, (unit, title) = math.ceil(len(metrics) / columns), _scale(entries, axis)
    legend_rows = math.ceil((len(entries) + 1) / (columns + 1))
    size = (max(7.5, 4.6 * columns), 3.8 * rows + 0.25 * legend_rows)
    figure = Figure(figsize=size, layout="constrained")
    legend: dict[str, Any] = {}
    left = _left_edge(entries, axis)
    for number, metric in enumerate(metrics, 1):
        panel = figure.add_subplot(rows, columns, number)
        legend |= _draw_panel(panel, entries, metric, axis, unit, left)
        panel.set(title=metric, xlabel=f"{title} (the beginning is cut off)" if left else title)
        panel.grid(alpha=0.25)
        panel.spines[["top", "right"]].set_visible(False)
        if axis in ("steps", "tokens"):
            panel.xaxis.set_major_formatter(lambda x, _: EngFormatter(sep="")(x).replace("G", "B"))
    figure.legend(
        legend.values(), legend, loc="outside lower center", ncols=columns + 1, frameon=False
    )
    return figure


def _scale(entries: Sequence[Entry], axis: str) -> tuple[float, str]:
    """Return the axis's unit, and its title."""
    if axis in ("steps", "tokens"):
        return 1, axis
    longest = max(each.own.end(axis) for each in entries)
    unit, name = next((each for each in _UNITS if longest >= 2 * each[0]), _UNITS[-1])
    return unit, f"training time, in {'device-' * (axis == 'device_seconds')}{name}"


def _left_edge(entries: Sequence[Entry], axis: str) -> float:
    """Return where the axis begins. Short branches of a long run would be lost in its history."""
    own = [each.own for each in entries if each.own.own("tokens") > 0]
    first = min((each.before[axis] for each in own), default=0)
    last = max((each.end(axis) for each in own), default=0)
    return first - (last - first) if last - first < last / 10 else 0


def _draw_panel(
    panel: Axes, entries: Sequence[Entry], metric: str, axis: str, unit: float, left: float
) -> dict[str, Any]:
    """Draw one metric, and return the lines by their names for the legend."""
    lines, runs = {}, [each.run for each in entries]
    curves: list[tuple[list[float], list[float]]] = []
    for index, entry in enumerate(entries):
        style: dict[str, Any] = {"color": f"C{index % 10}", "ls": ("-", "--", ":")[index // 10 % 3]}
        xs: list[float] = []
        ys: list[float] = []
        for stretch in entry.stretches:
            places, values = stretch.points(axis, metric)
            if stretch.ancestor:
                cut = bisect.bisect_left(places, left)
                places, values = places[cut:], values[cut:]
            if not values:
                continue
            if stretch.end("tokens") == 0:  # a score from `titanlite evaluate` has no place
                lines[entry.run.name] = panel.axhline(values[-1], color=style["color"], ls="--")
                curves.append(([], values[-1:]))
                continue
            # A stretch begins at its parent's last point, so that a branch is seen to leave it.
            xs, ys = xs[-1:] + [each / unit for each in places], ys[-1:] + values
            curves.append((xs, ys))
            if stretch.ancestor is None:
                dots = {"marker": "o", "markersize": 3, "markevery": slice(-len(values), None)}
                options: dict[str, Any] = style | (dots if len(values) <= 40 else {})
                (lines[entry.run.name],) = panel.plot(xs, ys, **options)
            else:
                (line,) = panel.plot(xs, ys, color="0.65", zorder=1)
                if not compared_run(stretch, runs):  # or its own colour covers this line
                    lines["earlier history"] = line
    if metric.partition("/")[0] in _LOSSES:
        _cut_off_first_fall(panel, curves)
    return lines


def _cut_off_first_fall(panel: Axes, curves: Sequence[tuple[list[float], list[float]]]) -> None:
    """Fit the height to the last four fifths, where runs differ, and to every curve's end."""
    early = max((xs[-1] for xs, _ in curves if xs), default=0) / 5
    kept = [y for xs, ys in curves for x, y in zip(xs, ys, strict=False) if x >= early]
    kept = [each for each in kept + [ys[-1] for _, ys in curves] if math.isfinite(each)]
    every = [y for _, ys in curves for y in ys if math.isfinite(y)]
    if kept and (span := max(kept) - min(every)) > 0 and max(every) > max(kept) + span / 2:
        panel.set_ylim(min(every) - span / 20, max(kept) + span / 4)
