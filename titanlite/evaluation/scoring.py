"""Measures a model on its validation data and its tasks, in any layout."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch

from titanlite.build import Engine, build_engine
from titanlite.config import Config
from titanlite.data import HeldOut, Tokenizer, load_tokenizer, open_sets, open_validation, sources
from titanlite.errors import ConfigError
from titanlite.evaluation.progress import Progress
from titanlite.evaluation.tasks import Tasks, check_tasks
from titanlite.evaluation.token_bytes import count_bytes
from titanlite.huggingface.adoption import adopt
from titanlite.huggingface.loading import matching_model
from titanlite.huggingface.pretrained import Pretrained
from titanlite.log import logger
from titanlite.parallel.layout import resolve_layout
from titanlite.parallel.runner import Runner
from titanlite.parallel.world import World, connect, launched_size, local_device
from titanlite.shims.memory import keep_freed_host_memory

_UNNAMED = "the validation data"


class Scores(NamedTuple):
    metrics: dict[str, float]  # by their keys in metrics.jsonl
    tokens: int  # that val_loss is the mean of


@dataclass
class Suite:
    """Holds all that one validation scores."""

    held_out: HeldOut | None
    sets: dict[str, HeldOut]
    tasks: Tasks | None
    tokenizer: Tokenizer | None  # None if nothing says what made the token files

    def score(self, engine: Engine, progress: Progress) -> Scores:
        """Return the same scores on every rank. This is a collective."""
        named, pooled = {}, []
        for name, data in self.sets.items():
            loss, tokens, size = _totals(engine.runner, name, data, self.tokenizer, progress)
            named[f"val_loss/{name}"] = _ratio(loss, tokens)
            if self.tokenizer:
                named[f"bits_per_byte/{name}"] = _ratio(loss / math.log(2), size)
            pooled.append((loss, tokens))
        if self.held_out:
            pooled = [_totals(engine.runner, _UNNAMED, self.held_out, None, progress)[:2]]
        if self.tasks:
            named |= self.tasks.score(engine, progress)
        if not pooled:
            return Scores(named, 0)
        loss, tokens = map(sum, zip(*pooled, strict=True))
        mean = _ratio(loss, tokens)
        overall = {"val_loss": mean, "val_perplexity": math.inf if mean > 700 else math.exp(mean)}
        return Scores(overall | named, int(tokens))


def open_suite(
    config: Config,
    held_out: HeldOut | None,
    sets: dict[str, HeldOut],
    tokenizer: Tokenizer | None,
    vocab_size: int,
    world: World,
) -> Suite:
    """Add the config's tasks to the data, which is open already. This is a collective."""
    unknown = "model.tokenizer_path does not say what made the token files"
    if sets and not tokenizer:
        logger.warning("There are no bits per byte, because %s.", unknown)
    settings, tasks = config.validation, None
    if not settings.tasks and (settings.task_limit or settings.num_fewshot):
        logger.warning("validation.task_limit and num_fewshot are not used: there are no tasks.")
    if settings.enable and settings.tasks:
        if not (held_out or sets) and (settings.samples or settings.steps != -1):
            logger.warning(
                "validation.samples and steps are not used: there is no validation data. "
                "validation.task_limit limits the tasks."
            )
        if not tokenizer:
            raise ConfigError(f"validation.tasks cannot be tokenized, because {unknown}. Set it.")
        tasks = Tasks(config, tokenizer, vocab_size, world)
    return Suite(held_out, sets, tasks, tokenizer)


def score(runner: Runner, data: HeldOut) -> tuple[float, int]:
    """Return the mean loss over all held-out tokens, and their number. This is a collective."""
    loss, tokens, _ = _totals(runner, _UNNAMED, data, None, Progress())
    return _ratio(loss, tokens), int(tokens)


