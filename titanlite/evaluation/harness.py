"""Runs tasks of lm-evaluation-harness, with its own prompts and metrics. It needs the eval extra.

The harness asks a model for log-likelihoods, and turns the answers into metrics. At start-up it
is run once on a model that only notes the requests, which also brings any fault of the task to
light. At each validation it is run again, on the answers that the ranks have computed by then.
"""

import contextlib
import math
import numbers
import random
import sys
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml  # type: ignore[import-untyped]
from lm_eval.api.instance import Instance
from lm_eval.api.model import LM
from lm_eval.evaluator import evaluate
from lm_eval.tasks import TaskManager
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from titanlite import storage
from titanlite.config.data import Validation
from titanlite.data import Tokenizer
from titanlite.errors import ConfigError, did_you_mean
from titanlite.evaluation.packing import Query
from titanlite.evaluation.queries import Task, encode_pairs, encode_texts, opening_id
from titanlite.evaluation.task_files import is_yaml_file
from titanlite.log import logger

SEED = 1234  # the harness's own default, which decides the few-shot examples


class _Model(LM):
    """Notes the queries that requests come to, and answers from `scores` once it has those."""

    def __init__(self, tokenizer: Tokenizer, length: int) -> None:
        super().__init__()
        self.tokenizer, self.length = tokenizer, length
        self.queries: list[Query] = []
        self.origins: list[str] = []
        self.scores: tuple[np.ndarray, np.ndarray] | None = None
        self._spans: dict[tuple[str, ...], slice] = {}  # the queries of each request's arguments

    def loglikelihood(self, requests: list[Instance]) -> list[tuple[float, bool]]:
        return self._answers(
            requests, lambda pairs: [[each] for each in encode_pairs(self.tokenizer, pairs)]
        )

    def loglikelihood_rolling(self, requests: list[Instance]) -> list[float]:
        answers = self._answers(requests, lambda texts: [self._windows(*each) for each in texts])
        return [total for total, _ in answers]

    def generate_until(self, requests: list[Instance]) -> list[str]:
        raise _generates(str(requests[0].task_name))

    def _windows(self, text: str) -> list[Query]:
        [ids] = encode_texts(self.tokenizer, [text])
        windows = get_rolling_token_windows(ids, opening_id(self.tokenizer), self.length, 1)
        return [
            Query(np.array(context + scored, np.int32), len(scored))
            for context, scored in map(make_disjoint_window, windows)
        ]

    def _answers(
        self, requests: list[Instance], encode: Callable[[list[Any]], list[list[Query]]]
    ) -> list[tuple[float, bool]]:
        if self.scores is not None:
            spans, (totals, greedy) = [self._spans[each.args] for each in requests], self.scores
            return [(float(totals[span].sum()), bool(greedy[span].all())) for span in spans]
        for request, queries in zip(requests, encode([x.args for x in requests]), strict=True):
            self._spans[request.args] = slice(len(self.queries), len(self.queries) + len(queries))
            self.queries += queries
            self.origins += [f"{request.task_name}, document {request.doc_id}"] * len(queries)
        return [(-1.0, False)] * len(requests)


