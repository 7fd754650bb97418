"""titanlite pretrains Llama and Qwen models on PyTorch.

Most runs start from the `titanlite` command and a TOML file. A program or a notebook uses the names
below. They are imported on first use, so that `import titanlite` does not load torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from titanlite.api import train as train
    from titanlite.huggingface.loading import load_model as load_model
    from titanlite.run.callbacks import Callback as Callback
    from titanlite.run.callbacks import Run as Run

_MODULES = {
    "train": "api",
    "load_model": "huggingface.loading",
    "Callback": "run.callbacks",
    "Run": "run.callbacks",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'titanlite' has no attribute {name!r}")
    return getattr(importlib.import_module(f"titanlite.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_MODULES})
