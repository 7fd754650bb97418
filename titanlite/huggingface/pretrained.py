"""A trained model from a checkpoint, a Hugging Face folder or the Hub, and the config that continues it."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from titanlite.checkpoint.store import Saved, find_checkpoint
from titanlite.config import Config, Shape, model_shape
from titanlite.config.schema import Model
from titanlite.config.shapes import PRESETS, shape_overrides
from titanlite.data import Tokenizer, hub, load_tokenizer, sources
from titanlite.data.tokenizer import MODEL_FILES
from titanlite.errors import ConfigError, show
from titanlite.huggingface import mapping
from titanlite.huggingface.mapping import INDEX, WEIGHTS, read_json, their_names
from titanlite.huggingface.tokenizer_files import PROBE
from titanlite.log import logger
from titanlite.models import Decoder
from titanlite.models.fusion import fuse, split
from titanlite.shims.tensors import local, shard_like

# What decides which weights exist, and their sizes.
_STRUCTURE = (
    "dim",
    "n_layers",
    "n_heads",
    "n_kv_heads",
    "head_dim",
    "ffn_dim",
    "vocab_size",
    "qk_norm",
    "qkv_bias",
)


@dataclasses.dataclass(frozen=True)
class Pretrained:
    name: str
    shape: Shape
    tokenizer_path: str | None  # None if it does not say which tokenizer it learnt
    read: Callable[[dict[str, Tensor]], None]
    config: Config | None = None  # of the run, for a checkpoint
    global_batch: int = 0  # of that run
    generation: dict[str, Any] = dataclasses.field(default_factory=dict)  # generation_config.json

    def load_weights(self, weights: dict[str, Tensor]) -> None:
        """Into plain tensors or DTensors. A head that is untied here starts as a copy of the tied embedding."""
        weights = dict(weights)
        head = weights.pop("head.weight", None) if self.shape.tie_embeddings else None
        self.read(weights)
        if head is not None:
            self.read({"embedding.weight": head})

    def check_code(self, named: Model) -> None:
        """These keys name code to run, and only the user may do that: a checkpoint's values are never imported."""
        own = self.config.model if self.config else Model()
        keys = [
            key for key in ("block", "converters") if getattr(own, key) and not getattr(named, key)
        ]
        if keys:
            needed = " and ".join(f"model.{key} = {show(getattr(own, key))}" for key in keys)
            raise ConfigError(
                f"{self.name} was trained with {needed}. If you trust that code, name it again here."
            )

    def tokenizer(self, instead: str | None = None) -> Tokenizer:
        if not (path := instead or self.tokenizer_path):
            logger.warning(
                "%s names no tokenizer, so its ids are taken for bytes. --tokenizer names one.",
                self.name,
            )
        tokenizer = load_tokenizer(path or "bytes")
        if tokenizer.vocab_size > self.shape.vocab_size:
            raise ConfigError(
                f'The tokenizer "{path or "bytes"}" has {tokenizer.vocab_size:,} ids, and {self.name} only '
                f"{self.shape.vocab_size:,}. Name the one that it learnt with --tokenizer."
            )
        return tokenizer


def open_pretrained(name: str | Path) -> Pretrained:
    """It reads and downloads no weights yet."""
    name, folder, repo = str(name), Path(name).expanduser(), None
    if not (folder / "config.json").is_file() or not any(folder.glob("*.safetensors")):
        if saved := find_checkpoint(folder):
            return from_checkpoint(saved)
        if not folder.exists() and "/" in name and hub.could_be_id(name):
            small = ["config.json", "generation_config.json", INDEX, *MODEL_FILES]
            folder, repo = hub.model_files(name, small, f'The model "{name}"'), name
    if not (folder / "config.json").is_file():
        raise ConfigError(
            f'The model "{name}" {"has no config.json and no checkpoint" if folder.exists() else "does not exist"}. '
            "Give a run's folder, a step's folder, a Hugging Face folder, or a Hub id such as Qwen/Qwen3-0.6B."
        )
    table = read_json(folder / "config.json")
    shape = mapping.shape_from_json(table, f"{name}/config.json")
    tokenizer = name if any((folder / each).is_file() for each in MODEL_FILES) else None
    generation = read_json(file) if (file := folder / "generation_config.json").is_file() else table
    return Pretrained(
        name, shape, tokenizer, functools.partial(_read, folder, repo, shape), generation=generation
    )


def from_checkpoint(saved: Saved) -> Pretrained:
    # A run on .npy files that named no tokenizer used none, so its ids are not those of the default.
    unknown = saved.config.model.tokenizer_path is None and saved.state["data"]["tokenizer"] is None
    tokenizer = None if unknown else saved.tokenizer_path
    return Pretrained(
        str(saved.path),
        saved.shape,
        tokenizer,
        saved.load_weights,
        saved.config,
        saved.state["global_batch"],
    )


def _read(folder: Path, repo: str | None, shape: Shape, weights: dict[str, Tensor]) -> None:
    """One whole tensor at a time, of which this rank keeps its slice."""
    files = _locate(folder, repo, shape)
    for name, target in weights.items():
        theirs, sizes = (
            their_names(name),
            split(name, torch.empty(target.shape, device="meta"), shape),
        )
        if not theirs or not files.keys() >= set(theirs):
            raise ConfigError(
                f"{repo or folder} has no {' or '.join(each for each in theirs if each not in files) or name}. Check "
                "that its files are complete, and that model.block and model.converters add no parameter."
            )
        pieces = [_tensor(files[each], each) for each in theirs]
        for each, piece, wanted in zip(theirs, pieces, sizes, strict=True):
            if piece.shape != wanted.shape or not piece.is_floating_point():
                raise ConfigError(
                    f"{files[each]} has {each} as {piece.dtype} {list(piece.shape)}, and config.json calls for "
                    f"floating point {list(wanted.shape)}. Use the config.json of these weights."
                )
        local(target).copy_(shard_like(fuse(name, pieces, shape), target))


