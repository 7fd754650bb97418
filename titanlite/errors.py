"""The two errors that the command line reports without a traceback."""

import difflib
import json
from collections.abc import Iterable


class ConfigError(Exception):
    """A fault in the config or in an input file. Each problem names the key or file, the value and the remedy."""

    exit_status = 2

    def __init__(self, *problems: str) -> None:
        super().__init__(*problems)
        self.problems = problems

    def __str__(self) -> str:
        if len(self.problems) == 1:
            return self.problems[0]
        return "\n  - ".join([f"{len(self.problems)} problems:", *self.problems])


class RunError(Exception):
    """A run that began and cannot go on, for a reason that the message states in full."""

    exit_status = 1


def show(value: object) -> str:
    """A config value as TOML would have it."""
    return "unset" if value is None else json.dumps(value, default=str, ensure_ascii=False)


def either(choices: Iterable[object]) -> str:
    """`1, 2 or 4`."""
    *rest, last = map(str, choices)
    return f"{', '.join(rest)} or {last}" if rest else last


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence, with a leading space, that suggests the nearest known word; empty if none is near."""
    by_lower = {each.lower(): each for each in known}
    nearest = difflib.get_close_matches(word.lower(), by_lower, n=1)
    return f" Did you mean {by_lower[nearest[0]]}?" if nearest else ""
