"""Keeps the gradients of our autograd Functions when an older torch compiles them.

torch 2.11's compiler silently gives a Function a gradient of zero if its forward returns a tensor
that two of its operations have returned. An in-place operation does that, and so does a cast to the
type that the tensor already has. torch 2.13 has no such fault.
"""

import torch
from torch import Tensor

_AFFECTED = torch.__version__ < "2.13"  # torch compares this as a version, not as text


def as_output(result: Tensor) -> Tensor:
    """Return a forward's result in a form whose gradient the compiler keeps. Nothing is copied."""
    return result.view_as(result) if _AFFECTED and torch.compiler.is_compiling() else result
