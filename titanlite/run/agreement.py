"""Lets the ranks agree on stopping or saving, without making a step wait for that.

A signal or a time limit may strike one rank alone, yet all ranks must stop after the same step. So
each rank starts a small all-reduce of its request after a step, and reads the answer after the next
step, by when it has long arrived. The tensor is on the host, so the device is not involved. A step
that waits anyway, to log or to save, reads its own answer at once.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from titanlite.parallel.world import World
from titanlite.run.stopping import Reason


@dataclass(frozen=True)
class Request:
    """Says what a rank wants done after a step."""

    stop: Reason = Reason.NONE
    save: bool = False

    def __or__(self, other: "Request") -> "Request":
        return Request(max(self.stop, other.stop), self.save or other.save)


class Agreement:
    def __init__(self, world: World) -> None:
        self.delay = 0 if world.size == 1 else 1  # the steps for which a request may go unheard
        self._pending: tuple[torch.Tensor, Any] | None = None

    def exchange(self, request: Request, *, wait: bool) -> Request:
        """Send this rank's request, and return what any rank asked for in the call before.

        With `wait`, the answer covers this call's requests too. Every rank gets the same answer.
        """
        if not self.delay:
            return request
        earlier = self._receive()
        votes = torch.tensor([request.stop, request.save], dtype=torch.int64, device="cpu")
        self._pending = votes, dist.all_reduce(votes, dist.ReduceOp.MAX, async_op=True)
        # A run that is about to stop must leave no collective unfinished.
        return earlier | self._receive() if wait or earlier.stop else earlier

    def _receive(self) -> Request:
        if self._pending is None:
            return Request()
        (votes, work), self._pending = self._pending, None
        work.wait()
        stop, save = votes.tolist()
        return Request(Reason(stop), bool(save))
