"""Finds the files that a path, a glob or a URL names, and records all that it passes over.

Python's glob is not used, since it hides folders that cannot be read and follows links in circles.
"""

import collections
import fnmatch
import glob
import os
import posixpath
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from titanlite import storage
from titanlite.data.files import File, local_file, retrying, url_file
from titanlite.errors import ConfigError
from titanlite.redaction import redact

MANIFEST = "titanlite_tokens.json"  # it makes a folder a token folder
_OUTPUT_MARKS = {".titanlite-lock", "titanlite.json"}  # of a run's folder, and of a checkpoint


class _Entry(NamedTuple):
    name: str
    is_folder: bool
    is_link: bool = False


class Listing:
    """Holds the matching files by their names under a root, which is the path up to any glob."""

    def __init__(
        self, location: str, outputs: Iterable[str] = (), retries: int = storage.RETRIES
    ) -> None:
        """`outputs` are the places that this job writes to, whose files are not data."""
        location = re.sub("^file://", "", location)
        self.is_local = not storage.is_url(location)
        self._store = _Disk(location) if self.is_local else _Url(location, retries)
        self._outputs = {each.rstrip("/") for each in map(self._store.canonical, outputs)}
        self.names: list[str] = []
        self.left_out: dict[str, list[str]] = collections.defaultdict(list)  # names by reason
        path = self._store.path
        found = self._store.type_of(path)
        self.is_folder = found == "directory"
        if self.is_folder:
            self._root = path
            self._walk(["**"])
        elif found is None and glob.has_magic(path):
            parts = path.split("/")
            fixed = next(number for number, part in enumerate(parts) if glob.has_magic(part))
            self._root = "/".join([*parts[:fixed], ""])
            # A folder that matches is searched to any depth.
            last = "*" if parts[-1] in ("", "**") else parts[-1]
            if self._store.type_of(self._root) == "directory":
                self._walk([*(each for each in parts[fixed:-1] if each.strip(".")), last, "**"])
        else:
            self._root, name = self._store.split(path)
            # Megatron's own configs name a dataset without its extension.
            if found or self.has(name := f"{name}.bin"):
                self.names = [name]

    @property
    def root_is_output(self) -> bool:
        return self._store.canonical(self._store.show(self._root)).rstrip("/") in self._outputs

    def show(self, name: str) -> str:
        return redact(self._store.show(self._path(name)))

    def has(self, name: str) -> bool:
        """Tell whether there is such a file under the root, whether or not it matches."""
        return self._store.type_of(self._path(name)) == "file"

    def is_link(self, name: str) -> bool:
        return self.is_local and os.path.islink(self._path(name))

    def file(self, name: str) -> File:
        return self._store.file(self._path(name))

    def _path(self, name: str) -> str:
        return posixpath.join(self._root, name).removeprefix("./")

    def _walk(self, pattern: list[str]) -> None:
        folders = collections.deque([("", _past_stars(pattern, {0}))])
        visited: set[str] = set()
        while folders:
            folder, states = folders.popleft()
            real = self._store.canonical(self._store.show(self._path(folder))).rstrip("/")
            if not folder:
                root = real
            elif real in visited or f"{root}/".startswith(f"{real}/"):
                self.left_out["a link to what is already read"].append(folder)
                continue
            visited.add(real)
            entries = [] if folder and real in self._outputs else self._entries(folder)
            marks = _OUTPUT_MARKS | ({MANIFEST} if self.is_folder else set())
            if folder and (real in self._outputs or marks & {each.name for each in entries}):
                self.left_out["titanlite's own output"].append(folder)
                continue
            for entry in entries:
                name, after = posixpath.join(folder, entry.name), _step(pattern, states, entry.name)
                if not entry.is_folder and len(pattern) in after:
                    self.names.append(name)
                elif entry.is_folder and after and entry.name != "lost+found":
                    # Links come last, so that a folder is read under its own name.
                    (folders.append if entry.is_link else folders.appendleft)((name, after))
        self.names.sort()

    def _entries(self, folder: str) -> list[_Entry]:
        try:
            return sorted(self._store.entries(self._path(folder)))
        except OSError as error:
            raise ConfigError(
                f"The folder {self.show(folder)} cannot be read ({error.strerror or error}). "
                "Repair that, or name the other files with a glob."
            ) from None


