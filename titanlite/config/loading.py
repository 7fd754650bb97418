"""From a TOML file and flags to a checked Config. Both become flat `section.key` tables and share one path."""

import contextlib
from collections import defaultdict
from pathlib import Path
from typing import Any

import tomli
import tomli_w
from pydantic import TypeAdapter, ValidationError

from titanlite.config import torchtitan
from titanlite.config.checks import config_problems
from titanlite.config.schema import FIELDS, SECTIONS, Config
from titanlite.config.section import Names, alternatives
from titanlite.errors import ConfigError, did_you_mean, either, show
from titanlite.log import logger

Table = dict[str, Any]
_KNOWN = {*FIELDS, *torchtitan.KEYS}
_MICROBATCH_SIZE = "parallelism.pipeline_parallel_microbatch_size"


def load_config(argv: list[str], default_file: str | None = "debug_model") -> Config:
    """Raises one ConfigError that lists every problem."""
    problems: list[str] = []
    flags = _canonical(_parse_flags(argv, problems), problems)
    path = _find_file(str(name)) if (name := flags.get("job.config_file") or default_file) else None
    table = _canonical(_read_file(path) if path else [], problems)
    if flags.keys() & (either_way := {_MICROBATCH_SIZE, torchtitan.MICROBATCH_COUNT}):
        table = {key: value for key, value in table.items() if key not in either_way}
    table |= flags
    torchtitan.translate(table, problems)
    _resolve_float8(table, flags)
    _drop_foreign_keys(table, problems)
    microbatches = table.pop(torchtitan.MICROBATCH_COUNT, None)
    config, rejected = _validate(table | {"job.config_file": path and str(path)}, problems)
    if microbatches is not None and config.parallelism.pipeline_parallel_degree > 1:
        config = _size_microbatches(config, str(microbatches), problems)
    # A check that involves a rejected key saw the default in its place.
    problems += [
        each for each in config_problems(config) if not any(key in each for key in rejected)
    ]
    if problems:
        raise ConfigError(*problems)
    return config


def to_toml(config: Config) -> str:
    return tomli_w.dumps(config.model_dump(exclude_none=True, exclude={"job": {"config_file"}}))


def shipped_configs() -> dict[str, Path]:
    package = Path(__file__).parents[1]  # a wheel has them inside the package, a checkout beside it
    folder = next(
        each
        for each in (package / "train_configs", package.parent / "train_configs")
        if each.is_dir()
    )
    return {path.stem: path for path in sorted(folder.glob("*.toml"))}


def _find_file(name: str) -> Path:
    path, shipped = Path(name).expanduser(), shipped_configs()
    if path.is_file():
        return path
    if name.removesuffix(".toml") in shipped:
        return shipped[name.removesuffix(".toml")]
    raise ConfigError(
        f'job.config_file = "{name}" is not a file.{did_you_mean(path.stem, shipped)} '
        f"Give a path, or one of the shipped configs: {either(shipped)}."
    )


def _read_file(path: Path) -> list[tuple[str, Any]]:
    def flatten(prefix: str, table: Table) -> list[tuple[str, Any]]:
        return [
            pair
            for key, value in table.items()
            for pair in (
                flatten(f"{prefix}{key}.", value)
                if isinstance(value, dict)
                else [(prefix + key, value)]
            )
        ]

    try:
        pairs = flatten("", tomli.loads(text := path.read_text(encoding="utf-8-sig")))
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from None
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error}") from None
    except tomli.TOMLDecodeError as error:
        line = text.split("\n")[error.lineno - 1][:200]  # its repr shows invisible characters
        raise ConfigError(
            f"{path} cannot be read as TOML: {error}. Correct the line {line!r}."
        ) from None
    if not pairs:
        logger.warning("%s is empty, so every key that no flag sets has its default.", path)
    return pairs


