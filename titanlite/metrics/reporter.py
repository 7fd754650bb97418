"""Turns steps into log lines and records, with torchtitan's formulas and tags so that figures compare."""

import contextlib
import math
import sys
import time
from collections.abc import Iterator
from datetime import timedelta

import torch

from titanlite.config import Config, Shape
from titanlite.config.devices import find_device
from titanlite.log import logger
from titanlite.metrics.memory import read_memory
from titanlite.metrics.sinks import Record, open_sinks
from titanlite.optim import StepResult
from titanlite.parallel.world import World


def peak_tflops(config: Config, device: torch.device) -> float | None:
    known = find_device(torch.cuda.get_device_name(device)) if device.type == "cuda" else None
    return config.metrics.peak_tflops or (known.bf16_tflops if known else None)


def throughput(tps: float, flops_per_token: int, peak: float | None) -> Record:
    """Per device. MFU is a percentage of the bfloat16 peak, under float8 too."""
    tflops = tps * flops_per_token / 1e12
    return {"tps": tps, "tflops": tflops, "mfu": 100 * tflops / peak if peak else None}


class Reporter:
    def __init__(self, config: Config, shape: Shape, world: World, start_step: int) -> None:
        self.config, self.world, self.first_step = config, world, start_step + 1
        self.flops_per_token = shape.flops_per_token(config.training.seq_len)
        self.peak = peak_tflops(config, world.device)
        self.sinks = open_sinks(config, world.rank, start_step)
        self.colour = sys.stdout.isatty() and not config.metrics.disable_color_printing
        self._last_step, self._since, self._waited = start_step, time.perf_counter(), 0.0

    def is_due(self, step: int) -> bool:
        return step % self.config.metrics.log_freq == 0 or step in (
            self.first_step,
            self.config.training.steps,
        )

    @contextlib.contextmanager
    def loading_data(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._waited += time.perf_counter() - start

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """For work that is not training, and should not count against tokens per second."""
        if self.world.device.type == "cuda":
            torch.cuda.synchronize()  # the steps still queued are training
        start = time.perf_counter()
        yield
        self._since += time.perf_counter() - start

    def log_step(self, step: int, result: StepResult, lr: float, tokens_seen: int) -> Record:
        """A collective, and it waits for the device."""
        loss, grad_norm, worst = (
            result.loss.item(),
            result.grad_norm.item(),
            self.world.max(result.local_loss).item(),
        )
        steps, elapsed, total = (
            step - self._last_step,
            time.perf_counter() - self._since,
            self.config.training.steps,
        )
        tokens = steps * self.world.layout.global_batch * self.config.training.seq_len
        speed = throughput(tokens / self.world.size / elapsed, self.flops_per_token, self.peak)
        memory = read_memory(self.world.device)
        gib, share = memory["memory/max_reserved(GiB)"], memory["memory/max_reserved(%)"]
        record = {
            "loss": loss,
            "grad_norm": grad_norm,
            "lr": lr,
            "tokens_seen": tokens_seen,
            **speed,
            "memory_gib": gib,
        }
        tags = {
            "loss_metrics/global_avg_loss": loss,
            "loss_metrics/global_max_loss": worst,
            "grad_norm": grad_norm,
            "lr": lr,
            "n_tokens_seen": tokens_seen,
            "throughput(tps)": speed["tps"],
            "tflops": speed["tflops"],
            "time_metrics/end_to_end(s)": elapsed / steps,
            "time_metrics/data_loading(s)": self._waited / steps,
            "time_metrics/data_loading(%)": 100 * self._waited / elapsed,
            **({"mfu(%)": speed["mfu"]} if self.peak else {}),
            **memory,
        }
        self.write(step, record, tags)
        # The first step includes compiling, and predicts nothing.
        left = (
            ""
            if step == self.first_step
            else f", {timedelta(seconds=round((total - step) * elapsed / steps))} left"
        )
        self._print(
            f"step: {step:2}",
            f"loss: {loss:7.4f}",
            f"grad_norm: {grad_norm:7.4f}",
            f"memory: {gib:5.2f}GiB({share:.2f}%)",
            f"tps: {round(speed['tps']):,}",
            f"tflops: {speed['tflops']:,.2f}",
            f"mfu: {speed['mfu']:.2f}%" if self.peak else "mfu: n/a",
            f"[{100 * step // total}%{left}]",
        )
        if memory["memory/num_alloc_retries"]:
            logger.warning(
                "The allocator ran short of memory and had to free its cache, which is slow."
            )
            torch.cuda.reset_accumulated_memory_stats()
        self._last_step, self._since, self._waited = step, time.perf_counter(), 0.0
        return record

    def log_validation(self, step: int, loss: float) -> None:
        perplexity = math.inf if loss > 700 else math.exp(loss)
        tags = {"validation_metrics/loss": loss, "validation_metrics/perplexity": perplexity}
        self.write(step, {"val_loss": loss, "val_perplexity": perplexity}, tags)
        self._print(
            f"validate step: {step:2}", f"loss: {loss:7.4f}", f"perplexity: {perplexity:,.2f}"
        )

    def write(self, step: int, record: Record, tags: Record) -> None:
        for sink in self.sinks:
            sink.write(step, record, tags)

    def close(self) -> None:
        for sink in self.sinks:
            sink.close()

    def _print(self, *fields: str) -> None:
        if self.colour:
            fields = tuple(
                f"\033[{31 + index % 6}m{field}\033[0m" for index, field in enumerate(fields)
            )
        logger.info("%s", "  ".join(fields))
