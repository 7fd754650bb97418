"""The stored format, and reading it. docs/checkpoints.md lists the files.

Opening a checkpoint checks the size of every file and the checksums of the small ones. Each piece of a tensor is
checked as it is read, so no byte is read twice.
"""

import json
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import tomli
from torch import Tensor
from torch.distributed.checkpoint.metadata import Metadata

from titanlite.config import Config, Shape
from titanlite.config.schema import FIELDS
from titanlite.errors import ConfigError
from titanlite.log import logger
from titanlite.redaction import redact
from titanlite.shims.dcp import load_metadata, read_tensors

FORMAT = 2
MANIFEST = "titanlite.json"


class Damaged(ConfigError):
    def __init__(self, path: Path, cause: object) -> None:
        super().__init__(
            f"The checkpoint {path} cannot be used: {cause}. Restore it from a copy, or use another."
        )
        self.path, self.cause = path, str(cause)


@dataclass
class Saved:
    path: Path
    config: Config
    state: dict[str, Any]  # state.json
    format: int
    names: list[str]  # of its files

    @property
    def step(self) -> int:
        return self.state["step"]

    @property
    def shape(self) -> Shape:
        return Shape(**self.state["shape"])

    @property
    def tokenizer_path(self) -> str:
        """The checkpoint's own copy, as model.tokenizer_path takes it."""
        return str(self.path / file) if (file := self.state["tokenizer_file"]) else "bytes"

    def file(self, name: str) -> bytes | None:
        """Return the content of an attached file, or None if the checkpoint has no such file."""
        return (self.path / name).read_bytes() if name in self.names else None

    def files(self, folder: str) -> dict[str, bytes]:
        """Return the attached files under `folder`, by their paths within it."""
        inside = [name for name in self.names if name.startswith(f"{folder}/")]
        return {name[len(folder) + 1 :]: (self.path / name).read_bytes() for name in inside}

    def local_folder(self, folder: str) -> Path | None:
        """Return a local folder with those files, for a library that wants a path."""
        return self.path / folder if self.files(folder) else None

    @cached_property
    def metadata(self) -> Metadata:
        return load_metadata((self.path / ".metadata").read_bytes())

    def weight_names(self) -> set[str]:
        """Return the names of the model's stored weights."""
        stored = self.metadata.state_dict_metadata
        return {name.removeprefix("model.") for name in stored if name.startswith("model.")}

    def load_weights(self, weights: dict[str, Tensor]) -> None:
        """Any of the model's weights, plain or sharded, in any dtype. It does not communicate."""
        self.load(named_tensors(weights, {}))

    def load(self, tensors: dict[str, Tensor]) -> None:
        try:
            stored: dict[str, Any] = self.metadata.state_dict_metadata
            for name, tensor in tensors.items():
                if name not in stored or stored[name].size != tensor.shape:
                    has = (
                        f"has {list(stored[name].size)}" if name in stored else "has no such tensor"
                    )
                    raise ConfigError(
                        f"{name} is {list(tensor.shape)} here, and {self.path} {has}. Use the [model] settings in "
                        "its config.toml."
                    )
            read_tensors(self.path, self.metadata, tensors)
        except (OSError, ValueError) as error:
            raise Damaged(self.path, error) from None


def named_tensors(weights: dict[str, Tensor], optimizer: dict[str, Tensor]) -> dict[str, Tensor]:
    """Under the names that they are stored by."""
    parts = {"model": weights, "optimizer": optimizer}
    return {
        f"{part}.{name}": each for part, tensors in parts.items() for name, each in tensors.items()
    }


def without_credentials(value: Any) -> Any:
    """Return a table, list or value in which no URL holds a password."""
    if isinstance(value, dict):
        return {key: without_credentials(each) for key, each in value.items()}
    if isinstance(value, list):
        return [without_credentials(each) for each in value]
    return redact(value) if isinstance(value, str) else value


def open_checkpoint(path: Path) -> Saved:
    try:
        if not (path / MANIFEST).exists():
            raise ValueError(
                f"it has no {MANIFEST}, so it is incomplete or was not written by titanlite"
            )
        manifest = json.loads((path / MANIFEST).read_bytes())
        if manifest["format"] > FORMAT:
            raise ConfigError(
                f"{path} has format {manifest['format']}, and this titanlite reads {FORMAT}. Upgrade it."
            )
        for name, entry in manifest["files"].items():
            if (size := (path / name).stat().st_size) != entry["bytes"]:
                raise ValueError(f"{name} has {size:,} bytes, not {entry['bytes']:,}")
            if (
                not name.endswith(".distcp")
                and zlib.crc32((path / name).read_bytes()) != entry["crc32"]
            ):
                raise ValueError(f"{name} does not match its checksum")
        table = tomli.loads((path / "config.toml").read_text(encoding="utf-8"))
        known = {
            name: {k: v for k, v in keys.items() if f"{name}.{k}" in FIELDS}
            for name, keys in table.items()
        }
        config = Config.model_validate({name: keys for name, keys in known.items() if keys})
        state = json.loads((path / "state.json").read_bytes())
        return Saved(path, config, state, manifest["format"], list(manifest["files"]))
    except (OSError, ValueError) as error:
        raise Damaged(path, error) from None
    except (KeyError, TypeError, AttributeError):
        raise Damaged(path, f"{MANIFEST} is garbled") from None


def checkpoint_folder(config: Config) -> Path:
    return Path(config.job.dump_folder, config.checkpoint.folder)


def numbered(folder: Path, kind: str = "step") -> list[tuple[int, Path]]:
    """The folder's `step-N` entries, newest first."""
    matches = ((re.fullmatch(rf"(?:{kind})-(\d+)", path.name), path) for path in folder.glob("*-*"))
    return sorted(((int(match[1]), path) for match, path in matches if match), reverse=True)


def pass_over(damaged: Damaged) -> None:
    logger.warning("Passing over the checkpoint %s: %s.", damaged.path, damaged.cause)


def sound_checkpoints(folder: Path) -> Iterator[Saved]:
    """Newest first. If the folder has checkpoints and none of them opens, that is an error."""
    paths, faults = [path for _, path in numbered(folder)], []
    for path in paths:
        try:
            yield open_checkpoint(path)
        except Damaged as damaged:
            pass_over(damaged)
            faults.append(damaged)
    if faults and len(faults) == len(paths):
        raise none_sound(folder, faults[0])


def none_sound(folder: Path, newest: Damaged) -> ConfigError:
    return ConfigError(
        f"No checkpoint in {folder} is sound ({newest.path.name}: {newest.cause}). Restore one from a copy, or start "
        "a new run in another job.dump_folder."
    )


def find_checkpoint(path: str | Path) -> Saved | None:
    """The checkpoint at `path`, or the newest that opens in a checkpoint folder or a run's dump folder."""
    path = Path(path).expanduser()
    if (path / MANIFEST).exists() or (path / ".metadata").exists():
        return open_checkpoint(path)
    return next(sound_checkpoints(path if numbered(path) else path / "checkpoint"), None)
