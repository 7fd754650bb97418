"""What a run says about itself at start-up: its config, its model and its layout."""

from pathlib import Path

from titanlite.build import compute_dtype
from titanlite.config import Config, Shape, to_toml
from titanlite.config.shapes import model_title
from titanlite.errors import ConfigError
from titanlite.log import logger
from titanlite.parallel.world import World
from titanlite.run.memory import log_estimate


def announce(config: Config, shape: Shape, world: World) -> None:
    layout, model, folder = world.layout, config.model, Path(config.job.dump_folder)
    try:
        if config.job.save_config_file and world.rank == 0:
            (folder / config.job.save_config_file).write_text(to_toml(config), encoding="utf-8")
    except OSError as error:
        raise ConfigError(
            f"job.save_config_file cannot be written: {error}. Choose another."
        ) from None
    logger.info("Job: %s", config.job.description)
    if config.job.print_config:
        logger.info("Config:\n%s", to_toml(config))
    dtype = str(compute_dtype(config, world.device)).removeprefix("torch.")
    logger.info(
        "Model: %s, %s parameters, %s compute", model_title(model), f"{shape.parameters:,}", dtype
    )
    logger.info(
        "Layout: %s on %s. A step is %d sequences of %d tokens: %d data-parallel x %d local x %d accumulated.",
        layout, world.device.type, layout.global_batch, config.training.seq_len, layout.data, layout.local_batch,
        layout.accumulation,
    )  # fmt: skip
    log_estimate(config, shape, layout, world.device)
