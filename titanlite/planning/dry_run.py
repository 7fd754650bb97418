"""Runs one training step of one rank, with no data and no cluster, to see how much it holds."""

import contextlib
import dataclasses

import numpy as np
import torch

from titanlite.build import assemble, build_parts
from titanlite.config import Config
from titanlite.data import make_batch
from titanlite.models import context
from titanlite.parallel.policy import Policy
from titanlite.parallel.world import World
from titanlite.shims.fake import fake_group, fake_tensors
from titanlite.shims.patching import patched
from titanlite.shims.tensors import local
from titanlite.shims.tracking import track_memory

PASSES = 3  # a first, a middle and a last microbatch show all that gradient accumulation does
# Each of these sends through a buffer as large as its result.
_BUFFERED = (torch.ops.titanlite.dispatch.default, torch.ops.titanlite.combine.default)


def dry_run(config: Config, policy: Policy, pipeline_rank: int = 0) -> int:
    """Return the peak bytes of tensors on a GPU, traced on fake ones."""
    # Fake tensors have no scores to route by, so every expert gets the same number of tokens.
    routing = bool(policy.shape.n_experts)
    policy = dataclasses.replace(policy, attention_backend="prefer flash", forced_routing=routing)
    if ":" in config.optimizer.name:  # its step may read values, which fake tensors lack
        config = config.replace({"optimizer.name": "AdamW", "optimizer.options": {}})
    size = policy.layout.world_size
    # On a GPU, the mask of documents or of a sliding window takes next to no memory. The CPU's
    # dense one would misstate that, so attention goes without.
    config = config.replace({"model.document_masking": False})
    with (
        patched(context, "reach_mask", lambda *_, **__: None),
        fake_group(pipeline_rank * size // policy.layout.pipeline, size),
    ):
        return trace_step(config, policy, fake=True)


def trace_step(config: Config, policy: Policy, *, fake: bool = False) -> int:
    """Return the peak bytes of tensors over a step, in the current process group."""
    layout = policy.layout
    world = World(layout, torch.device("cpu"), meshed=policy.sharding is not None)
    size = (min(layout.accumulation, PASSES) * layout.local_batch, policy.seq_len + 1)
    # Meshes are made of real tensors, so whatever makes one comes before tensors turn fake.
    parts = build_parts(config, policy, world)
    if world.mesh is not None:
        world.weight_group()
    with fake_tensors() if fake else contextlib.nullcontext(), track_memory(_BUFFERED) as tracker:
        engine = assemble(config, policy, world, parts)
        for weight in engine.weights().values():
            local(weight).zero_()
        engine.weights_changed()
        share = engine.runner.train(make_batch(np.zeros(size, np.int64)))
        state = [*engine.optimizer.state().values(), *engine.weights().values()]
        state += [x.grad for x in engine.optimizer.parameters.values() if x.grad is not None]
        on_host = tracker.identify(map(local, state)) if policy.offload and fake else set()
        del state
        engine.update(1, config.optimizer.lr, share)
    return tracker.peak(ignoring=on_host)
