"""Tensor parallelism, as each parameter's role declares it.

Between matmuls a rank holds a slice of the tokens (sequence parallelism). A layer split by columns
gathers the tokens and gives a slice of its outputs. One split by rows takes such a slice, and
scatters the summed result by tokens again. The vocabulary is split throughout.
"""

import functools
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from titanlite.config.roles import SPLIT_DIMS
from titanlite.float8.convert import float8_styles, is_float8
from titanlite.models import Decoder
from titanlite.models.head import Head
from titanlite.parallel.policy import Policy
from titanlite.shims.distributed import allow_float8_over_gloo
from titanlite.shims.tensors import own_parameter


def apply_tensor_parallel(model: Decoder, mesh: DeviceMesh, policy: Policy) -> None:
    weights = policy.inventory.weights
    for table, forward in ((model.embedding, _embed), (model.head, _loss)):
        if table is not None:
            table.weight = _distributed(table.weight, mesh, 0)
            table.forward = partial(forward, table, mesh)  # type: ignore[method-assign,assignment,arg-type]
    model.tie()
    for path, module in model.named_modules():
        weight = weights.get(f"{path}.weight")
        if weight and weight.linear and weight.role.split in SPLIT_DIMS:
            _split_linear(module, mesh, policy, by_rows=weight.role.split == "rows")
        # The module's own code reads any other parameter, and gets this rank's part of it.
        own = module.named_parameters(recurse=False)
        if keys := [key for key, each in own if not isinstance(each, DTensor)]:
            splits = {key: weights[f"{path}.{key}".lstrip(".")].role.split for key in keys}
            spread_parameters(module, mesh, {k: SPLIT_DIMS.get(v) for k, v in splits.items()})


def spread_parameters(module: nn.Module, mesh: DeviceMesh, dims: dict[str, int | None]) -> None:
    """Split each named parameter along its dimension, and let the module read only its own part."""
    for key, dim in dims.items():
        setattr(module, key, _distributed(getattr(module, key), mesh, dim))
    kind: Any = type(module)
    module.__class__ = _reading_locally(kind, tuple(dims))


def _distributed(parameter: Tensor, mesh: DeviceMesh, dim: int | None) -> nn.Parameter:
    placement = Replicate() if dim is None else Shard(dim)
    spread = distribute_tensor(parameter.detach(), mesh, [placement], src_data_rank=None)
    return nn.Parameter(spread, parameter.requires_grad)


def _split_linear(layer: nn.Module, mesh: DeviceMesh, policy: Policy, *, by_rows: bool) -> None:
    recipe = policy.float8 if is_float8(layer) else None
    if recipe and mesh.device_type == "cpu":
        allow_float8_over_gloo()
    if recipe and policy.async_tp and not recipe.tensorwise:
        from titanlite.float8.overlapped import overlap_collectives

        return overlap_collectives(layer, mesh, recipe.name, by_rows=by_rows)
    columns, rows = ColwiseParallel, RowwiseParallel
    if recipe and recipe.tensorwise:
        columns, rows = float8_styles()
    trainable = {key: each.requires_grad for key, each in layer.named_parameters()}
    style = rows(output_layouts=Shard(0)) if by_rows else columns(input_layouts=Shard(0))
    parallelize_module(layer, mesh, style, src_data_rank=None)
    for key, parameter in layer.named_parameters():
        parameter.requires_grad_(trainable[key])  # torch's styles thaw what was frozen


@functools.cache  # blocks share a compiled graph only if their modules have the same classes
def _reading_locally(kind: type[nn.Module], keys: tuple[str, ...]) -> type:
    """Return a subclass in which these parameters read as this rank's plain tensors."""

    def local_view(key: str) -> property:
        def read(module: nn.Module) -> Tensor:
            parameter: Any = own_parameter(module, key)
            if parameter.device_mesh.ndim > 1:
                return parameter  # outside forward FSDP has sharded it too, and wants it as it is
            # Each rank uses a replicated parameter on its own tokens or heads, so gradients add up.
            shared = parameter.placements[0].is_replicate()
            return parameter.to_local(grad_placements=[Partial()] if shared else None)

        return property(read)

    return type(kind.__name__, (kind,), {key: local_view(key) for key in keys})


def _embed(embedding: nn.Embedding, mesh: DeviceMesh, ids: Tensor) -> Tensor:
    weight = embedding.weight.to_local()  # type: ignore[attr-defined]
    ids = ids - mesh.get_local_rank() * len(weight)
    here = (ids >= 0) & (ids < len(weight))
    rows = DTensor.from_local(F.embedding(ids * here, weight) * here[:, None], mesh, [Partial()])
    # This redistribution waits, so the first compiled block gets a plain tensor, as it must.
    return rows.redistribute(placements=[Shard(0)]).to_local().clone()  # FSDP wants no view


def _loss(
    head: Head, mesh: DeviceMesh, hidden: Tensor, labels: Tensor, per_token: bool = False
) -> Tensor:
    def merge(statistics: Tensor) -> Tensor:
        shards = statistics.new_empty(mesh.size(), *statistics.shape)
        dist.all_gather_into_tensor(shards.flatten(0, 1), statistics, mesh.get_group())
        return torch.stack([shards[:, 0].logsumexp(0), shards[:, 1].sum(0)])

    gathered = DTensor.from_local(hidden, mesh, [Shard(0)]).redistribute(placements=[Replicate()])
    hidden = gathered.to_local(grad_placements=[Partial()])
    weight = head.weight.to_local()  # type: ignore[attr-defined]
    first_id = mesh.get_local_rank() * len(weight)
    return head.loss(hidden, weight, labels, first_id, merge, per_token=per_token)
