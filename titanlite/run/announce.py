"""Logs what a run is about to train: its config, the shape of its model, and its layout."""

import dataclasses

from titanlite.build import compute_dtype
from titanlite.config import Config, Shape, to_toml
from titanlite.config.shapes import model_title
from titanlite.errors import show
from titanlite.log import logger
from titanlite.parallel.world import World
from titanlite.run.memory import log_estimate


def announce(config: Config, shape: Shape, world: World) -> None:
    layout, model = world.layout, config.model
    logger.info("Job: %s", config.job.description)
    if config.job.print_config:
        logger.info("Config:\n%s", to_toml(config))
    dtype = str(compute_dtype(config, world.device)).removeprefix("torch.")
    logger.info(
        "Model: %s, %s parameters, %s compute", model_title(model), f"{shape.parameters:,}", dtype
    )
    logger.info("Shape: %s.", describe_shape(shape))
    logger.info(
        "Layout: %s on %s. A step is %d sequences of %d tokens: %s.",
        layout,
        world.device.type,
        layout.global_batch,
        config.training.seq_len,
        f"{layout.data} data-parallel x {layout.local_batch} local x "
        f"{layout.accumulation} accumulated",
    )
    log_estimate(config, shape, layout, world.device)


def describe_shape(shape: Shape) -> str:
    """List every size of the model, and each option that differs from the plain architecture's."""
    return ", ".join(
        f"{field.name} = {show(value)}"
        for field in dataclasses.fields(shape)
        if (value := getattr(shape, field.name)) != field.default
    )
