"""Pipeline parallelism, on torch.distributed.pipelining, behind the same methods as any runner."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage
from torch.distributed.pipelining.schedules import get_schedule_class

from titanlite.config.checks import ZERO_BUBBLE
from titanlite.models import Decoder
from titanlite.parallel.copies import WorkingCopies
from titanlite.parallel.policy import Policy
from titanlite.parallel.runner import Inputs, Runner
from titanlite.parallel.world import World


class PipelineRunner(Runner):
    def __init__(
        self, parts: list[Decoder], policy: Policy, world: World, copies: WorkingCopies
    ) -> None:
        super().__init__(parts, policy, world, copies)
        self.owners, self.group = policy.stage_ranks, world.axis("pipeline").get_group()
        self.indices = [i for i, rank in enumerate(self.owners) if rank == world.pipeline_rank]
        stages = [self._stage(part, i) for part, i in zip(parts, self.indices, strict=True)]
        self.schedule = get_schedule_class(str(policy.schedule))(
            stages if len(stages) > 1 else stages[0],
            n_microbatches=world.layout.local_batch // world.layout.microbatch,
            loss_fn=lambda loss, labels: loss,  # the head has computed it
            scale_grads=False,
        )

    def _stage(self, part: Decoder, index: int) -> PipelineStage:
        if part.head is not None:
            # The second half of a zero-bubble backward expects a gradient for every microbatch.
            part.head.pools_gradients = self.policy.schedule not in ZERO_BUBBLE
        part.register_forward_hook(_needing_gradient)
        # Stating the shapes spares a trial forward pass.
        tokens = self.world.layout.microbatch * self.policy.seq_len // self.world.layout.context
        ids = torch.empty(1, tokens, dtype=torch.int64, device="meta")
        hidden = self._activations(tokens, torch.device("meta")).requires_grad_()
        loss = torch.empty((), device="meta", requires_grad=True)
        return PipelineStage(
            part,
            index,
            len(self.owners),
            self.world.device,
            input_args=(hidden if part.embedding is None else ids,),
            output_args=(hidden if part.head is None else loss,),
            group=self.group,
        )

    def _activations(self, tokens: int, device: torch.device) -> Tensor:
        size = (tokens // self.world.layout.tensor, self.policy.shape.dim)
        return torch.empty(size, dtype=self.parts[0].compute_dtype, device=device)

    def _forward_backward(self, inputs: Inputs, *, last: bool) -> list[Tensor]:
        losses: list[Tensor] = []
        self.schedule.step(
            *([inputs.ids] if 0 in self.indices else []),
            positions=inputs.positions,
            labels=inputs.labels,
            target=inputs.labels,
            losses=losses,
            return_outputs=False,
        )
        return [each.detach() for each in losses]

    def _forward(self, inputs: Inputs) -> list[Tensor]:
        """Pass a batch through the stages by hand: the schedule's buffers fit one size only."""
        x, me = inputs.ids, self.world.pipeline_rank
        for index, part in zip(self.indices, self.parts, strict=True):
            if index > 0 and self.owners[index - 1] != me:
                x = self._activations(inputs.ids.numel(), self.world.device)
                dist.recv(x, group=self.group, group_src=self.owners[index - 1])
            x = part(x, inputs.positions, inputs.labels)
            if part.head is not None:
                return [x]
            if self.owners[index + 1] != me:
                dist.send(x, group=self.group, group_dst=self.owners[index + 1])
        return []


def _needing_gradient(stage: nn.Module, inputs: Any, output: Tensor) -> Tensor | None:
    """The schedule runs backward on every stage, even on a first one that is wholly frozen."""
    if output.requires_grad or not torch.is_grad_enabled():
        return None
    return output.detach().requires_grad_().clone()
