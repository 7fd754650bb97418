"""Tells attention where each token is, by rotating its query and key (RoPE).

The convention is Hugging Face's: element i pairs with element i + head_dim / 2. The arithmetic is
real-valued so that the compiler can fuse it, and there is no buffer to be left uninitialized.
"""

import math

import torch
from torch import Tensor

from titanlite.config import Shape


def rope_angles(shape: Shape, positions: Tensor) -> Tensor:
    """Return the angle of each pair, as [*positions.shape, head_dim / 2] in float32."""
    pairs = torch.arange(shape.head_dim // 2, dtype=torch.float32, device=positions.device)
    frequencies = 1.0 / shape.rope_theta ** (2 * pairs / shape.head_dim)
    # Dynamic scaling begins only past the model's own length, and longer sequences are refused.
    if shape.rope_scaling_factor != 1 and shape.rope_type != "dynamic":
        kept = _kept_shares(shape, pairs, frequencies)
        frequencies = (1 - kept) * frequencies / shape.rope_scaling_factor + kept * frequencies
    return positions[..., None] * frequencies


def _kept_shares(shape: Shape, pairs: Tensor, frequencies: Tensor) -> Tensor:
    """Return 1 for each pair that keeps its frequency, 0 for one that is slowed, or a blend.

    Linear scaling slows every pair. Llama 3 and YaRN spare those that turn many times within the
    original context. Llama 3 blends by the number of turns, and YaRN by the pair's index.
    """
    if shape.rope_type == "linear":
        return torch.zeros_like(pairs)
    turns_of_first_pair = shape.rope_original_length / (2 * math.pi)
    if shape.rope_type == "llama3":
        low, high = shape.rope_low_freq_factor, shape.rope_high_freq_factor
        return ((frequencies * turns_of_first_pair - low) / (high - low)).clamp(0, 1)
    first, last = (
        shape.head_dim * math.log(turns_of_first_pair / turns) / (2 * math.log(shape.rope_theta))
        for turns in (shape.rope_beta_fast, shape.rope_beta_slow)
    )
    if shape.rope_truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, shape.head_dim - 1)
    return 1 - ((pairs - first) / (last - first or 1e-3)).clamp(0, 1)


def yarn_attention_factor(scaling_factor: float, weight: float = 1.0) -> float:
    """Return the length by which YaRN stretches queries and keys, to keep attention as sharp."""
    return 1 + 0.1 * weight * math.log(scaling_factor)


def rope_tables(shape: Shape, positions: Tensor) -> tuple[Tensor, Tensor]:
    """Return the cosines and sines for [batch, seq] positions, as `rotate` takes them."""
    angles = rope_angles(shape, positions)[:, :, None]
    if (factor := shape.rope_attention_factor) != 1:
        return angles.cos() * factor, angles.sin() * factor
    return angles.cos(), angles.sin()


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate x, [batch, seq, heads, head_dim], by tables of [batch, seq, 1, head_dim / 2]."""
    # With no concatenation here, the compiler can fuse the gradient into whatever follows it.
    halves, signs = x.unflatten(-1, (2, -1)), torch.arange(-1, 2, 2, device=x.device).view(2, 1)
    turned = halves * cos.unsqueeze(-2) + halves.flip(-2) * (sin.unsqueeze(-2) * signs)
    return turned.to(x.dtype).flatten(-2)
