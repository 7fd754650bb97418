"""A rowwise float8 linear layer for tensor parallelism, whose collectives async TP can fuse.

Async TP fuses a gather only with a matmul that reads it directly. torchao's layer gathers in
bfloat16 and casts afterwards, which stands between the two. A row's scale depends on that row
alone, so this layer casts first and gathers in float8, with the same values. The weight's gradient
needs scales by column, and so a second float8 gather: together they move what one in bfloat16 does.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from titanlite.float8.casts import cast, scale_for
from titanlite.shims.distributed import gather_rows, maximum, scatter_rows
from titanlite.shims.float8 import scaled_mm
from titanlite.shims.functions import as_output

Cast = tuple[Tensor, Tensor]  # float8 rows, and a column of their inverse scales


def overlap_collectives(layer: nn.Module, mesh: DeviceMesh, recipe: str, *, by_rows: bool) -> None:
    """Replace the layer's forward. Its parameters must read as this rank's plain tensors."""
    kind: Any = type(layer)
    layer.__class__ = _overlapping(kind, by_rows, recipe == "rowwise")
    layer.mesh = mesh  # type: ignore[assignment]


@functools.cache  # blocks share a compiled graph only if their layers have the same classes
def _overlapping(kind: type, by_rows: bool, all_float8: bool) -> type:
    def forward(layer: Any, x: Tensor) -> Tensor:
        y = _SplitMatmul.apply(x, layer.weight, layer.mesh, by_rows, all_float8)
        return y if layer.bias is None else y + layer.bias.to(y.dtype)

    return type(kind.__name__, (kind,), {"forward": forward})


class _SplitMatmul(torch.autograd.Function):
    """A layer split by rows scatters its output, and one split by columns gathers its input.

    Backward does the opposite. Without `all_float8`, the weight's gradient keeps its precision.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, mesh: DeviceMesh, by_rows: bool, all_float8: bool
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.mesh, ctx.by_rows, ctx.all_float8 = mesh, by_rows, all_float8
        return as_output(_product(x, _cast_rows(weight), mesh, scatters=by_rows, fast=True))

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        (x, weight), mesh, by_rows = ctx.saved_tensors, ctx.mesh, ctx.by_rows
        # As in torchao's recipe, one scale serves the weight when its gradient is not float8.
        amax = None if ctx.all_float8 else weight.abs().max().expand(weight.shape[1], 1)
        x_grad = _product(upstream, _cast_rows(weight.T, amax), mesh, scatters=not by_rows)
        # The operand that holds only this rank's tokens has to be gathered.
        if ctx.all_float8:
            left = _cast_columns(upstream, mesh if by_rows else None)
            weight_grad = _matmul(left, _cast_columns(x, None if by_rows else mesh))
        elif by_rows:
            weight_grad = gather_rows(upstream, mesh).T @ x
        else:
            weight_grad = upstream.T @ gather_rows(x, mesh)
        return x_grad, weight_grad.to(weight.dtype), None, None, None


def _product(
    x: Tensor, weight: Cast, mesh: DeviceMesh, *, scatters: bool, fast: bool = False
) -> Tensor:
    values, scales = _cast_rows(x)
    if scatters:
        return scatter_rows(_matmul((values, scales), weight, fast), mesh).to(x.dtype)
    scales = gather_rows(scales, mesh)
    return _matmul((gather_rows(values, mesh), scales), weight, fast).to(x.dtype)


def _matmul(left: Cast, right: Cast, fast: bool = False) -> Tensor:
    """Return `left @ right.T` in bfloat16, the only precision that rowwise kernels give."""
    return scaled_mm(left[0], right[0].T, left[1], right[1].view(1, -1), torch.bfloat16, fast=fast)


def _power_of_two(amax: Tensor) -> Tensor:
    return scale_for(amax).log2().floor().exp2()


def _cast_rows(x: Tensor, amax: Tensor | None = None) -> Cast:
    scales = _power_of_two(x.abs().amax(1, keepdim=True) if amax is None else amax).contiguous()
    return cast(x, scales).contiguous(), scales.reciprocal()


def _cast_columns(x: Tensor, mesh: DeviceMesh | None) -> Cast:
    """Return the transpose, with a scale for each column. With a mesh, gather the rows too."""
    amax = x.abs().amax(0, keepdim=True)
    scales = _power_of_two(amax if mesh is None else maximum(amax, mesh))
    values = cast(x, scales)
    values = values if mesh is None else gather_rows(values, mesh)
    return values.T.contiguous(), scales.reciprocal().view(-1, 1)
