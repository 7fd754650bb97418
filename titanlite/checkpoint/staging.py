"""Holds a copy of this rank's tensors in host memory, for a save in the background to write.

torch rounds each allocation of pinned memory up to a power of two, which would waste up to half of
a buffer per tensor. So the memory is a few blocks whose sizes are powers of two already, and the
tensors' bytes lie end to end across them.
"""

import torch
from torch import Tensor

LARGEST_BLOCK = 1 << 30
SMALLEST_BLOCK = 1 << 12


def block_sizes(total: int) -> list[int]:
    """Return powers of two whose sum exceeds `total` by less than the smallest block."""
    sizes = []
    while total > 0:
        sizes.append(min(max(1 << total.bit_length() - 1, SMALLEST_BLOCK), LARGEST_BLOCK))
        total -= sizes[-1]
    return sizes


class HostCopy:
    """Memory for tensors like the given ones. It is taken at once, so a lack of it shows early."""

    def __init__(self, tensors: dict[str, Tensor], *, pinned: bool) -> None:
        sizes = block_sizes(sum(each.nbytes for each in tensors.values()))
        free = [torch.zeros(size, dtype=torch.uint8, pin_memory=pinned) for size in sizes]
        self._kinds = {name: (each.shape, each.dtype) for name, each in tensors.items()}
        self._segments: dict[str, list[Tensor]] = {name: [] for name in tensors}
        for name, tensor in tensors.items():
            needed = tensor.nbytes
            while needed:
                segment, rest = free[0][:needed], free[0][needed:]
                free[:1] = [rest] if len(rest) else []
                self._segments[name].append(segment)
                needed -= len(segment)

    def fill(self, tensors: dict[str, Tensor]) -> None:
        """Copy the tensors' present values, and wait until they have arrived."""
        for name, tensor in tensors.items():
            for segment, source in self._pairs(name, tensor.contiguous()):
                segment.copy_(source, non_blocking=True)
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()

    def read(self, name: str) -> Tensor:
        """Return one of the copied tensors, in memory of its own."""
        shape, dtype = self._kinds[name]
        tensor = torch.empty(shape, dtype=dtype)
        for segment, target in self._pairs(name, tensor):
            target.copy_(segment)
        return tensor

    def _pairs(self, name: str, tensor: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Pair each segment with the bytes of a contiguous tensor that belong in it."""
        if not (segments := self._segments[name]):
            return []
        flat = tensor.as_strided([tensor.numel()], [1]).view(torch.uint8)
        return list(zip(segments, flat.split([len(each) for each in segments]), strict=True))
