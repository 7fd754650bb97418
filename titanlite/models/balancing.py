"""The load-balancing loss of a mixture of experts, which no split of the batch can change.

It is the Switch Transformer's loss, taken over each sequence: the number of experts, times the sum
over them of their share of the sequence's assignments times their mean probability. It is 1 when
the load is even. A loss over a microbatch would depend on which sequences share one.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from titanlite.config.roles import BALANCE_LOSS
from titanlite.config.shapes import IGNORE

LOAD = "expert_load"  # each expert's count of tokens, which a block returns among its losses


def _alone(counts: Tensor) -> Tensor:
    return counts


class TokenSlice(NamedTuple):
    """Says that the blocks see one of several equal slices of a microbatch's tokens."""

    index: int = 0  # type: ignore[assignment]
    count: int = 1  # type: ignore[assignment]
    add_up: Callable[[Tensor], Tensor] = _alone  # sums integers over the holders of all the slices

    def counted(self, positions: Tensor, labels: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return 1 or 0 for whether each token of the microbatch has a label, and this slice's."""
        tokens = torch.arange(positions.numel(), device=positions.device)
        mine = tokens.view(self.count, -1)[self.index]
        counted = torch.ones_like(tokens) if labels is None else (labels != IGNORE).long().flatten()
        if len(counted) < len(tokens):  # the labels are a slice too, which has these tokens in it
            known = torch.zeros_like(tokens).index_copy(0, mine, counted[mine % len(counted)])
            counted = self.add_up(known)
        return counted, mine


class Balancing:
    """Knows which sequence each token of one forward pass is in, and how much it counts.

    What follows a sequence's last counted label is padding, which is left out. A sequence's loss
    counts once for each of its counted labels, as the cross-entropy does. So the ratio of the two
    is the same however few tokens carry loss, and prompts are balanced along with the answers.
    """

    def __init__(
        self, positions: Tensor, labels: Tensor | None, weight: float, held: TokenSlice
    ) -> None:
        self.batch, seq = positions.shape
        self.add_up = held.add_up
        counted, mine = held.counted(positions, labels)
        counted = counted.view(self.batch, seq)
        real = counted.flip(1).cumsum(1).flip(1) > 0
        lengths = real.sum(1, keepdim=True).clamp(min=1)
        # One length turns counts into shares, and the other the sum over tokens into a mean.
        weights = real * (weight * counted.sum(1, keepdim=True) / lengths.square())
        self.sequence = mine // seq
        self.real, self.weights = real.flatten()[mine].int(), weights.flatten()[mine]

    def losses(self, probabilities: Tensor, chosen: Tensor) -> dict[str, Tensor]:
        """Return each token's part of the loss, and each expert's count of these tokens.

        `probabilities` is [tokens, experts], and `chosen` has each token's experts.
        """
        experts, per_token = probabilities.shape[1], chosen.shape[1]
        slots = self.sequence[:, None] * experts + chosen
        counts = self.real.new_zeros(self.batch * experts)
        counts = counts.scatter_add(0, slots.flatten(), self.real.repeat_interleave(per_token))
        counts = counts.view(self.batch, experts)
        crowding = (probabilities * self.add_up(counts)[self.sequence]).sum(1)
        return {BALANCE_LOSS: crowding * self.weights * (experts / per_token), LOAD: counts.sum(0)}
