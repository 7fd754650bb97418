"""Rotary position embedding in Hugging Face's convention: element i pairs with element i + head_dim / 2.

It is real-valued so that the compiler can fuse it, and it has no buffer that could be left uninitialized.
"""

import math

import torch
from torch import Tensor

from titanlite.config import Shape


def rope_angles(shape: Shape, positions: Tensor) -> Tensor:
    """[*positions.shape, head_dim / 2], in float32."""
    exponents = (
        torch.arange(0, shape.head_dim, 2, dtype=torch.float32, device=positions.device)
        / shape.head_dim
    )
    frequencies = 1.0 / shape.rope_theta**exponents
    if shape.rope_scaling_factor != 1:
        # Llama 3 slows the pairs that turn few times within the original context, and blends those in between.
        turns = frequencies * (shape.rope_original_length / (2 * math.pi))
        low, high = shape.rope_low_freq_factor, shape.rope_high_freq_factor
        kept = ((turns - low) / (high - low)).clamp(0, 1)
        frequencies = (1 - kept) * frequencies / shape.rope_scaling_factor + kept * frequencies
    return positions[..., None] * frequencies


def rope_tables(shape: Shape, positions: Tensor) -> tuple[Tensor, Tensor]:
    """Return the cosines and sines for [batch, seq] positions, as `rotate` takes them."""
    angles = rope_angles(shape, positions)[:, :, None]
    return angles.cos(), angles.sin()


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """x is [batch, seq, heads, head_dim]; cos and sin are [batch, seq, 1, head_dim / 2]."""
    first, second = x.chunk(2, dim=-1)
    halves = (first * cos - second * sin, second * cos + first * sin)
    return torch.cat([half.to(x.dtype) for half in halves], dim=-1)
