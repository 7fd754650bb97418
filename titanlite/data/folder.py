"""Writes and reads token folders, which hold the shards of one tokenized source and a manifest.

A token folder can be trained on anywhere, without the text. The manifest names the tokenizer that
made it, and gives each shard's checksum.
"""

import contextlib
import dataclasses
import itertools
import json
import shutil
from collections.abc import Sequence
from pathlib import Path

from titanlite.data.cache import publishing
from titanlite.data.listing import MANIFEST, Listing
from titanlite.data.shards import Checker, Counts
from titanlite.data.tokenizer import Tokenizer
from titanlite.data.tokens import Shard
from titanlite.errors import ConfigError

FORMAT = 1


def check_is_free(folder: Path) -> None:
    """Refuse a folder that holds anything but the remains of a write that was killed."""
    if folder.exists() and not folder.is_dir():
        raise ConfigError(f"--out {folder} is a file. Name a new folder.")
    names = {path.name for path in folder.iterdir()} - {"lost+found"} if folder.exists() else set()
    if names - {path.name for path in _remains(folder)}:
        raise ConfigError(f"--out {folder} is not empty. Name a new folder.")


def _remains(folder: Path) -> list[Path]:
    """Return the files of a write that lacks some of the shards that its manifest lists."""
    names = [MANIFEST]
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
        names += [each["file"] for each in json.loads((folder / MANIFEST).read_bytes())["shards"]]
    if all((folder / name).exists() for name in names) or not folder.is_dir():
        return []
    return [
        path
        for path in folder.iterdir()
        if path.name in names or (path.suffix == ".partial" and Path(path.stem).stem in names)
    ]


def write_folder(folder: Path, shards: Sequence[Shard], counts: Counts, tokenizer: str) -> None:
    """Write into a new or empty folder, which may be a mount point. A failure leaves nothing.

    `tokenizer` is the fingerprint of the one that made the ids.
    """
    named = {f"{number:05d}.npy": shard for number, shard in enumerate(shards)}
    manifest = {
        "format": FORMAT,
        "tokenizer": tokenizer,
        "documents": counts.documents,
        "blank": counts.blank,
        "shards": [{"file": name, "sha256": shard.checksum} for name, shard in named.items()],
    }
    check_is_free(folder)
    made = list(itertools.takewhile(lambda each: not each.exists(), [folder, *folder.parents]))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for path in _remains(folder):
            path.unlink()
        # The manifest goes first. Without it, half a copy would pass for plain .npy files.
        with publishing(folder / MANIFEST) as out:
            out.write(f"{json.dumps(manifest, indent=2)}\n".encode())
        for name, shard in named.items():
            with shard.file.open() as source, publishing(folder / name) as out:
                shutil.copyfileobj(source, out, 4 << 20)
    except BaseException:
        with contextlib.suppress(OSError):
            for name in (*named, MANIFEST):
                (folder / name).unlink(missing_ok=True)
            for each in made:
                each.rmdir()
        raise


def read_folder(
    name: str, listing: Listing, tokenizer: Tokenizer, checker: Checker
) -> tuple[list[Shard], Counts, Tokenizer]:
    """Return the shards, their counts, and the reading of the tokenizer's files that made them."""
    try:
        with listing.file(MANIFEST).open() as stream:
            manifest = json.load(stream)
        if manifest["format"] != FORMAT:
            raise ConfigError(
                f"{name} has format {manifest['format']}, and this titanlite reads {FORMAT}. "
                "Upgrade it."
            )
        if (made_by := tokenizer.matching(manifest["tokenizer"])) is None:
            raise ConfigError(
                f"{name} was made with another tokenizer than model.tokenizer_path names. Name the "
                "one that made it, or tokenize the text again."
            )
        checksums = {entry["file"]: entry["sha256"] for entry in manifest["shards"]}
        if missing := [each for each in checksums if not listing.has(each)]:
            raise ValueError(f"{missing[0]} is missing")
        files = [listing.file(each) for each in checksums]
        shards = dataclasses.replace(checker, token_dtype=None).shards(name, files, None)
        checked = []
        for shard, (file, checksum) in zip(shards, checksums.items(), strict=True):
            if shard.file.local and shard.checksum != checksum:
                raise ValueError(f"{file} does not match its checksum")
            # A shard in a bucket is not read through, and the manifest speaks for it.
            checked.append(dataclasses.replace(shard, checksum=checksum))
        return checked, Counts(int(manifest["documents"]), int(manifest["blank"])), made_by
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise ConfigError(
            f"The token folder {name} is damaged ({error}). Copy or tokenize it again."
        ) from None
