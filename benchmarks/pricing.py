"""This module models the time of an H100's kernels from their bytes and FLOPs.

A kernel takes as long as the slower of its memory traffic and its arithmetic, plus a fixed time for
each launch. The rates are assumptions. benchmarks/profile_check.py compares them with a real GPU.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

BYTES_PER_SECOND = 2.8e12
FLOPS_PER_SECOND = {
    "matmul": 700e12,
    "float8 matmul": 1300e12,
    "float32 matmul": 50e12,  # it does not use the tensor cores
    "attention": 550e12,
}
SECONDS_PER_LAUNCH = 2e-6


@dataclass(frozen=True)
class Kernel:
    """This is one call of an ATen operator or a Triton kernel."""

    kind: str  # a key of FLOPS_PER_SECOND, or "aten" or "triton", whose arithmetic is free
    name: str
    bytes: float
    flops: float = 0
    launches: int = 1
    callers: str = ""  # the trainer's modules on the call stack, outermost first, between spaces

    @property
    def seconds(self) -> float:
        arithmetic = self.flops / FLOPS_PER_SECOND[self.kind] if self.flops else 0
        return max(self.bytes / BYTES_PER_SECOND, arithmetic) + self.launches * SECONDS_PER_LAUNCH


def milliseconds(kernels: Iterable[Kernel]) -> float:
    return 1e3 * sum(each.seconds for each in kernels)


def elementwise_gigabytes(kernels: Iterable[Kernel]) -> float:
    """Return the traffic of everything but matmuls and attention."""
    return sum(each.bytes for each in kernels if each.kind not in FLOPS_PER_SECOND) / 1e9


def grouped(kernels: Iterable[Kernel], key: Callable[[Kernel], str]) -> dict[str, list[Kernel]]:
    """Group the kernels by `key`, with the group that takes longest first."""
    groups: dict[str, list[Kernel]] = {}
    for each in kernels:
        groups.setdefault(key(each), []).append(each)
    return dict(sorted(groups.items(), key=lambda item: -milliseconds(item[1])))
