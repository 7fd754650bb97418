"""The schema as text, for --help and for scripts/write_reference.py."""

import textwrap

from pydantic.fields import FieldInfo

from titanlite.config.schema import SECTIONS
from titanlite.config.section import alternatives
from titanlite.errors import either, show

_KINDS = {bool: "true/false", int: "integer", float: "number", str: "text"}


def describe(field: FieldInfo) -> tuple[str, str, str]:
    """What a key takes, its default, and its meaning."""
    admitted = [each for each in alternatives(field.annotation) if each is not type(None)]
    kind = either(each if isinstance(each, str) else _KINDS.get(each, "list") for each in admitted)
    default = field.get_default(call_default_factory=True)
    return kind, show(default), " ".join((field.description or "").split())


def flags_help() -> str:
    lines = [
        "Flags override the TOML file: --section.key VALUE or --section.key=VALUE. A switch also works bare, and as",
        "--section.no-key. Defaults are those of a key that the file leaves out.",
    ]
    for name, section in SECTIONS.items():
        lines += ["", f"[{name}] {section.__doc__}"]
        for key, field in section.model_fields.items():
            kind, default, meaning = describe(field)
            lines.append(f"  --{name}.{key} ({kind}; default {default})")
            lines += textwrap.wrap(meaning, 110, initial_indent=" " * 6, subsequent_indent=" " * 6)
    return "\n".join(lines)
