"""Defines the files of one checkpoint, and reads them. docs/checkpoints.md describes each file.

Opening a checkpoint checks the size of every file and the checksums of the small ones. Each piece
of a tensor is checked as it is read, so the large files are read only once.
"""

import contextlib
import errno
import hashlib
import json
import os
import uuid
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import tomli
import torch
from torch import Tensor
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex

from titanlite.checkpoint.location import LocalPath, Location, concurrently, locate
from titanlite.config import Config, Shape
from titanlite.config.schema import FIELDS
from titanlite.errors import ConfigError
from titanlite.shims import dcp
from titanlite.shims.tensors import local

FORMAT = 2
MANIFEST = "titanlite.json"
SHARD_SUFFIX = ".distcp"
Tensors = dict[str, Tensor]


class Damaged(ConfigError):
    """A checkpoint's files are not what was written. A resume goes on to an older checkpoint."""

    def __init__(self, path: object, cause: object) -> None:
        super().__init__(
            f"The checkpoint {path} cannot be used: {cause}. Restore it from a copy, or use "
            "another."
        )
        self.path, self.cause = str(path), str(cause)

    def __reduce__(self) -> tuple[Any, ...]:
        return Damaged, (self.path, self.cause)  # so that it can be sent to the other ranks


@dataclass
class Saved:
    """A checkpoint that has been opened. Its tensors are read only on request."""

    path: Location
    format: int
    contents: dict[str, bytes]  # of every file but the shards

    def __post_init__(self) -> None:
        self.state: dict[str, Any] = json.loads(self.contents["state.json"])
        self.config = _read_config(self.contents["config.toml"])

    @property
    def step(self) -> int:
        return self.state["step"]

    @property
    def shape(self) -> Shape:
        return Shape(**self.state["shape"])

    @property
    def tokenizer_path(self) -> str:
        """Return the checkpoint's copy of its tokenizer, as model.tokenizer_path takes it."""
        folder, _, name = (self.state["tokenizer_file"] or "").partition("/")
        return f"{self.local_folder(folder)}/{name}" if name else "bytes"

    @cached_property
    def metadata(self) -> Metadata:
        with self._reading():
            return dcp.load_metadata(self.contents[".metadata"])

    def file(self, name: str) -> bytes | None:
        """Return the content of an attached file, or None if the checkpoint has no such file."""
        return self.contents.get(name)

    def files(self, folder: str) -> dict[str, bytes]:
        """Return the attached files under `folder`, by their paths within it."""
        return _under(f"{folder}/", self.contents)

    def local_folder(self, folder: str) -> Path | None:
        """Return a local folder with those files, for a library that wants a path."""
        if not (files := self.files(folder)):
            return None
        return self.path.path / folder if isinstance(self.path, LocalPath) else _cached(files)

    def sizes(self, part: str) -> dict[str, torch.Size]:
        """Return the sizes of the stored tensors of the "model" or of the "optimizer", by name."""
        stored: dict[str, Any] = self.metadata.state_dict_metadata
        return {name: each.size for name, each in _under(f"{part}.", stored).items()}

    def weight_names(self) -> set[str]:
        return set(self.sizes("model"))

    def load_weights(self, weights: Tensors) -> None:
        """Fill any of the model's weights, plain or sharded, in any dtype."""
        self.load(named_tensors(weights, {}))

    def load(self, tensors: Tensors, *, only_check: bool = False) -> None:
        """Fill what this rank holds of each tensor, without communicating.

        With `only_check`, the same bytes are read and checked, and the tensors stay as they are.
        """
        stored: dict[str, Any] = self.metadata.state_dict_metadata
        tensors = _with_scalars_as_stored(tensors, stored)
        for name, tensor in tensors.items():
            if name not in stored or stored[name].size != tensor.shape:
                has = list(stored[name].size) if name in stored else "no such tensor"
                raise ConfigError(
                    f"{name} is {list(tensor.shape)} here, and {self.path} has {has}. Use the "
                    "[model] settings in its config.toml."
                )
        with self._reading():
            pieces = dcp.pieces_to_read(self.metadata, tensors)
            contents = concurrently(self._read_piece, pieces, self.path.streams)
            for piece, content in zip(pieces, contents, strict=True):
                if not only_check:
                    piece.fill(content)

    def piece(self, name: str, offsets: torch.Size) -> Tensor:
        """Return the stored piece of a tensor that begins at these offsets."""
        with self._reading():
            at = self.metadata.storage_data[MetadataIndex(name, offsets)]
            return dcp.load_piece(self._read(at.relative_path, at.offset, at.length, at.crc32))

    def _read_piece(self, piece: dcp.StoredPiece) -> bytes:
        return self._read(piece.file, piece.offset, piece.length, piece.crc32)

    def _read(self, file: str, offset: int, length: int, crc32: int) -> bytes:
        content = (self.path / file).read(offset, length)
        if zlib.crc32(content) != crc32:
            raise ValueError(f"{file} does not match its checksum")
        return content

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            with _explained(self.path):
                yield
        except Damaged:
            if (self.path / MANIFEST).exists():
                raise
            raise ConfigError(
                f"The checkpoint {self.path} was removed while it was being read, as a running "
                "job's checkpoint.keep_latest_k does. Try again with a newer one. To keep a "
                "checkpoint, put any file of your own in its folder."
            ) from None