def _totals(
    runner: Runner, name: str, data: HeldOut, tokenizer: Tokenizer | None, progress: Progress
) -> tuple[float, float, float]:
    """Return the summed loss, the tokens that carry it, and with a tokenizer their bytes."""
    world, ranks = runner.world, runner.world.layout.data
    totals = torch.zeros(3, dtype=torch.float64, device=world.device)
    # The ranks that split one model between them all read the same batches.
    counts = not (world.pipeline_rank or world.context_rank or world.tensor_rank)
    batches = data.batches(dp_rank=world.data_rank, dp_size=ranks)
    for batch in progress.through(name, batches, data.count_batches(ranks)):
        totals[:2] += runner.evaluate(batch)
        if tokenizer and counts:
            totals[2] += count_bytes(tokenizer, batch)
    loss, tokens, size = world.sum(totals).tolist()
    return loss, tokens, size


def _ratio(total: float, count: float) -> float:
    return total / count if count else math.nan


def evaluate(config: Config, model: Pretrained) -> tuple[float, int] | None:
    """Return a trained model's validation loss and the number of its tokens, on rank 0."""
    scores = score_model(config, model)
    return (scores.metrics["val_loss"], scores.tokens) if scores else None


def score_model(config: Config, model: Pretrained, *, only_tasks: bool = False) -> Scores | None:
    """Build a trained model without an optimizer, and return its scores on rank 0."""
    config = config.replace({"validation.enable": True})
    check_tasks(config)
    named, learnt = config.model.tokenizer_path, model.tokenizer_fingerprint
    if named and learnt and load_tokenizer(named, learnt).fingerprint == learnt:
        # It names the files that the run learnt, which are to be read by the run's rule.
        config = config.replace({"model.tokenizer_path": model.tokenizer_path or named})
    unnamed = sources.has_unnamed_validation(config) and not only_tasks
    source = sources.validation_source(config) if unnamed else None
    paths = [each.path for each in (source, *config.validation.sets) if each]
    config, shape = adopt(config, model, scoring=paths)
    matching_model(model, config.model, shape)
    device, layout = local_device(), resolve_layout(config, shape, launched_size())

    tokenizer, rows = model.read_tokenizer(config.model.tokenizer), shape.vocab_size
    # A published tokenizer may have a token without a row, which matters only if it occurs.
    known = max(rows, tokenizer.vocab_size if config.model.tokenizer_path else 0)
    # validation.steps counts global batches.
    sized = config.replace(
        {"training.global_batch_size": model.global_batch or layout.global_batch}
    )
    held_out = open_validation(sized, tokenizer, vocab_size=known) if unnamed else None
    sets = open_sets(sized, tokenizer, vocab_size=known)
    masks = config.model.document_masking or bool(shape.windowed_layers)
    for data in filter(None, [held_out, *sets.values()]):
        masks |= data.has_conversations
        if known > rows:
            _check_ids(data, model, rows, known)
    if device.type == "cuda" and masks:
        config = config.replace({"compile.enable": True})  # only compile builds their kernel
    what = [source.path if source else "the held-out fraction of the training data"] * unnamed
    logger.info(
        "Scoring %s on %s, in sequences of %d tokens.",
        model.name,
        ", ".join([*what, *sets, *config.validation.tasks]),
        config.validation.seq_len or config.training.seq_len,
    )

    connect(config, device)
    world = World(layout, device, meshed=torch.distributed.is_initialized())
    if device.type == "cpu":
        keep_freed_host_memory()
    its_own = tokenizer if config.model.tokenizer_path else None
    suite = open_suite(config, held_out, sets, its_own, rows, world)
    engine = build_engine(config, shape, world, training=False)
    model.load_weights(engine.weights())
    engine.weights_changed()
    scores = suite.score(engine, Progress())
    return scores if world.rank == 0 else None


def _check_ids(data: HeldOut, model: Pretrained, rows: int, known: int) -> None:
    for batch in data.batches(dp_rank=0, dp_size=1):
        if (largest := max(batch.inputs.max(), batch.labels.max())) >= rows:
            raise ConfigError(
                f"The data has the token id {largest}, which the tokenizer knows and {model.name} "
                f"has no row for. Set model.vocab_size = {known} to score it with new rows."
            )
