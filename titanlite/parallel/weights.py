"""Giving a sharded meta-device model its memory and values, and caching weight casts on one device."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from titanlite.float8.convert import cast_weight
from titanlite.models import Decoder
from titanlite.models.head import Head
from titanlite.models.initialize import initial_value
from titanlite.shims.tensors import local, shard_like


def materialize(model: Decoder, device: torch.device) -> None:
    model.to_empty(device=device)
    model.tie()  # to_empty unties


@torch.no_grad()
def initialize(model: Decoder, seed: int, device: torch.device) -> None:
    """One whole tensor at a time, of which this rank keeps its slice."""
    for name, parameter in model.named_parameters():
        local(parameter).copy_(
            shard_like(initial_value(name, parameter.shape, model.shape, seed, device), parameter)
        )


@contextlib.contextmanager
def working_copies(model: Decoder) -> Iterator[None]:
    """Without FSDP: matrices are cast once for many microbatches, and gradients still add up in float32."""
    swapped = []
    for module in model.modules():
        if isinstance(module, nn.Linear | Head):
            master = module.weight
            with torch.no_grad():
                copy = cast_weight(module, master.to(model.compute_dtype))
            if copy is not master:
                swapped.append((module, master))
                module.weight = nn.Parameter(copy)
                module.weight.register_post_accumulate_grad_hook(
                    lambda copy, master=master: _hand_over(copy, master)
                )
    try:
        yield
    finally:
        for module, master in swapped:
            module.weight = master


def _hand_over(copy: Tensor, master: Tensor) -> None:
    assert copy.grad is not None
    master.grad = copy.grad.float() if master.grad is None else master.grad.add_(copy.grad)
    copy.grad = None
