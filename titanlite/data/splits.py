"""Divides a folder's files into splits such as train and test, by the rules of `datasets`.

Those rules (datasets/data_files.py) are tried in this order: the `configs` of a dataset card, a
saved DatasetDict, names like data/train-00000-of-00002.parquet, a keyword in a folder's name, and a
keyword in a file's name. They are restated here because importing `datasets` takes seconds.
"""

import json
import posixpath
import re
from collections.abc import Callable
from typing import Any

from titanlite.data.listing import Listing
from titanlite.errors import ConfigError, either

Splits = dict[str, list[str]]  # the names of each split's files

KEYWORDS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "dev", "val"),
    "test": ("test", "testing", "eval", "evaluation"),
}
_SHARDED = re.compile(r"data/([^/]+?)-\d{5}-of-\d{5}[^/]*\.[^/]*")
_IN_FOLDER = r"(^|[-/._ 0-9])({})([-._ 0-9][^/]*)?/"
_IN_FILE = r"(^|[-/._ 0-9])({})[-._ 0-9][^/]*$"


def find_splits(listing: Listing, names: list[str], subset: str | None) -> Splits:
    """Return the splits that a folder declares, or else those that its names suggest."""
    if configs := _parsed(listing, "README.md", _card_configs):
        try:
            return _from_card(configs, names, subset)
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise _unreadable(listing, "README.md", error) from None
    if subset:
        raise ConfigError(
            f'there is no subset "{subset}", since no README.md declares any. Remove that key, and '
            "name the subset's own folder."
        )
    if saved := _parsed(listing, "dataset_dict.json", lambda text: [*json.loads(text)["splits"]]):
        return {split: [each for each in names if each.startswith(f"{split}/")] for split in saved}
    return by_names(names)


def by_names(names: list[str]) -> Splits:
    """Divide files by their names. If none is marked as train, the unmarked ones are."""
    splits: Splits = {}
    for match in filter(None, map(_SHARDED.fullmatch, names)):
        splits.setdefault(match[1], []).append(match[0])
    splits = splits or _by_keyword(names, _IN_FOLDER) or _by_keyword(names, _IN_FILE)
    if "train" not in splits and (rest := in_no_split(names, splits)):
        splits["train"] = rest
    return splits


def in_no_split(names: list[str], splits: Splits) -> list[str]:
    taken = {name for files in splits.values() for name in files}
    return [name for name in names if name not in taken]


def look_held_out(names: list[str]) -> list[str]:
    """Return the names that a person would take for validation or test data, in any letter case."""
    words = "|".join(KEYWORDS["validation"] + KEYWORDS["test"])
    pattern = re.compile(f"{_IN_FOLDER}|{_IN_FILE}".format(words, words), re.IGNORECASE)
    return list(filter(pattern.search, names))


def resolve(split: str, splits: Splits) -> str | None:
    """Return the key of a split, which may be another word for it, such as val for validation."""
    words = next((words for words in KEYWORDS.values() if split in words), ())
    return next((each for each in (split, *words) if each in splits), None)


def _by_keyword(names: list[str], template: str) -> Splits:
    patterns = {split: re.compile(template.format("|".join(KEYWORDS[split]))) for split in KEYWORDS}
    found = {split: list(filter(pattern.search, names)) for split, pattern in patterns.items()}
    return {split: files for split, files in found.items() if files}


def _card_configs(text: str) -> list[dict[str, Any]] | None:
    if not text.lstrip().startswith("---") or not re.search("^configs:", text, re.MULTILINE):
        return None
    from huggingface_hub import DatasetCard

    return DatasetCard(text).data.get("configs")


def _from_card(configs: list[dict[str, Any]], names: list[str], subset: str | None) -> Splits:
    subsets = {str(each["config_name"]): _of_config(each, names) for each in configs}
    present = [name for name, splits in subsets.items() if any(splits.values())]
    defaults = [str(each["config_name"]) for each in configs if each.get("default")]
    if subset is None and len(present) == 1:  # people download only the subset that they want
        subset = present[0]
    subset = subset or next(iter(defaults), "default")
    if subset not in present:
        raise ConfigError(
            f'no file is in the subset "{subset}". Those of its README.md that have files are '
            f"{either(present or ['none'])}. Set data.subset, or name the files with a glob."
        )
    return subsets[subset]


def _of_config(config: dict[str, Any], names: list[str]) -> Splits:
    from fsspec.utils import glob_translate

    folder = posixpath.normpath(config.get("data_dir") or ".")
    prefix = "" if folder == "." else f"{folder}/"
    inside = [name.removeprefix(prefix) for name in names if name.startswith(prefix)]

    def matching(globs: str | list[str]) -> list[str]:
        globs = [globs] if isinstance(globs, str) else globs
        patterns = [re.compile(glob_translate(posixpath.normpath(each))) for each in globs]
        return [name for name in inside if any(pattern.match(name) for pattern in patterns)]

    declared = config.get("data_files")
    if not declared:
        splits = by_names(inside)
    elif isinstance(declared, list) and isinstance(declared[0], dict):
        splits = {str(each["split"]): matching(each["path"]) for each in declared}
    else:
        splits = {"train": matching(declared)}
    return {split: [prefix + name for name in files] for split, files in splits.items()}


def saved_shards(listing: Listing, folder: str) -> list[str] | None:
    """Return the files that `save_to_disk` last wrote in a folder. It leaves older ones there."""

    def shards(text: str) -> list[str] | None:
        if '"_data_files"' not in text:
            return None
        return [
            posixpath.join(folder, each["filename"]) for each in json.loads(text)["_data_files"]
        ]

    return _parsed(listing, posixpath.join(folder, "state.json"), shards)


def _parsed(listing: Listing, name: str, parse: Callable[[str], Any]) -> Any:
    if not listing.has(name):
        return None
    with listing.file(name).open() as stream:
        text = stream.read().decode("utf-8-sig", errors="replace")
    try:
        return parse(text)
    except Exception as error:  # YAML, JSON and the shape of what they hold
        raise _unreadable(listing, name, error) from None


def _unreadable(listing: Listing, name: str, error: Exception) -> ConfigError:
    return ConfigError(
        f"{listing.show(name)} does not describe a dataset as `datasets` does ({error!r:.200}). "
        "Repair it, or name the files with a glob."
    )
