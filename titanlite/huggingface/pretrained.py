"""Opens a trained model, whether it is a checkpoint, a Hugging Face folder or a Hub id."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterable
from pathlib import Path

import torch
from torch import Tensor

from titanlite import storage
from titanlite.checkpoint.store import Saved, find_checkpoint
from titanlite.config import Config, Shape
from titanlite.config.schema import Model
from titanlite.config.shapes import width_problems
from titanlite.data import Tokenizer, load_tokenizer
from titanlite.data.chat_template import Templates, templates_in
from titanlite.data.model_files import Folder, open_folder, parse_json
from titanlite.data.tokenizer import Files
from titanlite.data.tokenizer_loading import find_vocabulary
from titanlite.errors import ConfigError, show
from titanlite.huggingface.chat import taught_templates
from titanlite.huggingface.config_json import Generation, generation_from_json, shape_from_json
from titanlite.huggingface.weights import FILES, WeightFiles, plain_parameters
from titanlite.log import logger
from titanlite.shims.tensors import local, shard_like

CONFIG, GENERATION = "config.json", "generation_config.json"


@dataclasses.dataclass(frozen=True)
class Pretrained:
    name: str
    shape: Shape
    tokenizer_path: str | None  # None if it does not say which tokenizer it learnt
    read: Callable[[dict[str, Tensor]], None]
    weight_names: Callable[[], set[str]]  # our names for the parameters that it holds
    source_files: Files  # config.json and its like, of the Hugging Face model that it is or was
    # The rest is for a checkpoint alone.
    config: Config | None = None
    global_batch: int = 0
    tokenizer_fingerprint: str | None = None
    resumed: bool = False  # whether its own run is going on from it
    saved: Saved | None = None

    @property
    def generation(self) -> Generation:
        """Its generation settings, which old models keep in config.json."""
        name = GENERATION if GENERATION in self.source_files else CONFIG
        where = f"{self.name}/{name}"
        return generation_from_json(parse_json(self.source_files.get(name, b"{}"), where), where)

    def load_weights(self, weights: dict[str, Tensor]) -> None:
        """Fill any of the model's parameters, plain or sharded. It does not communicate.

        A head that is untied here starts as a copy of the tied embedding.
        """
        weights = dict(weights)
        for name in ("embedding.weight", "head.weight"):
            if (target := weights.pop(name, None)) is not None:
                stored = "embedding.weight" if self.shape.tie_embeddings else name
                if len(target) > self.shape.vocab_size:
                    local(target).copy_(shard_like(self._grown(stored, len(target)), target))
                else:
                    self.read({stored: target})
        self.read(weights)

    def _grown(self, name: str, rows: int) -> Tensor:
        """Return the matrix with more rows, each of which is the mean of the stored ones.

        A new token's logit is then the mean of the old logits, so it takes next to none of the
        probability. With random or zero rows it can take most of it.
        """
        matrix, count = torch.empty(rows, self.shape.dim), self.shape.vocab_size
        self.read({name: matrix[:count]})
        sums = [each.sum(0, dtype=torch.float64) for each in matrix[:count].split(4096)]
        matrix[count:] = torch.stack(sums).sum(0) / count
        return matrix

    def check_code(self, named: Model) -> None:
        """Refuse to go on without the user's own block or converters, if the model had any.

        These keys name code to run, and only the user may do that. A checkpoint's values for them
        are never imported.
        """
        own = self.config.model if self.config else Model()
        keys = [k for k in ("block", "converters") if getattr(own, k) and not getattr(named, k)]
        if keys:
            needed = " and ".join(f"model.{key} = {show(getattr(own, key))}" for key in keys)
            raise ConfigError(
                f"{self.name} was trained with {needed}. If you trust that code, name it again "
                "here."
            )

    def check_parameters(self, names: Iterable[str], model: str, remedy: str) -> None:
        """Refuse a model whose parameters, by their `names`, are not exactly the stored ones."""
        stored, wanted = self.weight_names(), set(names)
        copied = {"head.weight"} if self.shape.tie_embeddings else set()
        if different := sorted((stored ^ wanted) - copied):
            side = "has" if different[0] in stored else "lacks"
            raise ConfigError(f"{self.name} {side} {different[0]}, unlike {model}. {remedy}")

    def read_tokenizer(self, path: str) -> Tokenizer:
        """Load a tokenizer. The model's own, and that of a resumed run, keep the ids they had."""
        keeps_ids = self.resumed or path == self.tokenizer_path
        tokenizer = load_tokenizer(path, self.tokenizer_fingerprint if keeps_ids else None)
        if templates := self._templates_for(tokenizer, is_own=keeps_ids):
            tokenizer = copy.copy(tokenizer)  # loading gives every caller the same object
            tokenizer.model_templates = templates
        return tokenizer

    def _templates_for(self, tokenizer: Tokenizer, *, is_own: bool) -> Templates:
        """Return the model's chat templates, unless the tokenizer brings new ones."""
        brought = templates_in(tokenizer.files)
        own = tokenizer if is_own else self.own_tokenizer
        known = templates_in(own.files) if own else brought
        if brought and brought != known:
            return {}
        taught = taught_templates(self.source_files, self.name)
        return taught or known or templates_in(self.source_files)

    @functools.cached_property
    def own_tokenizer(self) -> Tokenizer | None:
        """Its tokenizer, to compare another with, if it has one that can be read."""
        try:
            return self.read_tokenizer(self.tokenizer_path) if self.tokenizer_path else None
        except ConfigError as error:  # which may be why the user named another
            logger.warning("The named tokenizer is not compared with the model's own. %s", error)
            return None

    def tokenizer(self, instead: str | None = None) -> Tokenizer:
        """Return the model's tokenizer, or the one that --tokenizer names."""
        if not (path := instead or self.tokenizer_path):
            logger.warning(
                "%s names no tokenizer, so its ids are taken for bytes. --tokenizer names one.",
                self.name,
            )
        tokenizer = self.read_tokenizer(path or "bytes")
        # A published model's own tokenizer may have a padding token that the model has no row for.
        if tokenizer.vocab_size > self.shape.vocab_size and (instead or not path):
            raise ConfigError(
                f'The tokenizer "{path or "bytes"}" has {tokenizer.vocab_size:,} ids, and '
                f"{self.name} only {self.shape.vocab_size:,}. Name the one that it learnt with "
                "--tokenizer."
            )
        return tokenizer


