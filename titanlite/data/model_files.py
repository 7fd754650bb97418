"""Fetches a model's files by name, from a local folder, a folder at a URL, or the Hugging Face Hub.

Files are asked for one by one, because a mirror of the Hub may serve them and not list them.
"""

import contextlib
import json
import os
import re
from pathlib import Path, PurePosixPath
from typing import Any, ClassVar

from filelock import FileLock

from titanlite import storage
from titanlite.data import hub
from titanlite.data.order import digest
from titanlite.errors import ConfigError
from titanlite.log import logger
from titanlite.redaction import redact


def cache_folder(kind: str) -> Path:
    """Return where this host keeps files of one kind, all of which can be made again."""
    home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.path.expanduser(home), "titanlite", kind)


def parse_json(content: bytes, where: str) -> dict[str, Any]:
    try:
        table = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise ConfigError(
            f"{where} cannot be read as JSON ({error}). Copy or download it again."
        ) from None
    if not isinstance(table, dict):
        raise ConfigError(f"{where} does not hold a JSON object. Copy or download it again.")
    return table


def dump_json(table: dict[str, Any]) -> bytes:
    return (json.dumps(table, indent=2) + "\n").encode()


def tokenizer_settings(files: dict[str, bytes]) -> dict[str, Any]:
    """Return the settings that transformers reads from a tokenizer's files."""
    settings: dict[str, Any] = {}
    for name in ("tokenizer_config.json", "special_tokens_map.json"):
        if "added_tokens_decoder" not in settings:  # with that, transformers skips the older file
            settings |= parse_json(files.get(name, b"{}"), name)
    return settings


class Folder:
    """A local folder. Its subclasses download a file when it is first asked for."""

    hub_id: str | None = None

    def __init__(self, location: str) -> None:
        self.location = os.path.expanduser(location)

    def __str__(self) -> str:
        return redact(self.location)

    def path(self, name: str) -> Path | None:
        """Return a local path with the file's content, or None if there is no such file."""
        path = Path(self.location, name)
        # A link whose target is gone counts as a file, so that reading it is an error.
        return path if path.is_file() or path.is_symlink() else None

    def names(self, subfolder: str = "") -> list[str]:
        """Return the names of a subfolder's files, as far as they can be listed."""
        return _files_in(Path(self.location, subfolder))

    def read(self, *names: str) -> dict[str, bytes]:
        """Return the content of those of the files that exist."""
        paths = {name: self.path(name) for name in names}
        return {name: path.read_bytes() for name, path in paths.items() if path}

    def read_modules(self, settings: dict[str, Any]) -> dict[str, bytes]:
        """Return the Python files that the settings' auto_map names, to be copied and never run."""
        modules = re.findall(r"'(\w+)\.\w+'", repr(settings.get("auto_map")))
        return self.read(*(f"{module}.py" for module in modules))


class UrlFolder(Folder):
    """A folder in a bucket, or wherever else fsspec reaches. Each host downloads a file once."""

    def __init__(self, location: str) -> None:
        super().__init__(location)
        self._filesystem, self._root = storage.open_url(location)

    def path(self, name: str) -> Path | None:
        remote, what = f"{self._root.rstrip('/')}/{name}", f"Reading {name} in {self}"
        try:
            facts = storage.retrying(lambda: self._filesystem.info(remote), what)
        except FileNotFoundError:
            return None
        if facts["type"] != "file":
            return None
        # The facts hold the file's size and its time or ETag, so a changed file is fetched again.
        version = digest(self.location, name, sorted(map(str, facts.items())))
        local = cache_folder("downloads") / version / PurePosixPath(name).name
        local.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{local}.lock"):
            if not local.exists():
                partial = Path(f"{local}.partial")
                try:
                    storage.retrying(lambda: self._filesystem.get_file(remote, str(partial)), what)
                    partial.replace(local)
                finally:
                    partial.unlink(missing_ok=True)
        return local

    def names(self, subfolder: str = "") -> list[str]:
        remote = f"{self._root.rstrip('/')}/{subfolder}"
        try:
            entries = storage.retrying(
                lambda: self._filesystem.ls(remote, detail=True), f"Listing {self}"
            )
        except (FileNotFoundError, NotADirectoryError):
            return []
        return sorted(PurePosixPath(e["name"]).name for e in entries if e["type"] == "file")


