"""Turns a TOML file and command-line flags into a checked Config, and a Config back into TOML.

The file and the flags each become a list of settings. `torchtitan.translate` merges those into one
table of today's `section.key` names, and that table is validated. Problems are collected on the
way, so that the user sees them all at once.
"""

import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tomli
import tomli_w
from pydantic import ValidationError

from titanlite.config import torchtitan
from titanlite.config.checks import config_problems
from titanlite.config.flags import parse_flags, table_entry
from titanlite.config.limits import MOST_FILE_BYTES, parse_toml, value_problems
from titanlite.config.schema import FIELDS, SECTIONS, Config
from titanlite.config.section import FROM_USER, Settings, Table, alternatives, spelling
from titanlite.errors import ConfigError, did_you_mean, either, show
from titanlite.log import logger
from titanlite.redaction import redact


def load_config(argv: list[str], default_file: str | None = "debug_model") -> Config:
    """Load the job that the flags describe, or raise one ConfigError that lists every problem."""
    problems: list[str] = []
    flags = parse_flags(argv, problems)
    name = dict(flags).get("job.config_file") or default_file
    path = _find_file(str(name)) if name else None
    # A flag such as --optimizer.options.momentum changes one entry of a table, and keeps the rest.
    entries = [(entry, value) for key, value in flags if (entry := table_entry(key))]
    whole_keys = [(key, value) for key, value in flags if not table_entry(key)]
    table = torchtitan.translate(_read_file(path) if path else [], whole_keys, problems)
    for (key, inner), value in entries:
        if isinstance(table.setdefault(key, {}), dict):
            table[key][inner] = value
    return _checked(table | {"job.config_file": path and str(path)}, problems)


def check_config(config: Config) -> Config:
    """Give a Config that was built in Python the checks that a file gets."""
    problems: list[str] = []
    settings = list(config.flat(exclude_unset=True).items())
    return _checked(torchtitan.translate(settings, [], problems), problems)


def to_toml(config: Config) -> str:
    """Write the config as TOML, with every default filled in."""
    unused = {"job": {"config_file"}, "training": {"steps"} if config.training.tokens else set()}
    return tomli_w.dumps(config.model_dump(exclude_none=True, exclude=unused))


def without_secrets(config: Config) -> Config:
    """Return a copy that may be stored or uploaded, because its URLs have no credentials."""

    def clean(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: clean(each) for key, each in value.items()}
        if isinstance(value, list):
            return [clean(each) for each in value]
        if isinstance(value, str):  # TOML cannot hold a file name that is not UTF-8 as it is
            return redact(value).encode(errors="backslashreplace").decode()
        return value

    settings = config.flat(exclude_unset=True, exclude={"validation": {"prompt"}})
    return config.replace(clean(settings))


def shipped_configs() -> dict[str, Path]:
    package = Path(__file__).parents[1]
    # A wheel has them inside the package, and a checkout has them beside it.
    folders = (package / "train_configs", package.parent / "train_configs")
    folder = next(each for each in folders if each.is_dir())
    return {path.stem: path for path in sorted(folder.glob("*.toml"))}


def _find_file(name: str) -> Path:
    path, shipped = Path(os.path.expanduser(name)), shipped_configs()
    try:
        if path.exists() and not path.is_dir():  # a pipe, as from <(...), will do
            return path
    except OSError as error:
        raise ConfigError(f'job.config_file = "{name}" cannot be read: {error.strerror}.') from None
    if name.removesuffix(".toml") in shipped:
        return shipped[name.removesuffix(".toml")]
    raise ConfigError(
        f'job.config_file = "{name}" is not a file.{did_you_mean(path.stem, shipped)} '
        f"Give a path, or one of the shipped configs: {either(shipped)}."
    )


