"""Turns a job that is written in torchtitan's keys into one table of titanlite's keys.

`translate` runs before validation, so nothing else in the package meets an old spelling. It passes
today's keys through, and also unknown keys and invalid values, which validation then reports. The
tables that it works from are in torchtitan_keys.py.
"""

import contextlib
from typing import Any

from pydantic import TypeAdapter, ValidationError

from titanlite.config import torchtitan_keys as old
from titanlite.config.schema import FIELDS, SECTIONS
from titanlite.config.section import Names, Settings, Table, spelling
from titanlite.config.training import displaced_by
from titanlite.errors import either, show
from titanlite.log import logger

KEYS = old.KEYS
_MICROBATCH_SIZE = "parallelism.pipeline_parallel_microbatch_size"


def translate(in_file: Settings, in_flags: Settings, problems: list[str]) -> Table:
    """Return the file's settings, overridden by the flags', under today's `section.key` names.

    It takes both sources because a flag beats the file however each of them spells the key.
    """
    table, flags = _rename(in_file, problems), _rename(in_flags, problems)
    if flags.keys() & (two_forms := {_MICROBATCH_SIZE, old.MICROBATCH_COUNT}):
        table = {key: value for key, value in table.items() if key not in two_forms}
    for key in displaced_by(flags):
        table.pop(key, None)
    table |= flags
    _add_implied_settings(table)
    _find_initial_weights(table, problems)
    _size_microbatches(table, problems)
    _decide_on_validation(table, flags)
    _decide_on_float8(table, flags)
    _drop_foreign_keys(table, problems)
    return table


def todays_name(key: str) -> str:
    return old.RENAMED.get(key, key)


def _rename(settings: Settings, problems: list[str]) -> Table:
    """Give one source today's keys and values. Two spellings of a key within it must agree."""
    table: Table = {}
    origin: dict[str, str] = {}

    def put(key: str, value: Any, written: str) -> None:
        if key in table and _meaning(key, table[key]) != _meaning(key, value):
            problems.append(
                f"{origin[key]} and {written} both set {key}, and disagree. Remove one."
            )
        table[key], origin[key] = value, written

    for name, value in settings:
        put(*_todays_setting(spelling(name), value), written=f"{name} = {show(value)}")
    if _converts_to_float8(table) and "float8.enable" in table:
        put("float8.enable", True, origin["model.converters"])
    return table


def _todays_setting(written: str, value: Any) -> tuple[str, Any]:
    if written in old.INVERTED:
        switch = _as(bool, value)
        return old.INVERTED[written], not switch if isinstance(switch, bool) else value
    key = todays_name(written)
    if isinstance(value, str):
        renamed = old.RENAMED_VALUES.get(written) or old.RENAMED_VALUES.get(key, {})
        value = renamed.get(value.lower(), value)
    if key == "model.converters" and isinstance(names := _as(Names, value), list):
        value = [old.RENAMED_CONVERTERS.get(str(each), each) for each in names]
    return key, value


def _add_implied_settings(table: Table) -> None:
    """Spell out what torchtitan read into a flavor, a file's name or a pair of keys."""

    def text(key: str, default: object = "") -> str:
        return str(table.get(key, default)).lower()

    if keys := old.FLAVORS.get(f"{text('model.name', 'llama3')}/{text('model.flavor')}"):
        del table["model.flavor"]
        table |= {f"model.{key}": value for key, value in keys.items()} | table
    # Until 0.2.0 the vocabulary was the tokenizer's, and this one is larger than the flavor's.
    debug_tokenizer = text("model.tokenizer_path").endswith("test_tiktoken.model")
    if debug_tokenizer and not table.get("checkpoint.initial_load_path"):
        table.setdefault("model.vocab_size", 2256)
    if text("training.dataset") == "c4_mini":
        table.setdefault("training.dataset_path", "torchtitan/datasets/c4_mini")
    shards = "parallelism.data_parallel_shard_degree"
    if text("training.data_parallel_type") == "ddp" and text(shards).isdecimal():
        del table["training.data_parallel_type"]
        table |= {"parallelism.data_parallel_replicate_degree": table[shards], shards: 1}
    schedule = "parallelism.pipeline_parallel_schedule"
    if text(schedule) in old.LACKING_SCHEDULES and not _is_pipelined(table):
        del table[schedule]