class Harness:
    """Opens the entries of validation.tasks that are names or YAML files."""

    def __init__(self, settings: Validation, tokenizer: Tokenizer, length: int) -> None:
        self._settings, self._tokenizer, self._length = settings, tokenizer, length
        self._index: TaskManager | None = None

    def open(self, entry: str) -> Task:
        try:
            with _isolated():
                return self._open(entry)
        except ConfigError:
            raise
        except Exception as error:  # a task runs templates, downloads and code of its own
            raise ConfigError(
                f'validation.tasks has "{entry}", which lm-evaluation-harness cannot prepare: '
                f"{storage.describe(error)}"
            ) from None

    def _open(self, entry: str) -> Task:
        name, loaded = self._load(entry)
        tasks, shots = loaded["tasks"], self._settings.num_fewshot
        for task in tasks.values():
            if task.OUTPUT_TYPE == "generate_until":
                raise _generates(task.task_name)
            # As in the harness, a task that fixes the number at 0 keeps it.
            if (own := task.get_config("num_fewshot")) != 0:
                task.set_config("num_fewshot", (own or 0) if shots is None else shots)
            task.set_fewshot_seed(SEED)
        model, limit = _Model(self._tokenizer, self._length), self._settings.task_limit

        def run() -> dict[str, float]:
            results = evaluate(model, loaded, limit, bootstrap_iters=0, log_samples=False)
            return dict(_metrics(results["results"]))

        with warnings.catch_warnings(action="ignore"):  # of metrics, about the made-up answers
            keys = list(run())
        for task in tasks.values():  # writing the prompts takes longer than a GPU takes to score
            task.build_all_requests = lambda **_: None

        def metrics(log_probabilities: np.ndarray, greedy: np.ndarray) -> dict[str, float]:
            model.scores = log_probabilities, greedy
            for request in (each for task in tasks.values() for each in task.instances):
                request.resps, request.filtered_resps = [], {}
            try:
                with _isolated():
                    return run()
            except Exception as error:  # an untrained model's perplexity may overflow, say
                logger.warning("The task %s has no score: %s", name, storage.describe(error))
                return dict.fromkeys(keys, math.nan)

        items = sum(len({each.doc_id for each in task.instances}) for task in tasks.values())
        used = sorted({task.get_config("num_fewshot") for task in tasks.values()})
        summary = f"{items:,} items, {' or '.join(map(str, used))}-shot"
        summary += f", in {len(tasks)} tasks" if len(tasks) > 1 else ""
        names = [*tasks, *loaded["groups"]]
        return Task(name, summary, names, model.queries, model.origins, metrics)

    def _load(self, entry: str) -> tuple[str, Any]:
        """Return an entry's name, and its tasks and groups with their data."""
        if is_yaml_file(entry):
            path = Path(entry).resolve()
            table = yaml.load(path.read_bytes(), yaml.BaseLoader)  # this loader runs no !function
            if isinstance(table, dict) and isinstance(table.get("task"), list):
                if "group" not in table:
                    raise ConfigError(f'{entry} lists tasks. Give them a name, as "group: NAME".')
                # A group's members are the harness's own tasks, or lie in the group's folder.
                name, index = table["group"], TaskManager(include_path=path.parent)
                if getattr(index.task_index.get(name), "yaml_path", None) != path:
                    raise ConfigError(
                        f"The harness does not find the group {name} in {entry}. The file must "
                        "end in .yaml, and no other in its folder may define that name."
                    )
                return name, index.load([name])
            loaded = TaskManager(include_defaults=False).load([str(path)])
            return next(iter(loaded["tasks"])), loaded
        self._index = self._index or TaskManager()  # it reads thousands of files
        if entry not in self._index.all_tasks:
            raise ConfigError(
                f'validation.tasks has "{entry}", which is no task of lm-evaluation-harness.'
                f"{did_you_mean(entry, self._index.all_tasks)} `lm-eval ls tasks` lists them. A "
                "file's name must end in .jsonl or .yaml."
            )
        return entry, self._index.load([entry])


def _generates(name: str) -> ConfigError:
    return ConfigError(
        f"The task {name} generates text, and validation.tasks takes only tasks that score given "
        "text. Remove it, and run it with lm-eval on an export."
    )


def _metrics(results: dict[str, dict[str, Any]]) -> Iterator[tuple[str, float]]:
    """Rename the harness's results, whose keys are "metric,filter"."""
    for task, values in results.items():
        for key, value in values.items():
            metric, comma, kept = key.partition(",")
            if comma and isinstance(value, numbers.Real) and not metric.endswith("_stderr"):
                yield f"task/{task}/{metric}" + ("" if kept == "none" else f"/{kept}"), float(value)


@contextlib.contextmanager
def _isolated() -> Iterator[None]:
    """Give the harness the seeds of its own command, and keep its printing out of stdout."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]), contextlib.redirect_stdout(sys.stderr):
            random.seed(0)
            np.random.seed(SEED)
            torch.default_generator.manual_seed(SEED)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
