"""Distributed checkpoints, through DCP's planners and in its format, so that torch's own tools read them.

`dcp.save` and `dcp.load` are not used. They check no stored byte, unpickle whatever the folder holds, report a full
disk as a bad file position, plan anew for every save, and copy for an asynchronous save what another replica writes.
"""

import contextlib
import io
import os
import pickle
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor
from torch.distributed.checkpoint import (
    DefaultLoadPlanner,
    DefaultSavePlanner,
    FileSystemReader,
    SavePlan,
)
from torch.distributed.checkpoint.filesystem import CURRENT_DCP_VERSION, _StorageInfo
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex

Places = dict[MetadataIndex, Any]  # where each piece of a tensor lies in the files

_ALLOWED = {
    "torch": "Size float32 float16 bfloat16 float64 int64",
    "torch.serialization": "_get_layout",
    "torch.distributed.checkpoint.filesystem": "_StorageInfo",
    # Not BytesStorageMetadata: DCP would unpickle such an entry without restriction.
    "torch.distributed.checkpoint.metadata": "Metadata MetadataIndex TensorStorageMetadata ChunkStorageMetadata "
    "TensorProperties _MEM_FORMAT_ENCODING",
}


def local_plan(tensors: dict[str, Tensor]) -> SavePlan:
    planner = DefaultSavePlanner(flatten_state_dict=False)
    planner.set_up_planner(tensors)
    return planner.create_local_plan()


def share_out(plans: list[SavePlan]) -> tuple[list[list[MetadataIndex]], Metadata]:
    """The pieces that each rank writes. One that several ranks hold is written once."""
    plans, metadata = DefaultSavePlanner(flatten_state_dict=False).create_global_plan(plans)
    return [[item.index for item in plan.items] for plan in plans], metadata


class _Summing:
    def __init__(self, file: IO[bytes]) -> None:
        self.file, self.flush, self.crc32 = file, file.flush, 0
        self.error: OSError | None = None

    def write(self, data: bytes) -> None:
        self.crc32 = zlib.crc32(data, self.crc32)
        try:
            self.file.write(data)
        except OSError as error:  # torch.save would hide it behind an error of its own
            self.error = error


def write_pieces(path: Path, pieces: Iterable[tuple[MetadataIndex, Tensor]]) -> Places:
    places: Places = {}
    with path.open("wb") as file:
        for index, tensor in pieces:
            start, stream, tensor = file.tell(), _Summing(file), tensor.cpu()
            # torch.save writes all of a view's storage.
            torch.save(
                tensor if tensor.untyped_storage().nbytes() == tensor.nbytes else tensor.clone(),
                stream,  # type: ignore
            )
            if stream.error:
                raise stream.error
            places[index] = _StorageInfo(path.name, start, file.tell() - start)
            places[index].crc32 = stream.crc32
        file.flush()
        os.fsync(file.fileno())
    return places


def dump_metadata(metadata: Metadata, places: Places) -> bytes:
    return pickle.dumps(
        Metadata(metadata.state_dict_metadata, storage_data=places, version=CURRENT_DCP_VERSION), 4
    )


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _ALLOWED.get(module, "").split():
            raise ValueError(
                f".metadata refers to {module}.{name}, which titanlite never writes and will not run"
            )
        return super().find_class(module, name)


def load_metadata(content: bytes) -> Metadata:
    with contextlib.suppress(pickle.UnpicklingError, EOFError):
        return _Unpickler(io.BytesIO(content)).load()
    raise ValueError(".metadata cannot be read")


class _CheckingReader(FileSystemReader):
    def _slice_file(self, file: IO[bytes], sinfo: Any) -> IO[bytes]:
        file.seek(sinfo.offset)
        content = file.read(sinfo.length)
        if zlib.crc32(content) != sinfo.crc32:
            raise ValueError(f"{sinfo.relative_path} does not match its checksum")
        return io.BytesIO(content)


@torch.no_grad()
def read_tensors(folder: Path, metadata: Metadata, tensors: dict[str, Tensor]) -> None:
    """Fills what this rank holds of each tensor, with no communication. DCP reads pieces with `weights_only`."""
    planner, reader = DefaultLoadPlanner(flatten_state_dict=False), _CheckingReader(folder)
    planner.set_up_planner(tensors, metadata)
    reader.set_up_storage_reader(metadata, False)
    try:
        reader.read_data(planner.create_local_plan(), planner).wait()
    except pickle.UnpicklingError:
        raise ValueError(
            "a piece holds an object that titanlite never writes and will not run"
        ) from None
