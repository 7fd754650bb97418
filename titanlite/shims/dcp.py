"""Stores tensors in the format of torch's distributed checkpoints (DCP), so torch can read them.

DCP's public planners decide which rank writes and reads which piece. The bytes are moved by us,
because `dcp.save` and `dcp.load` check no stored byte, unpickle whatever the folder holds, report a
full disk as a bad file position, and plan anew for every save. The one private name used here is
`_StorageInfo`, the record of where a piece lies, which is part of the format.
"""

import contextlib
import io
import pickle
import zlib
from collections.abc import Iterable
from typing import IO, Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.checkpoint import DefaultLoadPlanner, DefaultSavePlanner, ReadItem, SavePlan
from torch.distributed.checkpoint.filesystem import CURRENT_DCP_VERSION, _StorageInfo
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)

Places = dict[MetadataIndex, Any]  # where each piece of a tensor lies in the files

# All that .metadata may refer to. BytesStorageMetadata is left out, because DCP would unpickle
# such an entry without restriction.
_ALLOWED = {
    "torch": ["Size", *(k for k, v in vars(torch).items() if isinstance(v, torch.dtype))],
    "torch.serialization": ["_get_layout"],
    "torch.distributed.checkpoint.filesystem": ["_StorageInfo"],
    "torch.distributed.checkpoint.metadata": [
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    ],
}


def local_plan(tensors: dict[str, Tensor]) -> SavePlan:
    """Describe the pieces that this rank holds."""
    planner = DefaultSavePlanner(flatten_state_dict=False)
    planner.set_up_planner(tensors)
    return planner.create_local_plan()


def share_out(
    plans: list[SavePlan], dtype: torch.dtype | None
) -> tuple[list[list[MetadataIndex]], Metadata]:
    """Return the pieces that each rank writes, and the description of all the tensors."""
    plans, metadata = DefaultSavePlanner(flatten_state_dict=False).create_global_plan(plans)
    described: dict[str, Any] = metadata.state_dict_metadata
    for each in described.values():
        if dtype and each.properties.dtype.is_floating_point:
            each.properties.dtype = dtype
    return [[item.index for item in plan.items] for plan in plans], metadata


def split_by_rows(size: torch.Size, rows: int) -> TensorStorageMetadata:
    """Describe a float32 tensor that is stored in pieces of so many rows."""
    pieces = [
        ChunkStorageMetadata(
            torch.Size([start] + [0] * len(size[1:])),
            torch.Size([min(rows, size[0] - start), *size[1:]]),
        )
        for start in range(0, max(size[0], 1), rows)
    ]
    return TensorStorageMetadata(TensorProperties(torch.float32), size, pieces)


class _ChecksumWriter:
    """Passes bytes on to a file, and keeps their checksum and the first error."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file, self.crc32 = file, 0
        self.error: Exception | None = None

    def write(self, data: bytes) -> None:
        self.crc32 = zlib.crc32(data, self.crc32)
        try:
            if self.error is None:
                self.file.write(data)
        except Exception as error:  # torch.save would hide it behind an error of its own
            self.error = error

    def flush(self) -> None:
        """Leave flushing to whoever closes the file."""


def write_pieces(
    file: IO[bytes], name: str, pieces: Iterable[tuple[MetadataIndex, Tensor]]
) -> Places:
    """Write pieces one after another into the file `name`, and return where each one lies."""
    places: Places = {}
    for index, tensor in pieces:
        start, writer, tensor = file.tell(), _ChecksumWriter(file), tensor.cpu()
        if tensor.untyped_storage().nbytes() != tensor.nbytes:
            tensor = tensor.clone()  # torch.save writes all of a view's storage
        torch.save(tensor, writer)  # type: ignore[arg-type]
        if writer.error:
            raise writer.error
        places[index] = _StorageInfo(name, start, file.tell() - start)
        places[index].crc32 = writer.crc32
    return places


def dump_metadata(metadata: Metadata, places: Places) -> bytes:
    whole = Metadata(metadata.state_dict_metadata, storage_data=places, version=CURRENT_DCP_VERSION)
    return pickle.dumps(whole, protocol=4)


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _ALLOWED.get(module, ()):
            raise ValueError(
                f".metadata refers to {module}.{name}, which titanlite never writes and will not "
                "run"
            )
        return super().find_class(module, name)


def load_metadata(content: bytes) -> Metadata:
    with contextlib.suppress(pickle.UnpicklingError, EOFError):
        return _Unpickler(io.BytesIO(content)).load()
    raise ValueError(".metadata cannot be read")


def load_piece(content: bytes) -> Tensor:
    try:
        return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise ValueError(
            "a piece holds an object that titanlite never writes and will not run"
        ) from None


class StoredPiece(NamedTuple):
    """A range of a file that holds values for `target`, which is a view of one of our tensors."""

    file: str
    offset: int
    length: int
    crc32: int
    item: ReadItem
    target: Tensor

    def fill(self, content: bytes) -> None:
        """Copy the wanted values into the target, given the bytes of that range."""
        stored = load_piece(content)
        for dim, start in enumerate(self.item.storage_offsets):
            stored = stored.narrow(dim, start, self.item.lengths[dim])
        self.target.copy_(stored)


@torch.no_grad()
def pieces_to_read(metadata: Metadata, tensors: dict[str, Tensor]) -> list[StoredPiece]:
    """Return the stored pieces that overlap what this rank holds of the tensors."""
    planner, pieces = DefaultLoadPlanner(flatten_state_dict=False), []
    planner.set_up_planner(tensors, metadata)
    for item in planner.create_local_plan().items:
        place = metadata.storage_data[item.storage_index]
        where = place.relative_path, place.offset, place.length, place.crc32
        pieces.append(StoredPiece(*where, item, planner.resolve_tensor(item).detach()))
    return pieces
