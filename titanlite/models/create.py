"""Builds the model that a config names, with the user's own block and converters."""

import pkgutil
from typing import Any

import torch
from torch import nn

from titanlite.config import Shape
from titanlite.config.model import Model
from titanlite.errors import ConfigError
from titanlite.models.decoder import Block, Decoder
from titanlite.models.layers import Linear


def create_model(
    settings: Model, shape: Shape, layers: range | None = None, dtype: torch.dtype = torch.float32
) -> Decoder:
    """Build the model on the meta device, where its parameters have sizes but no memory."""
    with torch.device("meta"):
        model = construct(settings, shape, layers, dtype)
    _widen_scalars(model)
    _regularize(model)
    return model.to("meta")  # a constructor may have named a device


def construct(
    settings: Model, shape: Shape, layers: range | None = None, dtype: torch.dtype = torch.float32
) -> Decoder:
    """Run the constructors and the converters, on torch's default device."""
    block = import_named("model.block", settings.block) if settings.block else Block
    if not (isinstance(block, type) and issubclass(block, Block)):
        raise ConfigError(
            f'model.block = "{settings.block}" must be a subclass of titanlite.models.Block.'
        )
    masking = settings.document_masking
    model = Decoder(shape, layers, dtype=dtype, document_masking=masking, block=block)
    model.balance_weight = settings.balance_weight
    for name in settings.converters:
        if not callable(converter := import_named("model.converters", name)):
            raise ConfigError(f'model.converters has "{name}", which is not a function.')
        converter(model)
    if buffers := [name for name, _ in model.named_buffers()]:
        raise ConfigError(
            f"model.block or model.converters added the buffer {buffers[0]}, which would be "
            "neither initialized nor saved. Compute it in forward."
        )
    model.windows = model.find_windows()
    return model


def import_named(key: str, name: str) -> Any:
    """Import what a config key names as module:attribute."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(
            f'{key} has "{name}", which cannot be imported: {error}. Is it on PYTHONPATH?'
        ) from None


def _regularize(model: nn.Module) -> None:
    """Bring a user's layers into the form that sharding and mixed precision need."""
    for parameter in model.parameters():
        parameter.data = parameter.data.contiguous()
    for module in model.modules():
        if type(module) is nn.Linear:  # ours is the same, but computes in its input's precision
            module.__class__ = Linear


def _widen_scalars(model: nn.Module) -> None:
    """Give each scalar parameter the size [1], since FSDP cannot shard one with no dimension."""
    for parameter in model.parameters():
        if parameter.ndim == 0:
            parameter.data = parameter.data.view(1)
