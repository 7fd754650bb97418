"""Reaches files at a URL, such as s3://bucket/tokens, through fsspec, and repeats failed requests.

Credentials are found as each store's own tools find them: in the environment, in their config
files, or in fsspec's. A URL may hold some too, so show one only through `redact`.
"""

import re
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from titanlite.errors import ConfigError, RunError
from titanlite.log import logger
from titanlite.redaction import redact

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

T = TypeVar("T")

RETRIES = 8  # about a minute of waiting in all
FIRST_WAIT_SECONDS = 0.5
_URL = re.compile(r"(\w+::)*(?P<protocol>[A-Za-z][\w+.-]*)://")
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}
_ANSWERS = (FileNotFoundError, FileExistsError, IsADirectoryError, NotADirectoryError)


def is_url(location: object) -> bool:
    """Tell whether a location names a protocol. Pass the string: a Path folds "//" into "/"."""
    return bool(_URL.match(str(location)))


def open_url(url: str) -> tuple["AbstractFileSystem", str]:
    """Return the filesystem that serves a URL, and the URL's path in it.

    The filesystem remembers no listings, since other processes write to the same store.
    """
    import fsspec

    try:
        filesystem, path = fsspec.url_to_fs(url)
    except ImportError as error:
        match = _URL.match(url)
        extra = _EXTRAS.get(match["protocol"]) if match else None
        remedy = f"Run `pip install 'titanlite[{extra}]'`." if extra else f"{error}."
        raise ConfigError(
            f"{redact(url)} needs a package that is not installed. {remedy}"
        ) from None
    except Exception as error:  # an unknown protocol, or a filesystem that connects at once
        raise ConfigError(
            f"{redact(url)} cannot be opened ({describe(error)}). Give a local path, or a URL "
            "that fsspec knows, such as s3://bucket/folder or gs://bucket/folder."
        ) from None
    if hasattr(filesystem.dircache, "use_listings_cache"):  # the Hub's has a plain dict
        filesystem.dircache.use_listings_cache = False
    return filesystem, path


def retrying(
    request: Callable[[], T],
    what: str,
    retries: int = RETRIES,
    sleep: Callable[[float], None] = time.sleep,
    setting: str = "",
) -> T:
    """Return what `request` returns, and call it again, after growing waits, while it fails.

    `what` opens the messages, as in "Reading s3://bucket/file". That a file is missing or exists
    is an answer and no failure, so those errors pass through, as titanlite's own do. A refusal of
    the credentials, or the last failure, becomes a RunError. `setting` is the key that gave
    `retries`, if one did.
    """
    what = redact(what)
    attempt = 0
    while True:
        try:
            return request()
        except (*_ANSWERS, ConfigError, RunError):
            raise
        except Exception as error:  # every client library has classes of its own
            fault = describe(error)
            if isinstance(error, PermissionError) or "NoCredentials" in type(error).__name__:
                raise RunError(
                    f"{what} was refused ({fault}). Check your credentials and their rights."
                ) from None
            if attempt == retries:
                count = f"{setting} = {retries}" if setting else retries
                raise RunError(
                    f"{what} failed after {count} retries ({fault}). Check the connection and "
                    "your access, then start again."
                ) from None
        logger.warning("%s failed (%s). Retry %d of %d.", what, fault, attempt + 1, retries)
        sleep(FIRST_WAIT_SECONDS * 2 ** min(attempt, 5))
        attempt += 1


def describe(error: BaseException) -> str:
    """Return a client library's error on one line, without credentials."""
    return redact(" ".join(f"{type(error).__name__}: {error}".split()))
