"""Casts to float8 with one scale for the whole tensor, on plain tensors.

The arithmetic is that of torchao's tensorwise recipe. It is for the casts that titanlite makes
outside torchao's layers: in the head, and of weights before a step.
"""

import torch
from torch import Tensor

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def scale_for(amax: Tensor, dtype: torch.dtype = E4M3) -> Tensor:
    """Return the factor that brings the largest magnitude to the top of the type's range."""
    return (torch.finfo(dtype).max / amax.double().clamp(min=1e-12)).float()


def cast(x: Tensor, scale: Tensor | float, dtype: torch.dtype = E4M3) -> Tensor:
    limit = torch.finfo(dtype).max
    return (x.float() * scale).clamp(-limit, limit).to(dtype)


def cast_whole(x: Tensor, maxima: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Return the e4m3 values and their scale. Known `maxima` of its parts spare a pass over `x`."""
    scale = scale_for(x.abs().max() if maxima is None else maxima.max())
    return cast(x, scale), scale