def _locate(folder: Path, repo: str | None, shape: Shape) -> dict[str, Path]:
    """Each tensor's file. A tensor that the decoder would leave unused means that this is some other model."""
    sharded = (folder / INDEX).is_file() and not (folder / WEIGHTS).is_file()
    names = (
        sorted(set(read_json(folder / INDEX).get("weight_map", {}).values()))
        if sharded
        else [WEIGHTS]
    )
    if repo and not all((folder / each).is_file() for each in names):
        logger.info("Downloading the weights of %s.", repo)
        folder = hub.model_files(repo, names, f'The model "{repo}"')
    files = {key: folder / each for each in names for key in _open(folder / each).keys()}  # noqa: SIM118
    with torch.device("meta"):
        used = {each for name, _ in Decoder(shape).named_parameters() for each in their_names(name)}
    unused = {key for key in files.keys() - used if not key.endswith("rotary_emb.inv_freq")}
    if (head := "lm_head.weight") in unused:  # tied weights may be stored twice
        embedding = "model.embed_tokens.weight"
        if embedding in files and torch.equal(
            _tensor(files[head], head), _tensor(files[embedding], embedding)
        ):
            unused.remove(head)
    if unused:
        raise ConfigError(
            f"{repo or folder} has {min(unused)}, which the model in its config.json would not use. Use the "
            "config.json of these weights."
        )
    return files


def _open(file: Path) -> Any:
    try:
        return safe_open(file, "pt")
    except (OSError, SafetensorError) as error:
        raise ConfigError(
            f"{file} cannot be read ({error}). Copy or download it again. Weights in .bin files must first be saved "
            "as safetensors, with transformers' save_pretrained."
        ) from None


def _tensor(file: Path, key: str) -> Tensor:
    return _open(file).get_tensor(key)  # a file that stayed open would keep all its pages mapped


def adopt(
    config: Config, pretrained: Pretrained, reading: list[str] | None = None
) -> tuple[Config, Shape]:
    """The config with the model's family, shape and tokenizer. RoPE may be changed, and tied weights untied.

    `reading` names the data that the model will be given, if that is not the training data.
    """
    model, training, name = config.model, config.training, pretrained.name
    pretrained.check_code(model)
    overrides = shape_overrides(model)
    changes = {key: value for key, value in overrides.items() if key.startswith("rope_")}
    if model.tie_embeddings is False:
        changes["tie_embeddings"] = False
    shape = dataclasses.replace(pretrained.shape, **changes)
    problems = [
        f"model.{key} = {show(value)}, but {name} has {show(getattr(shape, key))}. Remove the key."
        for key, value in overrides.items()
        if value != getattr(shape, key)
    ]
    keys = {
        each.name: getattr(shape, each.name)
        for each in dataclasses.fields(Shape)
        if each.name in Model.model_fields
    }
    if pretrained.config:
        keys |= {"name": pretrained.config.model.name, "flavor": pretrained.config.model.flavor}
    else:
        keys |= _nearest_preset(shape)
    if model.flavor != Model().flavor:
        if not problems and _structure(model_shape(model)) != _structure(shape):
            problems.append(
                f'model.name = "{model.name}" and model.flavor = "{model.flavor}" do not have the shape of {name}. '
                "Remove the two keys."
            )
    elif not model.name.startswith("llama") and model.name != keys["name"]:
        problems.append(
            f'model.name = "{model.name}", but {name} is a {keys["name"]} model. Remove the key.'
        )
    reading = (
        reading
        or [each.path for each in config.data.sources]
        or [training.dataset_path or training.dataset]
    )
    problems += _tokenizer_problems(model.tokenizer_path, pretrained, reading)
    if problems:
        raise ConfigError(*problems)
    for key, value in changes.items():
        if value != (before := getattr(pretrained.shape, key)):
            logger.info(
                "model.%s = %s replaces the %s of %s.", key, show(value), show(before), name
            )
    keys["tokenizer_path"] = model.tokenizer_path or pretrained.tokenizer_path
    return config.replace({f"model.{key}": value for key, value in keys.items()}), shape


def _structure(shape: Shape) -> list[Any]:
    return [getattr(shape, key) for key in _STRUCTURE]


def _nearest_preset(shape: Shape) -> dict[str, str]:
    """Only a label: every shape key is set beside it."""
    for family, flavors in reversed(PRESETS.items()):
        for flavor in flavors:
            if _structure(
                model_shape(Model.model_validate({"name": family, "flavor": flavor}))
            ) == _structure(shape):
                return {"name": family, "flavor": flavor}
    return {"name": mapping.model_type(shape).replace("llama", "llama3"), "flavor": Model().flavor}


def _tokenizer_problems(named: str | None, pretrained: Pretrained, data: list[str]) -> list[str]:
    own = pretrained.tokenizer_path
    if not named and not own and not _are_token_ids(data):
        return [
            f"{pretrained.name} has no tokenizer. Name the one that it learnt in model.tokenizer_path."
        ]
    if (
        named
        and own
        and named != own
        and load_tokenizer(named).encode(PROBE) != load_tokenizer(own).encode(PROBE)
    ):
        return [
            f'model.tokenizer_path = "{named}" gives other ids than that of {pretrained.name}. Remove the key.'
        ]
    return []


def _are_token_ids(paths: list[str]) -> bool:
    return all(
        any(name.lower().endswith(".npy") for name in (path, *sources.matching(path)))
        for path in paths
    )
