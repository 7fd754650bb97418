"""Describes the GPUs that the planner and the logged MFU know.

Rates are the makers' figures for dense matrices.
"""

import math
from dataclasses import dataclass, fields, replace
from typing import Any

from titanlite.errors import ConfigError, did_you_mean, either


@dataclass(frozen=True)
class Device:
    words: tuple[str, ...]  # all are in the name that the driver reports
    bf16_tflops: float
    float8_tflops: float | None
    memory_gib: float
    memory_gbs: float = 2000  # GB/s
    link_gbs: float = 25  # one way, to the other GPUs of a host; this is PCIe 4
    # The next two are assumptions.
    network_gbs: float = 12.5  # one way and for each GPU, to other hosts
    sustained: float = 0.7  # the share of the peak that large matmuls keep up
    per_host: int = 8


# The first match wins, so variants come before the plain name.
DEVICES = {
    "a100-40gb": Device(("a100", "40gb"), 312, None, 39.4, 1555, 300, 25, 0.8),
    "a100-80gb": Device(("a100",), 312, None, 79.2, 2039, 300, 25, 0.8),
    "h100-nvl": Device(("h100", "nvl"), 835, 1671, 93.0, 3900, 50, 25, 0.6),
    "h100-pcie": Device(("h100", "pcie"), 756, 1513, 79.1, 2000, 50, 25, 0.6),
    "h100-80gb": Device(("h100",), 989, 1979, 79.1, 3350, 450, 50),
    "h200": Device(("h200",), 989, 1979, 139.8, 4800, 450, 50),
    "b200": Device(("b200",), 2250, 4500, 178.3, 8000, 900, 50, 0.6),
    "l40s": Device(("l40s",), 362, 733, 44.4, 864, sustained=0.6),
    "rtx-4090": Device(("4090",), 165.2, 330.3, 23.5, 1008, sustained=0.9),
    "mi300x": Device(("mi300x",), 1300, 2610, 192.0, 5300, 448, 50, 0.5),
}
FIGURES = [each.name for each in fields(Device) if each.name != "words"]


def find_device(reported_name: str) -> Device | None:
    """Return the device that the driver calls by this name, if it is known."""
    words = reported_name.lower().replace("-", " ").split()
    return next((each for each in DEVICES.values() if set(each.words) <= set(words)), None)


def parse_device(text: str) -> Device:
    """Read a device's name, its figures, or both, as in `h100-80gb,network_gbs=25`."""
    items = [each.strip().lower() for each in text.split(",") if each.strip()]
    name = items.pop(0) if items and "=" not in items[0] else None
    figures: dict[str, Any] = {}
    for item in items:
        key, _, value = (each.strip() for each in item.partition("="))
        if key not in FIGURES:
            raise ConfigError(
                f'--device has "{item}".{did_you_mean(key, FIGURES)} The figures are '
                f"{either(FIGURES)}."
            )
        try:
            figures[key] = (int if key == "per_host" else float)(value)
        except ValueError:
            figures[key] = math.nan
        if not 0 < figures[key] <= (1 if key == "sustained" else 1e6):
            special = {"sustained": "share, up to 1", "per_host": "whole number"}
            wanted = special.get(key, "number, up to a million")
            raise ConfigError(f'--device has "{item}". Give {key} a positive {wanted}.')
    for key, known in DEVICES.items():
        if name == key or (name,) == known.words:
            return replace(known, **figures)
    if name or not {"memory_gib", "bf16_tflops"} <= set(figures):
        raise ConfigError(
            f'--device "{text}" is not a known device.{did_you_mean(name or "", DEVICES)} Use '
            f"{either(DEVICES)}, or describe yours, as in memory_gib=48,bf16_tflops=300."
        )
    figures.setdefault("float8_tflops", None)
    return Device((), **figures)
