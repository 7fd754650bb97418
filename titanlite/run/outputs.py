"""Prepares the dump folder: checks that its outputs can be written, and opens the run's records."""

import contextlib
import dataclasses
import importlib.util
import os
import tempfile
from pathlib import Path

from titanlite.checkpoint.format import MANIFEST
from titanlite.checkpoint.saver import Saver
from titanlite.config import Config, Shape, to_toml
from titanlite.config.length import schedule_steps
from titanlite.config.loading import without_secrets
from titanlite.config.schema import FIELDS
from titanlite.errors import ConfigError
from titanlite.metrics.history import History
from titanlite.metrics.lineage import Lineage
from titanlite.metrics.records import Records
from titanlite.metrics.sinks import replace_file, side_output
from titanlite.parallel.world import World
from titanlite.run.resume import StartingPoint

RESOLVED_CONFIG = "resolved_config.toml"


def check_folders(config: Config) -> None:
    """Refuse an output that cannot be written now, and not hours into the run."""
    first, dump = os.environ.get("RANK", "0") == "0", Path(config.job.dump_folder)
    metrics, profiling, values = config.metrics, config.profiling, config.flat()
    if metrics.enable_wandb and not importlib.util.find_spec("wandb"):
        raise ConfigError("metrics.enable_wandb needs the wandb package. Run: pip install wandb")
    if os.path.exists(dump / MANIFEST):  # the run would overwrite its files, and not go on from it
        raise ConfigError(
            f'job.dump_folder = "{config.job.dump_folder}" is a checkpoint. To start from it, name '
            "it in checkpoint.initial_load_path, and choose another dump folder."
        )
    in_use = {
        "job.dump_folder": first,
        "job.save_config_file": first and config.job.save_config_file,
        "metrics.save_tb_folder": metrics.enable_tensorboard
        and (first or metrics.save_for_all_ranks),
        "profiling.save_traces_folder": profiling.enable_profiling,
        "profiling.save_memory_snapshot_folder": profiling.enable_memory_snapshot,
    }
    for key in filter(in_use.get, in_use):
        folder = dump if key == "job.dump_folder" else dump / values[key]
        try:
            if key == "job.save_config_file":
                if folder.is_dir():
                    raise ConfigError(f'{key} = "{values[key]}" is a folder. Name a file.')
                folder = folder.parent
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            cause = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
            raise ConfigError(
                f'{key} = "{values[key]}" cannot be written ({folder}: {cause}). Choose another.'
            ) from None


def open_records(
    start: StartingPoint, world: World, saver: Saver | None, resources: contextlib.ExitStack
) -> Records:
    """Bring every output to the step that the run starts from. This is a collective."""
    config, batch = start.config, world.layout.global_batch
    history = History(step=start.step)
    if start.resumed and start.saved:
        history = History.restore(start.step, start.saved.file, config)
    elif parent := start.saved or (start.pretrained and start.pretrained.saved):
        history.lineage = Lineage.of_child(parent, continued=parent is start.saved)
    # A launch that leaves later checkpoints behind must not take over what belongs to them.
    continues = saver is not None and not start.went_back
    course = f"{start.course(batch)}-{schedule_steps(config)}"
    records = Records(config, world, history, course, continues=continues)
    resources.callback(records.close)
    if saver:
        saver.attach(history.files)
    if world.rank == 0:
        _write_config(start, batch)
    return records


def resolved(config: Config, shape: Shape, global_batch: int) -> Config:
    """Return the config with the values filled in that the flavor and the layout decided."""
    keys = {f"model.{key}": value for key, value in dataclasses.asdict(shape).items()}
    filled = {key: value for key, value in keys.items() if key in FIELDS}
    return config.replace(filled | {"training.global_batch_size": global_batch})


def _write_config(start: StartingPoint, global_batch: int) -> None:
    config, dump = without_secrets(start.config), Path(start.config.job.dump_folder)
    with side_output("Writing the config"):
        # A launch that trains nothing leaves the description of the one that did.
        if start.step < config.training.steps or not (dump / RESOLVED_CONFIG).exists():
            text = to_toml(resolved(config, start.shape, global_batch))
            replace_file(dump / RESOLVED_CONFIG, text.encode())
        if config.job.save_config_file:
            text = to_toml(without_secrets(start.requested))
            (dump / config.job.save_config_file).write_bytes(text.encode())