def named_tensors(weights: Tensors, optimizer: Tensors) -> Tensors:
    """Return the weights and the optimizer's state under the names that they are stored by."""
    parts = {"model": weights, "optimizer": optimizer}
    return {f"{part}.{name}": each for part in parts for name, each in parts[part].items()}


def seal(draft: Location, shards: dict[str, int], files: dict[str, bytes]) -> bytes:
    """Add the small files to the ranks' shards, check the whole, and return its manifest.

    `shards` gives the size that each rank reported. The caller writes the manifest, last of all.
    """
    listed = {name: {"bytes": size} for name, size in shards.items()}
    listed |= {name: {"bytes": len(it), "crc32": zlib.crc32(it)} for name, it in files.items()}
    list(concurrently(lambda name: (draft / name).write(files[name]), files, draft.streams))
    manifest = {"format": FORMAT, "files": listed}
    _check_sizes(draft, manifest)
    _open(draft, manifest)
    return json.dumps(manifest, indent=1).encode()


def read_manifest(path: Location) -> dict[str, Any]:
    """Return a checkpoint's manifest, having checked that each file has the size that it lists."""
    with _explained(path):
        try:
            manifest = json.loads((path / MANIFEST).read())
        except FileNotFoundError:
            raise ValueError(
                f"it has no {MANIFEST}, so it is incomplete or was not written by titanlite"
            ) from None
        if manifest["format"] > FORMAT:
            raise ConfigError(
                f"{path} has format {manifest['format']}, and this titanlite reads up to "
                f"{FORMAT}. Upgrade it."
            )
        _check_sizes(path, manifest)
        return manifest


def open_checkpoint(place: Path | Location) -> Saved:
    """Open the checkpoint of one step, or raise `Damaged`."""
    path = locate(place)
    manifest = read_manifest(path)
    with _explained(path):
        return _open(path, manifest)


def unreadable(path: Location, error: OSError) -> ConfigError:
    return ConfigError(
        f"{path} cannot be read: {error.strerror or error}. Check the path and its permissions."
    )


def _check_sizes(path: Location, manifest: dict[str, Any]) -> None:
    listed = manifest["files"]
    if outside := [name for name in listed if {"", ".."} & set(name.split("/"))]:
        raise ValueError(f"{MANIFEST} lists {outside[0]}, which is outside the checkpoint")
    sizes = path.sizes(listed)
    for name, entry in listed.items():
        if name not in sizes:
            raise ValueError(f"{name} is missing")
        if sizes[name] != entry["bytes"]:
            raise ValueError(f"{name} has {sizes[name]:,} bytes, not {entry['bytes']:,}")


def _open(path: Location, manifest: dict[str, Any]) -> Saved:
    small = [name for name in manifest["files"] if not name.endswith(SHARD_SUFFIX)]
    contents = concurrently(partial(_read_checked, path, manifest), small, path.streams)
    return Saved(path, manifest["format"], dict(zip(small, contents, strict=True)))


def _read_checked(path: Location, manifest: dict[str, Any], name: str) -> bytes:
    content = (path / name).read()
    if zlib.crc32(content) != manifest["files"][name]["crc32"]:
        raise ValueError(f"{name} does not match its checksum")
    return content


def _read_config(content: bytes) -> Config:
    """Parse a stored config, leaving out any key that this release no longer has."""
    known = {
        section: {key: value for key, value in keys.items() if f"{section}.{key}" in FIELDS}
        for section, keys in tomli.loads(content.decode()).items()
    }
    return Config.model_validate({section: keys for section, keys in known.items() if keys})


@contextlib.contextmanager
def _explained(path: Location) -> Iterator[None]:
    """Tell damage from a fault such as a missing permission, which says nothing of the files."""
    try:
        yield
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError) as error:
        raise Damaged(path, error) from None
    except OSError as error:
        damaged = error.errno in (errno.EIO, errno.EBADMSG)
        raise (Damaged(path, error) if damaged else unreadable(path, error)) from None
    except (KeyError, TypeError, AttributeError):
        raise Damaged(path, f"{MANIFEST} is garbled") from None


def _under(prefix: str, table: dict[str, Any]) -> dict[str, Any]:
    return {name[len(prefix) :]: each for name, each in table.items() if name.startswith(prefix)}


def _cached(files: dict[str, bytes]) -> Path:
    """Write files into a folder of the user's cache that is named after their content."""
    sums = sorted((name, hashlib.sha256(content).hexdigest()) for name, content in files.items())
    cache = os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    folder = Path(cache, "titanlite", "files", hashlib.sha256(repr(sums).encode()).hexdigest()[:32])
    try:
        for name, content in files.items():
            if not (folder / name).exists():
                draft = LocalPath((folder / name).with_name(f".{uuid.uuid4().hex}"))
                draft.write(content)
                draft.path.replace(folder / name)  # other ranks of this host do the same
    except OSError as error:
        raise ConfigError(
            f"{folder} cannot be written: {error}. Set XDG_CACHE_HOME to another folder."
        ) from None
    return folder


def _with_scalars_as_stored(tensors: Tensors, stored: dict[str, Any]) -> Tensors:
    """Format 1 holds a scalar parameter and its moments with no dimension, and a model with one."""
    viewed = {}
    for name, tensor in tensors.items():
        if name not in stored or (stored[name].size, tensor.shape) != ((), (1,)):
            viewed[name] = tensor
        elif local(tensor).numel():  # one rank holds it
            viewed[name] = local(tensor).view(())
    return viewed
