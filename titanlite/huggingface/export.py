"""Writes a checkpoint as a Hugging Face model, in one process that holds one shard at a time."""

import shutil
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from titanlite.checkpoint.store import Saved
from titanlite.config import Shape
from titanlite.config.schema import Model
from titanlite.data.auto_tokenizer import write_files
from titanlite.data.model_files import dump_json
from titanlite.errors import ConfigError, show
from titanlite.huggingface.chat import TAUGHT, write_chat
from titanlite.huggingface.config_json import CLASSES, model_type, unsupported_fields
from titanlite.huggingface.names import their_names, their_pieces
from titanlite.huggingface.output_folder import output_folder
from titanlite.huggingface.pretrained import CONFIG, from_checkpoint
from titanlite.huggingface.source import exported_files, source_files
from titanlite.huggingface.tokenizer_files import write_tokenizer
from titanlite.huggingface.weights import INDEX, WEIGHTS, plain_parameters
from titanlite.log import logger

SHARD_BYTES = 2 << 30


def check_exportable(model: Model, shape: Shape) -> None:
    """Refuse a model that no class in transformers computes. A run asks before it starts."""
    own_code = [f"model.converters = {show(each)}" for each in model.converters]
    if model.block:
        own_code.append(f"model.block = {show(model.block)}")
    kind, unknown = model_type(shape), []
    if lost := unsupported_fields(shape):
        chose_class = ["n_experts"] if shape.n_experts else ["qk_norm"] * shape.qk_norm
        keys = " and ".join(f"model.{key}" for key in chose_class + lost)
        unknown.append(f"these values of {keys}, which a {CLASSES[kind]} cannot have,")
    if kind == "llama" and shape.dim % shape.n_heads:
        unknown.append(
            f"a model.dim = {shape.dim} that model.n_heads = {shape.n_heads} does not divide"
        )
    if own_code or unknown:
        as_plain = (
            " If that code changes no weight's meaning, titanlite export --as-plain writes the "
            "weights as a stock model."
        )
        raise ConfigError(
            f"A model with {' and '.join(own_code + unknown)} cannot be exported, because no class "
            "in transformers computes it. Use its checkpoint with titanlite generate or evaluate, "
            f"and leave checkpoint.last_save_in_hf off.{'' if unknown else as_plain}"
        )


def export(
    saved: Saved, out: Path, dtype: str, tokenizer_path: str | None = None, as_plain: bool = False
) -> None:
    """Write the model to `out`, whole or not at all, in a dtype such as "bfloat16".

    With `as_plain`, the user vouches that their block or converters compute the stock model.
    """
    shape = saved.shape
    check_exportable(Model() if as_plain else saved.config.model, shape)
    parameters = {n: p.to(getattr(torch, dtype)) for n, p in plain_parameters(shape).items()}
    model = from_checkpoint(saved)
    model.check_parameters(
        parameters, "a stock model", "It cannot be exported. Use titanlite generate or evaluate."
    )
    tokenizer = model.tokenizer(tokenizer_path)
    kept, seq_len = source_files(model, tokenizer), saved.config.training.seq_len
    try:
        with output_folder(out, last=CONFIG) as folder:
            write_files(exported_files(kept, shape, tokenizer, seq_len, dtype), folder)
            write_tokenizer(tokenizer, folder, model_type(shape))
            if TAUGHT in kept:
                write_chat(tokenizer, folder)
            _write_weights(saved, parameters, folder)
    except (OSError, SafetensorError) as error:
        raise ConfigError(
            f"{out} cannot be written ({error}). Free some space, or choose another folder."
        ) from None
    logger.info("Exported step %d to %s, in %s.", saved.step, out, dtype)


def _write_weights(saved: Saved, parameters: dict[str, Tensor], folder: Path) -> None:
    shards: list[dict[str, Tensor]] = []
    room = 0
    for name, each in parameters.items():
        if each.nbytes > room:
            shards.append({})
            room = SHARD_BYTES
        shards[-1][name] = each
        room -= each.nbytes
    places: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors" if shards[1:] else WEIGHTS
        places |= dict.fromkeys(_write_shard(saved, shard, folder / file), file)
        shutil.copymode(folder / CONFIG, folder / file)  # safetensors ignores the umask
    if shards[1:]:
        size = sum(each.nbytes for each in parameters.values())
        index = {"metadata": {"total_size": size}, "weight_map": places}
        (folder / INDEX).write_bytes(dump_json(index))


def _write_shard(saved: Saved, shard: dict[str, Tensor], file: Path) -> list[str]:
    ours = {name: torch.empty_like(each, device="cpu") for name, each in shard.items()}
    saved.load_weights(ours)
    theirs: dict[str, Tensor] = {}
    for name in shard:
        if not torch.stack(ours[name].aminmax()).isfinite().all():
            raise ConfigError(
                f"{name} has values that {ours[name].dtype} cannot hold. Export in bfloat16 or "
                "float32."
            )
        pieces = their_pieces(name, ours.pop(name), saved.shape)
        # Pieces may be views of one tensor, which safetensors refuses.
        copies = pieces if len(pieces) == 1 else [each.clone() for each in pieces]
        theirs |= zip(their_names(name, saved.shape), copies, strict=True)
    save_file(theirs, file, {"format": "pt"})
    return list(theirs)
