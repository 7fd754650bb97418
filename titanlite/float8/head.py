"""The head's three matmuls in float8. The weight is cast once for all chunks; the softmax stays in float32."""

from typing import Any

import torch
from torch import Tensor

from titanlite.models.head import Kernels
from titanlite.shims.float8 import matmul_config, to_float8


class Float8Kernels(Kernels):
    fusable = (*Kernels.fusable, "prepare", "project", "backproject")

    def __init__(self, emulate: bool) -> None:
        self.config = matmul_config(emulate)

    def prepare(self, weight: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """A float8 matmul wants its right operand column-major, so each direction gets its own copy."""
        cast = to_float8(weight, "weight", self.config)
        return cast.t(), cast.t().contiguous().t()

    def project(self, hidden: Tensor, weight: Any, out: Tensor) -> Tensor:
        return torch.mm(to_float8(hidden, "input", self.config), weight[0])

    def backproject(self, gradient: Tensor, hidden: Tensor, weight: Any, total: Tensor) -> Tensor:
        cast = to_float8(gradient, "grad_output", self.config)
        total += torch.mm(cast.t(), to_float8(hidden, "input", self.config))
        return torch.mm(cast, weight[1])
