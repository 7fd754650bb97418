"""From a rank's rows of tokens to its loss and gradients."""

import contextlib
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule

from titanlite.config import Config
from titanlite.data import Batch
from titanlite.models import IGNORE, Decoder
from titanlite.parallel.fsdp import prepare_microbatch, release_weights
from titanlite.parallel.weights import working_copies
from titanlite.parallel.world import World


class Microbatches(NamedTuple):
    inputs: Tensor  # [microbatches, this rank's tokens]
    positions: Tensor  # [sequences, seq_len], whole
    labels: Tensor  # like inputs


class Runner:
    """Returns this rank's share of (summed loss, counted tokens): the shares of all ranks add up to the step's."""

    def __init__(
        self, parts: list[Decoder], config: Config, world: World, separator: int | None
    ) -> None:
        self.parts, self.config, self.world, self.separator = parts, config, world, separator
        self.reports = world.tensor_rank == 0 and any(part.head is not None for part in parts)

    def train(self, rows: Batch) -> Tensor:
        layout, model = self.world.layout, self.parts[0]
        passes = self._upload(rows).split(layout.local_batch, dim=1)
        cache = self.config.training.gather_once_per_step and not isinstance(model, FSDPModule)
        totals = torch.zeros(2, dtype=torch.float64, device=self.world.device)
        with working_copies(model) if cache else contextlib.nullcontext():
            for index, tokens in enumerate(passes):
                batch = self._batch(tokens, layout.microbatch)
                totals += self._share(
                    self._forward_backward(batch, last=index == len(passes) - 1), batch
                )
        return totals

    @torch.no_grad()
    def evaluate(self, rows: Batch) -> Tensor:
        batch = self._batch(self._upload(rows), len(rows.inputs))
        loss = self._forward(batch)
        for part in self.parts:
            release_weights(part)
        return self._share(loss, batch)

    def _forward(self, batch: Microbatches) -> Tensor | None:
        return self.parts[0](*batch)

    def _forward_backward(self, batch: Microbatches, *, last: bool) -> Tensor | None:
        if isinstance(model := self.parts[0], FSDPModule):
            prepare_microbatch(model, self.config, last=last)
        loss = model(*batch)
        loss.backward()
        return loss.detach()

    def _upload(self, batch: Batch) -> Tensor:
        tokens, device = torch.from_numpy(np.stack(batch)), self.world.device
        # From pinned memory the copy does not make the host wait for the device.
        return (
            tokens.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tokens
        )

    def _batch(self, tokens: Tensor, microbatch: int) -> Microbatches:
        inputs, labels, positions = tokens

        def mine(each: Tensor) -> Tensor:
            return each.reshape(len(each) // microbatch, self.world.layout.context, -1)[
                :, self.world.context_rank
            ]

        return Microbatches(mine(inputs), positions, mine(labels))

    def _share(self, loss: Tensor | None, batch: Microbatches) -> Tensor:
        if loss is None or not self.reports:
            return torch.zeros(2, dtype=torch.float64, device=self.world.device)
        return torch.stack([loss.double(), (batch.labels != IGNORE).sum().double()])
