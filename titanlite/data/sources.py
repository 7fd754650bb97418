"""Works out which datasets a config names, and finds each one's files."""

import dataclasses
import glob
import os
import re
import sysconfig
from pathlib import Path

from titanlite.config import Config
from titanlite.config.data import Source
from titanlite.data import formats, hub
from titanlite.data.cache import Cache
from titanlite.data.files import File, local_file
from titanlite.data.listing import Listing
from titanlite.data.order import digest
from titanlite.data.probing import conversation_column
from titanlite.data.selection import Selection, select
from titanlite.errors import ConfigError, did_you_mean, either
from titanlite.storage import is_url

SAMPLES = ("sample", "sample_validation")
_C4_SPLITS = {"c4": "train", "c4_validation": "validation"}
_PRESETS = (*SAMPLES, *_C4_SPLITS, "c4_test")


def training_sources(config: Config) -> list[Source]:
    training, data = config.training, config.data
    if not data.sources:
        only = Source(
            path=training.dataset, subset=data.subset, split=data.split, revision=data.revision
        )
        return [_expand(only, training.dataset_path, "training", data.text_column)]
    if training.dataset != "sample" or training.dataset_path:
        raise ConfigError(
            f'[[data.sources]] and training.dataset = "{training.dataset_path or training.dataset}"'
            " both name the training data. Remove one."
        )
    if data.subset or data.split or data.revision:
        raise ConfigError(
            "data.subset, split and revision are for training.dataset. Set them in "
            "[[data.sources]]."
        )
    return [_expand(source, None, "training", data.text_column) for source in data.sources]


def validation_sets(config: Config) -> dict[str, Source]:
    """Return the source of each of [[validation.sets]], by its name."""
    validation = config.validation
    if (validation.subset or validation.revision) and not has_unnamed_validation(config):
        raise ConfigError(
            "validation.subset and revision are for validation.dataset. Set them in "
            "[[validation.sets]]."
        )
    column = validation.text_column or config.data.text_column
    sets = {}
    for each in validation.sets:
        keys = each.model_dump(exclude={"name"}) | {"path": _held_out_name(each.path)}
        sets[each.name] = _expand(Source.model_validate(keys), None, "validation", column)
    return sets


def has_unnamed_validation(config: Config) -> bool:
    """Tell whether `validation_source` applies. Named sets replace its default; tasks need none."""
    validation = config.validation
    if validation.dataset or validation.dataset_path or validation.split or validation.fraction:
        return True
    if validation.sets or not validation.tasks:
        return not validation.sets
    # Naming a task must not bring in all of C4's validation split, which takes far longer to score.
    default, limited = _default_validation(config), validation.samples or validation.steps != -1
    return default == "sample" or bool(default and limited)


def _default_validation(config: Config) -> str | None:
    if config.data.sources or config.training.dataset_path:
        return None
    return {"sample": "sample", "c4": "c4_validation"}.get(config.training.dataset)


def _held_out_name(name: str) -> str:
    return "sample_validation" if name == "sample" else name


def validation_source(config: Config) -> Source | None:
    """Return the data of val_loss, or None if it is a fraction of the training sources."""
    validation, training, data = config.validation, config.training, config.data
    name = validation.dataset or validation.dataset_path
    location = validation.dataset_path if validation.dataset else None
    if name is None and validation.split and not data.sources:
        name, location = training.dataset, training.dataset_path
    if validation.fraction:
        if name or validation.split:
            raise ConfigError(
                f'validation.fraction and "{name or validation.split}" both give validation data. '
                "Remove one."
            )
        return None
    if (name := name or _default_validation(config)) is None:
        raise ConfigError(
            "Validation has no data. Set validation.dataset, name a split of training.dataset in "
            "validation.split, or hold out part of the training data with validation.fraction, "
            "such as 0.01."
        )
    same = name == training.dataset
    source = Source(
        path=_held_out_name(name),
        text_column=validation.text_column,
        subset=validation.subset or (data.subset if same else None),
        split=validation.split,
        revision=validation.revision or (data.revision if same else None),
    )
    return _expand(source, location, "validation", data.text_column)


def _expand(source: Source, location: str | None, section: str, column: str) -> Source:
    """Replace a preset's name by its place, and fill in the text column."""
    name = source.path
    changes = {"path": location or name, "text_column": source.text_column or column}
    if location and not re.fullmatch(r"[\w-]+", name):
        raise ConfigError(
            f'{section}.dataset = "{name}" and {section}.dataset_path both give a place. '
            "Remove one."
        )
    if name == "c4_test" and not location:
        changes["path"] = "tests/assets/c4_test"  # where a torchtitan checkout has it
        if not os.path.isdir(changes["path"]):
            raise ConfigError(
                f"c4_test is a folder in torchtitan's repository. Give its place in {section}."
                f"dataset_path, or use --{section}.dataset sample, which needs no files."
            )
    elif name in _C4_SPLITS:
        subset, split = source.subset or "en", source.split or _C4_SPLITS[name]
        if location and not hub.could_be_id(location):
            # A copy of the repository holds every subset and split.
            root = glob.escape(os.path.expanduser(location).rstrip("/"))
            patterns = [f"{root}/{folder}c4-{split}.*" for folder in (f"{subset}/", "")]
            changes["path"] = next((each for each in patterns if Listing(each).names), location)
            return source.model_copy(update=changes | {"subset": None, "split": None})
        changes |= {"path": location or "allenai/c4", "subset": subset, "split": split}
    return source.model_copy(update=changes)


