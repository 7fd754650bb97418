"""A token folder: the shards of one tokenized source, with a manifest. It trains anywhere, without the text."""

import json
import shutil
from collections.abc import Sequence
from pathlib import Path

from titanlite.data.cache import Cache, Counts
from titanlite.data.tokenizer import Tokenizer
from titanlite.data.tokens import Shard
from titanlite.errors import ConfigError

FORMAT = 1
MANIFEST = "titanlite_tokens.json"


def write_folder(
    folder: Path, shards: Sequence[Shard], counts: Counts, tokenizer: Tokenizer
) -> None:
    names = [f"{number:05d}.npy" for number in range(len(shards))]
    manifest = {
        "format": FORMAT,
        "tokenizer": tokenizer.fingerprint,
        "documents": counts.documents,
        "blank": counts.blank,
        "shards": [
            {"file": name, "sha256": shard.sha256}
            for name, shard in zip(names, shards, strict=True)
        ],
    }
    folder.mkdir(parents=True, exist_ok=True)
    # The manifest goes first. Without it, half a copy would pass for a folder of plain .npy files.
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")
    for name, shard in zip(names, shards, strict=True):
        shutil.copyfile(shard.path, folder / name)


def read_folder(
    folder: Path, tokenizer: Tokenizer, cache: Cache
) -> tuple[list[Shard], Counts, Tokenizer]:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if manifest["format"] != FORMAT:
            raise ConfigError(
                f"{folder} has format {manifest['format']}, and this titanlite reads {FORMAT}. Upgrade it."
            )
        if (made_by := tokenizer.matching(manifest["tokenizer"])) is None:
            raise ConfigError(
                f"{folder} was made with another tokenizer than model.tokenizer_path names. Name the one that made "
                "it, or tokenize the text again."
            )
        shards = [cache.checked(str(folder / entry["file"])) for entry in manifest["shards"]]
        for shard, entry in zip(shards, manifest["shards"], strict=True):
            if shard.sha256 != entry["sha256"]:
                raise ValueError(f"{entry['file']} does not match its checksum")
        return shards, Counts(manifest["documents"], manifest["blank"]), made_by
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ConfigError(
            f"The token folder {folder} is damaged ({error}). Copy or tokenize it again."
        ) from None