def _read_file(path: Path) -> Settings:
    try:
        with path.open("rb") as file:
            content = file.read(MOST_FILE_BYTES + 1)
        if len(content) > MOST_FILE_BYTES:
            raise ConfigError(
                f"{path} is larger than {MOST_FILE_BYTES >> 20} MiB, the limit for a config. "
                "Is it the right file?"
            )
        text = content.decode("utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")
        settings = list(_flatten("", parse_toml(text, str(path))))
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from None
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error.strerror}.") from None
    except tomli.TOMLDecodeError as error:
        line = redact(text.split("\n")[error.lineno - 1])[:200]
        raise ConfigError(  # the line's repr shows invisible characters
            f"{path} cannot be read as TOML: {error}. Correct the line {line!r}."
        ) from None
    if not settings:
        logger.warning("%s is empty, so every key that no flag sets has its default.", path)
    return settings


def _flatten(prefix: str, table: Table) -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        # A table that is itself the value of a key, such as optimizer.options, stays whole.
        if isinstance(value, dict) and spelling(prefix + key) not in FIELDS:
            yield from _flatten(f"{prefix}{key}.", value)
        else:
            yield prefix + key, value


def _checked(table: Table, problems: list[str]) -> Config:
    config, rejected = _validate(table, problems)
    if "model.name" in rejected:
        rejected.add("model.flavor")
    if "training.tokens" in rejected:
        rejected.add("training.steps")
    # A check that involves a rejected key saw the default in its place, and would mislead.
    problems += [
        each for each in config_problems(config) if not any(key in each for key in rejected)
    ]
    if problems:
        raise ConfigError(*problems)
    return config


def _validate(table: Table, problems: list[str]) -> tuple[Config, set[str]]:
    """Return the config, with defaults in place of the keys that were rejected, and those keys."""
    sections: dict[str, Table] = defaultdict(dict)
    rejected = set()
    for key, value in table.items():
        if key not in FIELDS:
            problems.append(f"{key} is not a config key.{_nearest_key(key)}")
        elif faults := _value_problems(key, value):
            problems += faults
            rejected.add(key)
        else:
            section, name = key.split(".")
            sections[section][name] = value
    for section, values in sections.items():
        try:
            SECTIONS[section].model_validate(values)
        except ValidationError as error:  # a section may have rules that span its keys
            problems += [_describe(section, each) for each in error.errors()]
            rejected |= {f"{section}.{name}" for name in values}
            values.clear()
    return Config.model_validate(sections), rejected


def _value_problems(key: str, value: Any) -> list[str]:
    section, name = key.split(".")
    try:
        valid = SECTIONS[section].model_validate({name: value}, context=FROM_USER)
    except ValidationError as error:
        return [_describe(section, each) for each in error.errors() if each["loc"]]
    return list(value_problems(key, valid.model_dump()[name]))


def _nearest_key(key: str) -> str:
    # Try the same key in another section, and the whole of a key that was cut short.
    name = key.rpartition(".")[2]
    elsewhere = [each for each in FIELDS if each.endswith(f".{name}") or each.startswith(key)]
    return (
        did_you_mean(key, elsewhere)
        or (f" Did you mean {either(elsewhere)}?" if elsewhere else "")
        or did_you_mean(key, {*FIELDS, *torchtitan.KEYS})
        or " `titanlite train --help` lists the keys."
    )


def _describe(section: str, error: Any) -> str:
    """Put one of pydantic's errors into words."""
    key, value = ".".join(map(str, [section, *error["loc"]])), error["input"]
    admitted = alternatives(FIELDS[key].annotation) if key in FIELDS else []
    if error["type"] == "extra_forbidden":
        return f"{key} is not a config key. `titanlite train --help` lists the keys."
    if error["type"] == "missing":
        return f"{key} is missing from the table {show(value)}."
    if choices := [each for each in admitted if isinstance(each, str)]:
        nearest = did_you_mean(str(value), choices)
        return f"{key} = {show(value)} is not a choice.{nearest} Use {either(choices)}."
    reason = error["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    return f"{key} = {show(value)} is not valid: {reason.rstrip('.')}."
