"""Asks the Hugging Face Hub which files a dataset has, and reads them by ranges."""

import contextlib
import logging
import os
import posixpath
import re
from collections.abc import Iterator

from titanlite.data.files import File, retrying
from titanlite.errors import ConfigError


def could_be_id(name: str) -> bool:
    """Tell whether a name may be a Hub id. One under an existing folder is a mistyped path."""
    is_well_formed = bool(re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name))
    return is_well_formed and not os.path.lexists(name.partition("/")[0])


@contextlib.contextmanager
def asking(what: str) -> Iterator[None]:
    """Keep the Hub's clients quiet, and turn their many kinds of error into one that we word."""
    from huggingface_hub import utils

    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    try:
        with utils.disable_progress_bars() or contextlib.nullcontext():
            yield
    except Exception as error:
        raise ConfigError(
            f"{what} is not a local path, and the Hugging Face Hub did not supply it: "
            f"{' '.join(str(error).split())} Check the name and the connection; a gated or private "
            "repository needs `hf auth login`."
        ) from None


def dataset_commit(repo: str, revision: str | None) -> str:
    from huggingface_hub import HfApi

    with asking(f'The dataset "{repo}"'):
        return str(HfApi().dataset_info(repo, revision=revision, expand=["sha"], timeout=60).sha)


def dataset_files(
    repo: str, commit: str, subset: str | None, split: str
) -> list[tuple[str, int, str]]:
    """Return each file's name, size and content id. `datasets` knows the subsets and splits."""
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


def dataset_file(
    repo: str, commit: str, name: str, size: int, content_id: str, retries: int
) -> File:
    from huggingface_hub import hf_hub_url
    from huggingface_hub.utils import build_hf_headers, get_session

    url, shown = hf_hub_url(repo, name, repo_type="dataset", revision=commit), f"{repo}/{name}"

    def request(offset: int, count: int) -> bytes:
        wanted = {"Range": f"bytes={offset}-{offset + count - 1}", "Accept-Encoding": "identity"}
        response = get_session().get(url, headers=build_hf_headers() | wanted, timeout=30)
        status, content = response.status_code, response.content
        if status not in (200, 206) or len(content) != count:
            raise OSError(f"HTTP {status} with {len(content):,} bytes, for {count:,} asked")
        return content

    def fetch(offset: int, count: int) -> bytes:
        return retrying(lambda: request(offset, count), f"Reading {shown}", retries)

    return File(shown, size, content_id, fetch, identity=f"{shown}@{commit}")
