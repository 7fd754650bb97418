"""Mixed precision on one device: the layers compute with low-precision copies of the weights.

FSDP does the same when it gathers. The float32 weights are what the optimizer updates and what a
checkpoint holds. A copy is made once a step, where a layer would cast its weight in every forward
and every backward. A compiled update writes the next bfloat16 copy in the same pass.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from titanlite.float8.casts import cast_whole
from titanlite.float8.convert import is_float8
from titanlite.models import Decoder
from titanlite.models.layers import is_plain_embedding
from titanlite.models.projection import Fuse
from titanlite.parallel.policy import Policy
from titanlite.shims.functions import as_output
from titanlite.shims.tensors import write_count


class Copy:
    """The copy of one weight, which is made again whenever the weight has been written to."""

    def __init__(self, master: nn.Parameter, policy: Policy, fuse: Fuse, float8_layer: Any) -> None:
        self.master, self.dtype, self._fuse = master, getattr(torch, policy.dtype), fuse
        self._narrow_gradient, self._layer = policy.narrow_gradients, float8_layer
        self._parameter: nn.Parameter | None = None
        self._made_at: int | None = None
        # A float8 copy has no buffer to write to: its scale needs the whole new weight first.
        self.buffer = None if float8_layer else torch.empty_like(master, dtype=self.dtype)
        if self._narrow_gradient:
            master.grad_dtype = None  # any

    def current(self) -> nn.Parameter:
        if self._made_at != write_count(self.master):
            if self.buffer is not None:
                self.buffer.copy_(self.master.detach())
            self.updated(None)
        assert self._parameter is not None
        return self._parameter

    def updated(self, maxima: Tensor | None) -> None:
        """Note that `buffer` matches the weight, or cast to float8, with its parts' `maxima`."""
        self._made_at = write_count(self.master)
        if self.buffer is None:
            from titanlite.shims.float8 import as_weight

            self._parameter = None  # its memory serves the next one
            values, scale = self._fuse(cast_whole)(self.master.detach(), maxima)
            self._adopt(as_weight(values, scale, self.dtype, self._layer.linear_mm_config))
        elif self._parameter is None:
            self._adopt(self.buffer)

    def outdate(self) -> None:
        self._made_at = None

    def _adopt(self, values: Tensor) -> None:
        self._parameter = nn.Parameter(values, self.master.requires_grad)
        if self.master.requires_grad:
            self._parameter.register_post_accumulate_grad_hook(self._hand_over)

    def _hand_over(self, copy: Tensor) -> None:
        """Move a gradient to the weight. Those of several microbatches add up in float32."""
        gradient, copy.grad, master = copy.grad, None, self.master
        assert gradient is not None
        if master.grad is None:
            master.grad = gradient if self._narrow_gradient else gradient.float()
        else:
            master.grad.add_(gradient)


class WorkingCopies:
    """All of a model's copies. Under FSDP, and in plain float32, there are none."""

    def __init__(self, model: Decoder, policy: Policy, fuse: Fuse) -> None:
        self.by_weight: dict[Tensor, Copy] = {}
        self._places: list[tuple[nn.Module, str, Copy]] = []  # a tied weight has two
        declared = policy.inventory.weights
        kept = {each for name, each in model.named_parameters() if declared[name].role.float32}
        for module in model.modules() if policy.sharding is None else ():
            untied = module is model.embedding and not policy.shape.tie_embeddings
            if untied and is_plain_embedding(module):
                _cast_rows_only(module, policy)
                continue
            for key, master in module.named_parameters(recurse=False, remove_duplicate=False):
                if master in kept:
                    continue
                early = policy.early_float8_casts and is_float8(module) and key == "weight"
                if master not in self.by_weight and (early or policy.dtype != "float32"):
                    self.by_weight[master] = Copy(master, policy, fuse, module if early else None)
                if master in self.by_weight:
                    self._places.append((module, key, self.by_weight[master]))

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        """Put the copies into the layers. Outside this, the layers hold the float32 weights."""
        try:
            for module, key, copy in self._places:
                setattr(module, key, copy.current())
            yield
        finally:
            for module, key, copy in self._places:
                setattr(module, key, copy.master)

    def outdate(self) -> None:
        for copy in self.by_weight.values():
            copy.outdate()


def _cast_rows_only(embedding: Any, policy: Policy) -> None:
    """An untied embedding needs no copy: a step reads few of its rows, and can cast those."""
    if policy.narrow_gradients:
        embedding.weight.grad_dtype = None
        dtype = getattr(torch, policy.dtype)
        embedding.forward = lambda ids: _NarrowLookup.apply(embedding.weight, ids, dtype)


class _NarrowLookup(torch.autograd.Function):
    """Looks up rows of a float32 table. They and the table's gradient have the given precision."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, ids: Tensor, dtype: torch.dtype) -> Tensor:
        ctx.ids, ctx.rows = ids, len(table)
        return as_output(nn.functional.embedding(ids, table).to(dtype))

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        dense = torch.ops.aten.embedding_dense_backward(upstream, ctx.ids, ctx.rows, -1, False)
        return dense, None, None
