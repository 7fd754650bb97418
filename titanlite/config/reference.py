"""Describes the config's keys in words, for --help and for scripts/write_reference.py."""

import textwrap
from collections.abc import Iterator
from typing import Any, NamedTuple, get_args, get_origin

from pydantic.fields import FieldInfo

from titanlite.config.limits import LIMITS
from titanlite.config.schema import SECTIONS
from titanlite.config.section import Section, alternatives
from titanlite.errors import either, show

_KINDS = {bool: "true/false", int: "integer", float: "number", str: "text"}
_INTRODUCTION = """\
Flags override the TOML file: --section.key VALUE or --section.key=VALUE. A switch also works bare,
and as --section.no-key. A table, or a list of tables, is inline TOML: '[{path = "a", weight = 2}]'.
Defaults are those of a key that the file leaves out."""


class Entry(NamedTuple):
    """One line of the reference."""

    key: str  # within its section; a key of a list's tables reads "sources[].path"
    takes: str
    default: str
    meaning: str


def entries(section: str) -> Iterator[Entry]:
    """Describe each key of a section, and after a list of tables the keys of those tables."""
    for key, field in SECTIONS[section].model_fields.items():
        yield _entry(key, field, LIMITS.get(f"{section}.{key}"))
        for table in filter(None, map(_listed_table, alternatives(field.annotation))):
            for inner, inner_field in table.model_fields.items():
                yield _entry(f"{key}[].{inner}", inner_field)


def flags_help() -> str:
    lines = [_INTRODUCTION]
    for name, section in SECTIONS.items():
        lines += ["", f"[{name}] {section.__doc__}"]
        for key, takes, default, meaning in entries(name):
            _, in_table, inner = key.partition("[].")
            label, indent = (
                (f"      {inner}", " " * 10) if in_table else (f"  --{name}.{key}", " " * 6)
            )
            lines.append(f"{label} ({takes}; default {default})")
            lines += textwrap.wrap(meaning, 100, initial_indent=indent, subsequent_indent=indent)
    return "\n".join(lines)


def _entry(key: str, field: FieldInfo, most: int | None = None) -> Entry:
    kinds = [_kind(each) for each in alternatives(field.annotation) if each is not type(None)]
    takes = either(dict.fromkeys(kinds)) + (f", at most {most:,}" if most else "")
    default = "none" if field.is_required() else show(field.get_default(call_default_factory=True))
    return Entry(key, takes, default, " ".join((field.description or "").split()))


def _kind(admitted: Any) -> str:
    if isinstance(admitted, str):
        return admitted
    if get_origin(admitted) is dict:
        return "table"
    return "list of tables" if _listed_table(admitted) else _KINDS.get(admitted, "list")


def _listed_table(admitted: Any) -> type[Section] | None:
    item = get_args(admitted)[0] if get_origin(admitted) is list else None
    return item if isinstance(item, type) and issubclass(item, Section) else None
