"""Runs the forward and backward passes of one step over this rank's batch.

A runner returns this rank's share of the step: [summed loss, counted tokens, summed extra losses].
The shares of all ranks add up to the step's totals, so the optimizer needs one all-reduce.
"""

import contextlib
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule

from titanlite.data import Batch
from titanlite.models import IGNORE, Decoder
from titanlite.parallel.copies import WorkingCopies
from titanlite.parallel.fsdp import prepare_microbatch, release_weights
from titanlite.parallel.policy import Policy
from titanlite.parallel.world import World


class Inputs(NamedTuple):
    """The decoder's arguments for one pass. Only a pipeline's pass has several microbatches."""

    ids: Tensor  # [microbatches, this rank's tokens]
    positions: Tensor  # [sequences, seq_len], whole even under context parallelism
    labels: Tensor  # like ids


class Runner:
    def __init__(
        self, parts: list[Decoder], policy: Policy, world: World, copies: WorkingCopies
    ) -> None:
        self.parts, self.policy, self.world, self.copies = parts, policy, world, copies
        # Every tensor-parallel rank computes the whole loss, and one of them counts it.
        self.reports = world.tensor_rank == 0 and any(part.head is not None for part in parts)
        self.expert_loads: Tensor | None = None  # of the last step, as `StepResult` describes

    def train(self, batch: Batch) -> Tensor:
        """Add the gradients of the summed loss to the parameters, and return the share."""
        layout, tokens = self.world.layout, self._upload(batch)
        passes, losses = tokens.split(layout.local_batch, dim=1), []
        with self.copies.in_place():
            for index, each in enumerate(passes, 1):
                inputs = self._inputs(each, layout.microbatch)
                losses += self._forward_backward(inputs, last=index == len(passes))
        if self.policy.shape.n_experts:
            self.expert_loads = self._take_expert_loads()
        labels = self._mine(tokens[1], layout.microbatch)
        return self._share(losses, labels, self._take_extra_losses())

    @torch.no_grad()
    def evaluate(self, batch: Batch) -> Tensor:
        """Return the share of a batch of any size, with no extra losses and no gradients."""
        inputs = self._inputs(self._upload(batch), len(batch.inputs))
        with self.copies.in_place(), contextlib.ExitStack() as afterwards:
            for module in (each for part in self.parts for each in part.modules()):
                # A user's layer, such as dropout, may behave differently in evaluation.
                afterwards.callback(setattr, module, "training", module.training)
                module.training = False
            # Packed conversations are kept apart, also by a model that trains with no such mask.
            for part in self.parts if batch.positions[:, 1:].min(initial=1) == 0 else ():
                afterwards.callback(setattr, part, "document_masking", part.document_masking)
                part.document_masking = True
            losses = self._forward(inputs)
        for part in self.parts:
            release_weights(part)
        return self._share(losses, inputs.labels, [])

    def _forward(self, inputs: Inputs) -> list[Tensor]:
        return [self.parts[0](*inputs)]

    def _forward_backward(self, inputs: Inputs, *, last: bool) -> list[Tensor]:
        if isinstance(model := self.parts[0], FSDPModule) and self.policy.sharding:
            prepare_microbatch(model, self.policy.sharding, last=last)
        loss = model(*inputs)
        if loss.requires_grad:  # it may have used frozen parameters only
            loss.backward()
        return [loss.detach()]

    def _upload(self, batch: Batch) -> Tensor:
        tokens, device = torch.from_numpy(np.stack(batch)), self.world.device
        # From pinned memory, the copy does not make the host wait for the device.
        return (
            tokens.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tokens
        )

    def _inputs(self, tokens: Tensor, microbatch: int) -> Inputs:
        ids, labels, positions = tokens
        return Inputs(self._mine(ids, microbatch), positions, self._mine(labels, microbatch))

    def _mine(self, rows: Tensor, microbatch: int) -> Tensor:
        """Return this context-parallel rank's slice of each microbatch's tokens."""
        slices = rows.reshape(len(rows) // microbatch, self.world.layout.context, -1)
        return slices[:, self.world.context_rank]

    def _take_extra_losses(self) -> list[Tensor]:
        totals = []
        for name in self.policy.extra_losses:
            found = [
                part.extra_losses.pop(name) for part in self.parts if name in part.extra_losses
            ]
            # A block's losses are of its own tokens, and the head's z-loss is of them all.
            totals.append(self._sum(found if self.reports or name != "z_loss" else []))
        return totals

    def _take_expert_loads(self) -> Tensor:
        shape = self.policy.shape
        found: dict[int, Tensor] = {}
        for part in self.parts:
            found |= part.expert_loads
            part.expert_loads.clear()
        none = torch.zeros(shape.n_experts, dtype=torch.int64, device=self.world.device)
        return torch.stack([found.get(layer, none) for layer in range(shape.n_layers)])

    def _share(self, losses: list[Tensor], labels: Tensor, extras: list[Tensor]) -> Tensor:
        if not self.reports:
            return torch.stack([self._sum([])] * 2 + extras)
        return torch.stack(
            [self._sum(losses), (labels != IGNORE).sum(dtype=torch.float64), *extras]
        )

    def _sum(self, values: list[Tensor]) -> Tensor:
        if not values:
            return torch.zeros((), dtype=torch.float64, device=self.world.device)
        return torch.stack(values).sum(dtype=torch.float64)
