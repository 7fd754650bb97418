"""The one table of devices, for MFU and for planning. Rates are the makers' dense figures."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Device:
    words: tuple[str, ...]  # all are in the name that the driver reports
    bf16_tflops: float
    float8_tflops: float | None
    memory_gib: float


# The first match wins, so variants come before the plain name.
DEVICES = {
    "a100-40gb": Device(("a100", "40gb"), 312, None, 39.4),
    "a100-80gb": Device(("a100",), 312, None, 79.2),
    "h100-nvl": Device(("h100", "nvl"), 835, 1671, 93.0),
    "h100-pcie": Device(("h100", "pcie"), 756, 1513, 79.1),
    "h100-80gb": Device(("h100",), 989, 1979, 79.1),
    "h200": Device(("h200",), 989, 1979, 139.8),
    "b200": Device(("b200",), 2250, 4500, 178.3),
    "l40s": Device(("l40s",), 362, 733, 44.4),
    "rtx-4090": Device(("4090",), 165.2, 330.3, 23.5),
    "mi300x": Device(("mi300x",), 1300, 2610, 192.0),
}


def find_device(reported_name: str) -> Device | None:
    words = reported_name.lower().replace("-", " ").split()
    return next((each for each in DEVICES.values() if set(each.words) <= set(words)), None)
