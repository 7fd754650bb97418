"""Turns steps into lines on the console and rows in the run's records.

To add a metric, add an entry to the `metrics` of `Reporter._measure`. It then reaches the console,
metrics.jsonl, TensorBoard and Weights & Biases. The formulas are torchtitan's, so that figures
compare.
"""

import contextlib
import sys
import time
from collections.abc import Iterator
from datetime import timedelta

import torch

from titanlite.config import Config
from titanlite.config.devices import find_device
from titanlite.errors import RunError
from titanlite.log import logger
from titanlite.metrics.experts import BY_LAYER, load_metrics
from titanlite.metrics.memory import read_memory
from titanlite.metrics.records import Records
from titanlite.metrics.sinks import TAGS, Row
from titanlite.optim import StepResult
from titanlite.parallel.world import World

# The console gives these a form of their own, or leaves them out. It lists all others by name.
_STANDARD = {"step", "grad_norm", "lr", "tflops", *TAGS}
_CENTURY = timedelta(days=36_500).total_seconds()


def peak_tflops(config: Config, device: torch.device) -> float | None:
    known = find_device(torch.cuda.get_device_name(device)) if device.type == "cuda" else None
    return config.metrics.peak_tflops or (known.bf16_tflops if known else None)


def throughput(tps: float, flops_per_token: int, peak: float | None) -> Row:
    """Return one device's speeds. MFU is a percentage of the bfloat16 peak, under float8 too."""
    tflops = tps * flops_per_token / 1e12
    return {"tps": tps, "tflops": tflops, "mfu": 100 * tflops / peak if peak else None}


