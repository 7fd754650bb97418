"""Peak tensor memory."""

from typing import NamedTuple

from titanlite.planning.job import Job

GIB = 2**30


class Estimate(NamedTuple):
    weights: float
    gradients: float
    optimizer: float
    activations: float
    loss: float
    buffers: float

    @property
    def total(self) -> float:
        return sum(self)


def usable_gib(capacity_gib: float) -> float:
    return 0.95 * capacity_gib - 2


def estimate_ranks(job: Job) -> list[Estimate]:
    result = []
    for stages in job.ranks:
        blocks, tables = job.holdings(stages)
        shard = 4 * (blocks * job.block + tables * job.table) / job.shards / GIB
        activations = blocks * job.tokens * job.width * (4 * job.shape.dim + 4 * job.shape.ffn_dim) / GIB
        result.append(Estimate(shard, shard, 2 * shard, activations / job.layout.tensor, 0, 0))
    return result
