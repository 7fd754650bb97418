"""Logs what a run is about to train: its config, the shape of its model, and its layout."""

import dataclasses

from titanlite.config import Config, Shape, to_toml
from titanlite.config.roles import count_model
from titanlite.config.shapes import model_title
from titanlite.errors import show
from titanlite.log import logger
from titanlite.parallel.policy import Policy
from titanlite.parallel.world import World
from titanlite.run.memory import log_estimate


def announce(config: Config, policy: Policy, world: World) -> None:
    layout, model, shape = world.layout, config.model, policy.shape
    logger.info("Job: %s", config.job.description)
    if config.job.print_config:
        logger.info("Config:\n%s", to_toml(config))
    total, trainable, _ = count_model(policy.inventory, shape, policy.seq_len)
    size = f"{total:,} parameters" + (f" ({trainable:,} trainable)" if trainable < total else "")
    if shape.n_experts:
        active = sum(each.active(shape) for each in policy.inventory.weights.values())
        size += f", {active:,} active for each token"
    logger.info("Model: %s, %s, %s compute", model_title(model), size, policy.dtype)
    logger.info("Shape: %s.", describe_shape(shape))
    if shape.n_experts:
        _comment_on_experts(config, shape)
    logger.info(
        "Layout: %s on %s. A step is %d sequences of %d tokens: %s.",
        layout,
        world.device.type,
        layout.global_batch,
        config.training.seq_len,
        f"{layout.data} data-parallel x {layout.local_batch} local x "
        f"{layout.accumulation} accumulated",
    )
    log_estimate(config, policy, world.device)


def _comment_on_experts(config: Config, shape: Shape) -> None:
    if not shape.dense_layers and not config.model.custom:
        logger.info("Every block has experts, so model.ffn_dim is not used.")
    if shape.experts_per_token == 1 and shape.renormalize_top_k:
        logger.warning(
            "With model.experts_per_token = 1, renormalizing makes every weight 1, and the routers "
            "learn only to balance. Set model.renormalize_top_k = false."
        )
    if config.debug.moe_force_load_balance:
        logger.warning(
            "debug.moe_force_load_balance overrules the routers. Use this run for its speed only."
        )


def describe_shape(shape: Shape) -> str:
    """List every size of the model, and each option that differs from the plain architecture's."""
    return ", ".join(
        f"{field.name} = {show(value)}"
        for field in dataclasses.fields(shape)
        if (value := getattr(shape, field.name)) != field.default
    )
