"""A plan as a table of facts, which --json prints as it is, and as text."""

import dataclasses
import shlex
from typing import Any

from titanlite.config.devices import FIGURES, Device
from titanlite.config.roles import count_model
from titanlite.config.shapes import model_title
from titanlite.planning.advice import advise_float8
from titanlite.planning.memory import GIB, estimate_ranks, state_bytes, usable_gib
from titanlite.planning.search import Candidate
from titanlite.planning.speed import ATTENTION, MEMORY, estimate_speed
from titanlite.planning.traffic import LINK
from titanlite.planning.workload import Workload

Plan = dict[str, Any]
LABELS = {"buffers": "gathered weights and buffers"}


def make_plan(work: Workload, device: Device) -> Plan:
    training, ranks, speed = (
        work.config.training,
        estimate_ranks(work),
        estimate_speed(work, device),
    )
    fullest = max(range(len(ranks)), key=lambda rank: ranks[rank].total)
    weights, moments = state_bytes(work, work.ranks[fullest])
    counts = count_model(work.policy.inventory, work.shape, training.seq_len)
    return {
        "parameters": counts.parameters,
        "flops_per_token": counts.flops_per_token,
        "layout": dataclasses.asdict(work.layout),
        "fits": ranks[fullest].total <= usable_gib(device.memory_gib),
        "memory_gib": ranks[fullest]._asdict() | {"total": ranks[fullest].total},
        "usable_gib": usable_gib(device.memory_gib),
        "host_gib": work.offloaded * (2 * weights + moments) / GIB,
        "fullest_pipeline_rank": fullest,
        "sent_bytes_per_step": {axis: round(each.sent) for axis, each in speed.traffic.items()},
        "tps": speed.tps,
        "mfu": speed.mfu,
        "days": training.steps * speed.seconds / 86400,
        "float8": advise_float8(work, device)._asdict(),
        "device": {key: getattr(device, key) for key in FIGURES},
    }


def candidate_facts(candidate: Candidate) -> Plan:
    work = candidate.work
    summary = (
        f"{work.layout}, microbatch {work.layout.microbatch}, checkpointing {_checkpointing(work)}"
    )
    return {"summary": summary} | {
        key: value for key, value in candidate._asdict().items() if key != "work"
    }


def render(plan: Plan, work: Workload) -> str:
    config, layout, device = work.config, work.layout, plan["device"]
    where = (
        f" (pipeline rank {plan['fullest_pipeline_rank']}, the fullest)"
        if layout.pipeline > 1
        else ""
    )
    verdict = "fits in" if plan["fits"] else "does NOT fit in"
    sent = ", ".join(
        f"{axis} {size / GIB:,.2f} GiB"
        for axis, size in plan["sent_bytes_per_step"].items()
        if size
    )
    lines = [
        f"{model_title(config.model)}: {plan['parameters']:,} parameters, "
        f"{plan['flops_per_token'] / 1e9:,.2f} GFLOP per token",
        f"Layout: {layout}. A step is {layout.global_batch} sequences of {config.training.seq_len} tokens, "
        f"in microbatches of {layout.microbatch}. Checkpointing: {_checkpointing(work)}.",
        "",
        f"Estimated memory per GPU at its peak{where}, in GiB:",
        *(
            f"  {LABELS.get(part, part):<30}{size:8.2f}"
            for part, size in plan["memory_gib"].items()
        ),
    ]
    if (traced := plan.get("traced_gib")) is not None:
        error = plan["memory_gib"]["total"] / traced - 1
        lines.append(
            f"  {'traced in a dry run':<30}{traced:8.2f}  (the estimate is off by {error:+.1%})"
        )
    lines.append(
        f"It {verdict} the {plan['usable_gib']:.1f} GiB that tensors can use of {device['memory_gib']:g}."
    )
    if plan["memory_gib"]["gradients"] < plan["memory_gib"]["weights"]:
        lines.append(
            "Gradients grow as large as the weights, but only as backward frees the activations."
        )
    if plan["host_gib"]:
        lines.append(f"Offloading takes {plan['host_gib']:.1f} GiB of host memory for each GPU.")
    if not plan["fits"] and "candidates" not in plan:
        lines.append("--search looks for settings that do.")
    lines += [
        "",
        f"Sent per GPU and step: {sent or 'nothing'}.",
        f"Estimated speed: {plan['tps']:,.0f} tokens/s per GPU, {plan['mfu']:.0f}% MFU, "
        f"{plan['days']:,.2f} days for {config.training.steps:,} steps.",
        f"Assumed: {device['sustained']:.0%} of {device['bf16_tflops']:g} TFLOPS in matmuls and "
        f"{ATTENTION * device['sustained']:.0%} in attention; {MEMORY:.0%} of {device['memory_gbs']:g} GB/s to memory;",
        f"  {LINK:.0%} of {device['link_gbs']:g} GB/s within a host of {device['per_host']} GPUs, and of "
        f"{device['network_gbs']:g} GB/s per GPU between hosts.",
        *_float8_lines(plan),
        *_search_lines(plan),
    ]
    return "\n".join(lines)


def _checkpointing(work: Workload) -> str:
    settings = work.config.activation_checkpoint
    return settings.selective_ac_option if settings.mode == "selective" else settings.mode


def _float8_lines(plan: Plan) -> list[str]:
    advice = plan["float8"]
    gains = ", ".join(f"{recipe} {gain:.2f}x" for recipe, gain in advice["speedups"].items())
    if plan["device"]["float8_tflops"] is None:
        return ["Float8 will not pay: this device has no float8 matmul."]
    if advice["recipe"] is None:
        return [
            f"Float8 should not pay: {gains or 'these layers are too small, or these settings rule it out'}."
        ]
    return [
        f"Float8 should pay, with {advice['recipe']} scales. Estimated against compiled high precision: {gains}.",
        f"  {shlex.join(advice['flags'])}",
    ]


def _search_lines(plan: Plan) -> list[str]:
    if "candidates" not in plan:
        return []
    if "smallest_world_size" not in plan:
        lines = ["", "The fastest settings that fit, by estimate. Add the flags to yours."]
    elif size := plan["smallest_world_size"]:
        lines = [
            "",
            f"Nothing fits. The smallest world size that would is {size}. The closest here:",
        ]
    else:
        lines = [
            "",
            "Nothing fits at any world size. Try a shorter sequence or a larger batch. The closest here:",
        ]
    for place, each in enumerate(plan["candidates"], 1):
        lines.append(
            f"{place}. {each['tps']:,.0f} tokens/s, {each['memory_gib']:.1f} GiB: {each['summary']}"
        )
        lines.append(f"   {shlex.join(each['flags']) or '(as configured)'}")
    return lines
