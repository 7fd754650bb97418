"""Reads our parameters from the weight files of a Hugging Face model.

One parameter is read at a time, of which a rank keeps its slice. Of a layer's experts it reads only
its own. So any layout can load a model, and no rank ever holds all of it.
"""

import functools
import pickle
import re
import zipfile
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from titanlite.config import Shape
from titanlite.data.model_files import Folder, parse_json
from titanlite.errors import ConfigError, either
from titanlite.huggingface.names import fused_name, their_names, their_pieces
from titanlite.log import logger
from titanlite.models import Decoder
from titanlite.models.fusion import fuse
from titanlite.shims.tensors import local, local_ranges, shard_like

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
# In transformers' order of preference.
FILES = (WEIGHTS, INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json")
_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"

# What torch.compile, DDP, FSDP and activation checkpointing add to a tensor's name.
_WRAPPERS = re.compile(r"\b(module|_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
# Entries that hold nothing learnt: RoPE's tables, and Transformer Engine's float8 state.
_NOT_WEIGHTS = re.compile(r"rotary_emb\.|\._extra_state$")


def plain_parameters(shape: Shape) -> dict[str, Tensor]:
    """Return the parameters of the stock decoder, on the meta device."""
    with torch.device("meta"):
        return dict(Decoder(shape).named_parameters())


class WeightFiles:
    """The tensors in a folder. Nothing is opened or downloaded before it is needed."""

    def __init__(self, folder: Folder, named_file: str | None) -> None:
        self._folder = folder
        self._candidates = FILES if named_file is None else (str(named_file),)
        self._in_memory: dict[Path, dict[str, Any]] = {}  # the last file that could not be mapped
        self._checked = False

    @functools.cached_property
    def places(self) -> dict[str, tuple[Path, str]]:
        """Each tensor's file and its key there, by the name that transformers gives it."""
        places: dict[str, tuple[Path, str]] = {}
        for file in self._files():
            opened = self._open(file)
            keys = opened if isinstance(opened, dict) else opened.keys()
            places |= {_usual_name(key): (file, key) for key in keys}
        return {name: place for name, place in places.items() if not _NOT_WEIGHTS.search(name)}

    @functools.cached_property
    def stores_two_matrices(self) -> bool:
        """Whether the head and the embedding are both stored, and differ."""
        if not self.places.keys() >= {_HEAD, _EMBEDDING}:
            return False
        return not torch.equal(*self._tensors(_HEAD, _EMBEDDING))

    def check(self, shape: Shape) -> None:
        """Refuse a tensor that the decoder would leave unused: it belongs to another model."""
        if self._checked:
            return
        if shape.tie_embeddings and self.stores_two_matrices:
            raise ConfigError(
                f"{self._folder} has a {_HEAD} that differs from the embedding. Set "
                "tie_word_embeddings = false in its config.json."
            )
        used = {
            each for name in plain_parameters(shape) for each in self._stored_names(name, shape)
        }
        unused = sorted(self.places.keys() - used - {_HEAD})
        decoders = ("model.layers.", "model.embed_tokens.", "model.norm.", "lm_head.")
        if inside := [name for name in unused if name.startswith(decoders)]:
            raise ConfigError(
                f"{self._folder} has {inside[0]}, which the model in its config.json would not "
                "use. Use the config.json of these weights."
            )
        if unused:  # such as the value head of a reward trainer, which transformers skips too
            more = f" and {len(unused) - 1} more tensors" if unused[1:] else ""
            left = self.places[unused[0]][1] + more
            logger.warning("Leaving out %s of %s, as no part of the decoder.", left, self._folder)
        self._checked = True

    def read(self, shape: Shape, weights: dict[str, Tensor]) -> None:
        """Fill plain or sharded tensors, which are given by our names."""
        self.check(shape)
        for name, target in weights.items():
            pieces = self._pieces(name, target.shape, shape)
            if fused_name(name):
                _copy_experts(pieces, target)
            else:
                local(target).copy_(shard_like(fuse(name, pieces, shape), target))
        self._in_memory.clear()

    def _stored_names(self, name: str, shape: Shape) -> list[str]:
        """Return the names that one of our parameters has in these files."""
        theirs = their_names(name, shape)
        if shape.tie_embeddings and theirs == [_EMBEDDING] and _EMBEDDING not in self.places:
            return [_HEAD]  # the one matrix may be stored under either name
        fused = fused_name(name)
        return [fused] if fused and fused in self.places else theirs

    def _pieces(self, name: str, size: torch.Size, shape: Shape) -> list[Tensor]:
        """Return the stored tensors that make a parameter. Every rank checks all of them."""
        theirs = self._stored_names(name, shape)
        missing = [each for each in theirs if each not in self.places]
        if missing or not theirs:
            more = f", nor {len(missing) - 3:,} more of their kind" if missing[3:] else ""
            raise ConfigError(
                f"{self._folder} has no {' or '.join(missing[:3]) or name}{more}. Check that its "
                "files are complete, and that config.json is that of these weights."
            )
        whole = torch.empty(size, device="meta")
        sizes = [whole] if theirs == [fused_name(name)] else their_pieces(name, whole, shape)
        pieces = self._tensors(*theirs)
        for each, piece, wanted in zip(theirs, pieces, sizes, strict=True):
            if piece.shape != wanted.shape or not piece.is_floating_point():
                raise ConfigError(
                    f"{self._folder} has {each} as {piece.dtype} {list(piece.shape)}, and "
                    f"config.json calls for floating point {list(wanted.shape)}. Use the "
                    "config.json of these weights."
                )
        return pieces

    def _files(self) -> list[Path]:
        found = next((name for name in self._candidates if self._path(name)), None)
        if found is None:
            raise ConfigError(
                f"{self._folder} has no {either(self._candidates)}. Give a folder as "
                "transformers' save_pretrained writes it."
            )
        names = [found]
        if found.endswith(".index.json"):
            where = f"{self._folder}/{found}"
            places = parse_json(self._folder.read(found)[found], where).get("weight_map")
            if not isinstance(places, dict):
                raise ConfigError(f"{where} has no weight_map. Copy or download it again.")
            names = sorted(set(map(str, places.values())))
        paths = {name: self._path(name) for name in names}
        if missing := [name for name, path in paths.items() if path is None]:
            raise ConfigError(
                f"{self._folder} lacks {missing[0]}, which its {found} names. Copy it again."
            )
        return [path for path in paths.values() if path]

    def _path(self, name: str) -> Path | None:
        if name.startswith("/") or ".." in PurePosixPath(name).parts:
            raise ConfigError(
                f'{self._folder} names "{name}" as its weights, which is outside that folder. '
                "Move the file into it, and correct the name."
            )
        return self._folder.path(name)

    def _tensors(self, *names: str) -> list[Tensor]:
        """Return tensors that map their files, which are read only where a value is used."""
        # Each call opens them anew: a file that stayed open would keep all its pages mapped.
        open_once, tensors = functools.cache(self._open), []
        for file, key in (self.places[name] for name in names):
            opened = open_once(file)
            tensor = opened[key] if isinstance(opened, dict) else opened.get_tensor(key)
            if not isinstance(tensor, Tensor):
                raise ConfigError(f"{file} has a {type(tensor).__name__} as {key}, and no tensor.")
            tensors.append(tensor.detach())
        return tensors

    def _open(self, file: Path) -> Any:
        """Return an open safetensors file, or the dict in a .bin file."""
        if file in self._in_memory:
            return self._in_memory[file]
        try:
            if file.suffix == ".safetensors":
                return safe_open(file, "pt")
            mappable = zipfile.is_zipfile(file)  # torch wrote another format before 1.6
            tensors = torch.load(file, "cpu", weights_only=True, mmap=mappable)
            tensors = {str(key): each for key, each in tensors.items()}
        except pickle.UnpicklingError:
            raise ConfigError(
                f"{file} is damaged, or holds objects other than tensors, whose loading could run "
                "code. Copy it again, or save its tensors alone."
            ) from None
        except Exception as error:  # a cut file gives errors of many classes
            raise ConfigError(
                f"{file} cannot be read ({error}). Copy or download it again."
            ) from None
        if not mappable:
            self._in_memory = {file: tensors}
        return tensors


def _copy_experts(pieces: list[Tensor], target: Tensor) -> None:
    """Fill a rank's experts from the fused tensor, or from every expert's matrices in order."""
    matrices, stored = len(pieces) // len(target), local(target)
    for place, expert in enumerate(local_ranges(target)[0]):  # a rank holds whole experts
        if pieces[0].ndim == 3:
            stored[place] = pieces[0][expert]
        else:
            stored[place] = torch.cat(pieces[expert * matrices : (expert + 1) * matrices])


def _usual_name(key: str) -> str:
    """Return a tensor's name in a causal language model, whatever wrapped the saved model."""
    name = re.sub(r"^(model\.)+", "", _WRAPPERS.sub("", key))
    return name if name.startswith("lm_head.") else f"model.{name}"
