"""Has FSDP gather each weight straight into the tensor that its layer reads.

FSDP packs a group's shards into one buffer, gathers that, and copies every weight out again: a
pass over the whole model in each gather. One coalesced collective needs neither copy.

This serves only FSDP's asynchronous mode, where everything is allocated on the current stream and
the process group orders the collective against it. So no stream is managed here.
"""

import functools
from typing import Any

import torch
from torch.distributed.fsdp._fully_shard import _fsdp_param_group as groups

from titanlite.shims.patching import patch


def gather_in_place(root: Any) -> None:
    """Switch a sharded model over. It then needs explicit prefetching to overlap in forward."""
    _patch_gathers()
    root._set_unshard_async_op(True)


@functools.cache
def _patch_gathers() -> None:
    pack_and_gather, copy_out = groups.foreach_all_gather, groups.foreach_all_gather_copy_out

    @torch.no_grad()
    def gather(parameters: list[Any], group: Any, async_op: bool, *rest: Any) -> Any:
        if not async_op or any(each.fsdp_placement.dim != 0 for each in parameters):
            return pack_and_gather(parameters, group, async_op, *rest)
        wholes, shards = [], []
        for each in parameters:
            own = each.all_gather_inputs
            sizes, dtypes = [x.numel() for x in own], [x.dtype for x in own]
            each.init_all_gather_outputs(sizes, dtypes, group.size(), own[0].device)
            each.alloc_all_gather_outputs()
            # As bytes, weights of any types travel together. Through .data, autograd sees no write.
            wholes += [x.data.view(torch.uint8) for x in each.all_gather_outputs]
            shards += [x.view(torch.uint8) for x in own]
        work = group.allgather_into_tensor_coalesced(wholes, shards)
        return groups.AllGatherResult(None, None, work, [], [], [])  # type: ignore[arg-type]

    def finish(result: Any, *rest: Any) -> None:
        if result.all_gather_output is None:
            result.all_gather_work.wait()
        else:
            copy_out(result, *rest)

    patch(groups, "foreach_all_gather", gather)
    patch(groups, "foreach_all_gather_copy_out", finish)