class Reporter:
    def __init__(
        self, config: Config, world: World, records: Records, flops_per_token: int, start_step: int
    ) -> None:
        self.config, self.world, self.records = config, world, records
        self.first_step, self.flops_per_token = start_step + 1, flops_per_token
        self.peak = peak_tflops(config, world.device)
        terminal = sys.stdout is not None and sys.stdout.isatty()
        self.colour = terminal and not config.metrics.disable_color_printing
        self._last_step, self._since, self._waited = start_step, time.perf_counter(), 0.0
        self._timed_step, self._timed = start_step, 0.0  # how far the run's clock has counted

    def is_due(self, step: int) -> bool:
        """Tell whether a step gets a row. That must not depend on where launches begin and end."""
        return step % self.config.metrics.log_freq == 0 or step in (1, self.config.training.steps)

    @contextlib.contextmanager
    def loading_data(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._waited += time.perf_counter() - start

    @contextlib.contextmanager
    def paused(self, after_step: int | None = None) -> Iterator[None]:
        """Keep the block's work, which is not training, from counting against tokens a second."""
        if self.world.device.type == "cuda":
            torch.cuda.synchronize()  # the steps that are still queued are training
        start = time.perf_counter()
        if after_step is not None:
            self._read_clock(after_step, start - self._since)
        yield
        self._since += time.perf_counter() - start

    def log_step(
        self, step: int, result: StepResult, lr: float, tokens_seen: int, added: dict[int, Row]
    ) -> None:
        """Print a step's line, and record its row if it is due. It is a collective, and waits.

        `added` has the metrics that callbacks have logged, for this step and for earlier ones.
        """
        self.log_added({each: row for each, row in added.items() if each != step})
        metrics, details = self._measure(step, result, lr, tokens_seen)
        metrics = _joined(metrics, own := added.get(step, {}))
        if self.is_due(step):
            self.records.write(step, metrics, details)
        else:
            self.records.write(step, own)
        self._print_step(step, metrics, details)
        if details["memory/num_alloc_retries"]:
            logger.warning(
                "The allocator ran short of memory and had to free its cache, which is slow."
            )
            torch.cuda.reset_accumulated_memory_stats()
        self._last_step, self._since, self._waited = step, time.perf_counter(), 0.0
        self._timed = 0.0

    def log_added(self, added: dict[int, Row]) -> None:
        """Record what callbacks have logged in steps that have no row otherwise."""
        for step, metrics in added.items():
            self.records.write(step, _joined({}, metrics))
            self._print(f"step: {step:2}", *_other_fields(metrics))

    def log_validation(self, step: int, metrics: Row, details: Row, added: dict[int, Row]) -> None:
        """Record one row. The console gives each named set and task a line of its own."""
        self.records.write(step, _joined(metrics, own := added.get(step, {})), details)
        overall = _other_fields(own)
        if "val_loss" in metrics:
            loss, perplexity = metrics["val_loss"], metrics["val_perplexity"]
            overall = [f"loss: {loss:7.4f}", f"perplexity: {perplexity:,.2f}", *overall]
        for fields in filter(None, [overall, *named_scores(metrics)]):
            self._print(f"validate step: {step:2}", *fields)

    def _measure(
        self, step: int, result: StepResult, lr: float, tokens_seen: int
    ) -> tuple[Row, Row]:
        """Return the metrics for every output, and the details that only the dashboards show."""
        worst_loss = self.world.max(result.local_loss).item()  # from here on, the step is done
        steps, elapsed = step - self._last_step, time.perf_counter() - self._since
        self._read_clock(step, elapsed)
        tokens = steps * self.world.layout.global_batch * self.config.training.seq_len
        memory = read_memory(self.world.device)
        metrics = {
            "loss": result.loss.item(),
            "grad_norm": result.grad_norm.item(),
            "lr": lr,
            "tokens_seen": tokens_seen,
            **throughput(tokens / self.world.size / elapsed, self.flops_per_token, self.peak),
            "memory_gib": memory["memory/max_reserved(GiB)"],
        }
        if result.expert_loads is not None:
            metrics |= load_metrics(self.world.sum(result.expert_loads.clone()).tolist())
        details = {
            "loss_metrics/global_max_loss": worst_loss,
            "time_metrics/end_to_end(s)": elapsed / steps,
            "time_metrics/data_loading(s)": self._waited / steps,
            "time_metrics/data_loading(%)": 100 * self._waited / elapsed,
            **memory,
        }
        return _joined(metrics, {name: x.item() for name, x in result.extras.items()}), details

    def _read_clock(self, step: int, elapsed: float) -> None:
        """Bring the run's clock up to `step`. `elapsed` is the time since the last log line."""
        if step > self._timed_step:
            self.records.count_time(step, elapsed - self._timed)
            self._timed_step, self._timed = step, elapsed

    def _print_step(self, step: int, metrics: Row, details: Row) -> None:
        total = self.config.training.steps
        progress, seconds = f"{100 * step // total}%", details["time_metrics/end_to_end(s)"]
        # A launch's first step includes compiling, and predicts nothing.
        if step != self.first_step and (left := (total - step) * seconds) < _CENTURY:
            progress += f", {timedelta(seconds=round(left))} left"
        self._print(
            f"step: {step:2}",
            f"loss: {metrics['loss']:7.4f}",
            f"grad_norm: {metrics['grad_norm']:7.4f}",
            f"memory: {metrics['memory_gib']:5.2f}GiB({details['memory/max_reserved(%)']:.2f}%)",
            f"tps: {round(metrics['tps']):,}",
            f"tflops: {metrics['tflops']:,.2f}",
            f"mfu: {metrics['mfu']:.2f}%" if self.peak else "mfu: n/a",
            *_other_fields(metrics),
            f"[{progress}]",
        )

    def _print(self, *fields: str) -> None:
        if self.colour:
            fields = tuple(f"\033[{31 + n % 6}m{field}\033[0m" for n, field in enumerate(fields))
        logger.info("%s", "  ".join(fields))


def _joined(metrics: Row, added: Row) -> Row:
    """Add the metrics that a user's code has named, which must not replace titanlite's own."""
    for name in added.keys() & {*metrics, *_STANDARD}:
        raise RunError(f'The metric name "{name}" is taken. Log your value under another.')
    return metrics | added


def _other_fields(metrics: Row) -> list[str]:
    shown = (name for name in metrics if name not in _STANDARD and not name.startswith(BY_LAYER))
    return [f"{name}: {metrics[name]:.5g}" for name in shown]


def named_scores(metrics: Row) -> list[list[str]]:
    """Return the fields of a line for each validation set and each task."""
    lines: dict[tuple[bool, str], Row] = {}
    for key, value in metrics.items():
        if "/" in key:  # as in val_loss/NAME and task/NAME/acc
            kind, name, *_ = key.split("/")
            lines.setdefault((kind == "task", name), {})[key] = value
    return [_other_fields(each) for each in lines.values()]
