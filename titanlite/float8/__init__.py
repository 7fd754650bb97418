"""Float8 training through torchao, which is imported only when float8 is on."""

import importlib
from typing import Any

__all__ = ["apply_float8", "cast_weight", "communicates_in_float8", "float8_styles", "refresh_scales"]


def __getattr__(name: str) -> Any:
    """On first use, so that the planner can import selection.py without torch."""
    if name not in __all__:
        raise AttributeError(name)
    return getattr(importlib.import_module("titanlite.float8.convert"), name)
