"""Collects a plan's facts in a dictionary, which --json prints, and renders them as text."""

import dataclasses
import math
import shlex
from typing import Any

from titanlite.config import Config
from titanlite.config.devices import FIGURES, Device
from titanlite.config.roles import count_model
from titanlite.config.shapes import model_title
from titanlite.planning.advice import advise_float8
from titanlite.planning.memory import (
    GIB,
    MARGIN,
    checkpoint_bytes,
    estimate_ranks,
    state_bytes,
    usable_gib,
)
from titanlite.planning.search import Candidate
from titanlite.planning.speed import ATTENTION, GROUPED, MEMORY, estimate_speed
from titanlite.planning.traffic import LINK
from titanlite.planning.workload import Workload

Plan = dict[str, Any]
LABELS = {"buffers": "gathered weights and buffers"}


def make_plan(work: Workload, device: Device, parent_steps: int = 0) -> Plan:
    """Return the facts of a plan, under the keys that docs/planning.md lists.

    A branch starts after `parent_steps`, which have been paid for already.
    """
    training, inventory = work.config.training, work.policy.inventory
    steps = training.steps - parent_steps
    ranks, speed = estimate_ranks(work), estimate_speed(work, device)
    fullest = max(range(len(ranks)), key=lambda rank: ranks[rank].total)
    counts = count_model(inventory, work.shape, training.seq_len)
    return {
        "parameters": counts.parameters,
        "active_parameters": sum(x.active(work.shape) for x in inventory.weights.values()),
        "flops_per_token": counts.flops_per_token,
        "layout": dataclasses.asdict(work.layout),
        "fits": ranks[fullest].total <= usable_gib(device.memory_gib),
        "memory_gib": ranks[fullest]._asdict() | {"total": ranks[fullest].total},
        "usable_gib": usable_gib(device.memory_gib),
        "host_gib": work.offloaded * sum(state_bytes(work, work.ranks[fullest])) / GIB,
        "fullest_pipeline_rank": fullest,
        "sent_bytes_per_step": {axis: round(each.sent) for axis, each in speed.traffic.items()},
        "tps": speed.tps,
        "mfu": speed.mfu,
        "steps": steps,
        "days": steps * speed.seconds / 86400,
        "tokens": steps * work.layout.global_batch * training.seq_len,
        "gpu_hours": steps * speed.seconds / 3600 * work.layout.world_size,
        "checkpoint_bytes": checkpoint_bytes(work),
        "float8": advise_float8(work, device)._asdict(),
        "device": {key: getattr(device, key) for key in FIGURES},
    }


def candidate_facts(candidate: Candidate) -> Plan:
    """Return the facts of one of the search's answers."""
    facts = candidate._asdict()
    layout, checkpointing = candidate.work.layout, _checkpointing(facts.pop("work"))
    summary = f"{layout}, microbatch {layout.microbatch}, checkpointing {checkpointing}"
    return {"summary": summary} | facts


def render(plan: Plan, work: Workload) -> str:
    """Return a plan as text."""
    config, layout = work.config, work.layout
    active = f"{plan['active_parameters']:,} of them active, " if work.shape.n_experts else ""
    lines = [
        f"{model_title(config.model)}: {plan['parameters']:,} parameters, {active}"
        f"{plan['flops_per_token'] / 1e9:,.2f} GFLOP per token",
        f"Layout: {layout}. A step is {layout.global_batch} sequences of {config.training.seq_len} "
        f"tokens, in microbatches of {layout.microbatch}. Checkpointing: {_checkpointing(work)}.",
        "",
        *_memory_lines(plan),
        "",
        *_speed_lines(plan),
        *_routing_lines(work),
        *_float8_lines(plan),
        "",
        *_cost_lines(plan, config),
        *_search_lines(plan),
    ]
    return "\n".join(lines)


def _checkpointing(work: Workload) -> str:
    settings = work.config.activation_checkpoint
    return settings.selective_ac_option if settings.mode == "selective" else settings.mode


def _memory_lines(plan: Plan) -> list[str]:
    parts, where = plan["memory_gib"], ""
    if plan["layout"]["pipeline"] > 1:
        where = f" (pipeline rank {plan['fullest_pipeline_rank']}, the fullest)"
    lines = [f"Estimated memory per GPU at its peak{where}, in GiB:"]
    lines += [f"  {LABELS.get(part, part):<30}{size:8.2f}" for part, size in parts.items()]
    if (traced := plan.get("traced_gib")) is not None:
        error = f"the estimate is off by {parts['total'] / traced - 1:+.1%}"
        lines.append(f"  {'traced in a dry run':<30}{traced:8.2f}  ({error})")
    lines.append(
        f"It {'fits in' if plan['fits'] else 'does NOT fit in'} the {plan['usable_gib']:.1f} GiB "
        f"that tensors can use of {plan['device']['memory_gib']:g}."
    )
    if plan["fits"] and _is_tight(plan, plan.get("traced_gib", parts["total"])):
        lines.append(f"That leaves less than {MARGIN:.0%} free, so a real run may still run out.")
    if parts["weights"] and not parts["gradients"]:
        lines.append("There are no gradients yet: they grow as backward frees the activations.")
    if plan["host_gib"]:
        lines.append(f"Offloading takes {plan['host_gib']:.1f} GiB of host memory for each GPU.")
    if not plan["fits"] and "candidates" not in plan:
        lines.append("--search looks for settings that do.")
    return lines


