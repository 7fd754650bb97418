"""Lets a user's code watch a run, add metrics to it, and ask it to save or to stop.

A user subclasses `Callback`. Its hooks get a `Run`, which is all that they may rely on. `Hooks` is
the trainer's side: it calls them, and collects from all ranks what they have logged.
"""

import numbers
import pkgutil
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from titanlite.build import Engine
from titanlite.errors import ConfigError, RunError, either
from titanlite.metrics.reporter import Reporter
from titanlite.metrics.sinks import Row
from titanlite.optim import StepResult
from titanlite.run.agreement import Request
from titanlite.run.gathering import whole_gradients, whole_weights
from titanlite.run.stopping import Reason


class Run:
    """Shows a callback where the run stands, and takes its metrics and its requests."""

    def __init__(self, engine: Engine, reporter: Reporter) -> None:
        self.config, self.rank = engine.config, engine.world.rank
        self.step = self.tokens_seen = 0
        self._engine, self._reporter = engine, reporter
        self._logged: dict[int, dict[str, Any]] = defaultdict(dict)
        self._request, self._in_a_step = Request(), False

    @property
    def is_log_step(self) -> bool:
        """Tell whether this step gets a row of its own, and so waits for the device anyway."""
        return self._reporter.is_due(self.step)

    @property
    def rows(self) -> list[Row]:
        """Return the rows of metrics.jsonl so far, including those from before a resume."""
        return self._reporter.records.rows()

    @property
    def weights(self) -> Mapping[str, Tensor]:
        """Map each parameter's name to its whole value. All ranks must read the same names."""
        return whole_weights(self._engine)

    def log(self, metrics: Mapping[str, float | Tensor]) -> None:
        """Add numbers to this step's row in every output. A tensor is not read until a log step."""
        self._require_a_step("log")
        for name, value in metrics.items():
            if isinstance(value, Tensor) and value.numel() == 1 and not isinstance(value, DTensor):
                value = value.detach().clone()
            elif not isinstance(value, numbers.Real):
                raise RunError(
                    f'A callback logged a {type(value).__name__} as "{name}". Log a number, or a '
                    "plain tensor with one element."
                )
            self._logged[self.step][str(name)] = value

    def save(self) -> None:
        """Ask all ranks to save a checkpoint of this step."""
        self._require_a_step("save")
        self._request |= Request(save=True)

    def stop(self) -> None:
        """Ask all ranks to save and stop after this step."""
        self._require_a_step("stop")
        self._request |= Request(Reason.CALLBACK)

    def _require_a_step(self, method: str) -> None:
        if not self._in_a_step:
            raise RunError(
                f"A callback called run.{method}() in on_start or on_end, which belong to no step. "
                "Call it in before_update, after_step or after_validation."
            )


class Callback:
    """Watches a run. Override any of these hooks; each is called on every rank."""

    def on_start(self, run: Run) -> None:
        """Called in each launch before its first step, with any checkpoint loaded."""

    def before_update(self, run: Run, gradients: Mapping[str, Tensor]) -> None:
        """Called with the gradients of the step's mean loss, before they are clipped and applied.

        Reading one gathers a whole copy of it, so all ranks must read the same names in one order.
        """

    def after_step(self, run: Run, result: StepResult) -> None:
        """Called after each update. `result.loss` and `result.grad_norm` are on the device."""

    def after_validation(self, run: Run, metrics: Mapping[str, float]) -> None:
        """Called with the values of each validation's row, such as `val_loss`."""

    def on_end(self, run: Run) -> None:
        """Called when a launch has finished or has been stopped, after its last save."""


HOOKS = [name for name in vars(Callback) if not name.startswith("_")]


def load_callbacks(names: Iterable[str], given: Iterable[Callback]) -> list[Callback]:
    """Return the callbacks that job.callbacks names, and then the given ones."""
    found = []
    for name in names:
        try:
            found.append((f'job.callbacks has "{name}"', pkgutil.resolve_name(name)))
        except (ImportError, AttributeError, ValueError) as error:
            raise ConfigError(
                f'job.callbacks has "{name}", which cannot be imported: {error}. Name it as '
                "module:name, with the module on PYTHONPATH."
            ) from None
    listed = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    found += [(f"The callbacks include {each!r}", each) for each in listed]
    return [_instance(origin, each) for origin, each in found]


def _instance(origin: str, callback: Any) -> Callback:
    kind = callback if isinstance(callback, type) else type(callback)
    if not issubclass(kind, Callback):
        raise ConfigError(
            f"{origin}, which is not a subclass of titanlite.Callback, or one's instance."
        )
    for name in dir(kind):  # a misspelt hook would never be called
        looks_like_one = name.startswith(("on_", "before_", "after_"))
        if looks_like_one and name not in HOOKS and callable(getattr(kind, name)):
            raise ConfigError(f"{origin}, whose {name} is not a hook. Use {either(HOOKS)}.")
    try:
        return kind() if callback is kind else callback
    except TypeError as error:
        raise ConfigError(f"{origin}, which needs arguments: {error}. Give an instance.") from None


class Hooks:
    """Calls the callbacks for the trainer. Without any, it does and sends nothing."""

    def __init__(self, callbacks: list[Callback], engine: Engine, reporter: Reporter) -> None:
        self._callbacks, self._engine, self._run = callbacks, engine, Run(engine, reporter)
        # A program may give callbacks to some ranks only. The others must still listen.
        self.in_use = bool(engine.world.max(torch.tensor(len(callbacks), device="cpu")))

    def on_start(self, step: int, tokens_seen: int) -> None:
        self._run.step, self._run.tokens_seen = step, tokens_seen
        self._call("on_start")

    def before_update(self, step: int, tokens_seen: int, share: Tensor) -> None:
        self._run.step, self._run.tokens_seen = step, tokens_seen
        if self._callbacks:
            self._call("before_update", whole_gradients(self._engine, share))

    def after_step(self, result: StepResult) -> None:
        self._call("after_step", result)

    def after_validation(self, metrics: Row) -> None:
        self._call("after_validation", dict(metrics))

    def on_end(self) -> None:
        self._call("on_end")

    def take_request(self) -> Request:
        request, self._run._request = self._run._request, Request()
        return request

    def collect_metrics(self) -> dict[int, Row]:
        """Return by step what all ranks have logged since the last call. It may wait."""
        logged, self._run._logged = self._run._logged, defaultdict(dict)
        mine = {step: {k: float(v) for k, v in row.items()} for step, row in logged.items()}
        from_ranks = [mine] * self._engine.world.size if self.in_use else []
        if len(from_ranks) > 1:
            dist.all_gather_object(from_ranks, mine)
        merged: dict[int, Row] = defaultdict(dict)
        for rows in from_ranks:
            for step, row in rows.items():
                for name, value in row.items():
                    merged[step].setdefault(name, value)  # the lowest rank's value stands
        return dict(sorted(merged.items()))

    def _call(self, hook: str, *arguments: Any) -> None:
        self._run._in_a_step = hook not in ("on_start", "on_end")
        for callback in self._callbacks:
            getattr(callback, hook)(self._run, *arguments)