def _parse_flags(argv: list[str], problems: list[str]) -> list[tuple[str, Any]]:
    words: dict[str, list[str]] = {}
    values = None
    for word in argv:
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            values = [value] if equals else []
            name = _spelling(name)
            section, _, key = name.rpartition(".")
            if key.startswith("no_") and f"{section}.{key[3:]}" in _KNOWN:
                if equals:
                    problems.append(
                        f"{word} cannot take a value. Use --{section}.{key[3:]}={value}, or no value."
                    )
                name, values = f"{section}.{key[3:]}", ["false"]
            words[name] = values  # a repeated flag overrides, as launch scripts expect
        elif values is None:
            problems.append(
                f'"{word}" is not a flag. Flags look like --section.key value or --job.config_file FILE.'
            )
        else:
            values.append(word)
    return [(name, _flag_value(name, values, problems)) for name, values in words.items()]


def _flag_value(name: str, words: list[str], problems: list[str]) -> Any:
    field = FIELDS.get(torchtitan.RENAMED.get(name, name))
    admitted = alternatives(field.annotation) if field else []
    if not words:
        return True
    if words[0].startswith("[") and str not in admitted:
        with contextlib.suppress(tomli.TOMLDecodeError):
            return tomli.loads(f"value = {' '.join(words)}")["value"]
    if list[str] in admitted:
        return ",".join(words)
    if len(words) > 1 and field:
        problems.append(
            f"--{name} takes one value, and got {len(words)}: {' '.join(words)}. Quote a value with spaces."
        )
    return None if words[0] == "None" and type(None) in admitted else words[0]


def _spelling(key: str) -> str:
    return key.replace("-", "_").lower()


def _as(kind: Any, value: Any) -> Any:
    """The value as that type where it can be read so; otherwise unchanged, for validation to report."""
    try:
        return TypeAdapter(kind).validate_python(value)
    except ValidationError:
        return value


def _meaning(key: str, value: Any) -> Any:
    """What the schema makes of a value, so that "true" equals true, and "GPipe" equals "gpipe"."""
    if key in FIELDS:
        section, name = key.split(".")
        with contextlib.suppress(ValidationError):
            return getattr(SECTIONS[section].model_validate({name: value}), name)
    return value


def _canonical(pairs: list[tuple[str, Any]], problems: list[str]) -> Table:
    """Today's keys for one source. Two spellings within a source must agree."""
    table: Table = {}
    origin: dict[str, str] = {}

    def put(key: str, value: Any, written: str) -> None:
        if key in table and _meaning(key, table[key]) != _meaning(key, value):
            problems.append(
                f"{origin[key]} and {written} both set {key}, and disagree. Remove one."
            )
        table[key], origin[key] = value, written

    for name, value in pairs:
        key, written = _spelling(name), f"{name} = {show(value)}"
        if key not in _KNOWN:
            problems.append(f"{name} is not a config key.{_nearest_key(key)}")
            continue
        if key in torchtitan.INVERTED:
            switch = _as(bool, value)
            key, value = torchtitan.INVERTED[key], not switch if isinstance(switch, bool) else value
        old, key = key, torchtitan.RENAMED.get(key, key)
        if isinstance(value, str):
            renamed = torchtitan.RENAMED_VALUES.get(old) or torchtitan.RENAMED_VALUES.get(key, {})
            value = renamed.get(value.lower(), value)
        if key == torchtitan.LOAD_IN_HF:
            value = _as(bool, value)
        if key == "model.converters" and isinstance(names := _as(Names, value), list):
            value = [torchtitan.RENAMED_CONVERTERS.get(str(each), each) for each in names]
        put(key, value, written)
    if _converts_to_float8(table) and "float8.enable" in table:
        put("float8.enable", True, origin["model.converters"])
    return table


def _nearest_key(key: str) -> str:
    # The same key in another section, or the whole of one that was cut short, as torchtitan once allowed.
    elsewhere = [
        each
        for each in FIELDS
        if each.endswith("." + key.rpartition(".")[2]) or each.startswith(key)
    ]
    return (
        did_you_mean(key, elsewhere)
        or (f" Did you mean {either(elsewhere)}?" if elsewhere else "")
        or (did_you_mean(key, _KNOWN) or " `titanlite train --help` lists the keys.")
    )


