"""Where metrics go. A sink is opened at the step that the run starts from, and drops anything later."""

import json
import math
from datetime import datetime
from pathlib import Path
from typing import Any, Protocol

from titanlite.config import Config
from titanlite.errors import ConfigError

Record = dict[str, Any]


class Sink(Protocol):
    def write(self, step: int, record: Record, tags: Record) -> None:
        """`record` has the keys of metrics.jsonl, and `tags` those of TensorBoard: numbers, or text."""

    def close(self) -> None: ...


def _timestamp() -> str:
    return datetime.now().strftime("%Y%m%d-%H%M%S-%f")


class JsonLines:
    def __init__(self, path: Path, start_step: int) -> None:
        if path.exists() and start_step == 0:
            path.rename(path.with_stem(f"{path.stem}-{_timestamp()}"))
        self.file = path.open("a+b")
        self.file.seek(0)
        kept = 0
        for line in self.file:
            if not _is_up_to(line, start_step):
                break
            kept += len(line)
        self.file.seek(kept)
        if (
            later := self.file.read()
        ):  # how a run diverged, say, before it went back to a checkpoint
            with path.with_stem(f"{path.stem}-superseded").open("ab") as superseded:
                superseded.write(later.rstrip(b"\n") + b"\n")
        self.file.truncate(kept)

    def write(self, step: int, record: Record, tags: Record) -> None:
        if record:
            # JSON has no NaN, which a skipped step can report.
            finite = {
                key: value if value is None or math.isfinite(value) else None
                for key, value in record.items()
            }
            self.file.write(json.dumps({"step": step, **finite}).encode() + b"\n")
            self.file.flush()

    def close(self) -> None:
        self.file.close()


def _is_up_to(line: bytes, step: int) -> bool:
    try:
        return not line.strip() or (line.endswith(b"\n") and json.loads(line)["step"] <= step)
    except (ValueError, KeyError, TypeError):  # cut short by a crash
        return False


class TensorBoard:
    """A fresh run gets a folder of its own, and a resumed one continues the newest."""

    def __init__(self, folder: Path, start_step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        earlier = sorted(folder.glob("[0-9]*-*")) if start_step else []
        self.writer = SummaryWriter(
            str(earlier[-1] if earlier else folder / _timestamp()), purge_step=start_step + 1
        )

    def write(self, step: int, record: Record, tags: Record) -> None:
        for tag, value in tags.items():
            (self.writer.add_text if isinstance(value, str) else self.writer.add_scalar)(
                tag, value, step
            )
        self.writer.flush()

    def close(self) -> None:
        self.writer.close()


class WeightsAndBiases:
    def __init__(self, config: Config, folder: Path, start_step: int) -> None:
        try:
            import wandb
        except ImportError:
            raise ConfigError(
                "metrics.enable_wandb needs the wandb package. Run: pip install wandb"
            ) from None
        id_file = folder / "wandb_run_id"
        run_id = id_file.read_text() if start_step and id_file.exists() else None
        try:
            self.run = wandb.init(
                dir=folder,
                id=run_id,
                resume="allow" if run_id else None,
                config=config.model_dump(),
            )
        except wandb.Error as error:
            raise ConfigError(
                f"metrics.enable_wandb: {error} Log in, or set WANDB_MODE=offline."
            ) from None
        id_file.write_text(self.run.id)
        self.run.define_metric(
            "*", step_metric="step"
        )  # its own step cannot go back to a checkpoint's

    def write(self, step: int, record: Record, tags: Record) -> None:
        self.run.log({"step": step, **tags})

    def close(self) -> None:
        self.run.finish()


def open_sinks(config: Config, rank: int, start_step: int) -> list[Sink]:
    folder, settings = Path(config.job.dump_folder), config.metrics
    sinks: list[Sink] = []
    if rank == 0 and settings.enable_wandb:
        sinks.append(WeightsAndBiases(config, folder, start_step))
    if rank == 0:
        sinks.append(JsonLines(folder / "metrics.jsonl", start_step))
    if settings.enable_tensorboard and (rank == 0 or settings.save_for_all_ranks):
        own = f"rank_{rank}" if settings.save_for_all_ranks else ""
        sinks.append(TensorBoard(folder / settings.save_tb_folder / own, start_step))
    return sinks
