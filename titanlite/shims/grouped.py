"""Lets torch's grouped matmul be compiled in float32.

Its kernel takes float32, but the function that tells the compiler its result's size takes only
bfloat16. An operator of our own hides that function.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def grouped_mm(rows: Tensor, stack: Tensor, ends: Tensor) -> Tensor:
    """Multiply each run of rows by its own matrix. `ends` has the index after each run."""
    if rows.dtype == torch.bfloat16:
        return F.grouped_mm(rows, stack, offs=ends)
    return _wide(rows, stack, ends)


@torch.library.custom_op("titanlite::grouped_mm", mutates_args=())
def _wide(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    return F.grouped_mm(left, right, offs=ends)


@_wide.register_fake
def _(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    # Two matrices are cut along the dimension that they share, and give a product for each run.
    runs = ends.shape if right.ndim == 2 else ()
    return left.new_empty(*runs, left.shape[0], right.shape[-1])


def _remember(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
    (rows, stack, ends), upstream = ctx.saved_tensors, upstream.contiguous()
    of_rows = _wide(upstream, stack.mT, ends) if ctx.needs_input_grad[0] else None
    # The stack is a transposed weight, whose gradient this lays out as the weight is.
    of_stack = _wide(upstream.T, rows, ends).mT if ctx.needs_input_grad[1] else None
    return of_rows, of_stack, None


_wide.register_autograd(_backward, setup_context=_remember)

GROUPED_MATMULS = {torch.ops.aten._grouped_mm.default, torch.ops.titanlite.grouped_mm.default}
