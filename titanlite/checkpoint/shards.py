"""Divides a checkpoint's tensors among the ranks, and writes one rank's share of them.

A piece is the part of a tensor that one rank holds. A piece that several ranks hold is written by
only one of them. A shard is a file of pieces.
"""

from collections.abc import Callable, Iterator
from typing import IO, NamedTuple

import torch
from torch import Tensor
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex

from titanlite.checkpoint.format import Tensors
from titanlite.checkpoint.location import Location, concurrently
from titanlite.checkpoint.ranks import Ranks
from titanlite.errors import RunError
from titanlite.shims import dcp
from titanlite.shims.tensors import local

SMALLEST_SHARD = 128 << 20  # a smaller share gains nothing from being sent in several streams


class Shard(NamedTuple):
    name: str
    size: int
    places: dcp.Places


class ShardPlan:
    """This rank's pieces of some tensors. Making one is a collective.

    With a `dtype`, floating-point tensors are stored in that type.
    """

    def __init__(self, tensors: Tensors, ranks: Ranks, dtype: torch.dtype | None = None) -> None:
        self._rank, self._dtype = ranks.rank, dtype
        plans = ranks.gather(dcp.local_plan(tensors))
        self._metadata: Metadata | None = None
        shares = None
        if ranks.rank == 0:
            shares, self._metadata = dcp.share_out(plans, dtype)
        self._sizes = {index: local(tensors[index.fqn]).nbytes for index in ranks.scatter(shares)}
        self.bytes = sum(self._sizes.values())

    def pieces(self, tensors: Tensors) -> Tensors:
        """Return the pieces that this rank writes, which share the tensors' memory."""
        return {index.fqn: local(tensors[index.fqn]) for index in self._sizes}

    def write(
        self, draft: Location, shard_name: Callable[[int, int], str], read: Callable[[str], Tensor]
    ) -> list[Shard]:
        """Write this rank's shards, all at once. `read` gives a piece by its tensor's name."""
        count = max(1, min(draft.streams, self.bytes // SMALLEST_SHARD))
        shares: list[list[MetadataIndex]] = [[] for _ in range(count)]
        before = 0
        for index, size in self._sizes.items():
            shares[before * count // (self.bytes + 1)].append(index)
            before += size

        def write_shard(number: int) -> Shard:
            name = shard_name(self._rank, number)

            def write(file: IO[bytes]) -> Shard:
                places = dcp.write_pieces(file, name, self._checked(shares[number], read))
                return Shard(name, file.tell(), places)

            return (draft / name).fill(write)

        return list(concurrently(write_shard, range(count), count))

    def describe(self, shards: list[Shard]) -> bytes:
        """Return the content of .metadata, on rank 0, given the shards of all ranks."""
        assert self._metadata is not None
        places = {index: place for shard in shards for index, place in shard.places.items()}
        return dcp.dump_metadata(self._metadata, places)

    def _checked(
        self, indices: list[MetadataIndex], read: Callable[[str], Tensor]
    ) -> Iterator[tuple[MetadataIndex, Tensor]]:
        """Yield pieces that are finite. An update can overflow even from finite gradients."""
        for index in indices:
            piece = read(index.fqn)
            if piece.is_floating_point():
                piece = piece.to(self._dtype or piece.dtype)
                if piece.numel() and not all(each.isfinite() for each in piece.aminmax()):
                    raise RunError(f"{index.fqn} is not finite in {piece.dtype}")
            yield index, piece
