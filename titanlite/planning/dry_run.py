"""One training step of one rank, with no data and no cluster: does it run, and how much does it hold?"""

import contextlib
from unittest import mock

import numpy as np
import torch

from titanlite import build
from titanlite.config import Config, Shape
from titanlite.data import make_batch
from titanlite.parallel.layout import Layout
from titanlite.parallel.world import World
from titanlite.shims.fake import fake_group, fake_tensors
from titanlite.shims.tensors import local
from titanlite.shims.tracking import track_memory

PASSES = 3  # a first, a middle and a last one show all that accumulation does


def dry_run(config: Config, shape: Shape, layout: Layout, pipeline_rank: int = 0) -> int:
    """The peak bytes of tensors on a GPU, traced on fake ones."""
    # A GPU's block mask takes next to no memory, and the CPU's dense one would misstate it.
    changes: dict[str, object] = {"model.document_masking": False}
    if config.training.mixed_precision_param == "auto":
        changes["training.mixed_precision_param"] = "bfloat16"
    with fake_group(pipeline_rank * layout.world_size // layout.pipeline, layout.world_size):
        return trace_step(config.replace(changes), shape, layout, fake=True)


def trace_step(config: Config, shape: Shape, layout: Layout, *, fake: bool = False) -> int:
    """The peak bytes of tensors, from building the model to the end of a step, in the current process group."""
    offloaded = config.training.enable_cpu_offload
    world = World(layout, torch.device("cpu"), meshed=layout.world_size > 1 or offloaded)
    rows = np.zeros(
        (min(layout.accumulation, PASSES) * layout.local_batch, config.training.seq_len + 1),
        np.int64,
    )
    # Meshes are made of real tensors, so whatever makes one comes before tensors turn fake.
    parts = build.build_parts(config, shape, world)
    if world.mesh is not None:
        world.weight_group()
    with fake_tensors() if fake else contextlib.nullcontext(), track_memory() as tracker:
        with mock.patch.object(build, "build_parts", return_value=parts):
            engine = build.build_engine(config, shape, world)
        engine.initialize()
        share = engine.runner.train(make_batch(rows))
        state = [*engine.optimizer.state().values(), *engine.optimizer.parameters.values()]
        state += [each.grad for each in state if each.grad is not None]
        on_host = tracker.identify(map(local, state)) if offloaded and fake else set()
        del state
        engine.optimizer.step(1, config.optimizer.lr, share)
        engine.weights_changed()
    return tracker.peak(ignoring=on_host)