def _is_tight(plan: Plan, needed_gib: float) -> bool:
    return needed_gib > plan["usable_gib"] * (1 - MARGIN)


def _speed_lines(plan: Plan) -> list[str]:
    device, axes = plan["device"], plan["sent_bytes_per_step"]
    sent = ", ".join(f"{axis} {size / GIB:,.2f} GiB" for axis, size in axes.items() if size)
    return [
        f"Sent per GPU and step: {sent or 'nothing'}.",
        f"Estimated speed: {plan['tps']:,.0f} tokens/s per GPU, {plan['mfu']:.0f}% MFU, "
        f"{_duration(plan['days'])} for {plan['steps']:,} steps.",
        "Such estimates ran 7 to 27% above the speeds of published runs, so allow for more time.",
        f"Assumed: {device['sustained']:.0%} of {device['bf16_tflops']:g} TFLOPS in matmuls and "
        f"{ATTENTION * device['sustained']:.0%} in attention; "
        f"{MEMORY:.0%} of {device['memory_gbs']:g} GB/s to memory;",
        f"  {LINK:.0%} of {device['link_gbs']:g} GB/s within a host of {device['per_host']} GPUs, "
        f"and of {device['network_gbs']:g} GB/s per GPU between hosts.",
    ]


def _duration(days: float) -> str:
    if days >= 1:
        return f"{days:,.2f} days"
    return f"{days * 24:.1f} hours" if days * 24 >= 1 else f"{days * 1440:.1f} minutes"


def _routing_lines(work: Workload) -> list[str]:
    if not work.shape.n_experts:
        return []
    lines = [f"Also assumed: balanced routing, and experts at {GROUPED:.0%} of the matmuls' rate."]
    if work.layout.expert > 1:
        lines.append("  A rank whose experts get more than their share takes more memory and time.")
    return lines


def _cost_lines(plan: Plan, config: Config) -> list[str]:
    """Say what the whole run takes: its tokens, its GPU-hours and its room on disk."""
    tokens, size, settings = plan["tokens"], plan["checkpoint_bytes"], config.checkpoint
    stored = f"A checkpoint takes {_bytes(size)}"
    parent_steps = config.training.steps - plan["steps"]
    saves = math.ceil(config.training.steps / settings.interval) - parent_steps // settings.interval
    if not settings.saves:
        stored += ", but this job saves none"
    elif (kept := min(saves, settings.keep_latest_k or saves)) > 1:
        stored += f", and the {kept:,} that are kept take {_bytes(kept * size)}"
    scope = f"After the parent's {parent_steps:,} steps" if parent_steps else "In all"
    return [
        f"{scope}: {tokens:,} tokens ({tokens / plan['parameters']:,.1f} per parameter), "
        f"in an estimated {plan['gpu_hours']:,.1f} GPU-hours.",
        f"{stored}.",
    ]


def _bytes(size: int) -> str:
    return f"{size / GIB:,.1f} GiB" if size >= GIB else f"{size / 2**20:,.1f} MiB"


def _float8_lines(plan: Plan) -> list[str]:
    advice = plan["float8"]
    gains = ", ".join(f"{recipe} {gain:.2f}x" for recipe, gain in advice["speedups"].items())
    if plan["device"]["float8_tflops"] is None:
        return ["Float8 will not pay: this device has no float8 matmul."]
    if recipe := advice["in_use"]:
        verdict = "" if advice["recipe"] else ", but should not pay"
        needs = f" That needs {shlex.join(advice['flags'])}." if advice["flags"] else ""
        return [
            f"Float8 is on, with {recipe} scales{verdict}. Estimated against high "
            f"precision: {advice['speedups'][recipe]:.2f}x.{needs}"
        ]
    if advice["recipe"] is None:
        reason = gains or "these layers are too small, or these settings rule it out"
        return [f"Float8 should not pay: {reason}."]
    return [
        f"Float8 should pay, with {advice['recipe']} scales. "
        f"Estimated against compiled high precision: {gains}.",
        f"  {shlex.join(advice['flags'])}",
    ]


def _search_lines(plan: Plan) -> list[str]:
    if "candidates" not in plan:
        return []
    if "smallest_world_size" not in plan:
        title = "The fastest settings that fit, by estimate. Add the flags to yours.\n"
        if _is_tight(plan, plan["candidates"][0]["memory_gib"]):
            title += f"None leaves {MARGIN:.0%} of the usable memory free, so try one first."
        else:
            title += f"Each leaves at least {MARGIN:.0%} of the usable memory free."
    elif size := plan["smallest_world_size"]:
        title = f"Nothing fits. The smallest world size that would is {size}. The closest here:"
    else:
        title = (
            "Nothing fits at any world size. Try a shorter sequence or a larger batch. "
            "The closest here:"
        )
    lines = ["", title]
    for place, each in enumerate(plan["candidates"], 1):
        figures = f"{each['tps']:,.0f} tokens/s, {each['memory_gib']:.1f} GiB"
        lines.append(f"{place}. {figures}: {each['summary']}")
        lines.append(f"   {shlex.join(each['flags']) or '(as configured)'}")
    return lines
