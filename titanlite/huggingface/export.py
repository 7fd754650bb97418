"""A checkpoint as a Hugging Face model. One process writes it, and holds one shard at a time."""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from titanlite.checkpoint.folder import PARTIAL, publish, sync
from titanlite.checkpoint.store import Saved
from titanlite.config import Shape
from titanlite.config.schema import Model
from titanlite.errors import ConfigError
from titanlite.huggingface import mapping
from titanlite.huggingface.pretrained import from_checkpoint
from titanlite.huggingface.tokenizer_files import write_tokenizer
from titanlite.log import logger
from titanlite.models import create_model
from titanlite.models.fusion import split

SHARD_BYTES = 2 << 30


def check_exportable(model: Model, shape: Shape) -> None:
    """A run with checkpoint.last_save_in_hf asks this before it starts."""
    unknown = [f'model.converters = "{each}"' for each in model.converters]
    if model.block:
        unknown.append(f'model.block = "{model.block}"')
    if shape.qk_norm and shape.qkv_bias:
        unknown.append("both model.qk_norm and model.qkv_bias")
    if mapping.model_type(shape) == "llama" and shape.dim % shape.n_heads:
        unknown.append(
            f"a model.dim = {shape.dim} that model.n_heads = {shape.n_heads} does not divide"
        )
    if unknown:
        raise ConfigError(
            f"A model with {' and '.join(unknown)} cannot be exported, because no class in transformers computes it. "
            "Use its checkpoint with titanlite generate or evaluate, and leave checkpoint.last_save_in_hf off."
        )


def export(saved: Saved, out: Path, dtype: str, tokenizer_path: str | None = None) -> None:
    """`dtype` is a name such as bfloat16. `out` appears whole or not at all."""
    check_exportable(saved.config.model, saved.shape)
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise ConfigError(
            f"{out} exists and is not an empty folder. Remove it, or export to another."
        )
    tokenizer, target = from_checkpoint(saved).tokenizer(tokenizer_path), out.resolve()
    ids = {"bos_token_id": tokenizer.bos_id, "eos_token_id": tokenizer.eos_id}
    settings = (
        mapping.shape_to_json(saved.shape, saved.config.training.seq_len)
        | ids
        | {"torch_dtype": dtype}
    )
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=PARTIAL, dir=target.parent) as scratch:
            folder = Path(
                scratch, "model"
            )  # the scratch folder itself is readable by its owner alone
            folder.mkdir()
            write_tokenizer(tokenizer, folder, mapping.model_type(saved.shape))
            _write_json(folder / "config.json", settings)
            _write_json(folder / "generation_config.json", ids)
            _write_weights(saved, folder, getattr(torch, dtype))
            for each in [*folder.iterdir(), folder]:
                sync(each)
            publish(folder, target)
    except (OSError, SafetensorError) as error:
        raise ConfigError(
            f"{out} cannot be written ({error}). Free some space, or choose another folder."
        ) from None
    logger.info("Exported step %d to %s, in %s.", saved.step, out, dtype)


def _write_weights(saved: Saved, folder: Path, dtype: torch.dtype) -> None:
    shards: list[dict[str, Tensor]] = [{}]
    for name, each in create_model(saved.config.model, saved.shape).to(dtype).named_parameters():
        if (
            shards[-1]
            and sum(other.nbytes for other in shards[-1].values()) + each.nbytes > SHARD_BYTES
        ):
            shards.append({})
        shards[-1][name] = each
    places: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file = (
            f"model-{number:05}-of-{len(shards):05}.safetensors"
            if len(shards) > 1
            else mapping.WEIGHTS
        )
        places |= dict.fromkeys(_write_shard(saved, shard, folder / file), file)
        shutil.copymode(folder / "config.json", folder / file)  # safetensors ignores the umask
    if len(shards) > 1:
        size = saved.shape.parameters * dtype.itemsize
        _write_json(
            folder / mapping.INDEX, {"metadata": {"total_size": size}, "weight_map": places}
        )


def _write_shard(saved: Saved, shard: dict[str, Tensor], file: Path) -> list[str]:
    ours = {name: torch.empty_like(each, device="cpu") for name, each in shard.items()}
    saved.load_weights(ours)
    theirs: dict[str, Tensor] = {}
    for name in shard:
        if not torch.stack(ours[name].aminmax()).isfinite().all():
            raise ConfigError(
                f"{name} has values that {ours[name].dtype} cannot hold. Export in bfloat16 or float32."
            )
        pieces = split(name, ours.pop(name), saved.shape)
        # Pieces may be views of one tensor, which safetensors refuses.
        copies = pieces if len(pieces) == 1 else [each.clone() for each in pieces]
        theirs |= zip(mapping.their_names(name), copies, strict=True)
    save_file(theirs, file, {"format": "pt"})
    return list(theirs)


def _write_json(file: Path, table: dict[str, Any]) -> None:
    file.write_text(json.dumps(table, indent=2) + "\n")