def open_pretrained(name: str | Path, *, fetch: bool = False) -> Pretrained:
    """Open a checkpoint or a Hugging Face model, at a path, a URL or a Hub id.

    A caller that is going to load the weights passes `fetch`. They are then downloaded and checked
    now. Otherwise only a few small files are read.
    """
    name = str(name)
    what = f'The model "{name}"'
    folder = open_folder(name, what) if "/" in name else Folder(name)  # a Hub id has an owner
    # A run's dump folder may also hold somebody's config.json.
    is_model = folder.path(CONFIG) and (folder.hub_id or set(FILES) & set(folder.names()))
    if not is_model and not folder.hub_id and (saved := find_checkpoint(name)):
        return from_checkpoint(saved)
    if folder.path("adapter_config.json"):
        remedy = "Merge it into its base model first, with PEFT's merge_and_unload"
        if not is_model:
            raise ConfigError(f"{what} is a PEFT adapter. {remedy}.")
        logger.warning("%s has a PEFT adapter, which is not applied. %s.", what, remedy)
    if not folder.path(CONFIG):
        exists = storage.is_url(name) or Path(folder.location).exists()
        fault = "has no config.json and no checkpoint" if exists else "does not exist"
        raise ConfigError(
            f"{what} {fault}. Give a run's folder, a step's folder, a Hugging Face folder, or a "
            "Hub id such as Qwen/Qwen3-0.6B."
        )
    return _from_folder(name, folder, fetch)


def _from_folder(name: str, folder: Folder, fetch: bool) -> Pretrained:
    files, where = folder.read(CONFIG, GENERATION), f"{folder}/{CONFIG}"
    tables = {each: parse_json(content, f"{folder}/{each}") for each, content in files.items()}
    table = tables[CONFIG]
    shape = shape_from_json(table, where)
    if any(width_problems(shape, "float32")):
        raise ConfigError(
            f"{where} has hidden_size = {shape.dim} and moe_intermediate_size = "
            f"{shape.expert_dim}. The experts' grouped matmul needs both to be multiples of 4, and "
            "of 8 in bfloat16. Use another model."
        )
    weights = WeightFiles(folder, table.get("transformers_weights"))
    if fetch:
        if folder.hub_id or storage.is_url(name):
            logger.info("Fetching the weights of %s, unless this host has them.", folder)
        if shape.tie_embeddings and weights.stores_two_matrices:
            logger.warning(
                "%s has tie_word_embeddings = true, but the stored head differs from the "
                "embedding. They are left untied, as transformers leaves them.",
                where,
            )
            shape = dataclasses.replace(shape, tie_embeddings=False)
        weights.check(shape)
    return Pretrained(
        name=str(folder),
        shape=shape,
        tokenizer_path=name if find_vocabulary(folder) else None,
        read=functools.partial(weights.read, shape),
        weight_names=lambda: set(plain_parameters(shape)),
        source_files=files | folder.read_modules(table),
    )


def from_checkpoint(saved: Saved, *, resumed: bool = False) -> Pretrained:
    # A run on token files that named no tokenizer used none, so its ids are not the default's.
    unknown = saved.config.model.tokenizer_path is None and saved.state["data"]["tokenizer"] is None
    return Pretrained(
        name=str(saved.path),
        shape=saved.shape,
        tokenizer_path=None if unknown else saved.tokenizer_path,
        read=saved.load_weights,
        weight_names=saved.weight_names,
        source_files=saved.files("source"),
        config=saved.config,
        global_batch=saved.state["global_batch"],
        tokenizer_fingerprint=saved.state["tokenizer"],
        resumed=resumed,
        saved=saved,
    )
