"""Context parallelism, by exchanging heads (Ulysses).

A rank holds a slice of the tokens. Around attention, one all-to-all each way trades that for all
the tokens of a slice of the heads. So every rank does the same work under any mask, with the
ordinary attention kernels. The exchange is part of `Context.attend`, so it serves any block.
"""

import math
from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from titanlite.config import Shape
from titanlite.models import Context, Decoder
from titanlite.models.context import Mask
from titanlite.shims.distributed import all_to_all


def apply_context_parallel(model: Decoder, mesh: DeviceMesh) -> None:
    model.context_type = partial(_SlicedContext, mesh)


class _SlicedContext(Context):
    """Shows a block this rank's tokens as a batch of one sequence."""

    def __init__(
        self, mesh: DeviceMesh, shape: Shape, positions: Tensor, mask: Mask, windows: Iterable[int]
    ) -> None:
        super().__init__(shape, positions, mask, windows)
        self.mesh = mesh
        self.cos, self.sin = (
            table.flatten(0, 1).chunk(mesh.size())[mesh.get_local_rank()][None].clone()
            for table in (self.cos, self.sin)
        )

    def attend(self, q: Tensor, k: Tensor, v: Tensor, window: int | None = None) -> Tensor:
        ranks, (batch, seq) = self.mesh.size(), self.positions.shape
        # KV heads are copied until every rank gets some.
        if (copies := ranks // math.gcd(ranks, k.shape[1])) > 1:
            k, v = (each.repeat_interleave(copies, dim=1) for each in (k, v))
        # Each becomes [ranks, tokens, a rank's heads * head_dim], and all travel together.
        leaving = [
            each[0].unflatten(0, (ranks, -1)).transpose(1, 2).flatten(2) for each in (q, k, v)
        ]
        arrived = all_to_all(torch.cat(leaving, dim=2).flatten(0, 1), self.mesh)
        q, k, v = (
            each.contiguous().view(batch, seq, -1, sent.shape[3]).transpose(1, 2)
            for each, sent in zip(
                arrived.split([each.shape[2] for each in leaving], dim=1), (q, k, v), strict=True
            )
        )
        heads = super().attend(q, k, v, window).transpose(1, 2).flatten(0, 1)
        by_rank = all_to_all(heads, self.mesh).unflatten(0, (ranks, -1))
        return by_rank.transpose(0, 1).flatten(1, 2)[None].transpose(1, 2)
