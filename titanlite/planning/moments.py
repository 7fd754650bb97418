"""Lists the moments of a forward and backward pass at which a rank's memory can peak.

This file is for a run with no pipeline. FSDP gathers weights and reduces gradients one group at
a time, where a group is a block, the embedding or the head. A tied table is gathered throughout.
"""

from collections.abc import Iterator
from typing import NamedTuple

from titanlite.planning import activations
from titanlite.planning.workload import Workload


class Moment(NamedTuple):
    """The bytes that a rank holds at one moment, besides its weights and its optimizer's state."""

    gradients: float = 0
    activations: float = 0
    loss: float = 0
    buffers: float = 0
    update: float = 0  # the optimizer's temporary tensors


def working_copies(work: Workload) -> float:
    """Return the bytes of the low-precision weights that a run without FSDP keeps."""
    if work.fsdp:
        return 0
    if work.width == 2:  # an untied embedding has no copy
        experts = work.ranks[0][0].experts
        return work.shape.n_layers * work.gathered_block + 2 * (work.table + experts)
    # In float32 only the float8 layers have a copy, which takes 1 byte in the place of 4.
    return work.shape.n_layers * (4 * work.block - work.gathered_block) / 3


def division_copy(work: Workload) -> int:
    """Return the bytes for each gradient that FSDP adds when there are replicas but no shards."""
    return 4 if work.shards == 1 and work.layout.replicate > 1 else 0


