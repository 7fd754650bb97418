"""Chooses which of a source's files are its data, and says what it leaves out and why.

Tools put more than data into a folder: other splits, indexes, statistics, older shards. A file that
is not read is always named, in a warning or, for another split, in the start-up table.
"""

import collections
import dataclasses
import posixpath
import re
from collections.abc import Iterable
from dataclasses import dataclass

from titanlite.config.data import Data, Source
from titanlite.data import formats, splits
from titanlite.data.cache import Cache
from titanlite.data.files import File
from titanlite.data.listing import MANIFEST, Listing
from titanlite.data.probing import conversation_column, id_column, only_counts_conversations, probe
from titanlite.errors import ConfigError, either
from titanlite.log import logger
from titanlite.redaction import redact

# What `datasets`, Spark and macOS keep beside data. The caches of map() hold the same rows again.
_NOT_DATA = re.compile(
    r"(^|/)((dataset_infos?|dataset_dict|state|titanlite_tokens)\.json|cache-[0-9a-f]{16}[^/]*"
    r"\.arrow)$|(^|/)(__[^/]*|_temporary|_delta_log|_spark_metadata)/"
)
_ABOUT_DATA = re.compile(
    r"(readme|licen[cs]e)\.txt|(config|meta|metadata|manifest|tokenizer\w*)\.json", re.IGNORECASE
)


@dataclass(frozen=True)
class Selection:
    """Lists the files of a source, and says what they hold."""

    files: list[File]
    holds: str
    """One of "text", "conversations", "token files", "id rows" and "token folder" (the file is its
    manifest)."""
    column: str = ""
    other_splits: tuple[str, ...] = ()
    """Each phrase names a split that is left out, and its files."""
    listing: Listing | None = None
    """That of a token folder."""


def select(
    listing: Listing, source: Source, default_split: str, settings: Data, cache: Cache
) -> Selection:
    name, column = redact(source.path), str(source.text_column)
    if listing.is_folder and MANIFEST in listing.names:
        if source.subset or source.split not in (None, "train"):
            raise ConfigError(f"{name} is a token folder, which has no subsets or splits.")
        return Selection([listing.file(MANIFEST)], "token folder", listing=listing)
    kinds, indexes = _data_files(listing)
    names = list(kinds)
    other_splits: list[str] = []
    if names:
        try:
            names, other_splits = _of_split(listing, names, source, default_split)
        except ConfigError as error:
            raise ConfigError(f'In the dataset "{name}", {error}') from None

    def describe(name: str) -> File:
        index = listing.file(indexes[name]) if name in indexes else None
        return dataclasses.replace(listing.file(name), kind=kinds[name], index=index)

    files = {name: describe(name) for name in names}
    _drop_repeats(listing, files)
    _drop_strays(listing, files, column, settings.token_dtype, cache)
    left_out = [(why, some(map(listing.show, each))) for why, each in listing.left_out.items()]
    if not files:
        found = "; ".join(f"{names} ({why})" for why, names in left_out) or "none"
        raise ConfigError(
            f'The dataset "{name}" has no file to read; it has {found}. {formats.KNOWN_FORMATS}'
        )
    for why, listed in left_out:
        logger.warning("Left out of %s, as %s: %s.", name, why, listed)
    holds, column = _content(name, list(files.values()), column, cache)
    return Selection(list(files.values()), holds, column, tuple(other_splits))


def some(names: Iterable[str], most: int = 8) -> str:
    listed = list(names)
    more = f" and {len(listed) - most:,} more" if len(listed) > most else ""
    return ", ".join(listed[:most]) + more


def _data_files(listing: Listing) -> tuple[dict[str, str], dict[str, str]]:
    """Return the format of each file that may be data, and the index of each that has one."""
    names = set(listing.names)
    for index in [each for each in listing.names if each.endswith(".idx")]:
        if listing.has(ids := index.removesuffix(".idx") + ".bin"):
            names.add(ids)
        elif listing.file(index).read(0, 7) == b"MMIDIDX":
            raise ConfigError(f"{listing.show(index)} has no {listing.show(ids)} beside it.")
    candidates = (each for each in sorted(names) if not _NOT_DATA.search(each))
    kinds = {each: formats.kind_of(listing.show(each)) for each in candidates}
    if not any(kinds.values()):
        kinds = _unmarked_parquet(listing, list(kinds))
    indexes: dict[str, str] = {}
    for name, kind in kinds.items():
        if kind in formats.INDEX_EXTENSIONS and "?***" not in listing.show(name):
            index = posixpath.splitext(name)[0] + formats.INDEX_EXTENSIONS[kind]
            indexes |= {name: index} if listing.has(index) else {}
    used = set(indexes.values())
    data = {name: kind for name, kind in kinds.items() if kind and name not in used}
    if unknown := sorted(names - used - data.keys()):
        listing.left_out["not data in a known format"] += unknown
    if listing.is_folder:
        _drop_stale_shards(listing, data)
    return data, indexes


def _unmarked_parquet(listing: Listing, names: list[str]) -> dict[str, str | None]:
    """Find Parquet files with no extension, which Hive and Athena write and pandas reads."""
    bare = [name for name in names if re.fullmatch(r"[^._][^.]*", posixpath.basename(name))]
    is_parquet = bare and listing.file(bare[0]).read(0, 4) == b"PAR1"
    return dict.fromkeys(bare if is_parquet else (), ".parquet")


