"""Keeps bad steps from changing the weights.

A step is bad if its loss or its gradient norm is not finite, or if the norm is above the limit. The
decision is made on the device, so that the host need not wait for each step.
"""

import torch
from torch import Tensor

from titanlite.config.schema import Training
from titanlite.errors import RunError
from titanlite.log import logger


class Guard:
    """Counts a run's bad steps, and stops the run when there are too many."""

    def __init__(self, settings: Training, device: torch.device) -> None:
        self.settings = settings
        self.bad_steps = torch.zeros((), dtype=torch.int64, device=device)  # over the whole run
        self._diverged = torch.zeros((), dtype=torch.bool, device=device)
        self._unread: list[tuple[int, Tensor]] = []

    def must_skip(self, step: int, loss: Tensor, grad_norm: Tensor) -> Tensor:
        """Return true for a bad step, and for every step after one too many."""
        bad = ~(loss.isfinite() & grad_norm.isfinite())
        if self.settings.skip_grad_norm is not None:
            bad |= grad_norm > self.settings.skip_grad_norm
        self.bad_steps += bad
        self._diverged |= bad & (self.bad_steps > self.settings.max_skipped_steps)
        self._unread.append((step, torch.stack([bad, self.bad_steps, loss, grad_norm])))
        return bad | self._diverged

    def check(self) -> None:
        """Wait for the device, and report the steps skipped since the last call or stop the run."""
        unread, self._unread = self._unread, []
        allowed = self.settings.max_skipped_steps
        for step, record in unread:
            bad, count, loss, grad_norm = record.tolist()
            found = f"step {step} has loss {loss:.4g} and gradient norm {grad_norm:.4g}"
            if bad and count > allowed:
                raise RunError(
                    f"The run has diverged: {found}. That update and later ones were not applied "
                    "or saved. Lower optimizer.lr, or raise training.max_skipped_steps from "
                    f"{allowed} to skip such steps."
                )
            if bad:
                logger.warning("Skipped an update (%d of %d allowed): %s.", count, allowed, found)
