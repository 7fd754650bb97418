"""What is measured at certain steps only. None of it changes the run."""

import contextlib
from collections.abc import Iterator

from titanlite.build import Engine
from titanlite.data import Corpus
from titanlite.errors import RunError
from titanlite.evaluation.generation import sample_texts
from titanlite.evaluation.scoring import score
from titanlite.float8.health import measuring_health
from titanlite.log import logger
from titanlite.metrics.reporter import Reporter
from titanlite.run.memory import log_measured
from titanlite.shims.async_tp import count_fused_calls


@contextlib.contextmanager
def observing(engine: Engine, reporter: Reporter, step: int) -> Iterator[None]:
    """Around a training step: async TP's fusions in the first, memory in the second, and float8's health when due."""
    config, world = engine.config, engine.world
    health: dict[str, float] = {}
    with contextlib.ExitStack() as observers:
        if step == reporter.first_step and config.parallelism.enable_async_tensor_parallel:
            observers.enter_context(_reporting_fusion(engine))
        if config.float8.enable and (every := config.float8.health_freq) and step % every == 0:
            health = observers.enter_context(measuring_health(engine.parts, world))
        yield
    if health:
        reporter.write(step, {}, health)
    if step == reporter.first_step + 1:
        log_measured(config, engine.shape, world.layout, world.device)


def validate(engine: Engine, corpus: Corpus, reporter: Reporter, step: int) -> None:
    """The held-out loss and samples of text, where the config asks for them. A collective."""
    settings, comm = engine.config.validation, engine.config.comm
    engine.optimizer.guard.check()
    engine.world.set_timeout(comm.init_timeout_seconds)  # it may compile
    with reporter.paused():
        if corpus.held_out is not None:
            reporter.log_validation(step, score(engine.runner, corpus.held_out)[0])
        named = engine.config.model.tokenizer_path or any(part.tokenizer for part in corpus.parts)
        if (count := settings.generate_samples) and not named:
            logger.info(
                "No text is sampled, because model.tokenizer_path does not say what made the token files."
            )
        elif count:
            for index, text in enumerate(
                sample_texts(engine, corpus.tokenizer, settings.prompt, count), 1
            ):
                logger.info("Sample %d: %r", index, text)
                reporter.write(step, {}, {f"samples/{index}": text})
    engine.world.set_timeout(comm.train_timeout_seconds)


@contextlib.contextmanager
def _reporting_fusion(engine: Engine) -> Iterator[None]:
    with count_fused_calls() as calls:
        yield
    layout = engine.world.layout
    passes = (
        sum(len(part.layers) for part in engine.parts)
        * layout.global_batch
        // (layout.data * layout.microbatch)
    )
    if not calls:
        raise RunError(
            "Async TP fused no matmul with this model and torch. Turn enable_async_tensor_parallel off."
        )
    emulated = " It is emulated over gloo." if engine.world.device.type == "cpu" else ""
    logger.info(
        "Async TP: fused %g matmuls per block with their collectives.%s",
        len(calls) / passes,
        emulated,
    )
