"""Turns a config into a run that is ready for its next step.

The parts are made in the order of their cost, so that a fault in the config, the folders or the
data is refused before the ranks connect and the model is built.
"""

import contextlib
import os
from pathlib import Path

import torch

from titanlite.build import Engine, assemble, build_parts, policy_for
from titanlite.checkpoint.claim import claimed
from titanlite.checkpoint.saver import Saver
from titanlite.checkpoint.store import checkpoint_folder
from titanlite.config import Config
from titanlite.data import Corpus, Loader, load_tokenizer, open_data
from titanlite.evaluation.scoring import Suite, open_suite
from titanlite.evaluation.tasks import check_tasks
from titanlite.huggingface.chat import taught_files
from titanlite.huggingface.export import export
from titanlite.huggingface.pretrained import from_checkpoint
from titanlite.huggingface.source import source_files
from titanlite.parallel.layout import resolve_layout
from titanlite.parallel.world import World, connect, launched_size, local_device
from titanlite.run.announce import announce
from titanlite.run.resume import StartingPoint
from titanlite.shims.memory import keep_freed_host_memory


def set_up(
    config: Config, resources: contextlib.ExitStack
) -> tuple[StartingPoint, Engine, Corpus, Suite, Loader, Saver | None]:
    """Make a run's parts, and give `resources` whatever has to be closed. A collective."""
    if os.environ.get("RANK", "0") == "0":
        resources.enter_context(claimed(Path(config.job.dump_folder), "job.dump_folder"))
        if config.checkpoint.saves:
            resources.enter_context(claimed(checkpoint_folder(config), "checkpoint.folder"))
    start = StartingPoint(config)
    layout = resolve_layout(start.config, start.shape, launched_size(), start.global_batch)
    start.count_steps(layout.global_batch)
    config, shape, device = start.config, start.shape, local_device()
    policy = policy_for(config, shape, layout, device)
    if config.validation.enable:
        check_tasks(config)

    # Data comes before the process group, so that a long tokenization cannot time other ranks out.
    origin = from_checkpoint(start.saved, resumed=True) if start.saved else start.pretrained
    tokenizer = (origin.read_tokenizer if origin else load_tokenizer)(config.model.tokenizer)
    kept = source_files(origin, tokenizer) if origin else {}  # for exports
    start.check_tokenizer(tokenizer)
    # validation.steps counts in global batches, so the data needs to know their size.
    sized = config.replace({"training.global_batch_size": layout.global_batch})
    corpus = open_data(sized, tokenizer, vocab_size=shape.vocab_size)
    kept |= taught_files(corpus.chat, tokenizer, config.data.chat_template)
    if corpus.has_conversations:
        # Validation needs the same kernel, but masks only its own batches.
        masked = policy_for(config, shape, layout, device, conversations=True)
        policy = masked if corpus.chat else policy

    connect(config, device)
    world = World(layout, device, meshed=torch.distributed.is_initialized())
    announce(config, policy, world)
    known = tokenizer if corpus.knows_tokenizer else None
    suite = open_suite(config, corpus.held_out, corpus.sets, known, shape.vocab_size, world)
    if device.type == "cpu":
        keep_freed_host_memory()
    engine = assemble(config, policy, world, build_parts(config, policy, world))
    loader = corpus.train_loader(
        global_batch_size=layout.global_batch, dp_rank=world.data_rank, dp_size=layout.data
    )
    resources.callback(loader.close)
    start.restore(engine, loader)
    config = engine.config = start.config
    corpus.log_table(loader, config.training.steps - start.step)

    saver = None
    if config.checkpoint.saves:
        saver = Saver(
            config,
            shape,
            tokenizer,
            loader,
            engine.weights(),
            engine.optimizer.state(),
            step=start.step,
            resumed=start.resumed,
            to_hugging_face=export,
        )
        saver.attach(lambda: {f"source/{name}": content for name, content in kept.items()})
        resources.callback(saver.close)
    return start, engine, corpus, suite, loader, saver
