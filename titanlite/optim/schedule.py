"""Computes the learning rate, as a pure function of the step."""

import math

from titanlite.config import Config
from titanlite.config.length import decay_steps, schedule_steps

DECAYS = {
    "linear": lambda progress: 1 - progress,
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
    "sqrt": lambda progress: 1 - math.sqrt(progress),
}


def learning_rate(config: Config, step: int) -> float:
    """Return the rate of update `step`, counted from 1.

    The rate reaches its floor one step after the schedule's last.
    """
    schedule, peak = config.lr_scheduler, config.optimizer.lr
    total, decay = schedule_steps(config), decay_steps(config)
    warmup = min(schedule.warmup_steps, total)
    if step <= warmup:
        return peak * step / warmup
    progress = min(max(step - 1 - (total - decay), 0) / decay, 1) if decay else 0
    floor = schedule.min_lr_factor
    return peak * (floor + (1 - floor) * DECAYS[schedule.decay_type](progress))
