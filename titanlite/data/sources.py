"""From the names in a config to lists of files."""

import functools
import glob
import os
import re
import sysconfig
from collections.abc import Iterable
from pathlib import Path

from titanlite.config import Config
from titanlite.config.data import Source
from titanlite.data import hub
from titanlite.data.cache import Cache
from titanlite.data.order import digest
from titanlite.data.records import DECOMPRESSORS, TEXT_KINDS, File, kind_of
from titanlite.errors import ConfigError, did_you_mean, either
from titanlite.log import logger

SAMPLES = ("sample", "sample_validation")
_C4_SPLITS = {"c4": "train", "c4_validation": "validation"}
_NAMES = (*SAMPLES, *_C4_SPLITS, "c4_test")
# What `datasets` keeps beside its data. The caches of its map() hold the same rows again.
_NOT_DATA = re.compile(r"(dataset_infos?|dataset_dict|state)\.json|cache-[0-9a-f]{16}.*\.arrow")
_FORMATS = f"Text is read from {either(TEXT_KINDS)}, plain or as {either(DECOMPRESSORS)}, and token ids from .npy."


def training_sources(config: Config) -> list[Source]:
    training, data = config.training, config.data
    if not data.sources:
        only = Source(
            path=training.dataset, subset=data.subset, split=data.split, revision=data.revision
        )
        return [_expand(only, training.dataset_path, "training", data.text_column)]
    if training.dataset != "sample" or training.dataset_path:
        raise ConfigError(
            f'[[data.sources]] and training.dataset = "{training.dataset_path or training.dataset}" both name the '
            "training data. Remove one."
        )
    if data.subset or data.split or data.revision:
        raise ConfigError(
            "data.subset, split and revision are for training.dataset. Set them in [[data.sources]]."
        )
    return [_expand(source, None, "training", data.text_column) for source in data.sources]


def validation_source(config: Config) -> Source | None:
    """None means the held-out fraction of the training sources."""
    validation, training, data = config.validation, config.training, config.data
    name = (
        validation.dataset
        or validation.dataset_path
        or (training.dataset if validation.split else None)
    )
    if validation.fraction:
        if name:
            raise ConfigError(
                f'validation.fraction and the dataset "{name}" both give validation data. Remove one.'
            )
        return None
    if name is None and not data.sources and not training.dataset_path:
        name = {"sample": "sample", "c4": "c4_validation"}.get(training.dataset)
    if name is None:
        raise ConfigError(
            "Validation has no data. Set validation.dataset, or hold out part of the training data with "
            "validation.fraction, such as 0.01."
        )
    same = name == training.dataset
    source = Source(
        path="sample_validation" if name == "sample" else name,
        text_column=validation.text_column,
        subset=validation.subset or (data.subset if same else None),
        split=validation.split,
        revision=validation.revision or (data.revision if same else None),
    )
    return _expand(
        source,
        validation.dataset_path if validation.dataset else None,
        "validation",
        data.text_column,
    )


def _expand(source: Source, location: str | None, section: str, column: str) -> Source:
    """Replace a preset's name by its place, and fill in the text column."""
    name, changes = (
        source.path,
        {"path": location or source.path, "text_column": source.text_column or column},
    )
    if location and not re.fullmatch(r"[\w-]+", name):
        raise ConfigError(
            f'{section}.dataset = "{name}" and {section}.dataset_path both give a place. Remove one.'
        )
    if name == "c4_test" and not location:
        changes["path"] = "tests/assets/c4_test"  # where a torchtitan checkout has it
        if not os.path.isdir(changes["path"]):
            raise ConfigError(
                f"c4_test is a folder in torchtitan's repository. Give its place in {section}.dataset_path, or use "
                f"--{section}.dataset sample, which needs no files."
            )
    elif name in _C4_SPLITS:
        subset, split = source.subset or "en", source.split or _C4_SPLITS[name]
        if location and not hub.could_be_id(
            location
        ):  # a copy of the repository holds every subset and split
            patterns = [
                f"{glob.escape(os.path.expanduser(location))}/{sub}c4-{split}.*"
                for sub in (f"{subset}/", "")
            ]
            changes["path"] = next(filter(glob.glob, patterns), location)
            return source.model_copy(update=changes | {"subset": None, "split": None})
        changes |= {"path": location or "allenai/c4", "subset": subset, "split": split}
    return source.model_copy(update=changes)


def is_remote(source: Source) -> bool:
    return "/" in source.path and hub.could_be_id(source.path) and kind_of(source.path) is None


