"""Initial weights. Each parameter has its own seed, so its value does not depend on the layout."""

import hashlib
import math

import torch
from torch import Tensor

from titanlite.config import Shape

STD = 0.02
CUTOFF = 3  # in standard deviations


def initial_value(
    name: str, size: torch.Size, shape: Shape, seed: int, device: torch.device
) -> Tensor:
    if name.endswith(".bias"):
        return torch.zeros(size, device=device)
    if len(size) == 1:
        return torch.ones(size, device=device)
    # Every block adds to the residual stream twice; this keeps the sum's variance independent of depth.
    std = (
        STD / math.sqrt(2 * shape.n_layers)
        if name.endswith((".out.weight", ".down.weight"))
        else STD
    )
    if name == "head.weight" or (name == "embedding.weight" and shape.tie_embeddings):
        std = min(std, shape.dim**-0.5)  # logits start with a variance of at most 1
    digest = hashlib.sha256(f"{seed}/{name}".encode()).digest()
    generator = torch.Generator(device).manual_seed(int.from_bytes(digest[:7]))
    # The inverse CDF gives a truncated normal in place, with no second tensor of this size.
    mass = math.erf(CUTOFF / math.sqrt(2))
    return (
        torch.empty(size, device=device)
        .uniform_(-mass, mass, generator=generator)
        .erfinv_()
        .mul_(std * math.sqrt(2))
    )
