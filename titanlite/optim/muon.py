"""Muon: momentum that is orthogonalized, one logical matrix at a time.

Orthogonalizing needs a whole matrix. Matrices are dealt out to the ranks that shard them, in
rounds: one all-to-all brings each owner its matrices, and one returns the results. So within a
replica, no rank repeats another's work. A stack of experts needs no exchange, because a rank holds
whole experts. Its matrices are orthogonalized in batches.
"""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from titanlite.config.roles import SPLIT_DIMS
from titanlite.config.training import Optimizer as Settings
from titanlite.models.fusion import fuse_runs, split_runs
from titanlite.models.projection import Fuse
from titanlite.optim.rule import Step, Trainable
from titanlite.parallel.policy import MUON_ROUND
from titanlite.parallel.world import World
from titanlite.shims.tensors import local, piece

QUINTIC = (3.4445, -4.7750, 2.0315)  # Jordan et al.'s: five steps bring singular values near 1
Runs = tuple[int, ...]


def orthogonalize(x: Tensor) -> Tensor:
    """Run Newton-Schulz iterations on a matrix whose norm is at most 1, or on a stack of them.

    The result has the root mean square of a typical AdamW update (0.2), so the two share a rate.
    """
    tall, (a, b, c) = x.shape[-2] > x.shape[-1], QUINTIC
    add_product = torch.addmm if x.ndim == 2 else torch.baddbmm
    for scale in (1, 1, 1, 1, 0.2 * math.sqrt(max(x.shape[-2:]))):
        gram = x.mT @ x if tall else x @ x.mT
        polynomial = add_product(gram, gram, gram, beta=b * scale, alpha=c * scale)
        # This is cheaper than adding a multiple of x afterwards.
        polynomial.diagonal(dim1=-2, dim2=-1).add_(a * scale)
        x = x @ polynomial if tall else polynomial @ x
    return x


def _direction(gradient: Tensor, momentum: Tensor, scalars: Tensor, dtype: torch.dtype) -> Tensor:
    """Update the momentum, and return Nesterov's direction."""
    beta, divisor, skip = scalars.unbind()
    gradient = gradient.float() / divisor
    average = momentum.float().lerp(gradient, 1 - beta)
    momentum.copy_(torch.where(skip > 0, momentum, average))
    return gradient.lerp(average, beta).to(dtype)


def _row_squares(matrix: Tensor) -> Tensor:
    # Row by row, since one float32 sum over a whole matrix loses digits on a CPU.
    return torch.linalg.vector_norm(matrix, dim=1, dtype=torch.float32).square()


def _direction_and_squares(*arguments: Any) -> tuple[Tensor, Tensor]:
    direction = _direction(*arguments)
    return direction, _row_squares(direction)


def _normalized(whole: Tensor, squares: Tensor, runs: Runs) -> list[Tensor]:
    """Return the logical matrices, each with a norm of 1."""
    norms = [each.sum().sqrt().clamp(min=1e-12) for each in split_runs(squares, runs)]
    return [each / norm for each, norm in zip(split_runs(whole, runs), norms, strict=True)]


def _normalized_by_expert(rows: Tensor, squares: Tensor, runs: Runs, experts: int) -> list[Tensor]:
    """Do the same for the rows of several experts, and return a stack for each logical matrix."""
    sums = [each.view(experts, -1).sum(1) for each in split_runs(squares, runs)]
    return [
        (each.unflatten(0, (experts, -1)) / total.sqrt().clamp(min=1e-12).view(-1, 1, 1)).to(each)
        for each, total in zip(split_runs(rows, runs), sums, strict=True)
    ]


def _apply(
    weight: Tensor, copy: Tensor | None, updates: list[Tensor], runs: Runs, scalars: Tensor
) -> None:
    lr, decay, skip = scalars.unbind()
    moved = weight - lr * (fuse_runs(updates, runs) + decay * weight)
    new_weight = torch.where(skip > 0, weight, moved)
    weight.copy_(new_weight)
    if copy is not None:
        copy.copy_(new_weight)