def _drop_stale_shards(listing: Listing, kinds: dict[str, str]) -> None:
    arrows = collections.defaultdict(set)
    for name in (name for name, kind in kinds.items() if kind == ".arrow"):
        arrows[posixpath.dirname(name)].add(name)
    for folder, names in arrows.items():
        if (saved := splits.saved_shards(listing, folder)) is None:
            continue
        if missing := sorted(set(saved) - names):
            raise ConfigError(
                f"{some(map(listing.show, missing))} is missing, though the state.json beside it "
                "lists it. Copy the dataset again, or name the other files with a glob."
            )
        for name in sorted(names - set(saved)):
            listing.left_out["not listed in its state.json"].append(name)
            del kinds[name]


def _of_split(
    listing: Listing, names: list[str], source: Source, default: str
) -> tuple[list[str], list[str]]:
    """Return the files of the wanted split, and a phrase for each group of the others."""
    if listing.is_folder or source.subset:
        found = splits.find_splits(listing, names, source.subset)
    else:  # a glob is itself a choice of files
        found = splits.by_names(names) if source.split else {default: names}
    unplaced = splits.in_no_split(names, found)
    if (
        not source.split
        and sum(each.lower().endswith(".txt") for each in unplaced) > len(names) / 2
    ):
        # Among many documents, one called "train ride.txt" is no split.
        found, unplaced = {default: names}, []
    wanted = splits.resolve(source.split or default, found)
    if wanted is None and not source.split and len(found) == 1:
        (wanted,) = found
        if default == "train":
            logger.warning('%s has only a split "%s", which is read.', redact(source.path), wanted)
    if wanted is None or not found[wanted]:
        key = "data.split" if default == "train" else "validation.split"
        have = either(split for split in found if found[split]) if any(found.values()) else "none"
        raise ConfigError(
            f'no file is in the split "{source.split or default}". Set {key} to one that has files '
            f"({have}), or name the files with a glob."
        )
    chosen = found[wanted]
    held_out = splits.look_held_out(chosen) if wanted == default == "train" else []
    if 0 < len(held_out) < len(chosen):
        logger.warning(
            "The training data includes %s, whose name suggests held-out data. If it is, leave it "
            "out with data.split or a narrower glob.",
            some(map(listing.show, held_out), 3),
        )
    groups, read = {f"the {split} split": files for split, files in found.items()}, set(chosen)
    groups["files in other subsets or in no split"] = unplaced
    others = {what: [each for each in files if each not in read] for what, files in groups.items()}
    return chosen, [f"{what} ({some(files, 2)})" for what, files in others.items() if files]


def _drop_repeats(listing: Listing, files: dict[str, File]) -> None:
    seen = set()
    for name in sorted(files, key=listing.is_link):  # a file is read under its own name
        file = files[name]
        if (identity := file.inode or file.identity) in seen:
            listing.left_out["a link to what is already read"].append(name)
            del files[name]
        seen.add(identity)


def _drop_strays(
    listing: Listing, files: dict[str, File], column: str, token_dtype: str | None, cache: Cache
) -> None:
    """Remove what only describes the data, such as a stats.json beside Parquet files."""
    sizes: collections.Counter[str] = collections.Counter()
    for name, file in files.items():
        sizes[posixpath.splitext(name)[1].lower()] += file.size
    has_ids = any(file.kind in formats.HEADER_READERS for file in files.values())
    main = None if has_ids or not files else max(sizes, key=sizes.__getitem__)

    def has_more_conversations(file: File) -> bool:
        chosen = [each for name, each in files.items() if main and name.lower().endswith(main)]
        return all(
            conversation_column(each, column, cache) is not None for each in ([file], chosen)
        ) and not only_counts_conversations(file, column, cache)

    for name, file in list(files.items()):
        extension = posixpath.splitext(name)[1].lower()
        if len(files) == 1 or (extension == main and not _is_about_data(name, main)):
            continue
        if (extension == ".txt" and _is_about_data(name, main)) or (
            extension in (".json", ".csv")
            and probe(file, column, cache)[0] == "other"
            and not has_more_conversations(file)
        ):
            listing.left_out["a note on the data, and not a part of it"].append(name)
            del files[name]
    if token_dtype is None and any(file.kind in formats.ROW_READERS for file in files.values()):
        for name in [name for name in files if files[name].kind == ".bin"]:
            if not files[name].index:  # beside text, nothing says that it holds ids
                listing.left_out["not data in a known format"].append(name)
                del files[name]


def _is_about_data(name: str, main_extension: str | None) -> bool:
    """Tell a note by its name. Among .txt files, a README.txt is a document like any other."""
    return main_extension != ".txt" and bool(_ABOUT_DATA.fullmatch(posixpath.basename(name)))


def _content(name: str, files: list[File], column: str, cache: Cache) -> tuple[str, str]:
    """Return what the files hold, and the column that holds it."""
    rows = [file for file in files if file.kind in formats.ROW_READERS]
    if not rows:
        return "token files", ""
    if len(rows) < len(files):
        raise _two_kinds(name, "token files", rows)
    if (found := conversation_column(rows, column, cache)) is not None:
        if texts := [file for file in rows if file.kind == ".txt"]:
            raise _two_kinds(name, "conversations", texts)
        return "conversations", found
    if found := id_column(rows, column, cache):
        return "id rows", found
    return "text", column


def _two_kinds(name: str, other: str, texts: list[File]) -> ConfigError:
    return ConfigError(
        f'The dataset "{name}" has both {other} and text ({some(file.name for file in texts)}). '
        "Choose one kind with a glob, or list each under [[data.sources]]."
    )
