"""Builds a trained model as a plain Decoder on one device, for a notebook or for sampling."""

from collections.abc import Sequence
from pathlib import Path

import torch

from titanlite.config import Config
from titanlite.config.schema import Model
from titanlite.errors import ConfigError
from titanlite.huggingface.pretrained import Pretrained, open_pretrained
from titanlite.models import Decoder, create_model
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
    names = converters if isinstance(converters, str) else list(converters)
    settings = Config().replace({"model.block": block, "model.converters": names}).model
    return build_model(open_pretrained(path, fetch=True), settings, torch.device(device), dtype)


def build_model(
    source: Pretrained, settings: Model, device: torch.device, dtype: torch.dtype
) -> Decoder:
    """Return the model that `settings` names, with all of the source's weights."""
    source.check_code(settings)
    masking = bool(source.config and source.config.model.document_masking)
    settings = settings.model_copy(update={"document_masking": masking})
    model = create_model(settings, source.shape, dtype=dtype).to(dtype).eval()
    materialize(model, device)
    load_whole(source, dict(model.named_parameters()))
    return model


def load_whole(source: Pretrained, weights: dict[str, torch.Tensor]) -> None:
    """Fill the parameters, which must be exactly those that the source holds."""
    if different := sorted(source.weight_names() ^ weights.keys()):
        side = "lacks" if different[0] in weights else "has"
        raise ConfigError(
            f"{source.name} {side} {different[0]}, unlike the model that it is loaded into. Name "
            "the model.block and model.converters that it was trained with."
        )
    source.load_weights(weights)