class HubFolder(Folder):
    """The main branch of a model on the Hub, or its cached copy if the Hub cannot be reached."""

    # A launch opens a model several times, and a mirror's answers are not in the Hub's cache.
    _missing: ClassVar[set[tuple[str, str]]] = set()  # by commit, which never changes

    def __init__(self, location: str, what: str) -> None:
        from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url

        super().__init__(location)
        self.hub_id, self._what = location, what
        self._commit: str | None = None
        self._online = True
        with hub.asking(what):
            try:
                self._commit = get_hf_file_metadata(hf_hub_url(location, "config.json")).commit_hash
            except Exception as error:
                if _means_no_such_file(error):  # a tokenizer needs no config.json
                    return
                if self._snapshot() is None:
                    raise
                self._online = False
                if not constants.HF_HUB_OFFLINE:
                    logger.warning(
                        "Using the cached files of %s, because the Hub did not answer (%s).",
                        location,
                        storage.describe(error),
                    )

    def path(self, name: str) -> Path | None:
        from huggingface_hub import hf_hub_download, try_to_load_from_cache

        if (self._commit, name) in self._missing:
            return None
        if self._commit or not self._online:
            cached = try_to_load_from_cache(self.location, name, revision=self._commit)
            if cached is not None or not self._online:  # the cache also knows what is missing
                return Path(cached) if isinstance(cached, str) else None
        with hub.asking(self._what):
            try:
                path = Path(str(hf_hub_download(self.location, name)))
            except Exception as error:
                # Only the Hub's own word counts: without one of its files, a tokenizer is another.
                if not _means_no_such_file(error):
                    raise
                if self._commit:
                    self._missing.add((self._commit, name))
                return None
        if self._commit and self._commit not in path.parts:
            raise ConfigError(f"{self} changed on the Hub while it was being read. Start again.")
        return path

    def names(self, subfolder: str = "") -> list[str]:
        from huggingface_hub import HfApi

        if self._online:
            with contextlib.suppress(ConfigError), hub.asking(self._what):
                listed = HfApi().list_repo_files(self.location, revision=self._commit)
                paths = map(PurePosixPath, listed)
                return sorted(p.name for p in paths if p.parent == PurePosixPath(subfolder))
        snapshot = self._snapshot()
        return _files_in(snapshot / subfolder) if snapshot else []

    def _snapshot(self) -> Path | None:
        """Return the folder of the Hub's cache that holds the main branch, if there is one."""
        from huggingface_hub import try_to_load_from_cache

        for name in ("config.json", "tokenizer_config.json", "tokenizer.json", "tokenizer.model"):
            if isinstance(cached := try_to_load_from_cache(self.location, name), str):
                return Path(cached).parent
        return None


def open_folder(location: str, what: str) -> Folder:
    """Return the folder at a URL, a Hub id or a local path. `what` names it in messages."""
    if storage.is_url(location):
        return UrlFolder(location)
    if hub.could_be_id(location) and not Path(location).exists():
        return HubFolder(location, what)
    return Folder(location)


def _files_in(folder: Path) -> list[str]:
    entries = folder.iterdir() if folder.is_dir() else ()
    return sorted(each.name for each in entries if each.is_file())


def _means_no_such_file(error: BaseException) -> bool:
    """Tell whether the Hub answered 404 for a file. A mirror gives only the status, not why."""
    from huggingface_hub.errors import RepositoryNotFoundError

    responses = (getattr(each, "response", None) for each in (error, error.__cause__))
    not_found = any(each is not None and each.status_code == 404 for each in responses)
    return not_found and not isinstance(error, RepositoryNotFoundError)
