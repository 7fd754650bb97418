"""Defines the two errors that are reported without a traceback, and helps to word their messages.

A message may quote any path or URL, because the credentials in it are hidden here.
"""

import difflib
import errno
import json
from collections.abc import Iterable

from titanlite.redaction import redact

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class ConfigError(Exception):
    """Reports faults in the config or in an input file.

    Each problem names the key or the file, the value, and the remedy.
    """

    exit_status = 2

    def __init__(self, *problems: str) -> None:
        self.problems = tuple(map(redact, problems))
        super().__init__(*self.problems)

    def __str__(self) -> str:
        if len(self.problems) == 1:
            return self.problems[0]
        return "\n  - ".join([f"{len(self.problems)} problems:", *self.problems])


class RunError(Exception):
    """Reports that work has begun and cannot go on, for a reason that the message gives in full."""

    exit_status = 1

    def __init__(self, message: str) -> None:
        super().__init__(redact(message))


def from_os_error(error: OSError) -> ConfigError | RunError:
    """Put a failure of the operating system into words. One that names a file is bad input."""
    if error.errno in NO_ROOM:
        return RunError(f"A write failed: {error}. Make room, and launch the same command again.")
    if error.filename is not None and error.errno != errno.EIO:
        files = " or ".join(f'"{each}"' for each in (error.filename, error.filename2) if each)
        return ConfigError(f"{files or 'An empty path'} cannot be used: {error.strerror}.")
    return RunError(f"Reading or writing failed: {str(error) or type(error).__name__}")


def show(value: object) -> str:
    """Write a config value much as TOML would."""
    if isinstance(value, dict):
        return f"{{{', '.join(f'{key} = {show(each)}' for key, each in value.items())}}}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(show, value))}]"
    return "unset" if value is None else json.dumps(value, default=str, ensure_ascii=False)


def either(choices: Iterable[object]) -> str:
    """Join the choices as in "1, 2 or 4"."""
    *rest, last = map(str, choices)
    return f"{', '.join(rest)} or {last}" if rest else last


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """Suggest the nearest known word, in a sentence with a leading space, if any is near."""
    by_lower = {each.lower(): each for each in known}
    nearest = difflib.get_close_matches(word.lower(), by_lower, n=1)
    return f" Did you mean {by_lower[nearest[0]]}?" if nearest else ""
