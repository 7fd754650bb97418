"""The training loop."""

import contextlib
import gc
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from titanlite.build import Engine, build_engine, compute_dtype
from titanlite.checkpoint.folder import claimed
from titanlite.checkpoint.resume import Start, named_tensors
from titanlite.checkpoint.saver import Saver
from titanlite.checkpoint.store import checkpoint_folder
from titanlite.config import Config, to_toml
from titanlite.data import Corpus, load_tokenizer, open_data
from titanlite.errors import ConfigError, RunError
from titanlite.failures import explained
from titanlite.float8.health import measuring_health
from titanlite.generation import sample_texts
from titanlite.log import logger
from titanlite.metrics.profiling import profiling
from titanlite.metrics.reporter import Reporter
from titanlite.optim import StepResult, learning_rate
from titanlite.parallel.layout import resolve_layout
from titanlite.parallel.world import World, connect, disconnect, launched_size, local_device
from titanlite.planning.startup import log_estimate, log_measured
from titanlite.shims.async_tp import count_fused_calls
from titanlite.stopping import Reason, Stopper


class Trainer:
    reporter: Reporter
    saver: Saver | None
    _saved: int | None  # the step of the newest checkpoint

    def __init__(self, config: Config) -> None:
        with contextlib.ExitStack() as resources:
            self._set_up(config, resources)
            self._resources = resources.pop_all()

    def run(self) -> None:
        config, stop = self.config, Reason.NONE
        stopper = Stopper(config.training.time_limit_minutes)
        with stopper.catching_signals(), profiling(config, self.world.device, self.world.rank, self.step) as profiled:
            while self.step < config.training.steps and not stop:
                result = self._observed_step()
                stop = self._agree_to_stop(stopper)
                if stop or self.reporter.is_due(self.step):
                    self.engine.optimizer.guard.check()
                    self.reporter.log_step(self.step, result, learning_rate(config, self.step), self.tokens_seen)
                if stop:  # there may be no time for anything else
                    self.save()
                if config.validation.enable and self._is_due(config.validation.freq):
                    self._validate()
                if self._is_due(config.checkpoint.interval) or self._is_trial_save():
                    self.save()
                if self.step % config.training.gc_freq == 0:
                    gc.collect()
                profiled(self.step)
            if self.saver:
                self.save()
                self.saver.wait()
        self._finish(stop)

    def train_step(self) -> StepResult:
        """It queues the device's work, and does not wait for it."""
        self.step += 1
        with self.reporter.loading_data():
            rows = next(self.loader)
        share = self.engine.runner.train(rows)
        result = self.engine.optimizer.step(self.step, learning_rate(self.config, self.step), share)
        self.engine.weights_changed()
        self.tokens_seen += self.world.layout.global_batch * self.config.training.seq_len
        return result

    def save(self) -> None:
        """At most once a step, and never after a bad one. A collective."""
        if self.saver and self._saved != self.step:
            self.engine.optimizer.guard.check()
            with self.reporter.paused():
                self.saver.save(self._tensors(), self._position())
            self._saved = self.step

    def close(self) -> None:
        gc.enable()
        self._resources.close()

    def _set_up(self, config: Config, resources: contextlib.ExitStack) -> None:
        if os.environ.get("RANK", "0") == "0":
            resources.enter_context(claimed(Path(config.job.dump_folder), "job.dump_folder"))
            if config.checkpoint.saves:
                resources.enter_context(claimed(checkpoint_folder(config), "checkpoint.folder"))
        self.start = start = Start(config)
        self.config = config = start.config
        shape, device = start.shape, local_device()
        layout = resolve_layout(config, shape, launched_size(), start.global_batch)
        # Data comes before the process group, so that a long tokenization cannot time other ranks out.
        self.tokenizer = load_tokenizer(config.model.tokenizer)
        start.check_tokenizer(self.tokenizer)
        self.corpus = open_data(config, self.tokenizer, vocab_size=shape.vocab_size)
        connect(config, device)
        self.world = world = World(layout, device, meshed=torch.distributed.is_initialized())
        _announce(config, shape.parameters, world)
        self._estimate = log_estimate(config, shape, layout, device)
        self.engine = engine = build_engine(config, shape, world, self.corpus.separator)
        self.loader = self.corpus.train_loader(
            global_batch_size=layout.global_batch, dp_rank=world.data_rank, dp_size=layout.data
        )
        resources.callback(self.loader.close)
        if not start.saved and not start.pretrained:
            engine.initialize()
        self.step, self.tokens_seen = start.restore(engine.weights(), engine.optimizer.state(), self.loader)
        engine.weights_changed()
        self._first, self._saved = self.step + 1, self.step if start.resumed else None
        self.reporter = resources.enter_context(contextlib.closing(Reporter(config, shape, world, self.step)))
        self.saver = None
        if config.checkpoint.saves:
            self.saver = Saver(config, shape, self.tokenizer, self._tensors(), self.step)
            resources.callback(self.saver.close)

    def _observed_step(self) -> StepResult:
        """A step, with what is measured or settled at certain steps only."""
        config, first = self.config, self.step + 1 == self._first
        health: dict[str, float] = {}
        with contextlib.ExitStack() as observers:
            if first:
                observers.enter_context(_reporting_fusion(config, self.engine))
            if config.float8.enable and (every := config.float8.health_freq) and (self.step + 1) % every == 0:
                health = observers.enter_context(measuring_health(self.engine.parts, self.world))
            result = self.train_step()
        if health:
            self.reporter.write(self.step, {}, health)
        if first:
            # A collection at a random moment on one rank stalls all the others. Freezing makes ours short.
            gc.collect()
            gc.freeze()
            gc.disable()
            self.world.set_timeout(config.comm.train_timeout_seconds)
        if self.step == self._first + 1:
            log_measured(self._estimate, self.world.device)
        return result

    def _agree_to_stop(self, stopper: Stopper) -> Reason:
        reason = stopper.reason(self.saver.seconds if self.saver else 0)
        if self.saver and self.saver.failed():
            reason = Reason.SAVE_FAILED
        return Reason(int(self.world.max(torch.tensor(int(reason)))))  # a host tensor: the device runs on

    def _is_due(self, every: int) -> bool:
        return self.step % every == 0 or self.step == self.config.training.steps

    def _is_trial_save(self) -> bool:
        return self.step == 1 and self.config.checkpoint.enable_first_step_checkpoint

    def _validate(self) -> None:
        settings = self.config.validation
        self.engine.optimizer.guard.check()
        self.world.set_timeout(self.config.comm.init_timeout_seconds)  # it may compile
        with self.reporter.paused():
            self.reporter.log_validation(self.step, validation_loss(self.engine, self.corpus))
            if count := settings.generate_samples:
                for index, text in enumerate(sample_texts(self.engine, self.tokenizer, settings.prompt, count), 1):
                    logger.info("Sample %d: %r", index, text)
                    self.reporter.write(self.step, {}, {f"samples/{index}": text})
        self.world.set_timeout(self.config.comm.train_timeout_seconds)

    def _tensors(self) -> dict[str, Tensor]:
        return named_tensors(self.engine.weights(), self.engine.optimizer.state())

    def _position(self) -> dict[str, Any]:
        return {
            "step": self.step,
            "tokens_seen": self.tokens_seen,
            "global_batch": self.world.layout.global_batch,
            "excluded": self.start.excluded,
            "data": self.loader.state_dict(),
        }

    def _finish(self, stop: Reason) -> None:
        if self.step < self.config.training.steps:
            outlook = "Launch the same command to go on" if self.saver else "Saving is off, so nothing was saved"
            message = f"Stopped after step {self.step}, because {stop}. {outlook}."
            if stop == Reason.LAUNCHER_GONE:  # a failure, so that the other hosts' launchers restart the job
                raise RunError(message)
            return logger.info("%s", message)
        if self.saver:
            self.saver.export(named_tensors(self.engine.weights(), {}), self._position())
        if self.step < self._first:
            logger.info("The run has already reached step %d. Raise training.steps to extend it.", self.step)
        logger.info("Training is complete. Metrics are in %s.", self.config.job.dump_folder)