class Muon:
    def __init__(
        self, matrices: list[Trainable], settings: Settings, world: World, dtype: str, fuse: Fuse
    ) -> None:
        self.settings, self.fuse = settings, fuse
        self.device, self.dtype = world.device, getattr(torch, dtype)
        self.momenta = {each.name: each.new_moment(settings.moment_dtype) for each in matrices}
        self.shards, self.columns = world.layout.shard * world.layout.context, world.layout.tensor
        self.ranks = self.shards * self.columns
        self.rank = world.rank % self.ranks
        self.group = world.weight_group() if self.ranks > 1 else None
        self.stacks = [each for each in matrices if each.declared.role.experts]
        single = [each for each in matrices if not each.declared.role.experts]
        self.rounds = _deal(single, self.ranks)

    def state(self) -> dict[str, Tensor]:
        return {f"{name}.momentum": each for name, each in self.momenta.items()}

    def update(self, step: Step) -> None:
        beta = step.skip.new_full((), self.settings.muon_momentum)
        before = torch.stack([beta, step.divisor, step.skip])
        after: dict[tuple[float, float], Tensor] = {}  # by the group's rate and decay

        def rates(each: Trainable) -> Tensor:
            key = (step.lr * each.declared.lr_scale, each.declared.weight_decay)
            if key not in after:
                after[key] = torch.stack([*(step.skip.new_full((), x) for x in key), step.skip])
            return after[key]

        def apply(each: Trainable, updates: list[Tensor], runs: Runs) -> None:
            buffer = each.copy.buffer if each.copy else None
            self.fuse(_apply)(each.weight, buffer, updates, runs, rates(each))
            if each.copy:
                each.copy.updated(None)

        for each in self.stacks:
            self._update_stack(each, before, rates(each))
        for owners in self.rounds:
            if self.ranks == 1 and all(each.weight.device == self.device for each in owners[0]):
                for each in owners[0]:
                    operands = each.gradient, local(self.momenta[each.name]), before, self.dtype
                    runs = each.declared.role.matrices
                    # As one graph, the compiler would read the gradient and the momentum twice.
                    direction, squares = self.fuse(_direction_and_squares)(*operands)
                    logical = self.fuse(_normalized)(direction, squares, runs)
                    apply(each, [orthogonalize(matrix) for matrix in logical], runs)
                continue
            for each, update in self._orthogonalize_shards(owners, before):
                apply(each, [update.to(each.weight.device)], ())

    def _update_stack(self, stack: Trainable, before: Tensor, after: Tensor) -> None:
        """Update this rank's experts, as many at a time as fit in a round."""
        runs, buffer = stack.declared.role.matrices, stack.copy.buffer if stack.copy else None
        tensors = stack.weight, stack.gradient, local(self.momenta[stack.name]), buffer
        held = len(stack.weight)
        batch = max(1, MUON_ROUND // math.prod(stack.declared.size[1:]))
        for first in range(0, held, batch):
            # Without detach, the compiler would see views of the stack, and copy all of it.
            rows: list[Any] = [
                x if x is None else x[first : first + batch].flatten(0, 1).detach() for x in tensors
            ]
            weight, gradient, momentum, copy = rows
            found = self.fuse(_direction_and_squares)(gradient, momentum, before, self.dtype)
            direction, squares = (each.to(self.device) for each in found)
            experts = min(batch, held - first)
            logical = self.fuse(_normalized_by_expert)(direction, squares, runs, experts)
            updates = [orthogonalize(each).flatten(0, 1).to(weight.device) for each in logical]
            self.fuse(_apply)(weight, copy, updates, runs, after)
        if stack.copy:
            stack.copy.updated(None)

    def _orthogonalize_shards(
        self, owners: list[list[Trainable]], scalars: Tensor
    ) -> list[tuple[Trainable, Tensor]]:
        """Return this rank's shard of the update of every matrix in a round."""

        def direction(each: Trainable) -> Tensor:
            momentum = local(self.momenta[each.name])
            return self.fuse(_direction)(each.gradient, momentum, scalars, self.dtype).to(
                self.device
            )

        shards = [[direction(each) for each in matrices] for matrices in owners]
        mine = [
            (each, torch.empty(each.declared.size, dtype=self.dtype, device=self.device))
            for each in owners[self.rank]
        ]
        pieces = [[self._piece(*each, rank) for each in mine] for rank in range(self.ranks)]
        self._exchange(shards, pieces)
        for each, whole in mine:
            runs = each.declared.role.matrices
            logical = self.fuse(_normalized)(whole, _row_squares(whole), runs)
            whole.copy_(fuse_runs([orthogonalize(matrix) for matrix in logical], runs))
        self._exchange(pieces, shards)
        pairs = zip(owners, shards, strict=True)
        return [pair for matrices, updates in pairs for pair in zip(matrices, updates, strict=True)]

    def _piece(self, matrix: Trainable, whole: Tensor, rank: int) -> Tensor:
        """Return the view that `rank` holds. Tensor parallelism splits first, and then FSDP."""
        shard, column = divmod(rank, self.columns)
        if (dim := SPLIT_DIMS.get(matrix.declared.role.split)) is not None:
            whole = piece(whole, dim, self.columns, column)
        return piece(whole, 0, self.shards, shard)

    def _exchange(self, sent: list[list[Tensor]], received: list[list[Tensor]]) -> None:
        """Copy `sent[r]` to rank r, and fill `received[r]` from it."""
        sources = [each for row in sent for each in row]
        targets = [each for row in received for each in row]
        if self.group is not None:
            out_sizes = [sum(each.numel() for each in row) for row in sent]
            in_sizes = [sum(each.numel() for each in row) for row in received]
            arrived = torch.empty(sum(in_sizes), dtype=self.dtype, device=self.device)
            leaving = torch.cat([arrived[:0], *(each.flatten() for each in sources)])
            dist.all_to_all_single(arrived, leaving, in_sizes, out_sizes, group=self.group)
            sources = list(arrived.split([each.numel() for each in targets])) if targets else []
        for source, target in zip(sources, targets, strict=True):
            target.copy_(source.reshape(target.shape))


def _deal(matrices: list[Trainable], ranks: int) -> list[list[list[Trainable]]]:
    """Return each round's matrices by owner: the largest first, each to the least loaded rank."""
    rounds: list[list[list[Trainable]]] = []
    loads: list[int] = []
    for each in sorted(matrices, key=lambda each: -each.declared.numel):
        if not loads or (min(loads) and min(loads) + each.declared.numel > MUON_ROUND):
            loads = [0] * ranks
            rounds.append([[] for _ in loads])
        owner = loads.index(min(loads))
        loads[owner] += each.declared.numel
        rounds[-1][owner].append(each)
    return rounds
