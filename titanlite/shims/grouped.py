"""Wraps torch's grouped matmul in an operator that the compiler does not look into.

torch's kernel takes float32, but the function that tells the compiler its result's size does not.
And the compiler writes a gradient twice if one matmul reads it as it is and another transposed.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from titanlite.shims.patching import patch


@torch.library.custom_op("titanlite::grouped_mm", mutates_args=())
def grouped_mm(rows: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    """Multiply each run of rows by its own matrix of a stack. `ends` has the index after each run.

    For backward, `right` may have rows too. Each run, transposed, is then multiplied by its twin.
    """
    # A GPU takes runs of any length only if each row's values lie together.
    if right.ndim == 2:
        return F.grouped_mm(rows.contiguous().T, right.contiguous(), offs=ends)
    return F.grouped_mm(rows.contiguous(), right, offs=ends)


@grouped_mm.register_fake
def _(rows: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    if right.ndim == 2:
        return rows.new_empty(ends.shape[0], rows.shape[1], right.shape[1])
    return rows.new_empty(rows.shape[0], right.shape[2])


def _remember(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
    rows, stack, ends = ctx.saved_tensors
    of_rows = grouped_mm(upstream, stack.mT, ends) if ctx.needs_input_grad[0] else None
    # The stack is a transposed weight, whose gradient this lays out as the weight is.
    of_stack = grouped_mm(upstream, rows, ends).mT if ctx.needs_input_grad[1] else None
    return of_rows, of_stack, None


grouped_mm.register_autograd(_backward, setup_context=_remember)


def float8_grouped_mm() -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    """Return torchao's prototype of `grouped_mm` in float8. It needs Triton, and gives bfloat16."""
    from torchao.prototype.moe_training import _to_fp8_rowwise_then_scaled_grouped_mm as matmul
    from torchao.prototype.moe_training.kernels import jagged_float8_scales

    # This kernel would be tuned again for each new number of rows. Under expert parallelism that
    # number changes with every batch, and tuning takes seconds.
    tuner = jagged_float8_scales._triton_fp8_per_group_colwise_scales_dual_kernel
    patch(tuner, "keys", ["N_GROUPS"])
    # torchao refuses to pad the runs of rows, so the caller has done that.
    return lambda *operands: matmul(*operands, pad_token_groups_for_grouped_mm=False)


GROUPED_MATMULS = {
    torch.ops.titanlite.grouped_mm.default,
    torch.ops.aten._scaled_grouped_mm.default,
}
