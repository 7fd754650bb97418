"""Keeps metrics.jsonl and the dashboards true to one run, however often it is stopped and resumed.

At each launch, every output is brought back to the history in the checkpoint. Rows that are not in
that history move to a file of their own, with one exception: if this launch repeats one that was
killed, it is about to compute the same rows again, and simply replaces them.
"""

from collections import defaultdict
from datetime import datetime
from pathlib import Path

import torch.distributed as dist

from titanlite.config import Config
from titanlite.errors import ConfigError, RunError
from titanlite.metrics.clock import CLOCK
from titanlite.metrics.history import History, read_lines, step_of
from titanlite.metrics.lineage import LINEAGE, ROWS, Lineage
from titanlite.metrics.sinks import (
    WANDB_NOTE,
    Dashboard,
    Row,
    TensorBoard,
    WeightsAndBiases,
    for_dashboards,
    read_note,
    replace_file,
    side_output,
    write_note,
)
from titanlite.parallel.world import World

RUNNING = ".titanlite-running"  # a launch that was cut short leaves this behind


class Records:
    """Sends each row to every output. An output that fails is reported once, and left alone."""

    def __init__(
        self, config: Config, world: World, history: History, course: str, *, continues: bool
    ) -> None:
        """`course` is equal for launches that train the same steps.

        Unless it `continues` the run in the dump folder, a launch gets dashboards of its own.
        """
        self._history, self._folder = history, Path(config.job.dump_folder)
        self._is_first_rank, self._file_works = world.rank == 0, False
        self._devices, self._clock_works = world.size, False
        self._dashboards: dict[str, Dashboard] = {}
        self._unsent: dict[int, Row] = defaultdict(dict)  # for the dashboards, by step
        if history.unsent is not None:
            self._unsent[history.step] |= history.unsent

        found: list[bytes] = []
        killed = None
        if self._is_first_rank:
            with side_output(f"Reading {ROWS}"):
                found = read_lines(self._folder / ROWS)
                killed = self._killed_launch(course, found, config) if continues else None
        names = [killed or (history.name if continues else None) or _timestamp()]
        if (on_all_ranks := config.metrics.save_for_all_ranks) and world.size > 1:
            dist.broadcast_object_list(names)
        history.name = name = names[0]
        # W&B may refuse the launch, which must then have changed nothing.
        if config.metrics.enable_wandb and self._is_first_rank:
            with side_output(title := "Weights & Biases"):
                wandb = WeightsAndBiases(config, name, course, history.step)
                self._add_dashboard(title, wandb)
        if self._is_first_rank:
            with side_output(f"Writing {ROWS}"):
                self._restore_file([] if killed else found)
                note = {"name": name, "course": course if continues else None}
                write_note(self._folder / RUNNING, note)
            with side_output(f"Writing {LINEAGE} and {CLOCK}"):
                replace_file(self._folder / LINEAGE, history.lineage.text())
                replace_file(self._folder / CLOCK, history.clock.text())
                self._clock_works = True
        if config.metrics.enable_tensorboard and (self._is_first_rank or on_all_ranks):
            own = f"rank_{world.rank}" if on_all_ranks else ""
            folder = self._folder / config.metrics.save_tb_folder / own / name
            with side_output(title := "TensorBoard"):
                self._add_dashboard(title, TensorBoard(folder, self._last_whole_step))

    @property
    def _last_whole_step(self) -> int:
        return self._history.step - self.validation_is_owed

    @property
    def validation_is_owed(self) -> bool:
        return self._history.unsent is not None

    def rows(self) -> list[Row]:
        return self._history.rows()

    def write(self, step: int, metrics: Row, details: Row | None = None) -> None:
        """Record the metrics as a row. The details, numbers or text, go to the dashboards only."""
        self._unsent[step] |= for_dashboards(metrics) | (details or {})
        if not metrics:
            return
        line, path = self._history.add(step, metrics), self._folder / ROWS
        if self._file_works:
            self._file_works = False
            with side_output(f"Writing {ROWS}"):
                content = line if path.exists() else self._history.text()
                with path.open("ab") as file:
                    file.write(content)
                self._file_works = True

    def count_time(self, step: int, seconds: float) -> None:
        """Record how long it has taken to train from the last reading of the clock to `step`."""
        line, path = self._history.clock.advance(step, seconds, self._devices), self._folder / CLOCK
        if self._clock_works:
            self._clock_works = False
            with side_output(f"Writing {CLOCK}"):
                content = line if path.exists() else self._history.clock.text()
                with path.open("ab") as file:
                    file.write(content)
                self._clock_works = True

    def owe_validation(self, step: int) -> None:
        """Note, for a checkpoint of this step, that its validation is still to come."""
        unsent = self._unsent.pop(step, {})
        self.flush()
        self._unsent[step] = unsent
        self._history.unsent = dict(unsent)

    def flush(self) -> None:
        """Send the dashboards what has been written. Nothing more may come for those steps."""
        steps, self._unsent = sorted(self._unsent.items()), defaultdict(dict)
        self._history.unsent = None
        for title in list(self._dashboards):
            dashboard = self._dashboards.pop(title)
            with side_output(title):
                for step, values in steps:
                    if values:
                        dashboard.write(step, values)
                self._dashboards[title] = dashboard

    def conclude(self, error: BaseException | None = None) -> None:
        """Note that this launch was not cut short, so that no later one replaces its rows."""
        if self._is_first_rank:
            with side_output("Closing the records"):
                (self._folder / RUNNING).unlink(missing_ok=True)
                if error is None:
                    return
                # The cause may be mended in code, so the same settings need not give these steps.
                if note := read_note(self._folder / WANDB_NOTE):
                    write_note(self._folder / WANDB_NOTE, note | {"course": None})
                # Only titanlite's own messages are known to hold no secrets.
                ours = isinstance(error, ConfigError | RunError)
                cause = str(error) if ours else f"{type(error).__name__} was raised."
                failed = Lineage(self._history.lineage.ancestors, cause)
                replace_file(self._folder / LINEAGE, failed.text())

    def close(self) -> None:
        for title, dashboard in self._dashboards.items():
            with side_output(title):
                dashboard.close()

    def _killed_launch(self, course: str, found: list[bytes], config: Config) -> str | None:
        """If this launch repeats one that was cut short, return the name of that one's run."""
        note, history = read_note(self._folder / RUNNING), self._history
        # A kill loses the steps since the last save, and those of a save that was in progress.
        # Rows from further on mean that checkpoints were removed, in order to start over.
        reach = history.step + 2 * config.checkpoint.interval
        near = not found or step_of(found[-1]) <= reach
        same_run = history.name in (None, note.get("name"))
        return note.get("name") if note.get("course") == course and same_run and near else None

    def _restore_file(self, found: list[bytes]) -> None:
        path, history = self._folder / ROWS, self._history
        ours = set(history.lines)
        others = [line for line in found if line not in ours]
        if self.validation_is_owed:
            others = [line for line in others if step_of(line) != history.step]
        if others and not ours:  # they are another run's
            path.rename(path.with_stem(f"{path.stem}-{_timestamp()}"))
        elif others:  # how a run diverged, say, before it went back to a checkpoint
            with path.with_stem(f"{path.stem}-superseded").open("ab") as superseded:
                superseded.write(b"\n".join(others) + b"\n")
        replace_file(path, history.text())
        self._file_works = True

    def _add_dashboard(self, title: str, dashboard: Dashboard) -> None:
        """Send it the rows that it lacks, because it is new or has been out of reach."""
        lacking: dict[int, Row] = defaultdict(dict)
        for row in self.rows() if dashboard.last_step < self._last_whole_step else ():
            if dashboard.last_step < (step := row.pop("step")) <= self._last_whole_step:
                lacking[step] |= for_dashboards(row)
        for step, values in lacking.items():
            dashboard.write(step, values)
        self._dashboards[title] = dashboard


def _timestamp() -> str:
    return datetime.now().strftime("%Y%m%d-%H%M%S-%f")
