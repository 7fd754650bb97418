"""Wraps what torch keeps private about process groups and collectives."""

import functools
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import _functional_collectives as collectives
from torch.distributed import distributed_c10d
from torch.distributed.device_mesh import DeviceMesh


def set_timeout(group: dist.ProcessGroup | None, timeout: timedelta) -> None:
    """Change a group's timeout, for which torch 2.13 has no public function."""
    if dist.get_backend(group) != "fake":  # a dry run's groups have none
        (getattr(dist, "set_timeout", None) or distributed_c10d._set_pg_timeout)(timeout, group)


def forget_meshes() -> None:
    """Clear DTensor's caches, which would hand a new model the groups of an old one.

    They cannot tell two meshes over the same ranks apart.
    """
    from torch.distributed.tensor.debug import _clear_sharding_prop_cache

    _clear_sharding_prop_cache()


def resolve_group(group: Any) -> dist.ProcessGroup:
    """Return a group, given itself or the name by which compiled graphs refer to it."""
    return distributed_c10d._resolve_process_group(group) if isinstance(group, str) else group  # type: ignore[arg-type]


def all_gather_bytes(out: Tensor, shard: Tensor, group: Any) -> Tensor:
    """Gather a tensor of any type as bytes, since gloo knows no float8 type."""
    own = shard.contiguous().view(-1).view(torch.uint8)
    dist.all_gather_into_tensor(out.view(-1).view(torch.uint8), own, resolve_group(group))
    return out


@functools.cache  # the cache keeps the registration alive
def allow_float8_over_gloo() -> torch.library.Library:
    """Make the traceable all-gather send bytes on a CPU."""

    def all_gather(shard: Tensor, ranks: int, group: Any) -> Tensor:
        return all_gather_bytes(shard.new_empty(ranks * len(shard), *shard.shape[1:]), shard, group)

    library = torch.library.Library("_c10d_functional", "IMPL")
    library.impl("all_gather_into_tensor", all_gather, "CPU")
    return library


def all_to_all(tensor: Tensor, mesh: DeviceMesh) -> Tensor:
    """Exchange pieces of dimension 0, in the only form that is differentiable and compilable."""
    return collectives.all_to_all_single_autograd(tensor.contiguous(), None, None, mesh)


# torch keeps the collectives that the compiler can trace in a private module.
def gather_rows(tensor: Tensor, mesh: DeviceMesh) -> Tensor:
    """Join the ranks' tensors along dimension 0."""
    return collectives.all_gather_tensor(tensor.contiguous(), 0, mesh)


def scatter_rows(tensor: Tensor, mesh: DeviceMesh) -> Tensor:
    """Sum a tensor over the ranks, and return this rank's rows of the sum."""
    return collectives.reduce_scatter_tensor(tensor, "sum", 0, mesh)


def total(tensor: Tensor, mesh: DeviceMesh) -> Tensor:
    """Return the elementwise sum over the ranks."""
    return collectives.all_reduce(tensor, "sum", mesh)


def maximum(tensor: Tensor, mesh: DeviceMesh) -> Tensor:
    """Return the elementwise maximum over the ranks."""
    return collectives.all_reduce(tensor, "max", mesh)
