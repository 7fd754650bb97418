"""A model's loss on held-out data, in any layout."""

import torch

from titanlite.build import build_engine
from titanlite.config import Config
from titanlite.data import HeldOut, open_validation
from titanlite.data.sources import validation_source
from titanlite.huggingface.adoption import adopt
from titanlite.huggingface.pretrained import Pretrained
from titanlite.log import logger
from titanlite.parallel.layout import resolve_layout
from titanlite.parallel.runner import Runner
from titanlite.parallel.world import World, connect, launched_size, local_device


def score(runner: Runner, data: HeldOut) -> tuple[float, int]:
    """The mean loss over all held-out tokens, and their number. A collective."""
    world = runner.world
    totals = torch.zeros(2, dtype=torch.float64, device=world.device)
    for rows in data.batches(dp_rank=world.data_rank, dp_size=world.layout.data):
        totals += runner.evaluate(rows)
    loss, tokens = world.sum(totals)
    return (loss / tokens).item(), int(tokens)


def evaluate(config: Config, model: Pretrained) -> tuple[float, int] | None:
    """A trained model's score, on rank 0. It needs no optimizer."""
    config = config.replace({"validation.enable": True})
    source = validation_source(config)
    config, shape = adopt(config, model, scoring=[source.path] if source else [])
    device, layout = local_device(), resolve_layout(config, shape, launched_size())
    if (
        config.model.document_masking and device.type == "cuda"
    ):  # uncompiled, its kernel holds every score at once
        config = config.replace({"compile.enable": True})
    # validation.steps means what it did in the run.
    sized = config.replace(
        {"training.global_batch_size": model.global_batch or layout.global_batch}
    )
    data = open_validation(
        sized, model.read_tokenizer(config.model.tokenizer), vocab_size=shape.vocab_size
    )
    what = source.path if source else "the held-out fraction of the training data"
    logger.info("Scoring %s on %s, in sequences of %d tokens.", model.name, what, data.seq_len)
    connect(config, device)
    world = World(layout, device, meshed=torch.distributed.is_initialized())
    engine = build_engine(config, shape, world, training=False)
    model.load_weights(engine.weights())
    engine.weights_changed()
    result = score(engine.runner, data)
    return result if world.rank == 0 else None
