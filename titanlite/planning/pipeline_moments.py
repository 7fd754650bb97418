"""Lists the moments of a pipeline's pass at which a rank's memory can peak.

A pass runs several microbatches through the stages. A stage keeps its gathered weights and its
unsharded float32 gradients until the pass ends. A microbatch is in flight from its forward to its
backward, and holds its activations for that long.
"""

from collections.abc import Iterator

from titanlite.config.checks import ZERO_BUBBLE
from titanlite.planning import activations, experts
from titanlite.planning.moments import Moment, division_copy
from titanlite.planning.workload import Stage, Workload


class PipelinePass:
    """One pass on one pipeline rank. Under gradient accumulation it is the last one."""

    def __init__(self, work: Workload, rank: int, kept: dict[str, float]) -> None:
        """`kept` has the bytes that a block keeps for backward, for each checkpointing mode."""
        self.work, self.stages = work, work.ranks[rank]
        self.zero_bubble = work.policy.schedule in ZERO_BUBBLE
        self.stream = work.tokens * work.width * work.shape.dim / work.layout.tensor
        self.in_flight = _microbatches_in_flight(work, rank)
        # Unless every forward comes before the first backward, the gradients are there all along.
        self.alternates = sum(self.in_flight) < work.microbatches * len(self.stages)

        self.unsharded = self._unsharded(self.stages)  # the gradients of this pass
        earlier_passes = work.layout.accumulation > 1 and not work.offloaded
        self.sharded = 4 * work.stored_trained(self.stages) if earlier_passes else 0
        self.gradients = self.sharded + (self.unsharded if self.alternates else 0)

        self.kept = [  # for one microbatch, in each stage
            sum(kept[mode] for mode in stage.blocks) + stage.embedding * self.stream
            for stage in self.stages
        ]
        pairs = zip(self.in_flight, self.kept, strict=True)
        self.activations = sum(count * size for count, size in pairs) + self._deferred()
        trained_block = work.trained_share * work.block + work.trained_experts
        self.working = work.width * trained_block / 4 + max(
            activations.working(work, stage.blocks[-1]) for stage in self.stages
        )
        self.other_losses = self._other_losses()
        self.buffers = self._buffers()
        self.largest_group = max(map(self._largest_group, self.stages))

    def moments(self) -> Iterator[Moment]:
        """Yield the moments in the order in which they occur."""
        if self.stages[-1].head:
            yield self.computing_the_loss()
        yield self.inside_a_backward()
        yield self.ending_the_first_backward()
        yield self.adding_up_gradients()
        yield self.reducing_gradients()

    def computing_the_loss(self) -> Moment:
        """The most microbatches are in flight, and the head is working on the newest."""
        loss = max(activations.loss(self.work), activations.head_backward(self.work))
        return Moment(self.gradients, self.activations, self.other_losses + loss, self.buffers)

    def inside_a_backward(self) -> Moment:
        """The most microbatches are in flight, and a block has recomputed its activations."""
        held = self.activations + self.working
        return Moment(self.gradients, held, self.other_losses, self.buffers)

    def ending_the_first_backward(self) -> Moment:
        """The rank's last stage has freed one microbatch, and has all its gradients."""
        formed = self.unsharded if self.alternates else self._unsharded(self.stages[-1:])
        held = self.activations - self.kept[-1] + self.working
        return Moment(self.sharded + formed, held, self.other_losses, self.buffers)

    def adding_up_gradients(self) -> Moment:
        """Every stage has its gradients, and one group's new ones are being added to them."""
        gradients = self.sharded + self.unsharded + self.work.width * self.largest_group
        held = self.activations if self.alternates else self.in_flight[0] * self.kept[0]
        return Moment(gradients, held - self.kept[0], self.other_losses, self.buffers)

    def reducing_gradients(self) -> Moment:
        """The pass is over. FSDP frees one group's weights, and copies its gradients to reduce."""
        growth = self.largest_group * (4 - self.work.width + division_copy(self.work))
        return Moment(gradients=self.sharded + self.unsharded, buffers=self.buffers + growth)

    def _unsharded(self, stages: list[Stage]) -> float:
        """Return the bytes of these stages' whole float32 gradients."""
        return 4 * (self.work.trained(stages) + sum(each.trained_experts for each in stages))

    def _buffers(self) -> float:
        """Return the bytes of the gathered weights, and of what the stages receive into."""
        work = self.work
        blocks, tables = work.blocks_and_tables(self.stages)
        # torch gives every microbatch a buffer of its own, for each neighbour of a stage.
        neighbours = sum(2 - each.embedding - each.head for each in self.stages)
        receiving = work.microbatches * neighbours * self.stream
        others = tables * work.table + sum(each.experts for each in self.stages)
        return blocks * work.gathered_block + work.width * others + receiving

    def _other_losses(self) -> float:
        """Return the bytes that the head holds for all but one of the microbatches in flight.

        The head forms its gradients in forward. Each microbatch has one for the head's input. They
        share one for its weight, except under a zero-bubble schedule.
        """
        work, others = self.work, self.in_flight[-1] - 1
        if not self.stages[-1].head:
            return 0
        own_gradient = 4 * work.trained_head if self.zero_bubble else 0
        return others * (self.stream * work.layout.tensor + own_gradient)

    def _deferred(self) -> float:
        """Return the bytes that wait for the second half of a zero-bubble backward.

        That half forms the weights' gradients, from the gradient of each matmul's output.
        """
        if not self.zero_bubble:
            return 0
        work = self.work
        blocks = work.blocks_and_tables(self.stages)[0] / len(self.stages)
        outputs: float = work.tokens * work.width * sum(rows for rows, _ in work.linears.values())
        routed = experts.routed(work)
        outputs += work.sparse_share * (routed.rows + 2 * routed.hidden)
        return work.layout.pipeline / 2 * blocks * outputs

    def _largest_group(self, stage: Stage) -> float:
        """Count the trained parameters of the largest group that FSDP reduces in this stage."""
        block = self.work.block if stage.trained_in_blocks else 0
        block += self.work.trained_experts if stage.trained_experts else 0
        tables = stage.embedding * self.work.trained_embedding, stage.head * self.work.trained_head
        return max(block, *tables)


def _microbatches_in_flight(work: Workload, rank: int) -> list[int]:
    """Count the microbatches in flight in each of the rank's stages, when the rank is fullest."""
    ranks, count = work.layout.pipeline, work.microbatches
    match work.policy.schedule:
        case "GPipe":
            return [count]
        case "1F1B":
            return [min(count, ranks - rank)]
        case "Interleaved1F1B":
            total = 3 * ranks - 2 * rank - 1
            first = min(count, max(ranks, total - 1 if total <= 2 * ranks else 2 * ranks))
            return [first, min(count, total - first)]
        case _:  # the zero-bubble schedules fill every rank as 1F1B does its first
            return [min(count, ranks)] * 2
