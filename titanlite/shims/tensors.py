"""Looks inside sharded and wrapped tensors, and calls the kernels that torch keeps private."""

import functools
from pathlib import Path

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial


def local(tensor: Tensor) -> Tensor:
    """Return this rank's values as an ordinary tensor that shares their memory."""
    tensor = tensor._local_tensor if isinstance(tensor, DTensor) else tensor
    return getattr(
        tensor, "_tensor", tensor
    ).detach()  # torchao wraps weights that it gathers in float8


def plain(tensor: Tensor) -> Tensor:
    """Return it still sharded, but without torchao's wrapper, which a save writes as garbage."""
    if isinstance(tensor, DTensor):
        return DTensor(local(tensor), tensor._spec, requires_grad=False)
    return local(tensor)


def whole(tensor: Tensor) -> Tensor:
    """Return all of a tensor, on every rank. Every rank must call this."""
    tensor = plain(tensor)
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def shard_like(full: Tensor, like: Tensor) -> Tensor:
    """Return the values of `full` that this rank holds of `like`, with no communication."""
    if isinstance(like, DTensor):
        # This is a view, where distribute_tensor copies. The last axis of the mesh splits first.
        for axis, placement in reversed(list(enumerate(like.placements))):
            if (dim := getattr(placement, "dim", None)) is not None:
                full = piece(
                    full, dim, like.device_mesh.size(axis), like.device_mesh.get_local_rank(axis)
                )
    return full


def local_ranges(tensor: Tensor) -> list[range]:
    """Return the indices of the whole tensor that this rank holds, along each dimension."""
    ranges = [range(size) for size in tensor.shape]
    if isinstance(tensor, DTensor):
        for axis, placement in reversed(list(enumerate(tensor.placements))):
            if (dim := getattr(placement, "dim", None)) is not None:
                size = -(-len(ranges[dim]) // tensor.device_mesh.size(axis))
                start = tensor.device_mesh.get_local_rank(axis) * size
                ranges[dim] = ranges[dim][start : start + size]
    return ranges


def sharded_like(values: Tensor, like: Tensor) -> Tensor:
    """Treat `values` as this rank's shard of a tensor that is sharded as `like` is."""
    if not isinstance(like, DTensor):
        return values
    mesh, placements = like.device_mesh, like.placements
    return DTensor.from_local(values, mesh, placements, shape=like.shape, stride=like.stride())


def zero_gradient(parameter: Tensor, *, summand: bool = False) -> Tensor:
    """Return a gradient of zeros. `zeros_like` fails on a weight that was gathered in float8.

    As a `summand`, it is this rank's part of a sum over the ranks that replicate the parameter.
    """
    if not isinstance(parameter, DTensor):
        return torch.zeros(parameter.shape, dtype=parameter.dtype, device=parameter.device)
    zeros, placements = zero_gradient(parameter._local_tensor), parameter.placements
    if summand:
        placements = tuple(Partial() if each.is_replicate() else each for each in placements)
    whole_size = {"shape": parameter.shape, "stride": parameter.stride()}
    return DTensor.from_local(zeros, parameter.device_mesh, placements, **whole_size)  # type: ignore[arg-type]


def norms(tensors: list[Tensor]) -> list[Tensor]:
    """Return each tensor's norm in float32, in a few launches for them all."""
    return list(torch._foreach_norm(tensors, 2, dtype=torch.float32))


def large_matmul(left: Tensor, right: Tensor) -> Tensor:
    """Multiply two matrices. oneDNN was measured faster than MKL on AMD, and slower on Intel."""
    large = min(*left.shape, right.shape[1]) >= 256  # oneDNN takes time to prepare a shape
    if large and left.is_cpu and left.dtype == torch.float32 and _prefers_onednn():
        return torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")
    return left @ right


@functools.cache
def _prefers_onednn() -> bool:
    processors = Path("/proc/cpuinfo")
    is_amd = processors.exists() and "AuthenticAMD" in processors.read_text()
    return is_amd and torch.backends.mkldnn.is_available()


def piece(tensor: Tensor, dim: int, count: int, index: int) -> Tensor:
    """Return one piece, as DTensor splits: the last pieces are short, or empty."""
    size = -(-tensor.shape[dim] // count)
    return tensor[(slice(None),) * dim + (slice(index * size, (index + 1) * size),)]


def fused_adamw(
    tensors: list[tuple[Tensor, ...]],
    step: Tensor,
    divisor: Tensor,
    skip: Tensor,
    **settings: float,
) -> None:
    """Run AdamW on (weight, gradient, mean, square) tuples, with one step counter for them all."""
    weights, gradients, means, squares = map(list, zip(*tensors, strict=True))
    torch._fused_adamw_(  # type: ignore[call-overload]
        weights, gradients, means, squares, [], [step] * len(weights),
        amsgrad=False, maximize=False, grad_scale=divisor, found_inf=skip, **settings,
    )  # fmt: skip


def write_count(tensor: Tensor) -> int:
    """Return autograd's count of the writes to a tensor and to its views."""
    return tensor._version


def unknown_size(fake: Tensor, *, typical: int) -> int:
    """Give a custom operator's fake form a size of at least 1 that depends on values.

    The compiler gets a symbol. A dry run's tensors can hold none, and get the typical size.
    """
    if fake.fake_mode.shape_env is None:  # type: ignore[attr-defined]
        return typical
    return torch.library.get_ctx().new_dynamic_size(min=1)  # type: ignore[return-value]


def own_parameter(module: torch.nn.Module, key: str) -> Tensor | None:
    """Return a module's parameter, even where a property of its class hides the name."""
    return module._parameters[key]