def _converts_to_float8(table: Table) -> bool:
    converters = table.get("model.converters")
    return isinstance(converters, list) and "float8" in converters


def _resolve_float8(table: Table, flags: Table) -> None:
    """Leave float8.enable as the one switch."""

    def asked(source: Table) -> bool:
        return _converts_to_float8(source) or bool(source.get("float8.recipe_name"))

    if table.get("float8.enable") is None or (asked(flags) and "float8.enable" not in flags):
        table["float8.enable"] = asked(table)
        tuned = [
            key
            for key in table
            if key.startswith("float8.") and key in FIELDS and _as(bool, table[key]) is True
        ]
        if tuned and not asked(table):
            logger.warning(
                "Float8 is off, so %s does nothing. Turn it on with --float8.enable.",
                " or ".join(tuned),
            )
    if _as(bool, table["float8.enable"]) is True and not table.get("float8.recipe_name"):
        table["float8.recipe_name"] = "tensorwise"
    if _converts_to_float8(table):
        table["model.converters"] = [each for each in table["model.converters"] if each != "float8"]


def _drop_foreign_keys(table: Table, problems: list[str]) -> None:
    for key in list(table):
        if key in torchtitan.IGNORED:
            del table[key]
            logger.info("%s is not needed: %s.", key, torchtitan.IGNORED[key])
        elif key in torchtitan.LACKING:
            value, (harmless, reason) = table.pop(key), torchtitan.LACKING[key]
            if not any(
                _as(type(each), value.lower() if isinstance(value, str) else value) == each
                for each in harmless
            ):
                problems.append(
                    f"{key} = {show(value)} is not supported: {reason}. Remove the key."
                )


def _validate(table: Table, problems: list[str]) -> tuple[Config, set[str]]:
    """The config, with defaults in place of the rejected keys, and those keys."""
    nested: dict[str, Table] = defaultdict(dict)
    for dotted, value in table.items():
        section, key = dotted.split(".")
        nested[section][key] = value
    rejected = set()
    for section, values in nested.items():
        try:
            SECTIONS[section].model_validate(values)
        except ValidationError as error:
            for each in error.errors():
                where = ".".join(map(str, [section, *each["loc"]]))
                problems.append(_describe(where, each["input"], each["msg"]))
                for key in map(str, each["loc"][:1] or list(values)):
                    values.pop(key, None)
                    rejected.add(f"{section}.{key}")
    if "model.name" in rejected:
        rejected.add("model.flavor")
    return Config.model_validate(nested), rejected


def _describe(key: str, value: Any, message: str) -> str:
    choices = (
        [each for each in alternatives(FIELDS[key].annotation) if isinstance(each, str)]
        if key in FIELDS
        else []
    )
    if choices:
        return f"{key} = {show(value)} is not a choice.{did_you_mean(str(value), choices)} Use {either(choices)}."
    reason = message.removeprefix("Value error, ").replace("Input should", "it should")
    return f"{key} = {show(value)} is not valid: {reason.rstrip('.')}."


def _size_microbatches(config: Config, count: str, problems: list[str]) -> Config:
    batch, size = (
        config.training.local_batch_size,
        config.parallelism.pipeline_parallel_microbatch_size,
    )
    written = f"{torchtitan.MICROBATCH_COUNT} = {count}"
    if not count.isdecimal() or int(count) == 0 or batch % int(count):
        problems.append(f"{written} must divide training.local_batch_size = {batch}.")
        return config
    if (
        "pipeline_parallel_microbatch_size" in config.parallelism.model_fields_set
        and size * int(count) != batch
    ):
        problems.append(
            f"{written} and {_MICROBATCH_SIZE} = {size} disagree for a batch of {batch}. Remove one."
        )
    return config.replace({_MICROBATCH_SIZE: batch // int(count)})
