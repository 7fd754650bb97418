"""The optimizer step: AdamW and Muon, clipping, the guard against bad steps, and the schedule."""

from titanlite.optim.optimizer import Optimizer, StepResult
from titanlite.optim.schedule import learning_rate

__all__ = ["Optimizer", "StepResult", "learning_rate"]
