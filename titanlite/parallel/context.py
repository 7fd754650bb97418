"""Context parallelism, by exchanging heads (Ulysses).

A rank holds a slice of the tokens. Around attention, one all-to-all each way trades that for all the tokens of a
slice of the heads. Every rank thus does the same work, under any mask, with the ordinary attention kernels.
"""

import math
from functools import partial

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from titanlite.models import Decoder
from titanlite.models.attention import Attention
from titanlite.shims.distributed import all_to_all


def apply_context_parallel(model: Decoder, mesh: DeviceMesh, tensor_degree: int) -> None:
    kv_heads = model.shape.n_kv_heads // tensor_degree
    copies = mesh.size() // math.gcd(
        mesh.size(), kv_heads
    )  # of each KV head, so that every rank gets some
    for attention in model.modules():
        if isinstance(attention, Attention):
            attention.qkv.register_forward_hook(
                partial(_to_heads, mesh, kv_heads, copies, model.shape.head_dim)
            )
            attention.out.register_forward_pre_hook(partial(_to_tokens, mesh), prepend=True)
            attention.queries_per_kv //= copies


def _to_heads(
    mesh: DeviceMesh,
    kv_heads: int,
    copies: int,
    head_dim: int,
    module: nn.Module,
    inputs: object,
    qkv: Tensor,
) -> Tensor:
    tokens = len(qkv)
    if copies > 1:
        groups = qkv.view(tokens, kv_heads, 1, -1)
        queries, key_value = groups[..., : -2 * head_dim], groups[..., -2 * head_dim :]
        qkv = torch.cat(
            [queries.reshape(tokens, kv_heads, copies, -1), key_value.expand(-1, -1, copies, -1)],
            dim=-1,
        )
    by_rank = qkv.view(tokens, mesh.size(), -1).transpose(0, 1)
    return all_to_all(by_rank.flatten(0, 1), mesh)


def _to_tokens(mesh: DeviceMesh, module: nn.Module, inputs: tuple[Tensor]) -> tuple[Tensor]:
    by_rank = all_to_all(inputs[0], mesh).unflatten(0, (mesh.size(), -1))
    return (by_rank.transpose(0, 1).flatten(1),)
