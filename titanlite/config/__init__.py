"""The typed config: TOML, then flags. Nothing here imports torch."""

from titanlite.config.loading import load_config, to_toml
from titanlite.config.schema import Config
from titanlite.config.shapes import Shape, model_shape

__all__ = ["Config", "Shape", "load_config", "model_shape", "to_toml"]