class Pass:
    """One microbatch's forward and backward. Under gradient accumulation it is the last one."""

    def __init__(self, work: Workload, kept: dict[str, float]) -> None:
        """`kept` has the bytes that a block keeps for backward, for each checkpointing mode."""
        self.work, self.modes = work, work.modes
        self.kept = [kept[mode] for mode in self.modes]
        self.tied = work.shape.tie_embeddings
        self.stream = work.tokens * work.width * work.shape.dim  # the bytes between two blocks
        self.table_bytes = work.width * work.table
        # These count the parameters that get a gradient.
        [self.stage] = work.ranks[0]
        self.trained = work.trained([self.stage]) + self.stage.trained_experts
        self.trained_block = work.trained_share * work.block
        self.trained_head = 0 if self.tied else work.trained_head
        # These count them in a rank's shard, of the whole model and of the mean block.
        self.stored = work.stored_trained([self.stage])
        mean_experts = self.stage.trained_experts / max(1, work.backward_blocks)
        self.stored_block = work.shard_of(self.trained_block, mean_experts)
        # These are the bytes of a block's weights, and of its gradients before they are reduced.
        self.block_bytes = work.gathered_block + work.width * work.experts
        self.block_gradients = work.width * (self.trained_block + work.trained_experts)
        # A tied head's gradient waits, in the precision of compute, until the embedding's is added.
        self.waiting = work.width * work.trained_head if self.tied else 0
        # In backward, FSDP gathers a group's weights while the one after it is still running.
        self.prefetches = work.shards > 1 and work.regathers
        # This says whether an untied table is gathered only while it is needed.
        self.frees_tables = work.fsdp and not work.keeps_weights and not self.tied

    def moments(self) -> Iterator[Moment]:
        """Yield the moments in the order in which they occur."""
        yield self.computing_the_loss()
        yield self.rounding_the_heads_gradient()
        yield self.reducing_the_heads_gradient()
        # From block to block the total moves one way, so only the blocks at the ends can be the
        # peak. The last two may differ in their checkpointing.
        blocks = range(len(self.modes) - self.work.backward_blocks, len(self.modes))
        for block in {*blocks[-2:], *blocks[:1]}:
            yield self.inside_backward_of(block)
            yield self.ending_backward_of(block)
            yield self.reducing_gradients_of(block)
        yield self.forming_the_embeddings_gradient()
        yield self.reducing_the_embeddings_gradient()

    def computing_the_loss(self) -> Moment:
        """Forward is over: every block's activations exist, and the head is working on a chunk."""
        head = self.table_bytes if self.frees_tables else 0
        # Only under offloading does FSDP gather into a buffer, which it holds until the next one.
        staging = head if self.work.policy.offload and self.work.shards > 1 else 0
        return Moment(
            gradients=self._gradients(0),
            activations=sum(self.kept),
            loss=activations.loss(self.work),
            buffers=self._weights(len(self.modes)) + head + staging,
        )

    def rounding_the_heads_gradient(self) -> Moment:
        """Backward begins: the head copies its float32 gradient into the precision of compute."""
        head = self.table_bytes if self.frees_tables else 0
        return Moment(
            gradients=self._gradients(0),
            activations=sum(self.kept) + self.stream,
            loss=activations.head_backward(self.work),
            buffers=self._weights(len(self.modes)) + head + self._prefetched(len(self.modes)),
        )

    def reducing_the_heads_gradient(self) -> Moment:
        """FSDP reduces the head's gradient, while it gathers the last block."""
        weights = self._weights(len(self.modes)) + self._prefetched(len(self.modes))
        return Moment(
            gradients=self._gradients(0),
            activations=sum(self.kept) + self.stream,
            buffers=weights + self._reducing(self.trained_head),
        )

    def inside_backward_of(self, block: int) -> Moment:
        """A block has recomputed its activations, and formed the first of its gradients."""
        working = activations.working(self.work, self.modes[block])
        return Moment(
            gradients=self._gradients_before(block) + self.block_gradients / 4,
            activations=sum(self.kept[: block + 1]) + working,
            buffers=self._buffers_during(block),
        )

    def ending_backward_of(self, block: int) -> Moment:
        """A block has freed its activations, and holds all of its gradients unsharded."""
        return Moment(
            gradients=self._gradients_before(block) + self.block_gradients,
            activations=sum(self.kept[:block]) + 2 * self.stream,
            buffers=self._buffers_during(block),
        )

    def reducing_gradients_of(self, block: int) -> Moment:
        """FSDP has freed a block's weights, and reduces its gradients."""
        weights = self._weights(block) + self._prefetched(block)
        return Moment(
            gradients=self._gradients_before(block),
            activations=sum(self.kept[:block]) + self.stream,
            buffers=weights + self._reducing(self.trained_block) + self._reducing_experts(),
        )

    def forming_the_embeddings_gradient(self) -> Moment:
        """The embedding forms a gradient as large as its table. A tied head's is added to it."""
        work, table = self.work, self.work.trained_embedding
        width = work.width if work.fsdp or self.tied else work.gradient_width
        gathered = self.table_bytes if self.frees_tables and work.regathers else 0
        earlier = self._gradients(self.stored - table / work.shards)
        return Moment(
            gradients=earlier + width * table + 2 * self.waiting,
            activations=self.stream,
            buffers=self._weights(0) + gathered + self._last_reduction(0),
        )

    def reducing_the_embeddings_gradient(self) -> Moment:
        """Backward is over, and FSDP makes its last reduction."""
        table = self.work.trained_embedding
        weights = self._weights(0) if self.work.keeps_weights else 0
        return Moment(
            gradients=self._gradients(self.stored - table / self.work.shards),
            buffers=weights + self._reducing(table),
        )

    def _gradients(self, finished: float) -> float:
        """Return the bytes of the stored gradients, once this much of the shard has got its own."""
        work, accumulates = self.work, self.work.layout.accumulation > 1
        if work.keeps_gradients:
            return 4 * self.trained
        # Offloaded gradients stay on the device only while they await the sum over replicas.
        if work.offloaded and not (accumulates and work.layout.replicate > 1):
            return 0
        return work.gradient_width * (self.stored if accumulates else finished)

    def _gradients_before(self, block: int) -> float:
        """Return the bytes of the gradients that exist when backward reaches this block."""
        later_blocks = len(self.modes) - 1 - block
        finished = later_blocks * self.stored_block + self.trained_head / self.work.shards
        return self._gradients(finished) + self.waiting

    def _weights(self, blocks: int) -> float:
        """Return the bytes of the weights that stay gathered while these blocks await backward."""
        work = self.work
        if not work.fsdp:
            return working_copies(work)
        mean_block = work.gathered_block + work.width * self.stage.experts / len(self.modes)
        if work.keeps_weights:
            return len(self.modes) * mean_block + (2 - self.tied) * self.table_bytes
        if work.regathers:
            return self.table_bytes if self.tied else 0
        return blocks * mean_block + self.table_bytes

    def _prefetched(self, block: int) -> float:
        """Return the bytes of the group before this block, which backward will need next."""
        if not self.prefetches:
            return 0
        if block > 0:
            return self.block_bytes
        return 0 if self.tied else self.table_bytes

    def _buffers_during(self, block: int) -> float:
        """Return the bytes of FSDP's buffers while this block runs its backward."""
        own = self.block_bytes if self.work.regathers else 0
        weights = self._weights(block + 1) + own + self._prefetched(block)
        return weights + self._last_reduction(block + 1)

    def _reducing(self, parameters: float) -> float:
        """Return the bytes that FSDP needs to reduce these parameters' gradients.

        It copies them into one float32 buffer. Beside that are first the originals, and then the
        reduced shard.
        """
        work = self.work
        beside = max(work.width, 4 / work.shards + division_copy(work))
        return parameters * (4 + beside) if work.fsdp else 0

    def _reducing_experts(self) -> float:
        """Return the same for a block's experts, which other ranks share."""
        work, layout = self.work, self.work.layout
        copy = 4 if layout.expert_shard == 1 and layout.expert_replicate > 1 else 0
        beside = max(work.width, 4 / layout.expert_shard + copy)
        return work.trained_experts * (4 + beside) if work.fsdp else 0

    def _last_reduction(self, group: int) -> float:
        """Return the bytes of a group's float32 buffer, which FSDP frees at its next reduction.

        The groups are numbered as the blocks are, and the head comes after them.
        """
        parameters = self.trained_block + self.work.trained_experts
        if group == len(self.modes):
            parameters = self.trained_head
        return 4 * parameters if self.work.fsdp and not self.work.keeps_gradients else 0
