"""Connects this process to the other ranks, and tells it its place among them.

That place is its device, its coordinates in the layout, and the device meshes that it belongs to.
"""

import os
import resource
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from titanlite.config import Config
from titanlite.errors import ConfigError
from titanlite.parallel.layout import Layout
from titanlite.shims.distributed import set_timeout
from titanlite.shims.launcher import fresh_store


def launched_size() -> int:
    """Count the ranks that the launcher started."""
    return int(os.environ.get("WORLD_SIZE", 1))


def local_device() -> torch.device:
    """Select this rank's GPU and return it, or return the CPU if there is none."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    index, count = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
    if (wanted := int(os.environ.get("LOCAL_WORLD_SIZE", 1))) > count:
        raise ConfigError(
            f"{wanted} ranks were started on a host with {count} GPUs. Set NGPU={count}, "
            'or CUDA_VISIBLE_DEVICES="" to run on the CPU.'
        )
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def backend_for(device: torch.device) -> str:
    """Return the backend of the process groups.

    Host tensors go over gloo even on GPUs, so that agreeing on a flag never waits for the device.
    """
    return "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"


def connect(config: Config, device: torch.device) -> None:
    """Join the other ranks. One process needs no group, except for FSDP's offloading."""
    if dist.is_initialized() or (launched_size() == 1 and not config.training.enable_cpu_offload):
        return
    if device.type == "cuda":
        # gloo opens a socket to every rank of every group, and 1,024 files is a common limit.
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    timeout = timedelta(seconds=config.comm.init_timeout_seconds)
    alone: dict[str, Any] = {"store": dist.HashStore(), "rank": 0, "world_size": 1}
    meeting = alone if launched_size() == 1 else fresh_store(timeout)
    dist.init_process_group(backend_for(device), timeout=timeout, **meeting)


def disconnect() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


class World:
    """One rank's view of all the ranks."""

    def __init__(self, layout: Layout, device: torch.device, *, meshed: bool) -> None:
        """Make the meshes. Without `meshed` this is one process that never communicates."""
        self.layout, self.device, self.size = layout, device, layout.world_size
        self.rank = dist.get_rank() if meshed else 0
        above, self.tensor_rank = divmod(self.rank, layout.tensor)
        above, self.context_rank = divmod(above, layout.context)
        self.pipeline_rank, self.data_rank = divmod(above, layout.data)
        self.mesh: DeviceMesh | None = None
        self._meshes: dict[str, DeviceMesh] = {}
        if meshed:
            # FSDP shards weights over the context-parallel ranks too: to it they are more data.
            shards = layout.shard * layout.context
            sizes = (layout.pipeline, layout.replicate, shards, layout.tensor)
            self.mesh = self._add_mesh(sizes, ("pipeline", "replicate", "shard", "tensor"))
            if layout.context > 1:
                rest = self.size // (layout.context * layout.tensor)
                self._add_mesh((rest, layout.context, layout.tensor), ("outer", "context", "inner"))

    def _add_mesh(self, sizes: tuple[int, ...], names: tuple[str, ...]) -> DeviceMesh:
        mesh = init_device_mesh(self.device.type, sizes, mesh_dim_names=names)
        self._meshes |= dict.fromkeys(names, mesh)
        return mesh

    def axis(self, *names: str) -> DeviceMesh:
        """Return this rank's mesh along the named axes."""
        return self._meshes[names[0]][names]

    def weight_group(self) -> dist.ProcessGroup:
        """Return the ranks that together hold one copy of this stage's weights.

        The first call is a collective.
        """
        if "weights" not in self._meshes:
            copies = self.layout.pipeline * self.layout.replicate
            self._add_mesh((copies, self.size // copies), ("copies", "weights"))
        return self.axis("weights").get_group()

    def expert_mesh(self) -> DeviceMesh:
        """Return the ranks as a mixture's experts are spread. The first call is a collective."""
        names = ("expert_replicate", "expert_shard", "expert")
        if "expert" not in self._meshes:
            sizes = (self.layout.pipeline, *(getattr(self.layout, name) for name in names))
            self._add_mesh(sizes, ("stage", *names))
        return self._meshes["expert"]

    def microbatch_mesh(self) -> DeviceMesh:
        """Return the ranks that each hold a slice of the same microbatch's tokens.

        The first call is a collective.
        """
        layout = self.layout
        if layout.context == 1 or layout.tensor == 1:
            return self.axis("tensor" if layout.context == 1 else "context")
        if "slices" not in self._meshes:
            slices = layout.context * layout.tensor
            self._add_mesh((self.size // slices, slices), ("microbatches", "slices"))
        return self.axis("slices")

    def sum(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def max(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return tensor

    def close(self) -> None:
        """Destroy the meshes' groups, each of which keeps threads running."""
        groups = {mesh.get_group(name) for name, mesh in self._meshes.items()} - {dist.group.WORLD}
        for group in sorted(groups, key=lambda each: each.group_name):
            dist.destroy_process_group(group)

    def set_timeout(self, seconds: float) -> None:
        if self.size > 1:
            for group in [None, *(mesh.get_group(name) for name, mesh in self._meshes.items())]:
                set_timeout(group, timedelta(seconds=seconds))
