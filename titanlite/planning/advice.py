"""Says whether float8 should pay at a job's layer sizes, and with which recipe."""

from typing import NamedTuple

from titanlite.config.checks import ZERO_BUBBLE, config_problems
from titanlite.config.devices import Device
from titanlite.errors import ConfigError
from titanlite.float8.recipe import AUTO_FILTER
from titanlite.planning.changes import Changes, as_flags, vary
from titanlite.planning.speed import estimate_speed
from titanlite.planning.workload import Workload, plan_workload

# A smaller gain is within the estimate's error, and does not repay a change of numerics.
WORTHWHILE = 1.1
PLAIN: Changes = {"compile.enable": True, "float8.enable": False}


class Advice(NamedTuple):
    recipe: str | None  # None if none should pay
    speedups: dict[str, float]  # of a whole step, over the same job compiled without float8
    flags: list[str]  # those that the job still lacks
    in_use: str | None = None  # the recipe that the job has turned on


def advise_float8(work: Workload, device: Device) -> Advice:
    """Estimate the job with each recipe, and recommend the fastest if it gains enough.

    A job that has float8 on is estimated with its own settings, and is told of no others.
    """
    if device.float8_tflops is None:
        return Advice(None, {}, [], work.recipe)
    if work.recipe:
        # A zero-bubble pipeline cannot be compiled, so it is compared as it is.
        compiled: Changes = {} if work.policy.schedule in ZERO_BUBBLE else {"compile.enable": True}
        plain = compiled | {"float8.enable": False}
        gain = _tps(work, device, compiled) / _tps(work, device, plain)
        if gain < WORTHWHILE:
            return Advice(None, {work.recipe: gain}, [], work.recipe)
        flags = as_flags(work.config, compiled)
        return Advice(work.recipe, {work.recipe: gain}, flags, work.recipe)
    filters = sorted({*work.config.float8.filter_fqns, AUTO_FILTER})
    speedups: dict[str, float] = {}
    settings: dict[str, Changes] = {}
    # Where the layout allows a float8 all-gather, the second try replaces the first.
    tries = [("tensorwise", False), ("tensorwise", work.shards > 1), ("rowwise", False)]
    for recipe, gather in tries:
        changes: Changes = {
            "compile.enable": True,
            "float8.enable": True,
            "float8.emulate": False,
            "float8.recipe_name": recipe,
            "float8.filter_fqns": filters,
            "float8.enable_fsdp_float8_all_gather": gather,
            "float8.precompute_float8_dynamic_scale_for_fsdp": gather,
        }
        try:
            speedups[recipe] = _tps(work, device, changes) / _tps(work, device, PLAIN)
        except ConfigError:  # no layer is large enough, or this layout does not allow it
            continue
        settings[recipe] = changes
    best = max(speedups, key=speedups.__getitem__, default=None)
    if best is None or speedups[best] < WORTHWHILE:
        return Advice(None, speedups, [])
    return Advice(best, speedups, as_flags(work.config, settings[best]))


def _tps(work: Workload, device: Device, changes: Changes) -> float:
    config = vary(work.config, changes)
    if problems := config_problems(config):
        raise ConfigError(*problems)
    size, inventory = work.layout.world_size, work.policy.inventory
    return estimate_speed(plan_workload(config, work.shape, size, device, inventory), device).tps