def _find_initial_weights(table: Table, problems: list[str]) -> None:
    """With initial_load_in_hf and no path, torchtitan takes the weights from beside its assets."""
    in_hf = _as(bool, table.pop(old.LOAD_IN_HF, False))
    if not isinstance(in_hf, bool):
        problems.append(f'{old.LOAD_IN_HF} = "{in_hf}" is not valid: it should be true or false.')
    elif in_hf and not table.get("checkpoint.initial_load_path"):
        if assets := table.get("model.tokenizer_path"):
            table["checkpoint.initial_load_path"] = assets
        else:
            problems.append(
                f"{old.LOAD_IN_HF} = true names no model. Set checkpoint.initial_load_path."
            )


def _size_microbatches(table: Table, problems: list[str]) -> None:
    """Turn a count of pipeline microbatches into their size."""
    count = _as(int, table.pop(old.MICROBATCH_COUNT, None))
    batch = _value(table, "training.local_batch_size")
    if count is None or not _is_pipelined(table) or not isinstance(batch, int):
        return
    written = f"{old.MICROBATCH_COUNT} = {show(count)}"
    if not isinstance(count, int) or count < 1 or batch % count:
        problems.append(f"{written} must divide training.local_batch_size = {batch}.")
        return
    table.setdefault(_MICROBATCH_SIZE, batch // count)
    if (size := _value(table, _MICROBATCH_SIZE)) != batch // count:
        problems.append(
            f"{written} and {_MICROBATCH_SIZE} = {size} disagree for a batch of {batch}. "
            "Remove one."
        )


def _decide_on_validation(table: Table, flags: Table) -> None:
    """Turn validation on for sets and tasks, unless it is turned off there or in a flag."""
    source = flags if "validation.enable" in table else table
    if "validation.enable" not in source and any(
        source.get(key) for key in ("validation.sets", "validation.tasks")
    ):
        table["validation.enable"] = True


def _decide_on_float8(table: Table, flags: Table) -> None:
    """Reduce the ways of asking for float8 to one switch, float8.enable."""

    def asks(source: Table) -> bool:
        return _converts_to_float8(source) or bool(source.get("float8.recipe_name"))

    unset = _value(table, "float8.enable") is None
    if unset or (asks(flags) and "float8.enable" not in flags):
        table["float8.enable"] = asks(table)
    if _value(table, "float8.enable") is True and not table.get("float8.recipe_name"):
        table["float8.recipe_name"] = "tensorwise"
    if _value(table, "float8.enable") is False and "float8.enable" not in flags:
        # Options may stay in a file whose float8 has been turned off on purpose.
        on_purpose = not unset or "model.converters" in flags
        options = [
            key
            for key, value in (flags if on_purpose else table).items()
            if key.startswith("float8.") and _meaning(key, value) is True and key in FIELDS
        ]
        if options:
            # Such files train without float8 in torchtitan, and have always done so here.
            logger.warning(
                "Float8 is off, so %s does nothing. Add --float8.enable to train in float8.",
                either(options),
            )
    if _converts_to_float8(table):
        table["model.converters"] = [each for each in table["model.converters"] if each != "float8"]


def _drop_foreign_keys(table: Table, problems: list[str]) -> None:
    """Remove the keys that have no counterpart, and refuse those that ask for something."""
    for key in list(table):
        if key in old.IGNORED:
            del table[key]
            logger.info("%s is not needed: %s.", key, old.IGNORED[key])
        elif key in old.LACKING:
            value, (harmless, reason) = table.pop(key), old.LACKING[key]
            lowered = value.lower() if isinstance(value, str) else value
            if not any(_as(type(each), lowered) == each for each in harmless):
                problems.append(
                    f"{key} = {show(value)} is not supported: {reason}. Remove the key."
                )


def _converts_to_float8(table: Table) -> bool:
    converters = table.get("model.converters")
    return isinstance(converters, list) and "float8" in converters


def _is_pipelined(table: Table) -> bool:
    return _value(table, "parallelism.pipeline_parallel_degree") != 1


def _as(kind: Any, value: Any) -> Any:
    """Read the value as that type if it can be read so, and otherwise return it unchanged."""
    try:
        return TypeAdapter(kind).validate_python(value)
    except ValidationError:
        return value


def _value(table: Table, key: str) -> Any:
    return _meaning(key, table.get(key, FIELDS[key].default))


def _meaning(key: str, value: Any) -> Any:
    """Return what the schema makes of a value, so that "true" equals true and "GPipe" "gpipe"."""
    if key in FIELDS:
        section, name = key.split(".")
        with contextlib.suppress(ValidationError):
            return getattr(SECTIONS[section].model_validate({name: value}), name)
    return value
