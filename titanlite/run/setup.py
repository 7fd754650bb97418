"""From a config to a run that is ready for its next step. What is cheap to refuse comes first."""

import contextlib
import os
from pathlib import Path

import torch

from titanlite.build import Engine, build_engine, compute_dtype
from titanlite.checkpoint.folder import claimed
from titanlite.checkpoint.resume import Start
from titanlite.checkpoint.saver import Saver
from titanlite.checkpoint.store import checkpoint_folder
from titanlite.config import Config, Shape, to_toml
from titanlite.config.shapes import model_title
from titanlite.data import Corpus, Loader, load_tokenizer, open_data
from titanlite.errors import ConfigError
from titanlite.log import logger
from titanlite.metrics.reporter import Reporter
from titanlite.parallel.layout import resolve_layout
from titanlite.parallel.world import World, connect, launched_size, local_device
from titanlite.run.memory import log_estimate
from titanlite.shims.memory import keep_freed_host_memory


def set_up(
    config: Config, resources: contextlib.ExitStack
) -> tuple[Start, Engine, Corpus, Loader, Reporter, Saver | None]:
    """`resources` is given whatever has to be closed. A collective."""
    if os.environ.get("RANK", "0") == "0":
        resources.enter_context(claimed(Path(config.job.dump_folder), "job.dump_folder"))
        if config.checkpoint.saves:
            resources.enter_context(claimed(checkpoint_folder(config), "checkpoint.folder"))
    start = Start(config)
    config, shape, device = start.config, start.shape, local_device()
    layout = resolve_layout(config, shape, launched_size(), start.global_batch)

    # Data comes before the process group, so that a long tokenization cannot time other ranks out.
    tokenizer = load_tokenizer(config.model.tokenizer)
    start.check_tokenizer(tokenizer)
    sized = config.replace({"training.global_batch_size": layout.global_batch})  # validation.steps counts in these
    corpus = open_data(sized, tokenizer, vocab_size=shape.vocab_size)

    connect(config, device)
    world = World(layout, device, meshed=torch.distributed.is_initialized())
    _announce(config, shape, world)
    if device.type == "cpu":
        keep_freed_host_memory()
    engine = build_engine(config, shape, world, corpus.separator)
    loader = corpus.train_loader(global_batch_size=layout.global_batch, dp_rank=world.data_rank, dp_size=layout.data)
    resources.callback(loader.close)
    if not start.saved and not start.pretrained:
        engine.initialize()
    start.restore(engine.weights(), engine.optimizer.state(), loader)
    engine.weights_changed()

    reporter, saver = Reporter(config, shape, world, start.step), None
    resources.callback(reporter.close)
    if config.checkpoint.saves:
        saver = Saver(start, tokenizer, loader, engine.weights(), engine.optimizer.state())
        resources.callback(saver.close)
    return start, engine, corpus, loader, reporter, saver


def _announce(config: Config, shape: Shape, world: World) -> None:
    layout, model, folder = world.layout, config.model, Path(config.job.dump_folder)
    try:
        if config.job.save_config_file and world.rank == 0:
            (folder / config.job.save_config_file).write_text(to_toml(config), encoding="utf-8")
    except OSError as error:
        raise ConfigError(f"job.save_config_file cannot be written: {error}. Choose another.") from None
    logger.info("Job: %s", config.job.description)
    if config.job.print_config:
        logger.info("Config:\n%s", to_toml(config))
    dtype = str(compute_dtype(config, world.device)).removeprefix("torch.")
    logger.info("Model: %s, %s parameters, %s compute", model_title(model), f"{shape.parameters:,}", dtype)
    logger.info(
        "Layout: %s on %s. A step is %d sequences of %d tokens: %d data-parallel x %d local x %d accumulated.",
        layout, world.device.type, layout.global_batch, config.training.seq_len, layout.data, layout.local_batch,
        layout.accumulation,
    )  # fmt: skip
    log_estimate(config, shape, layout, world.device)
