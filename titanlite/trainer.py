"""The training loop."""

import contextlib
import gc
from collections.abc import Iterator
from pathlib import Path

import torch

from titanlite.build import Engine, build_engine, compute_dtype
from titanlite.config import Config, model_shape, to_toml
from titanlite.data import Corpus, load_tokenizer, open_data
from titanlite.errors import ConfigError, RunError
from titanlite.log import logger
from titanlite.metrics.profiling import profiling
from titanlite.metrics.reporter import Reporter
from titanlite.optim import StepResult, learning_rate
from titanlite.parallel.layout import resolve_layout
from titanlite.parallel.world import World, connect, disconnect, launched_size, local_device
from titanlite.shims.async_tp import count_fused_calls


class Trainer:
    def __init__(self, config: Config) -> None:
        self.config, device = config, local_device()
        shape = model_shape(config.model)
        layout = resolve_layout(config, shape, launched_size())
        # Data comes before the process group, so that a long tokenization cannot time other ranks out.
        self.tokenizer = load_tokenizer(config.model.tokenizer)
        self.corpus = open_data(config, self.tokenizer, vocab_size=shape.vocab_size)
        connect(config, device)
        self.world = World(layout, device, meshed=torch.distributed.is_initialized())
        _announce(config, shape.parameters, self.world)
        self.engine = build_engine(config, shape, self.world, self.corpus.separator)
        self.loader = self.corpus.train_loader(
            global_batch_size=layout.global_batch, dp_rank=self.world.data_rank, dp_size=layout.data
        )
        self.engine.initialize()
        self.step, self.tokens_seen = 0, 0
        self.reporter = Reporter(config, shape, self.world, self.step)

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

    def run(self) -> None:
        config, start = self.config, self.step
        with profiling(config, self.world.device, self.world.rank, start) as profiled:
            while self.step < config.training.steps:
                result = self._first_step() if self.step == start else self.train_step()
                if self.reporter.is_due(self.step):
                    self.engine.optimizer.guard.check()
                    self.reporter.log_step(self.step, result, learning_rate(config, self.step), self.tokens_seen)
                if config.validation.enable and self._is_due(config.validation.freq):
                    self._validate()
                if self.step % config.training.gc_freq == 0:
                    gc.collect()
                profiled(self.step)
        logger.info("Training is complete. Metrics are in %s.", config.job.dump_folder)

    def close(self) -> None:
        gc.enable()
        self.loader.close()
        self.reporter.close()

    def _is_due(self, every: int) -> bool:
        return self.step % every == 0 or self.step == self.config.training.steps

    def _first_step(self) -> StepResult:
        with _reporting_fusion(self.config, self.engine):
            result = self.train_step()
        # A collection at a random moment on one rank stalls all the others. Freezing makes ours short.
        gc.collect()
        gc.freeze()
        gc.disable()
        self.world.set_timeout(self.config.comm.train_timeout_seconds)
        return result

    def _validate(self) -> None:
        self.engine.optimizer.guard.check()
        self.world.set_timeout(self.config.comm.init_timeout_seconds)  # it may compile
        with self.reporter.paused():
            self.reporter.log_validation(self.step, validation_loss(self.engine, self.corpus))
        self.world.set_timeout(self.config.comm.train_timeout_seconds)


def train(config: Config) -> None:
    with contextlib.closing(Trainer(config)) as trainer:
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
        folder.mkdir(parents=True, exist_ok=True)
        if config.job.save_config_file and world.rank == 0:
            (folder / config.job.save_config_file).write_text(to_toml(config), encoding="utf-8")
    except OSError as error:
        raise ConfigError(f'job.dump_folder = "{folder}" cannot be written: {error}. Choose another.') from None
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
