"""The Hugging Face Hub: which files a dataset has, and reading one through dropped connections."""

import contextlib
import io
import logging
import posixpath
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from titanlite.data.prefetch import pause
from titanlite.errors import ConfigError, RunError
from titanlite.log import logger

READ_BYTES = 4 << 20
FIRST_WAIT_SECONDS = 0.5


def could_be_id(name: str) -> bool:
    """A name under an existing folder is a mistyped path, and is not sent to the Hub."""
    return (
        bool(re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name))
        and not Path(name.partition("/")[0]).exists()
    )


@contextlib.contextmanager
def asking(what: str) -> Iterator[None]:
    """Quiet, and with one kind of error: the classes that the clients raise differ from release to release."""
    from huggingface_hub import utils

    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    try:
        with utils.disable_progress_bars() or contextlib.nullcontext():
            yield
    except Exception as error:
        raise ConfigError(
            f"{what} is not a local path, and the Hugging Face Hub did not supply it: {' '.join(str(error).split())} "
            "Check the name and the connection; a gated or private repository needs `hf auth login`."
        ) from None


def dataset_commit(repo: str, revision: str | None) -> str:
    from huggingface_hub import HfApi

    with asking(f'The dataset "{repo}"'):
        return str(HfApi().dataset_info(repo, revision=revision, expand=["sha"], timeout=60).sha)


def dataset_files(
    repo: str, commit: str, subset: str | None, split: str
) -> list[tuple[str, int, str]]:
    """The name, size and content id of each file. `datasets` knows how a repository declares subsets and splits."""
    import datasets
    from huggingface_hub import HfApi
    from huggingface_hub.hf_api import RepoFile

    datasets.disable_progress_bars()
    datasets.logging.set_verbosity_error()
    with asking(f'The dataset "{repo}"'):
        splits = datasets.load_dataset_builder(repo, subset, revision=commit).config.data_files
        names = {url.partition(f"@{commit}/")[2] for url in splits.get(split, [])}
        entries = [
            entry
            for folder in {posixpath.dirname(name) for name in names}
            for entry in HfApi().list_repo_tree(
                repo, folder or None, revision=commit, repo_type="dataset"
            )
        ]
    if not names:
        raise ConfigError(
            f'The dataset "{repo}" has no split "{split}". It has: {", ".join(map(str, splits))}.'
        )
    found = {entry.path: entry for entry in entries if isinstance(entry, RepoFile)}
    return [(name, found[name].size, found[name].blob_id) for name in sorted(names)]


def open_dataset_file(
    repo: str, commit: str, name: str, size: int, retries: int
) -> io.BufferedReader:
    from huggingface_hub import hf_hub_url

    url = hf_hub_url(repo, name, repo_type="dataset", revision=commit)
    return io.BufferedReader(_RemoteFile(url, size, retries), READ_BYTES)


class _RemoteFile(io.RawIOBase):
    """Each read is one range request that arrives whole or is repeated, so the parser above never sees a fault."""

    def __init__(self, url: str, size: int, retries: int) -> None:
        self._url, self._size, self._retries, self._at = url, size, retries, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def readinto(self, buffer: Any) -> int:
        count = max(0, min(len(buffer), self._size - self._at, 8 * READ_BYTES))
        if count:
            buffer[:count] = self._fetch(count)
            self._at += count
        return count

    def _fetch(self, count: int) -> bytes:
        from huggingface_hub.utils import build_hf_headers, get_session

        headers = build_hf_headers() | {
            "Range": f"bytes={self._at}-{self._at + count - 1}",
            "Accept-Encoding": "identity",
        }
        pause()
        for attempt in range(self._retries + 1):
            try:
                response = get_session().get(self._url, headers=headers, timeout=30)
                if response.status_code in (200, 206) and len(response.content) == count:
                    return response.content
                fault = f"HTTP {response.status_code} with {len(response.content):,} bytes, for {count:,} asked"
            except Exception as error:  # requests or httpx, by the release of huggingface_hub
                fault = f"{type(error).__name__}: {error}"
            if attempt < self._retries:
                logger.warning(
                    "Reading %s failed (%s). Retry %d of %d.",
                    self._url,
                    fault,
                    attempt + 1,
                    self._retries,
                )
                pause(FIRST_WAIT_SECONDS * 2 ** min(attempt, 5))
        raise RunError(
            f"{self._url} could not be read after data.retries = {self._retries} retries ({fault}). "
            "Check the connection and your access to the dataset, then resume."
        )
