"""Tensor parallelism. Between matmuls each rank holds a slice of the tokens; the vocabulary is sharded throughout."""

from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

from titanlite.errors import ConfigError
from titanlite.float8.convert import communicates_in_float8, float8_styles, is_float8
from titanlite.models import Decoder
from titanlite.models.head import Head
from titanlite.models.layers import RMSNorm

COLUMN_SHARDED = (".qkv", ".gate_up")
ROW_SHARDED = (".out", ".down")


def apply_tensor_parallel(model: Decoder, mesh: DeviceMesh, *, overlapped: bool) -> None:
    for name, module in model.named_modules():
        column, row = (
            float8_styles(mesh)
            if communicates_in_float8(module)
            else (ColwiseParallel, RowwiseParallel)
        )
        if name.endswith(COLUMN_SHARDED):
            parallelize_module(module, mesh, column(input_layouts=Shard(0)), src_data_rank=None)
        elif name.endswith(ROW_SHARDED):
            # A rowwise matmul gives bfloat16. Async TP can only fuse it if the widening follows the reduction.
            rowwise = is_float8(module) and row is RowwiseParallel
            if narrowed := overlapped and rowwise and model.compute_dtype == torch.float32:
                module.register_forward_pre_hook(lambda _, inputs: inputs[0].bfloat16())
            parallelize_module(module, mesh, row(output_layouts=Shard(0)), src_data_rank=None)
            if narrowed:
                module.register_forward_hook(lambda _, inputs, output: output.float())
        elif isinstance(module, RMSNorm):
            # A QK-norm sees a slice of the heads, not of the tokens. Either way the ranks' gradients add up.
            parallelize_module(
                module, mesh, SequenceParallel(sequence_dim=0, use_local_output=True)
            )
    for table, forward in ((model.embedding, _embed), (model.head, _loss)):
        if table is not None:
            table.weight = nn.Parameter(
                distribute_tensor(table.weight, mesh, [Shard(0)], src_data_rank=None)
            )
            table.forward = partial(forward, table, mesh)  # type: ignore[method-assign,assignment,arg-type]
    model.tie()
    if unknown := [
        name for name, each in model.named_parameters() if not isinstance(each, DTensor)
    ]:
        raise ConfigError(
            f"Tensor parallelism has no plan for {unknown[0]}, which model.block or model.converters added. It knows "
            "RMSNorm, and linear layers named qkv, out, gate_up and down. Use another kind of parallelism."
        )


def _embed(embedding: nn.Embedding, mesh: DeviceMesh, ids: Tensor) -> Tensor:
    weight = embedding.weight.to_local()  # type: ignore[attr-defined]
    ids = ids - mesh.get_local_rank() * len(weight)
    here = (ids >= 0) & (ids < len(weight))
    rows = F.embedding(ids * here, weight) * here[:, None]
    # This redistribution waits, so the first compiled block gets a plain tensor, as it must. FSDP wants no view.
    return (
        DTensor.from_local(rows, mesh, [Partial()])
        .redistribute(placements=[Shard(0)])
        .to_local()
        .clone()
    )


def _loss(head: Head, mesh: DeviceMesh, hidden: Tensor, labels: Tensor) -> Tensor:
    def merge(statistics: Tensor) -> Tensor:
        shards = statistics.new_empty(mesh.size(), *statistics.shape)
        dist.all_gather_into_tensor(shards.flatten(0, 1), statistics, mesh.get_group())
        return torch.stack([shards[:, 0].logsumexp(0), shards[:, 1].sum(0)])

    gathered = DTensor.from_local(hidden, mesh, [Shard(0)]).redistribute(placements=[Replicate()])
    weight = head.weight.to_local()  # type: ignore[attr-defined]
    first_id = mesh.get_local_rank() * len(weight)
    return head.loss(
        gathered.to_local(grad_placements=[Partial()]), weight, labels, first_id, merge
    )
