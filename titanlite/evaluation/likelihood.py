"""Computes the log-likelihoods that tasks ask for, from the weights of a model in any layout.

Each rank runs a plain copy of its pipeline stages, which gathers one block's weights at a time. So
every rank of a stage scores texts of its own, and a pass may have any shape. The training model,
with its compiled graphs and float8 scales, is never called. It could not give the same numbers in
every layout: a float8 scale depends on whatever else is in the batch.
"""

import functools
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import sdpa_kernel

from titanlite.build import Engine
from titanlite.config import Shape
from titanlite.evaluation.generation import KEPT_PARAMETERS
from titanlite.evaluation.packing import Pass
from titanlite.models import Decoder, create_model
from titanlite.models.context import BACKENDS, Context
from titanlite.parallel.world import World
from titanlite.shims.tensors import whole


def own_passes(passes: list[Pass], world: World) -> list[Pass]:
    """Return this rank's share. The stages of one pipeline get the same, and all get as many."""
    pipelines = world.size // world.layout.pipeline
    # A rank with nothing left to score must still take part in gathering the weights.
    idle = passes[-1]._replace(terms=passes[-1].terms[:, :0])
    return [*passes, *[idle] * (-len(passes) % pipelines)][world.rank % pipelines :: pipelines]


@torch.no_grad()
def likelihoods(
    engine: Engine, passes: Iterable[Pass], queries: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return each query's log-probability, and whether greedy decoding would give its tokens.

    This is a collective, in which each rank runs its own passes.
    """
    world, policy = engine.world, engine.policy
    stages = {
        index: _gathering_stage(engine, layers)
        for index, layers in enumerate(policy.stages)
        if policy.stage_ranks[index] == world.pipeline_rank
    }
    totals = torch.zeros(2, queries, dtype=torch.float64, device=world.device)
    try:
        for each in passes:
            if (predictions := _forward(engine, stages, each)) is not None:
                numbers, indices = _upload(each.terms, world.device)
                totals.index_add_(1, numbers, predictions[:, indices].double())
    finally:
        for stage in stages.values():  # its hooks form cycles, which only a collection would free
            stage.to("meta")
    log_probabilities, misses = world.sum(totals).cpu().numpy()
    return log_probabilities, misses == 0


def _forward(engine: Engine, stages: dict[int, Decoder], work: Pass) -> Tensor | None:
    """Send one pass through this rank's stages. The last stage returns its predictions."""
    world, owners, device = engine.world, engine.policy.stage_ranks, engine.world.device
    x, positions, ends = _upload(np.stack([work.ids, work.positions, work.ends]), device)
    for index, stage in stages.items():
        if index > 0 and index - 1 not in stages:
            x = x.new_empty(positions.numel(), engine.shape.dim, dtype=stage.compute_dtype)
            dist.recv(x, group=world.axis("pipeline").get_group(), group_src=owners[index - 1])
        stage.context_type = functools.partial(_TreeContext, ends, work.branches)
        if isinstance(stage.head, _ScoringHead):
            stage.head.wanted = _upload(np.stack([work.places, work.labels]), device)
            return stage(x, positions)
        x = stage(x, positions)
        if index + 1 not in stages:
            dist.send(x, group=world.axis("pipeline").get_group(), group_dst=owners[index + 1])
    return None


def _upload(array: np.ndarray, device: torch.device) -> Tensor:
    return torch.from_numpy(array).long().to(device, non_blocking=True)


class _ScoringHead(nn.Module):
    """Calls the model's head on the tokens that are scored only, a chunk at a time."""

    wanted: Tensor  # [2, n]: a token's place in the pass, and the id to look up in its prediction

    def __init__(self, head: nn.Module, chunk_tokens: int) -> None:
        super().__init__()
        self.head, self.chunk_tokens = head, chunk_tokens

    def forward(self, hidden: Tensor, _labels: None) -> Tensor:
        """Return [2, n]: each id's log-probability, and 1 where another id is more probable."""
        results = []
        for places, labels in self.wanted.split(self.chunk_tokens, dim=1):
            logits = self.head(hidden[places], None)
            picked = logits.log_softmax(1, dtype=torch.float32).gather(1, labels[:, None])[:, 0]
            results.append(torch.stack([picked, (logits.argmax(1) != labels).float()]))
        return torch.cat(results, dim=1)


class _TreeContext(Context):
    """Lets each token attend to itself and its ancestors, in rows that packing.py made."""

    def __init__(
        self, ends: Tensor, branches: bool, shape: Shape, positions: Tensor, *masks: Any
    ) -> None:
        super().__init__(shape, positions)
        self._ends, self._branches = ends, branches
        self._masks: dict[int | None, Tensor] = {}

    def attend(self, q: Tensor, k: Tensor, v: Tensor, window: int | None = None) -> Tensor:
        mask = None
        if self._branches or (window and window < q.shape[2]):
            if window not in self._masks:
                self._masks[window] = self._visible(window)
            mask = self._masks[window]
            # The GPU kernel that takes a mask needs a key and a value for every query head.
            k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for each in (k, v))
        with sdpa_kernel(BACKENDS["prefer flash"]):  # cuDNN would plan anew for every shape
            return F.scaled_dot_product_attention(
                q, k, v, mask, is_causal=mask is None, enable_gqa=q.shape[1] != k.shape[1]
            )

    def _visible(self, window: int | None) -> Tensor:
        keys = torch.arange(self._ends.shape[1], device=self._ends.device)
        visible = (keys <= keys[:, None]) & (keys[:, None] < self._ends[:, None, :])
        if window:
            visible &= self.positions[:, None, :] > self.positions[:, :, None] - window
        return visible[:, None]


def _gathering_stage(engine: Engine, layers: range) -> Decoder:
    """Return a plain copy of a stage. In a large model, a block has weights only while it runs.

    A block's weights are gathered together, whichever it then uses, so ranks whose texts take
    different paths through it still make the same collectives.
    """
    dtype, shards = engine.parts[0].compute_dtype, engine.weights()
    stage = create_model(engine.config.model, engine.shape, layers, dtype).eval()
    stage.document_masking, stage.windows = False, []  # _TreeContext makes the masks
    names = {each: name for name, each in stage.named_parameters()}  # a tied weight has one
    paths = {path: names[each] for path, each in stage.named_parameters(remove_duplicate=False)}

    def gather(chosen: list[str], *_: Any) -> None:
        values: dict[str, nn.Parameter] = {}
        for path in chosen:
            if (name := paths[path]) not in values:
                value = whole(shards[name].to(engine.world.device, engine.forward_dtype(name)))
                values[name] = nn.Parameter(value.detach(), requires_grad=False)
            module, _dot, key = path.rpartition(".")
            setattr(stage.get_submodule(module), key, values[name])

    def release(block: nn.Module, *_: Any) -> None:
        block.to("meta")

    if engine.shape.parameters <= KEPT_PARAMETERS:
        gather(list(paths))
    else:
        gather([path for path in paths if not path.startswith("layers.")])
        for index, block in stage.layers.items():
            own = [path for path in paths if path.startswith(f"layers.{index}.")]
            block.register_forward_pre_hook(functools.partial(gather, own), prepend=True)
            block.register_forward_hook(release)
    if stage.head is not None:
        stage.head = _ScoringHead(stage.head, engine.policy.chunk_tokens)  # type: ignore[assignment]
    return stage