def is_streamed(source: Source) -> bool:
    """Tell whether a source is a Hub id."""
    path = source.path
    return "/" in path and hub.could_be_id(path) and formats.kind_of(path) is None


def are_token_ids(paths: list[str], config: Config) -> bool:
    """Tell whether these datasets of a config can all be read without a tokenizer."""
    data, validation = config.data, config.validation
    mixed = {each.path: each for each in data.sources}
    named = {each.path: each for each in validation_sets(config).values()}
    for path in paths:
        is_held_out = path in (validation.dataset, validation.dataset_path, *named)
        keys = named.get(path, validation) if is_held_out else mixed.get(path, data)
        column = keys.text_column or data.text_column
        source = Source(path=path, subset=keys.subset, split=keys.split, text_column=column)
        if is_streamed(source) or path in _PRESETS:
            return False
        selection = files_of(source, "validation" if is_held_out else "train", config)
        if selection.holds not in ("token files", "id rows"):
            return False
    return True


def files_of(source: Source, default_split: str, config: Config) -> Selection:
    column, cache = str(source.text_column), Cache(config.data.cache_folder)
    if is_streamed(source):
        files = _hub_files(source, source.split or default_split, cache, config.data.retries)
        if (found := conversation_column(files, column, cache)) is not None:
            return Selection(files, "conversations", found)  # packing needs them all: no stream
        return Selection(files, "text", column)
    if source.revision:
        raise ConfigError(
            f'"{source.path}" is not a Hub id, so it has no revision. Remove the key.'
        )
    if source.path in SAMPLES:
        if source.subset or source.split:
            raise ConfigError('The dataset "sample" has no subsets or splits. Remove those keys.')
        return Selection(_sample(held_out=source.path != "sample"), "text", column)
    dump_folder, checkpoints = config.job.dump_folder, config.checkpoint.folder
    checkpoints = checkpoints if is_url(checkpoints) else os.path.join(dump_folder, checkpoints)
    outputs = (dump_folder, checkpoints, str(cache.folder))
    listing = Listing(source.path, outputs, config.data.retries)
    if not listing.names and not listing.is_folder and not listing.left_out:
        path = os.path.expanduser(source.path)
        beside = [] if is_url(path) else glob.glob(glob.escape(path[: path.rfind("/") + 1]) + "*")
        raise ConfigError(
            f'The dataset "{source.path}" matches no file.'
            f"{did_you_mean(path, [*_PRESETS, *beside])} Give a file, a folder, a glob, a URL, a "
            "Hub id such as allenai/c4, or sample."
        )
    if listing.is_folder and listing.root_is_output:
        raise ConfigError(
            f'The dataset "{source.path}" is also the folder that this job writes to, so its '
            "output would become data. Choose another job.dump_folder or checkpoint.folder."
        )
    return select(listing, source, default_split, config.data, cache)


def _hub_files(source: Source, split: str, cache: Cache, retries: int) -> list[File]:
    repo, commit = source.path, hub.dataset_commit(source.path, source.revision)
    key = digest("listing", repo, commit, source.subset, split)
    listed = cache.once(key, lambda: hub.dataset_files(repo, commit, source.subset, split))
    for name, _, _ in listed:
        if formats.kind_of(name) not in formats.ROW_READERS:
            raise ConfigError(
                f"{repo} holds {name}, which cannot be streamed as text. Convert it to "
                f"{either(formats.ROW_READERS)}, or read token files as hf://datasets/{repo}."
            )
    return [
        hub.dataset_file(repo, commit, name, size, blob, retries) for name, size, blob in listed
    ]


def _sample(held_out: bool) -> list[File]:
    """Return the standard library's sources, less the parts that only some installations have."""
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
        dataclasses.replace(local_file(str(path)), kind=".txt")
        for path in sorted(paths)
        if path.is_file() and path.stat().st_size
    ]
    # Eight short modules, about 20 kB, which a CPU scores in seconds. The codecs are passed over,
    # since they are near copies of each other.
    short = [
        file.name
        for file in files
        if 1500 < file.size < 3500 and Path(file.name).parent.name != "encodings"
    ]
    chosen = sorted(short, key=lambda name: digest(os.path.relpath(name, root)))[:8]
    return [file for file in files if (file.name in chosen) == held_out]
