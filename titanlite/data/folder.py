"""Writes and reads token folders, which hold the shards of one tokenized source and a manifest.

A token folder can be trained on anywhere, without the text. The manifest names the tokenizer that
made it, and gives each shard's checksum. For conversations it names the chat template too.
"""

import contextlib
import dataclasses
import itertools
import json
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from titanlite.data.cache import Cache, publishing
from titanlite.data.chat import ChatEncoder
from titanlite.data.conversation_shards import EXTENSION, ConversationShard, open_shard
from titanlite.data.files import File
from titanlite.data.listing import MANIFEST, Listing
from titanlite.data.shards import Checker, Counts
from titanlite.data.tokenizer import Tokenizer
from titanlite.data.tokens import Shard
from titanlite.errors import ConfigError

FORMAT = 1
CONVERSATIONS_FORMAT = 2  # so that a release that knows only text refuses them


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
    _write(folder, shards, ".npy", counts, {"format": FORMAT, "tokenizer": tokenizer})


def write_conversation_folder(
    folder: Path,
    shards: Sequence[ConversationShard],
    counts: Counts,
    tokenizer: str,
    chat: ChatEncoder,
) -> None:
    """Write conversations as `write_folder` writes text."""
    made_by = {"tokenizer": tokenizer, "chat_template": chat.template}
    _write(folder, shards, EXTENSION, counts, {"format": CONVERSATIONS_FORMAT, **made_by})


def _write(
    folder: Path,
    shards: Sequence[Shard | ConversationShard],
    extension: str,
    counts: Counts,
    heading: dict[str, object],
) -> None:
    named = {f"{number:05d}{extension}": shard for number, shard in enumerate(shards)}
    manifest = heading | {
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
    with _reporting_damage(name):
        manifest = _manifest(listing)
        made_by = _check_origin(name, manifest, FORMAT, tokenizer)
        files, checksums = _shard_files(listing, manifest)
        shards = dataclasses.replace(checker, token_dtype=None).shards(name, files, None)
        checked = []
        for shard, (file, checksum) in zip(shards, checksums.items(), strict=True):
            if shard.file.local and shard.checksum != checksum:
                raise ValueError(f"{file} does not match its checksum")
            # A shard in a bucket is not read through, and the manifest speaks for it.
            checked.append(dataclasses.replace(shard, checksum=checksum))
        return checked, _counts(manifest), made_by


def is_conversation_folder(listing: Listing) -> bool:
    with _reporting_damage(listing.show("").rstrip("/")):
        manifest = _manifest(listing)
        return manifest["format"] == CONVERSATIONS_FORMAT and "chat_template" in manifest


def read_conversation_folder(
    name: str, listing: Listing, tokenizer: Tokenizer, chat: ChatEncoder, cache: Cache
) -> tuple[list[ConversationShard], Counts]:
    with _reporting_damage(name):
        manifest = _manifest(listing)
        _check_origin(name, manifest, CONVERSATIONS_FORMAT, tokenizer)
        if manifest["chat_template"] != chat.template:
            # The export carries this run's template, which must be the one that the model learns.
            raise ConfigError(
                f"{name} was made with another chat template than this job's. Name the one that "
                "made it in data.chat_template, or tokenize the conversations again."
            )
        files, checksums = _shard_files(listing, manifest)
        pairs = zip(files, checksums.values(), strict=True)
        return [open_shard(file, cache, checksum) for file, checksum in pairs], _counts(manifest)


def _manifest(listing: Listing) -> dict[str, Any]:
    with listing.file(MANIFEST).open() as stream:
        return json.load(stream)


def _counts(manifest: dict[str, Any]) -> Counts:
    return Counts(int(manifest["documents"]), int(manifest["blank"]))


def _check_origin(
    name: str, manifest: dict[str, Any], version: int, tokenizer: Tokenizer
) -> Tokenizer:
    if manifest["format"] != version:
        raise ConfigError(
            f"{name} has format {manifest['format']}, and this titanlite reads {FORMAT} for text "
            f"and {CONVERSATIONS_FORMAT} for conversations. Upgrade it."
        )
    if (made_by := tokenizer.matching(manifest["tokenizer"])) is None:
        raise ConfigError(
            f"{name} was made with another tokenizer than model.tokenizer_path names. Name the "
            "one that made it, or tokenize the text again."
        )
    return made_by


def _shard_files(listing: Listing, manifest: dict[str, Any]) -> tuple[list[File], dict[str, str]]:
    checksums = {entry["file"]: entry["sha256"] for entry in manifest["shards"]}
    if not checksums:
        raise ValueError("it lists no shard")
    if missing := [each for each in checksums if not listing.has(each)]:
        raise ValueError(f"{missing[0]} is missing")
    return [listing.file(each) for each in checksums], checksums


@contextlib.contextmanager
def _reporting_damage(name: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise ConfigError(
            f"The token folder {name} is damaged ({error}). Copy or tokenize it again."
        ) from None
