"""Takes the measurements that are due at certain steps only. None of them changes the run."""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterator

from titanlite.build import Engine
from titanlite.data import Corpus
from titanlite.errors import RunError
from titanlite.evaluation.generation import sample_texts
from titanlite.evaluation.progress import Progress
from titanlite.evaluation.scoring import Suite
from titanlite.float8.health import measuring_health
from titanlite.log import logger
from titanlite.metrics.reporter import Reporter
from titanlite.metrics.sinks import Row
from titanlite.run.agreement import Agreement, Request
from titanlite.run.memory import log_measured
from titanlite.run.stopping import Reason
from titanlite.shims.async_tp import count_fused_calls

GRACE_SECONDS = 2  # a validation this short is finished even if the run is to stop


class _CutShort(Exception):
    """Leaves a validation, at the same batch on every rank."""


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


def validate(
    engine: Engine, corpus: Corpus, suite: Suite, reason_to_stop: Callable[[], Reason]
) -> tuple[Row, Row] | None:
    """Return the scores and the samples of text, or None if a rank has to stop before that.

    This is a collective.
    """
    world, comm = engine.world, engine.config.comm
    agreement, batches, started = Agreement(world), itertools.count(), time.monotonic()

    def leave_if_asked() -> None:
        # The last stage of a pipeline is several batches behind the first, which must not wait.
        if next(batches) % world.layout.pipeline == 0:
            late = time.monotonic() - started >= GRACE_SECONDS
            request = Request(reason_to_stop() if late else Reason.NONE)
            if agreement.exchange(request, wait=False).stop:
                raise _CutShort

    world.set_timeout(comm.init_timeout_seconds)  # it may compile
    try:
        metrics = suite.score(engine, Progress(leave_if_asked)).metrics
        agreement.exchange(Request(), wait=True)  # no collective may stay unfinished
        result = metrics, _sample(engine, corpus)
    except _CutShort:
        result = None
    world.set_timeout(comm.train_timeout_seconds)
    return result


def _sample(engine: Engine, corpus: Corpus) -> Row:
    settings = engine.config.validation
    if not settings.generate_samples:
        return {}
    if not corpus.knows_tokenizer:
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
