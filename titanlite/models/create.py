"""The model that a config names, with the user's own classes and converters."""

import pkgutil
from typing import Any

import torch

from titanlite.config import Shape
from titanlite.config.schema import Model
from titanlite.errors import ConfigError
from titanlite.models.decoder import Block, Decoder


def create_model(
    settings: Model, shape: Shape, layers: range | None = None, dtype: torch.dtype = torch.float32
) -> Decoder:
    """On the meta device."""
    block = _import("model.block", settings.block) if settings.block else Block
    if not (isinstance(block, type) and issubclass(block, Block)):
        raise ConfigError(
            f'model.block = "{settings.block}" must be a subclass of titanlite.models.Block.'
        )
    with torch.device("meta"):
        model = Decoder(
            shape, layers, dtype=dtype, document_masking=settings.document_masking, block=block
        )
        for name in settings.converters:
            _import("model.converters", name)(model)
    if buffers := [name for name, _ in model.named_buffers()]:
        raise ConfigError(
            f"model.block or model.converters added the buffer {buffers[0]}, which would be neither initialized nor "
            "saved. Compute it in forward."
        )
    return model


def _import(key: str, name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(
            f'{key} has "{name}", which cannot be imported: {error}. Is it on PYTHONPATH?'
        ) from None
