"""Looking inside sharded and wrapped tensors."""

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor


def local(tensor: Tensor) -> Tensor:
    """This rank's values as an ordinary tensor that shares their memory."""
    tensor = tensor._local_tensor if isinstance(tensor, DTensor) else tensor
    return getattr(
        tensor, "_tensor", tensor
    ).detach()  # torchao wraps weights that it gathers in float8


def plain(tensor: Tensor) -> Tensor:
    """Still sharded, but without torchao's wrapper, which an asynchronous save would write as garbage."""
    if isinstance(tensor, DTensor):
        return DTensor(local(tensor), tensor._spec, requires_grad=False)
    return local(tensor)


def whole(tensor: Tensor) -> Tensor:
    """All of a tensor, on every rank. A collective."""
    tensor = plain(tensor)
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def shard_like(full: Tensor, like: Tensor) -> Tensor:
    """The values of `full` that this rank holds of `like`, with no communication."""
    if isinstance(like, DTensor):
        # A view, where distribute_tensor copies twice. Tensor parallelism, the last axis, splits first.
        for axis, placement in reversed(list(enumerate(like.placements))):
            if (dim := getattr(placement, "dim", None)) is not None:
                full = piece(
                    full, dim, like.device_mesh.size(axis), like.device_mesh.get_local_rank(axis)
                )
    return full


def piece(tensor: Tensor, dim: int, count: int, index: int) -> Tensor:
    """As DTensor splits: the last pieces are short, or empty."""
    size = -(-tensor.shape[dim] // count)
    return tensor[(slice(None),) * dim + (slice(index * size, (index + 1) * size),)]


def fused_adamw(
    tensors: list[tuple[Tensor, Tensor, Tensor, Tensor]],
    step: Tensor,
    divisor: Tensor,
    skip: Tensor,
    **settings: float,
) -> None:
    """AdamW on (weight, gradient, mean, square) tuples. torch.optim's wrapper wants a step counter for each."""
    weights, gradients, means, squares = map(list, zip(*tensors, strict=True))
    torch._fused_adamw_(  # type: ignore[call-overload]
        weights, gradients, means, squares, [], [step] * len(weights),
        amsgrad=False, maximize=False, grad_scale=divisor, found_inf=skip, **settings,
    )  # fmt: skip
