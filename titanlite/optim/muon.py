"""Muon: momentum, orthogonalized per logical matrix.

Orthogonalizing needs a whole matrix. Matrices are dealt out to the ranks that shard them, in rounds: one all-to-all
brings each owner its matrices, and one returns the results. So no rank repeats another's work within a replica.
"""

import math
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from titanlite.config import Shape
from titanlite.config.schema import Optimizer as Settings
from titanlite.models.fusion import fuse, split
from titanlite.parallel.world import World
from titanlite.shims.tensors import local, piece

ROUND_ELEMENTS = 2**28  # what a rank owns in one round, unless a single matrix is larger
QUINTIC = (
    3.4445,
    -4.7750,
    2.0315,
)  # Jordan et al.'s coefficients: five steps bring singular values near 1


def orthogonalize(matrix: Tensor) -> Tensor:
    """Newton-Schulz, scaled to the root mean square of a typical AdamW update (0.2), so that the two share a rate."""
    tall = matrix.shape[0] > matrix.shape[1]
    x = matrix.T if tall else matrix
    x = x / torch.linalg.vector_norm(x, dim=-1, dtype=torch.float32).norm().clamp(min=1e-12)
    a, b, c = QUINTIC
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return (x.T if tall else x) * (0.2 * math.sqrt(max(matrix.shape)))


@dataclass(frozen=True)
class _Matrix:
    name: str
    size: torch.Size
    tensor_dim: int  # the one that tensor parallelism splits


class Muon:
    moments: tuple[str, ...] = ("momentum",)

    def __init__(
        self,
        settings: Settings,
        shape: Shape,
        world: World,
        matrices: dict[str, Tensor],
        dtype: torch.dtype,
    ) -> None:
        self.settings, self.shape, self.device, self.dtype = settings, shape, world.device, dtype
        self.shards, self.columns = world.layout.shard * world.layout.context, world.layout.tensor
        self.ranks = self.shards * self.columns
        self.rank, self.group = (
            world.rank % self.ranks,
            world.weight_group() if self.ranks > 1 else None,
        )
        # rounds[r][owner] lists that owner's matrices. Largest first, each to the rank with least so far.
        self.rounds: list[list[list[_Matrix]]] = []
        loads: list[int] = []
        for name, weight in sorted(matrices.items(), key=lambda item: -item[1].numel()):
            if not loads or (min(loads) and min(loads) + weight.numel() > ROUND_ELEMENTS):
                loads = [0] * self.ranks
                self.rounds.append([[] for _ in loads])
            owner = loads.index(min(loads))
            loads[owner] += weight.numel()
            dim = (
                weight.placements[-1].dim if isinstance(weight, DTensor) and self.columns > 1 else 0  # type: ignore
            )
            self.rounds[-1][owner].append(_Matrix(name, weight.shape, dim))

    def update(
        self, state: dict[str, list[Tensor]], lr: float, step: Tensor, divisor: Tensor, skip: Tensor
    ) -> None:
        beta, skipped = self.settings.muon_momentum, skip > 0

        def direction(name: str) -> Tensor:
            weight, momentum = state[name]
            gradient, stored = local(weight.grad).div_(divisor), local(momentum)  # type: ignore[arg-type]
            average = stored.float().lerp(gradient, 1 - beta)
            stored.copy_(torch.where(skipped, stored, average))
            return gradient.lerp_(average, beta).to(self.device, self.dtype)  # Nesterov

        for owners in self.rounds:
            mine = owners[self.rank]
            wholes = [torch.empty(each.size, dtype=self.dtype, device=self.device) for each in mine]
            pieces = [
                [self._piece(whole, each, rank) for whole, each in zip(wholes, mine, strict=True)]
                for rank in range(self.ranks)
            ]
            shards = [[direction(each.name) for each in matrices] for matrices in owners]
            self._exchange(shards, pieces)
            for whole, each in zip(wholes, mine, strict=True):
                logical = split(each.name, whole, self.shape)
                whole.copy_(
                    fuse(each.name, [orthogonalize(matrix) for matrix in logical], self.shape)
                )
            self._exchange(pieces, shards)
            for matrices, updates in zip(owners, shards, strict=True):
                for each, update in zip(matrices, updates, strict=True):
                    weight = local(state[each.name][0])
                    change = torch.add(update.to(weight), weight, alpha=self.settings.weight_decay)
                    weight.sub_(change.masked_fill_(skipped, 0), alpha=lr)

    def _piece(self, whole: Tensor, matrix: _Matrix, rank: int) -> Tensor:
        """The view that `rank` holds: tensor parallelism splits first, then FSDP splits the rows of that."""
        shard, column = divmod(rank, self.columns)
        return piece(piece(whole, matrix.tensor_dim, self.columns, column), 0, self.shards, shard)

    def _exchange(self, sent: list[list[Tensor]], received: list[list[Tensor]]) -> None:
        """Both are indexed by the other rank."""
        sources, targets = (
            [each for row in sent for each in row],
            [each for row in received for each in row],
        )
        if self.group is not None:
            out_sizes, in_sizes = (
                [sum(each.numel() for each in row) for row in rows] for rows in (sent, received)
            )
            arrived = torch.empty(sum(in_sizes), dtype=self.dtype, device=self.device)
            leaving = torch.cat([arrived[:0], *(each.flatten() for each in sources)])
            dist.all_to_all_single(arrived, leaving, in_sizes, out_sizes, group=self.group)
            sources = list(arrived.split([each.numel() for each in targets])) if targets else []
        for source, target in zip(sources, targets, strict=True):
            target.copy_(source.reshape(target.shape))
