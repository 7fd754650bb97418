"""Pipeline parallelism on torch.distributed.pipelining, behind the same two methods as any other layout."""

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.pipelining import PipelineStage
from torch.distributed.pipelining.schedules import get_schedule_class

from titanlite.config import Config
from titanlite.models import Decoder
from titanlite.parallel.layout import stage_ranks
from titanlite.parallel.runner import Microbatches, Runner
from titanlite.parallel.world import World


class PipelineRunner(Runner):
    def __init__(
        self, parts: list[Decoder], config: Config, world: World, separator: int | None
    ) -> None:
        super().__init__(parts, config, world, separator)
        layout, self.owners, self.group = (
            world.layout,
            stage_ranks(config),
            world.axis("pipeline").get_group(),
        )
        self.indices = [
            index for index, rank in enumerate(self.owners) if rank == world.pipeline_rank
        ]
        tokens = layout.microbatch * config.training.seq_len // layout.context
        # Stating the shapes spares a trial forward pass.
        ids = torch.empty(1, tokens, dtype=torch.int64, device="meta")
        hidden = self._activations(tokens, torch.device("meta")).requires_grad_()
        loss = torch.empty((), device="meta", requires_grad=True)
        stages = [
            PipelineStage(
                part,
                index,
                len(self.owners),
                world.device,
                input_args=(hidden if part.embedding is None else ids,),
                output_args=(hidden if part.head is None else loss,),
                group=self.group,
            )
            for index, part in zip(self.indices, parts, strict=True)
        ]
        self.schedule = get_schedule_class(config.parallelism.pipeline_parallel_schedule)(
            stages if len(stages) > 1 else stages[0],
            n_microbatches=layout.local_batch // layout.microbatch,
            loss_fn=lambda loss, labels: loss,  # the head has computed it
            scale_grads=False,
        )

    def _activations(self, tokens: int, device: torch.device) -> Tensor:
        part = self.parts[0]
        return torch.empty(
            tokens // self.world.layout.tensor,
            part.shape.dim,
            dtype=part.compute_dtype,
            device=device,
        )

    def _forward_backward(self, batch: Microbatches, *, last: bool) -> Tensor | None:
        losses: list[Tensor] = []
        inputs = [batch.inputs] if 0 in self.indices else []
        self.schedule.step(
            *inputs, positions=batch.positions, labels=batch.labels, target=batch.labels, losses=losses,
            return_outputs=False,
        )  # fmt: skip
        return torch.stack(losses).detach().sum() if losses else None

    def _forward(self, batch: Microbatches) -> Tensor | None:
        """Validation has its own shapes, which the schedule's buffers do not fit. Its batches overlap by themselves."""
        x, me = batch.inputs, self.world.pipeline_rank
        for index, part in zip(self.indices, self.parts, strict=True):
            if index > 0 and self.owners[index - 1] != me:
                x = self._activations(batch.inputs.numel(), self.world.device)
                dist.recv(x, group=self.group, group_src=self.owners[index - 1])
            x = part(x, batch.positions, batch.labels)
            if part.head is not None:
                return x
            if self.owners[index + 1] != me:
                dist.send(x, group=self.group, group_dst=self.owners[index + 1])
        return None