def files_of(source: Source, default_split: str, cache: Cache, retries: int) -> list[File]:
    if not is_remote(source):
        return _local_files(source)
    repo, split = source.path, source.split or default_split
    commit = hub.dataset_commit(repo, source.revision)
    key = digest("listing", repo, commit, source.subset, split)
    files = []
    for name, size, content_id in cache.once(
        key, lambda: hub.dataset_files(repo, commit, source.subset, split)
    ):
        if (kind := kind_of(name)) is None or kind == ".npy":
            raise ConfigError(
                f"{repo} holds {name}, which cannot be streamed. Convert it to {either(TEXT_KINDS)}."
            )
        opener = functools.partial(hub.open_dataset_file, repo, commit, name, size, retries)
        files.append(File(f"{repo}/{name}", size, kind, opener, content_id))
    return files


def _local_files(source: Source) -> list[File]:
    if source.subset or source.split or source.revision:
        raise ConfigError(
            f'"{source.path}" is local, and subset, split and revision are for Hub datasets. Remove them, and choose '
            "the files with a glob."
        )
    if source.path in SAMPLES:
        return _sample(held_out=source.path != "sample")
    path, names = os.path.expanduser(source.path), matching(source.path)
    if not names and not os.path.isdir(path):
        near = [*_NAMES, *glob.glob(os.path.join(glob.escape(os.path.dirname(path)), "*"))]
        raise ConfigError(
            f'The dataset "{source.path}" matches no file.{did_you_mean(path, near)} Give a file, a folder, a glob, '
            "a Hub id such as allenai/c4, or sample."
        )
    kinds = {
        name: kind
        for name in names
        if (kind := kind_of(name)) and not _NOT_DATA.fullmatch(Path(name).name)
    }
    left_out = _some(name for name in names if name not in kinds)
    if not kinds:
        raise ConfigError(
            f'The dataset "{source.path}" has no file to read; it has {left_out or "none"}. {_FORMATS}'
        )
    if ".npy" in kinds.values() and (
        texts := _some(name for name in kinds if kinds[name] != ".npy")
    ):
        raise ConfigError(
            f'The dataset "{source.path}" has both .npy token files and text ({texts}). Choose one kind with a glob, '
            "or list each under [[data.sources]]."
        )
    if left_out:
        logger.warning("Left out of %s, as not data in a known format: %s.", source.path, left_out)
    return [_local(name, kind) for name, kind in kinds.items()]


def matching(name: str) -> list[str]:
    """The files that a path or glob matches, and those under the folders that it matches, except hidden ones."""
    path = os.path.expanduser(name)
    found = [path] if os.path.exists(path) else glob.glob(path, recursive=True)
    for folder in list(filter(os.path.isdir, found)):
        found += glob.glob(os.path.join(glob.escape(folder), "**"), recursive=True)
    return sorted({os.path.normpath(each) for each in found if not os.path.isdir(each)})


def _local(path: str, kind: str) -> File:
    if not os.path.isfile(path):
        raise ConfigError(
            f"{path} is a broken link, or not a regular file. Repair it, or leave it out."
        )
    return File(path, os.path.getsize(path), kind, lambda: open(path, "rb"))


def _some(names: Iterable[str]) -> str:
    listed = list(names)
    return ", ".join(listed[:8]) + (f" and {len(listed) - 8} more" if len(listed) > 8 else "")


def _sample(held_out: bool) -> list[File]:
    """The standard library's sources, less the parts that only some installations have."""
    root, paths = Path(sysconfig.get_path("stdlib")), []
    for folder, subfolders, names in os.walk(root):
        subfolders[:] = [
            each for each in subfolders if each.isidentifier() and "test" not in each.split("_")
        ]
        subfolders[:] = [each for each in subfolders if each not in ("tests", "__pycache__")]
        paths += [
            Path(folder, name)
            for name in names
            if name.endswith(".py") and not name.startswith("_sysconfig")
        ]
    files = [
        _local(str(path), ".txt")
        for path in sorted(paths)
        if path.is_file() and path.stat().st_size
    ]
    # Eight short modules, about 20 kB, which a CPU scores in seconds. The codecs are near copies of each other.
    short = [
        file
        for file in files
        if 1500 < file.size < 3500 and Path(file.name).parent.name != "encodings"
    ]
    chosen = sorted(short, key=lambda file: digest(os.path.relpath(file.name, root)))[:8]
    return [file for file in files if (file in chosen) == held_out]
