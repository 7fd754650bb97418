"""This module makes a process on the stand-in the first of several ranks. No others exist.

Collectives of device tensors go through torch's real NCCL process group, into a driver that drops
them. Whatever would wait for another rank on the host is answered here.
"""

import contextlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symmetric_memory
import torch.testing._internal.distributed.fake_pg  # registers the backend "fake"
from torch.distributed.distributed_c10d import _resolve_process_group
from torch.distributed.pipelining import PipelineStage


@contextlib.contextmanager
def first_of(ranks: int) -> Iterator[None]:
    """Create the default process group. Both trainers use one that already exists."""
    backends = dist.Backend._plugins
    with (
        mock.patch.dict(os.environ, RANK="0", LOCAL_RANK="0", WORLD_SIZE=str(ranks)),
        # Collectives of host tensors return at once, as if every rank held the same values.
        mock.patch.dict(backends, GLOO=backends["FAKE"]),
        mock.patch.object(symmetric_memory, "get_symm_mem_workspace", _Workspace),
        # Pipeline stages vote on whether their shapes are static. The vote would be read as 0.
        mock.patch.object(PipelineStage, "_warmup_backward_result", lambda *_, **__: torch.ones(1)),
    ):
        store = dist.HashStore()
        dist.init_process_group("cpu:gloo,cuda:nccl", store=store, rank=0, world_size=ranks)
        try:
            yield
        finally:
            if dist.is_initialized():
                dist.destroy_process_group()


@dataclass
class _Workspace:
    """This replaces the memory through which async tensor parallelism reaches other GPUs."""

    group_name: Any
    min_size: int
    rank = 0

    @property
    def world_size(self) -> int:
        return _resolve_process_group(self.group_name).size()

    def get_buffer(
        self, rank: int, sizes: Sequence[int], dtype: torch.dtype, storage_offset: int = 0
    ) -> torch.Tensor:
        return torch.empty(sizes, dtype=dtype, device="cuda")

    def barrier(self, channel: int = 0) -> None:
        pass
