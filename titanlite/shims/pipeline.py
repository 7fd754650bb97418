"""Pipeline stages."""

import torch.distributed as dist
from torch.distributed.pipelining import PipelineStage


class Stage(PipelineStage):
    def _get_init_p2p_neighbors_ops(self) -> list[dist.P2POp]:
        """Where a V schedule turns, torch 2.11 has a rank greet itself, which gloo cannot do."""
        return [op for op in super()._get_init_p2p_neighbors_ops() if op.group_peer != self.group_rank]
