"""Has FSDP treat some of a block's parameters differently: on another mesh, or in float32.

FSDP's public way is to make them a unit of their own, whose hooks would break the block's compiled
graph.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection
from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp._fully_shard import _fsdp_common, _fsdp_init, _fsdp_param_group

from titanlite.shims.patching import patch


def placing_on(mesh: DeviceMesh, parameters: Collection[Tensor]) -> Callable[[Tensor], Any]:
    """Return a `shard_placement_fn` that shards these over `mesh`. It needs torch 2.13."""
    placed = _fsdp_common.ShardPlacementResult(None, _fsdp_init._get_mesh_info(mesh))  # type: ignore[arg-type]
    return lambda parameter: placed if parameter in parameters else None


def skip_needless_division(unit: nn.Module) -> None:
    """Keep FSDP from copying a gradient that no other rank has, only to divide it by 1."""
    for group in _groups(unit):
        if group.mesh_info.mesh.size() == 1:
            group.gradient_divide_factor = None


def gather_in_float32(unit: nn.Module, parameters: Collection[Tensor]) -> None:
    """Let forward see these sharded parameters of a unit without the cast to the compute type."""
    _allow_mixed_gradients()
    for group in _groups(unit):
        for each in group.fsdp_params:
            if each.sharded_param in parameters:
                each.init_dtype_attrs = functools.partial(_uncast, each.init_dtype_attrs)


def _uncast(init_dtypes: Callable[[Any], None], precision: Any) -> None:
    init_dtypes(dataclasses.replace(precision, param_dtype=None))


def _groups(unit: Any) -> list[Any]:
    state = unit._get_fsdp_state()
    several = hasattr(state, "_fsdp_param_groups")  # from torch 2.13
    return state._fsdp_param_groups if several else [*filter(None, [state._fsdp_param_group])]


@functools.cache
def _allow_mixed_gradients() -> None:
    """FSDP reduces gradients of one type only. Round the wide ones, as backward did the others."""
    reduce = _fsdp_param_group.foreach_reduce

    def reduce_alike(parameters: list[Any], gradients: list[Tensor], *rest: Any) -> Any:
        narrowest = min((each.dtype for each in gradients), key=lambda dtype: dtype.itemsize)
        gradients[:] = [each.to(narrowest) for each in gradients]  # FSDP frees them by this list
        return reduce(parameters, gradients, *rest)

    patch(_fsdp_param_group, "foreach_reduce", reduce_alike)
