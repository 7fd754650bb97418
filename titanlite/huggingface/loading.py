"""Builds a trained model as a plain Decoder on one device, for a notebook or for sampling."""

from collections.abc import Sequence
from pathlib import Path

import torch

from titanlite.config import Shape, load_config
from titanlite.config.schema import Model
from titanlite.errors import ConfigError
from titanlite.huggingface.pretrained import Pretrained, open_pretrained
from titanlite.models import Decoder, create_model
from titanlite.models.declarations import declared_roles
from titanlite.parallel.weights import materialize


def load_model(
    path: str | Path,
    *,
    device: str | torch.device = "cpu",
    dtype: torch.dtype = torch.float32,
    block: str | None = None,
    converters: Sequence[str] = (),
) -> Decoder:
    """Return a checkpoint or a Hugging Face model as a plain Decoder, in evaluation mode.

    `path` is a step's folder, a run's folder, a Hugging Face folder, a URL of one, or a Hub id. If
    the run had a model.block or model.converters of your own, name them again here: no code is
    imported on a checkpoint's word. `model(ids, positions)` takes two [batch, seq] tensors, and
    returns the logits as [batch * seq, vocab].
    """
    settings = own_code(block, converters)
    return build_model(open_pretrained(path, fetch=True), settings, torch.device(device), dtype)


def own_code(block: str | None, converters: Sequence[str]) -> Model:
    """Return model settings that name the user's own code, checked as a config's keys are."""
    names = converters if isinstance(converters, str) else ",".join(converters)
    given = {"block": block, "converters": names}
    flags = [f"--model.{key}={value}" for key, value in given.items() if value]
    return load_config(flags, default_file=None).model


def build_model(
    source: Pretrained, settings: Model, device: torch.device, dtype: torch.dtype
) -> Decoder:
    """Return the model that `settings` names, with all of the source's weights."""
    if source.shape.n_experts and dtype not in (torch.float32, torch.bfloat16, torch.float16):
        raise ConfigError(
            f"{source.name} has experts, whose grouped matmul does not take {dtype}. Use float32, "
            "bfloat16 or float16."
        )
    model = matching_model(source, settings, source.shape, dtype).eval()
    declared = declared_roles(model)
    model.to(dtype)
    for name, each in model.named_parameters():
        if name in declared and declared[name].float32:  # a router is not rounded in training
            each.data = each.data.float()
    model.document_masking = bool(source.config and source.config.model.document_masking)
    materialize(model, device)
    source.load_weights(dict(model.named_parameters()))
    return model


def matching_model(
    source: Pretrained, settings: Model, shape: Shape, dtype: torch.dtype = torch.float32
) -> Decoder:
    """Return the model on the meta device, if its parameters are exactly the source's."""
    source.check_code(settings)
    model = create_model(settings, shape, dtype=dtype)
    source.check_parameters(
        dict(model.named_parameters()),
        "the model that it is loaded into",
        "Name the model.block and model.converters that it was trained with.",
    )
    return model
