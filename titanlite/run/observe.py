"""Takes the measurements that are due at certain steps only. None of them changes the run."""

import contextlib
import math
from collections.abc import Iterator

from titanlite.build import Engine
from titanlite.data import Corpus
from titanlite.errors import RunError
from titanlite.evaluation.generation import sample_texts
from titanlite.evaluation.scoring import score
from titanlite.float8.health import measuring_health
from titanlite.log import logger
from titanlite.metrics.reporter import Reporter
from titanlite.metrics.sinks import Row
from titanlite.run.memory import log_measured
from titanlite.shims.async_tp import count_fused_calls


@contextlib.contextmanager
def observing(engine: Engine, reporter: Reporter, step: int) -> Iterator[None]:
    """Watch the training step that runs within the block.

    A launch counts async TP's fusions in its first step, and reads the peak memory after its
    second. Float8's health is measured whenever it is due.
    """
    config, world = engine.config, engine.world
    health: dict[str, float] = {}
    with contextlib.ExitStack() as observers:
        if step == reporter.first_step and config.parallelism.enable_async_tensor_parallel:
            observers.enter_context(_reporting_fusion(engine))
        if (
            (recipe := engine.policy.float8)
            and (every := config.float8.health_freq)
            and step % every == 0
        ):
            measuring = measuring_health(engine.parts, recipe, world.device, world.max)
            health = observers.enter_context(measuring)
        yield
    if health:
        reporter.records.write(step, {}, health)
    if step == reporter.first_step + 1:
        log_measured(config, engine.policy, world.device)


def validate(engine: Engine, corpus: Corpus) -> tuple[Row, Row]:
    """Return the held-out metrics and the samples of text that the config asks for.

    This is a collective.
    """
    metrics, comm = {}, engine.config.comm
    engine.world.set_timeout(comm.init_timeout_seconds)  # it may compile
    if corpus.held_out is not None:
        loss = score(engine.runner, corpus.held_out)[0]
        metrics = {"val_loss": loss, "val_perplexity": math.inf if loss > 700 else math.exp(loss)}
    samples = _sample(engine, corpus)
    engine.world.set_timeout(comm.train_timeout_seconds)
    return metrics, samples


def _sample(engine: Engine, corpus: Corpus) -> Row:
    settings = engine.config.validation
    if not settings.generate_samples:
        return {}
    if not (engine.config.model.tokenizer_path or any(part.tokenizer for part in corpus.parts)):
        logger.info(
            "No text is sampled, because model.tokenizer_path does not say what made the token "
            "files."
        )
        return {}
    texts = sample_texts(engine, corpus.tokenizer, settings.prompt, settings.generate_samples)
    for index, text in enumerate(texts, 1):
        logger.info("Sample %d: %r", index, text)
    return {f"samples/{index}": text for index, text in enumerate(texts, 1)}


@contextlib.contextmanager
def _reporting_fusion(engine: Engine) -> Iterator[None]:
    with count_fused_calls() as calls:
        yield
    if not calls:
        raise RunError(
            "Async TP fused no matmul with this model and torch. Turn "
            "parallelism.enable_async_tensor_parallel off."
        )
    layout = engine.world.layout
    microbatches = layout.global_batch // (layout.data * layout.microbatch)
    passes = microbatches * sum(len(part.layers) for part in engine.parts)
    logger.info(
        "Async TP: fused %g matmuls per block with their collectives.%s",
        len(calls) / passes,
        " It is emulated over gloo." if engine.world.device.type == "cpu" else "",
    )
