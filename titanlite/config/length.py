"""Works out how many steps a run takes, and how many of them decay the learning rate.

A budget in training.tokens becomes steps only once the global batch is known, and that may depend
on the number of ranks or on a checkpoint. `with_steps` is called at that point. It replaces the
budget, so the trainer, the planner and the stored configs all deal in training.steps alone.
"""

from collections.abc import Iterator

from titanlite.config.schema import Config
from titanlite.config.training import ALTERNATIVES
from titanlite.errors import ConfigError


def with_steps(config: Config, global_batch: int, step: int = 0, tokens_seen: int = 0) -> Config:
    """Return the config with the fewest steps that reach training.tokens in that key's place.

    A resumed run passes its step and its tokens so far, since its batch may have had another size.
    """
    if (budget := config.training.tokens) is None:
        return config
    remaining = -((tokens_seen - budget) // (global_batch * config.training.seq_len))
    resolved = config.replace({"training.steps": max(1, step + remaining)})
    if problems := list(_decay_problems(resolved, f"training.tokens = {budget:,}")):
        raise ConfigError(*problems)
    return resolved


def describe_budget(config: Config, global_batch: int, step: int = 0, tokens_seen: int = 0) -> str:
    """Say how `with_steps` turns training.tokens into steps."""
    resolved = with_steps(config, global_batch, step, tokens_seen)
    steps, size = resolved.training.steps, global_batch * config.training.seq_len
    text = f"training.tokens = {config.training.tokens:,} is {steps:,} steps"
    if tokens_seen == step * size:
        text += f" of {size:,} tokens, which make {steps * size:,}."
    else:
        text += f": the first {step:,} had {tokens_seen:,} tokens, and a step now has {size:,}."
    # Whoever gives a budget cannot see from the file that the warm-up takes all of it.
    if steps <= (warmup := config.lr_scheduler.warmup_steps):
        text += f" With lr_scheduler.warmup_steps = {warmup}, all of them warm up, and none decays."
    return text


def schedule_steps(config: Config) -> int:
    """Return the length of the learning rate's schedule."""
    assert config.lr_scheduler.total_steps or not config.training.tokens, "call with_steps first"
    return config.lr_scheduler.total_steps or config.training.steps


def decay_steps(config: Config) -> int:
    """Count the steps at the end of the schedule over which the rate decays."""
    schedule, total = config.lr_scheduler, schedule_steps(config)
    if schedule.decay_steps is not None:
        return schedule.decay_steps
    share = 1 if schedule.decay_ratio is None else schedule.decay_ratio
    return min(round(total * share), _after_warmup(config))


def length_problems(config: Config) -> Iterator[str]:
    """Yield what is wrong with the lengths, as far as can be told without the global batch."""
    given = config.flat(exclude_unset=True, exclude_none=True)
    for pair in ALTERNATIVES:
        if all(key in given for key in pair):
            first, second = (f"{key} = {given[key]:,}" for key in pair)
            yield f"{first} and {second} are two ways to give one length. Remove one."
    if config.training.tokens is None or config.lr_scheduler.total_steps:
        yield from _decay_problems(config, "training.steps")


def _after_warmup(config: Config) -> int:
    return max(schedule_steps(config) - config.lr_scheduler.warmup_steps, 0)


def _decay_problems(config: Config, origin: str) -> Iterator[str]:
    schedule, room = config.lr_scheduler, _after_warmup(config)
    if schedule.decay_steps is not None and schedule.decay_steps > room:
        origin = "lr_scheduler.total_steps" if schedule.total_steps else origin
        branch = (
            config.checkpoint.initial_load_path and not config.checkpoint.initial_load_model_only
        )
        remedy = "or train longer" + (": a branch's length includes its parent's" if branch else "")
        yield (
            f"lr_scheduler.decay_steps = {schedule.decay_steps} is too long: {origin} gives the "
            f"schedule {schedule_steps(config)} steps, and lr_scheduler.warmup_steps = "
            f"{schedule.warmup_steps} leaves {room} of them. Use at most {room}, {remedy}."
        )
