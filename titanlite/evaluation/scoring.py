"""Measures a model's loss on held-out data, in any layout."""

import torch

from titanlite.build import build_engine
from titanlite.config import Config
from titanlite.data import HeldOut, load_tokenizer, open_validation
from titanlite.data.sources import validation_source
from titanlite.errors import ConfigError
from titanlite.huggingface.adoption import adopt
from titanlite.huggingface.loading import matching_model
from titanlite.huggingface.pretrained import Pretrained
from titanlite.log import logger
from titanlite.parallel.layout import resolve_layout
from titanlite.parallel.runner import Runner
from titanlite.parallel.world import World, connect, launched_size, local_device


def score(runner: Runner, data: HeldOut) -> tuple[float, int]:
    """Return the mean loss over all held-out tokens, and their number. This is a collective."""
    world = runner.world
    totals = torch.zeros(2, dtype=torch.float64, device=world.device)
    for rows in data.batches(dp_rank=world.data_rank, dp_size=world.layout.data):
        totals += runner.evaluate(rows)
    loss, tokens = world.sum(totals)
    return (loss / tokens).item(), int(tokens)


def evaluate(config: Config, model: Pretrained) -> tuple[float, int] | None:
    """Build a trained model without an optimizer, and return its score on rank 0."""
    config = config.replace({"validation.enable": True})
    named, learnt = config.model.tokenizer_path, model.tokenizer_fingerprint
    if named and learnt and load_tokenizer(named, learnt).fingerprint == learnt:
        # It names the files that the run learnt, which are to be read by the run's rule.
        config = config.replace({"model.tokenizer_path": model.tokenizer_path or named})
    source = validation_source(config)
    config, shape = adopt(config, model, scoring=[source.path] if source else [])
    matching_model(model, config.model, shape)
    device, layout = local_device(), resolve_layout(config, shape, launched_size())
    if device.type == "cuda" and (config.model.document_masking or shape.windowed_layers):
        config = config.replace({"compile.enable": True})  # only compile builds their kernel
    data = _open_data(config, model, shape.vocab_size, model.global_batch or layout.global_batch)
    what = source.path if source else "the held-out fraction of the training data"
    logger.info("Scoring %s on %s, in sequences of %d tokens.", model.name, what, data.seq_len)

    connect(config, device)
    world = World(layout, device, meshed=torch.distributed.is_initialized())
    engine = build_engine(config, shape, world, training=False)
    model.load_weights(engine.weights())
    engine.weights_changed()
    result = score(engine.runner, data)
    return result if world.rank == 0 else None


def _open_data(config: Config, model: Pretrained, rows: int, global_batch: int) -> HeldOut:
    """Open the data for an embedding of so many `rows`. validation.steps counts global batches."""
    config = config.replace({"training.global_batch_size": global_batch})
    tokenizer = model.read_tokenizer(config.model.tokenizer)
    # A published tokenizer may have a token without a row, which matters only if it occurs.
    known = tokenizer.vocab_size if config.model.tokenizer_path else 0
    data = open_validation(config, tokenizer, vocab_size=max(rows, known))
    for batch in data.batches(dp_rank=0, dp_size=1) if known > rows else ():
        if (largest := max(batch.inputs.max(), batch.labels.max())) >= rows:
            raise ConfigError(
                f"The data has the token id {largest}, which the tokenizer knows and {model.name} "
                f"has no row for. Set model.vocab_size = {known} to score it with new rows."
            )
    return data