def _step(pattern: list[str], states: set[int], name: str) -> set[int]:
    """Match one more part of a path. A state is how many parts of the pattern may be used up."""
    after = set()
    for at in states - {len(pattern)}:
        if name.startswith(".") and not pattern[at].startswith("."):
            continue  # as in a shell, hidden files have to be asked for
        if fnmatch.fnmatchcase(name, pattern[at]):
            after.add(at if pattern[at] == "**" else at + 1)
    return _past_stars(pattern, after)


def _past_stars(pattern: list[str], states: set[int]) -> set[int]:
    """Add the states that follow from `**` matching nothing."""
    for at, part in enumerate(pattern):
        if part == "**" and at in states:
            states.add(at + 1)
    return states


class _Disk:
    """Answers a listing's questions about local paths, as _Url does about a URL's."""

    def __init__(self, location: str) -> None:
        self.path = os.path.expanduser(location)

    def split(self, path: str) -> tuple[str, str]:
        return os.path.split(path)

    def file(self, path: str) -> File:
        return local_file(path)

    def show(self, path: str) -> str:
        return path or "."

    def canonical(self, location: str) -> str:
        """Return the one name that all the names of a place share."""
        return os.path.realpath(os.path.expanduser(location))

    def type_of(self, path: str) -> str | None:
        """Return "file", "directory", or None if there is nothing."""
        try:
            os.lstat(path or ".")
        except PermissionError as error:
            raise ConfigError(f"{path} cannot be reached ({error.strerror}).") from None
        except (OSError, ValueError):
            return None
        return "directory" if os.path.isdir(path or ".") else "file"

    def entries(self, folder: str) -> list[_Entry]:
        with os.scandir(folder or ".") as found:
            return [
                _Entry(each.name, os.path.isdir(each), True)
                if each.is_symlink()
                else _Entry(each.name, each.is_dir())
                for each in found
            ]


class _Url:
    def __init__(self, url: str, retries: int) -> None:
        self._filesystem, self.path = storage.open_url(url)
        self._url, self._retries = url, retries
        self._infos: dict[str, dict[str, Any]] = {}
        self._listed: set[str] = set()

    def split(self, path: str) -> tuple[str, str]:
        address, mark, query = path.partition("?")  # a signed URL's query may hold slashes
        folder, name = posixpath.split(address)
        return folder, name + mark + query

    def show(self, path: str) -> str:
        """Return a path's URL, as the user would write it."""
        if storage.is_url(path):  # a web server's paths are whole URLs
            return path
        first, mark, outer = self._url.partition("::")  # as in zip://a.csv::s3://bucket/a.zip
        if "://" not in first:
            first, mark, outer = self._url, "", ""
        protocol, _, place = first.partition("://")
        host = place.rstrip("/").removesuffix(self.path.strip("/")).rstrip("/")
        return f"{protocol}://{posixpath.join(host, path.lstrip('/'))}{mark}{outer}"

    def canonical(self, location: str) -> str:
        return location

    def type_of(self, path: str) -> str | None:
        if path not in self._infos and self.split(path)[0].rstrip("/") not in self._listed:
            try:
                self._infos[path] = self._ask(self._filesystem.info, path) | {"name": path}
            except FileNotFoundError:
                return None
        if path not in self._infos:
            return None
        # To a web server, the page that lists a folder is a file.
        return "directory" if path.endswith("/") else self._infos[path]["type"]

    def entries(self, folder: str) -> list[_Entry]:
        entries = []
        for info in self._ask(self._filesystem.ls, folder, detail=True):
            path = info["name"].rstrip("/")
            if path.strip("/") != folder.strip("/"):  # a console makes a folder as an empty object
                entries.append(_Entry(posixpath.basename(path), info["type"] == "directory"))
                self._infos[posixpath.join(folder, entries[-1].name)] = info
        self._listed.add(folder.rstrip("/"))
        return entries

    def file(self, path: str) -> File:
        try:
            if self._infos.get(path, {}).get("size") is None:
                self._infos[path] = self._ask(self._filesystem.info, path) | {"name": path}
        except FileNotFoundError:
            raise ConfigError(f"{redact(self.show(path))} does not exist.") from None
        return url_file(self._filesystem, self._infos[path], self.show(path), self._retries)

    def _ask(self, method: Any, path: str, **options: Any) -> Any:
        what = f"Listing {self.show(path)}"
        return retrying(lambda: method(path, **options), what, self._retries)