def train(config: Config) -> None:
    with explained(config), contextlib.closing(Trainer(config)) as trainer:
        trainer.run()
    disconnect()


def validation_loss(engine: Engine, corpus: Corpus) -> float:
    """The mean over all held-out tokens."""
    world = engine.world
    totals = torch.zeros(2, dtype=torch.float64, device=world.device)
    for rows in corpus.validation_batches(dp_rank=world.data_rank, dp_size=world.layout.data):
        totals += engine.runner.evaluate(rows)
    loss, tokens = world.sum(totals)
    return (loss / tokens).item()


@contextlib.contextmanager
def _reporting_fusion(config: Config, engine: Engine) -> Iterator[None]:
    if not config.parallelism.enable_async_tensor_parallel:
        yield
        return
    with count_fused_calls() as calls:
        yield
    layout = engine.world.layout
    passes = sum(len(part.layers) for part in engine.parts) * layout.global_batch // (layout.data * layout.microbatch)
    if not calls:
        raise RunError("Async TP fused no matmul with this model and torch. Turn enable_async_tensor_parallel off.")
    emulated = " It is emulated over gloo." if engine.world.device.type == "cpu" else ""
    logger.info("Async TP: fused %g matmuls per block with their collectives.%s", len(calls) / passes, emulated)


def _announce(config: Config, parameters: int, world: World) -> None:
    layout, folder = world.layout, Path(config.job.dump_folder)
    try:
        if config.job.save_config_file and world.rank == 0:
            (folder / config.job.save_config_file).write_text(to_toml(config), encoding="utf-8")
    except OSError as error:
        raise ConfigError(f"job.save_config_file cannot be written: {error}. Choose another.") from None
    logger.info("Job: %s", config.job.description)
    if config.job.print_config:
        logger.info("Config:\n%s", to_toml(config))
    dtype = str(compute_dtype(config, world.device)).removeprefix("torch.")
    logger.info(
        "Model: %s %s, %s parameters, %s compute", config.model.name, config.model.flavor, f"{parameters:,}", dtype
    )
    logger.info(
        "Layout: %s on %s. A step is %d sequences of %d tokens: %d data-parallel x %d local x %d accumulated.",
        layout, world.device.type, layout.global_batch, config.training.seq_len, layout.data, layout.local_batch,
        layout.accumulation,
    )  # fmt: skip
