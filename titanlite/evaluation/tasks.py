"""Opens validation.tasks at start-up, and scores them on a model.

Rank 0 alone reads the tasks and computes their metrics. The other ranks get token ids to score, so
a large job downloads a dataset once, and its ranks cannot disagree about a prompt.
"""

import importlib.util
import math
import os
from collections import Counter

import numpy as np

from titanlite.build import Engine
from titanlite.checkpoint.ranks import Ranks
from titanlite.config import Config
from titanlite.data import Tokenizer
from titanlite.errors import ConfigError
from titanlite.evaluation.likelihood import likelihoods, own_passes
from titanlite.evaluation.packing import Pass, Query, pack
from titanlite.evaluation.progress import Progress
from titanlite.evaluation.queries import Task
from titanlite.evaluation.task_files import is_task_file, is_yaml_file, read_task_file
from titanlite.log import logger
from titanlite.parallel.world import World

PASS_TOKENS = {"cuda": 8192, "cpu": 1024}  # enough to fill a GPU, and to stay in a CPU's cache
_A_DAY = 24 * 3600  # the others wait for rank 0 as long as a download may take


class Tasks:
    """Holds this rank's share of the tasks. Making it and scoring it are collectives."""

    def __init__(self, config: Config, tokenizer: Tokenizer, vocab_size: int, world: World) -> None:
        self._tasks: list[Task] = []  # on rank 0
        self._ranks, settings = Ranks(_A_DAY), config.validation
        length, rows = settings.seq_len or config.training.seq_len, settings.local_batch_size

        def prepare() -> tuple[list[Pass], int]:
            self._tasks = _open_tasks(config, tokenizer, vocab_size, length)
            queries = [query for task in self._tasks for query in task.queries]
            tokens = rows * length if rows else PASS_TOKENS[world.device.type]
            # A user's own layers may look back along a row, and would see another branch there.
            return pack(queries, tokens, trees=not config.model.custom), len(queries)

        passes, self._queries = self._ranks.on_first(prepare)
        self._passes = own_passes(passes, world)

    def score(self, engine: Engine, progress: Progress) -> dict[str, float]:
        """Return the metrics of all tasks, on every rank."""
        passes = progress.through("the tasks", self._passes, len(self._passes))
        scores = likelihoods(engine, passes, self._queries)
        return self._ranks.on_first(lambda: self._metrics(*scores))

    def _metrics(self, log_probabilities: np.ndarray, greedy: np.ndarray) -> dict[str, float]:
        metrics: dict[str, float] = {}
        start = 0
        for task in self._tasks:
            own = slice(start, start := start + len(task.queries))
            values = task.metrics(log_probabilities[own], greedy[own])
            # A broken model would seem to pick the first choice, which looks like chance.
            broken = np.isnan(log_probabilities[own]).any()
            metrics |= dict.fromkeys(values, math.nan) if broken else values
        return metrics


def check_tasks(config: Config) -> None:
    """Refuse what can be seen without reading a task, before the slower parts of start-up."""
    entries, problems = config.validation.tasks, []
    for entry in entries:
        is_file = is_task_file(entry) or is_yaml_file(entry) or "/" in entry
        if is_file and os.environ.get("RANK", "0") == "0" and not os.path.isfile(entry):
            problems.append(f'validation.tasks has "{entry}", and there is no such local file.')
    others = [entry for entry in entries if not is_task_file(entry)]
    if others and not importlib.util.find_spec("lm_eval"):
        problems.append(
            f'validation.tasks has "{others[0]}", which needs lm-evaluation-harness. Install it '
            "with: pip install 'titanlite[eval]'. A .jsonl file of tasks needs nothing."
        )
    if config.validation.num_fewshot and entries and not others:
        problems.append(
            "validation.num_fewshot is for tasks of lm-evaluation-harness, and validation.tasks "
            "has none. Remove it, and write any examples into a file's contexts."
        )
    if problems:
        raise ConfigError(*problems)


def _open_tasks(config: Config, tokenizer: Tokenizer, vocab_size: int, length: int) -> list[Task]:
    """Return the tasks, or raise one ConfigError with the fault of each."""
    settings, harness = config.validation, None
    tasks: list[Task] = []
    problems: list[str] = []
    for entry in settings.tasks:
        try:
            if is_task_file(entry):
                task = read_task_file(entry, tokenizer, settings.task_limit)
            else:
                logger.info("Preparing the task %s with lm-evaluation-harness.", entry)
                from titanlite.evaluation.harness import Harness

                harness = harness or Harness(settings, tokenizer, length)
                task = harness.open(entry)
            logger.info("Task %s: %s.", task.name, task.summary)
            _fit(task, vocab_size, length)
            tasks.append(task)
        except ConfigError as error:
            problems += error.problems
    counts = Counter(name for task in tasks for name in task.names)
    if twice := [name for name, count in counts.items() if count > 1]:
        problems.append(
            f"validation.tasks has the task {twice[0]} twice, and both would be logged under that "
            "name. Remove one, or rename its file."
        )
    if problems:
        raise ConfigError(*problems)
    return tasks


def _fit(task: Task, vocab_size: int, length: int) -> None:
    """Cut contexts from the left until they fit, as the harness does, and refuse what cannot."""
    if not task.queries:
        raise ConfigError(f"The task {task.name} has no text to score. Remove it.")
    too_long: dict[str, int] = {}
    for number, ((ids, scored), origin) in enumerate(zip(task.queries, task.origins, strict=True)):
        if not scored:
            raise ConfigError(
                f"{origin} has a choice that adds no token to its context, so it has no score. "
                "Repair or remove the item."
            )
        if scored > length:
            longest = max(query.scored for query in task.queries)
            raise ConfigError(
                f"{origin} has a choice of {scored:,} tokens, and the model is given {length:,} "
                f"at a time. Set validation.seq_len to at least {longest}."
            )
        if ids.max() >= vocab_size:
            raise ConfigError(
                f"{origin} has the token id {ids.max()}, which the tokenizer knows and the model "
                f"has no row for. Remove the item, or raise model.vocab_size."
            )
        if len(ids) > length + 1:
            too_long[origin] = max(too_long.get(origin, 0), len(ids) - 1)
            task.queries[number] = Query(ids[-length - 1 :], scored)
    if too_long:
        logger.warning(
            f"The task {task.name} has {len(too_long):,} items of more than {length:,} tokens, "
            f"whose contexts lose their beginning. The first is {next(iter(too_long))}. "
            f"validation.seq_len = {max(too_long.values())} would hold them all."
        )
