"""`titanlite plan` says whether a job will fit, and how it should be sharded.

It imports torch only for --dry-run, for a job that loads or exports a model, and for a user's own
model, optimizer or compile backend.
"""

import argparse
import dataclasses
import json

from titanlite.cli import command_parser, with_masking, with_model
from titanlite.config import Config, load_config
from titanlite.config.devices import DEVICES, parse_device
from titanlite.config.length import with_steps
from titanlite.config.roles import stock_inventory
from titanlite.errors import ConfigError
from titanlite.log import logger
from titanlite.planning.memory import GIB
from titanlite.planning.report import candidate_facts, make_plan, render
from titanlite.planning.search import MOST_RANKS, Search
from titanlite.planning.workload import check_with_torch, plan_workload


def _parse(argv: list[str]) -> tuple[argparse.Namespace, list[str]]:
    """Return this command's own options, and the flags that are left for the config."""
    parser = command_parser("plan")
    add = parser.add_argument
    add("--world-size", type=int, default=1, metavar="N", help="the number of GPUs (default: 1)")
    devices = f"{', '.join(DEVICES)}, or figures such as memory_gib=48,bf16_tflops=300"
    add("--device", default="h100-80gb", help=f"{devices} (default: h100-80gb)")
    for switch, meaning in (
        ("--search", "rank layouts, checkpointing modes and microbatch sizes"),
        ("--dry-run", "also trace a step of the real trainer on fake tensors"),
        ("--json", "print JSON"),
    ):
        add(switch, action="store_true", help=meaning)
    return parser.parse_known_args(argv)


def _as_branch(config: Config) -> tuple[Config, int]:
    """Return the config with a branch's batch and last step, and the step that it starts after."""
    if config.checkpoint.initial_load_model_only:
        return config, 0
    from titanlite.run.branching import open_parent

    parent = open_parent(config)
    assert parent is not None
    if (batch := config.training.global_batch_size) == -1:
        batch = parent.state["global_batch"]
    config = with_steps(config, batch, parent.step, parent.state["tokens_seen"])
    return config.replace({"training.global_batch_size": batch}), parent.step


def main(argv: list[str]) -> None:
    options, flags = _parse(argv)
    if not 1 <= (size := options.world_size) <= MOST_RANKS:
        raise ConfigError(
            f"--world-size {size} is out of range. Give the number of GPUs, from 1 to {MOST_RANKS}."
        )
    device = parse_device(options.device)
    config, shape = with_model(with_masking(load_config(flags))[0])
    config, parent_steps = _as_branch(config)
    if config.checkpoint.last_save_in_hf:
        from titanlite.huggingface.export import check_exportable

        check_exportable(config.model, shape)
    if config.metrics.peak_tflops:
        device = dataclasses.replace(device, bf16_tflops=config.metrics.peak_tflops)
    inventory = stock_inventory(shape)
    if config.model.custom:
        from titanlite.models.declarations import model_inventory

        inventory = model_inventory(config.model, shape)
        logger.warning("Activations are estimated for the stock block. --dry-run traces yours.")
    if ":" in config.optimizer.name:
        logger.warning("The optimizer's memory and time are estimated as AdamW's.")

    search = Search(config, shape, device, inventory)
    candidates = search.best(size) if options.search else []
    try:
        work = plan_workload(config, shape, size, device, inventory)
        check_with_torch(work)
    except ConfigError as error:
        if not candidates:
            raise
        logger.warning("%s\nThe figures below are for the search's first answer.", error)
        work = candidates[0].work
    if config.validation.enable:
        from titanlite.data.opening import validates_on_conversations

        if validates_on_conversations(config):  # their mask needs a kernel, as in training
            plan_workload(work.config, shape, size, device, inventory, conversations=True)
    plan = make_plan(work, device, parent_steps)
    if options.search:
        plan["candidates"] = [candidate_facts(each) for each in candidates]
        if not any(each.fits for each in candidates):
            plan["smallest_world_size"] = search.smallest_world()
    if options.dry_run:
        from titanlite.planning.dry_run import dry_run

        plan["traced_gib"] = dry_run(work.config, work.policy, plan["fullest_pipeline_rank"]) / GIB
        plan["fits"] = plan["traced_gib"] <= plan["usable_gib"]
    print(json.dumps(plan, indent=2) if options.json else render(plan, work))
