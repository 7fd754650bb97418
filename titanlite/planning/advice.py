"""Whether float8 should pay at a job's layer shapes, and with which recipe."""

from typing import NamedTuple

from titanlite.config.checks import config_problems
from titanlite.config.devices import Device
from titanlite.errors import ConfigError
from titanlite.float8.recipe import AUTO_FILTER
from titanlite.planning.changes import as_flags, vary
from titanlite.planning.speed import estimate_speed
from titanlite.planning.workload import Workload, plan_workload

WORTHWHILE = (
    1.1  # a smaller gain is within the estimate's error, and does not repay a change of numerics
)


class Advice(NamedTuple):
    recipe: str | None  # None if none should pay
    speedups: dict[str, float]  # of a whole step, over the same job compiled without float8
    flags: list[str]


def advise_float8(work: Workload, device: Device) -> Advice:
    def tps(changes: dict[str, object]) -> float:
        config = vary(work.config, changes)
        if problems := config_problems(config):
            raise ConfigError(*problems)
        size, inventory = work.layout.world_size, work.policy.inventory
        return estimate_speed(
            plan_workload(config, work.shape, size, device, inventory), device
        ).tps

    if device.float8_tflops is None:
        return Advice(None, {}, [])
    options: dict[str, tuple[float, dict[str, object]]] = {}
    filters = sorted({*work.config.float8.filter_fqns, AUTO_FILTER})
    for recipe, gather in (
        ("tensorwise", False),
        ("tensorwise", work.shards > 1),
        ("rowwise", False),
    ):
        changes: dict[str, object] = {
            "compile.enable": True,
            "float8.enable": True,
            "float8.emulate": False,
            "float8.recipe_name": recipe,
            "float8.filter_fqns": filters,
            "float8.enable_fsdp_float8_all_gather": gather,
            "float8.precompute_float8_dynamic_scale_for_fsdp": gather,
        }
        try:
            options[recipe] = (
                tps(changes) / tps({"compile.enable": True, "float8.enable": False}),
                changes,
            )
        except ConfigError:  # no layer is large enough, or this layout does not allow it
            continue
    speedups = {recipe: gain for recipe, (gain, _) in options.items()}
    best = max(speedups, key=speedups.__getitem__, default=None)
    if best is None or speedups[best] < WORTHWHILE:
        return Advice(None, speedups, [])
    return Advice(best, speedups, as_flags(work.config, options[best][1]))
