"""The schema as text: --help, the reference page, and a JSON Schema for editors."""

import json
import textwrap
from typing import Any

from pydantic.fields import FieldInfo

from titanlite.config.schema import SECTIONS, Config
from titanlite.config.section import alternatives
from titanlite.errors import either

_KINDS = {bool: "true/false", int: "integer", float: "number", str: "text"}


def _describe(field: FieldInfo) -> tuple[str, str, str]:
    """What a key takes, its default, and its meaning."""
    admitted = [each for each in alternatives(field.annotation) if each is not type(None)]
    kind = either(each if isinstance(each, str) else _KINDS.get(each, "list") for each in admitted)
    default = field.get_default(call_default_factory=True)
    return kind, "unset" if default is None else json.dumps(default), " ".join((field.description or "").split())


def flags_help() -> str:
    lines = [
        "Flags override the TOML file: --section.key VALUE or --section.key=VALUE. A switch also works bare, and as",
        "--section.no-key. Defaults are those of a key that the file leaves out.",
    ]
    for name, section in SECTIONS.items():
        lines += ["", f"[{name}] {section.__doc__}"]
        for key, field in section.model_fields.items():
            kind, default, meaning = _describe(field)
            lines.append(f"  --{name}.{key} ({kind}; default {default})")
            lines += textwrap.wrap(meaning, 110, initial_indent=" " * 6, subsequent_indent=" " * 6)
    return "\n".join(lines)


def reference_tables() -> str:
    lines = []
    for name, section in SECTIONS.items():
        lines += [
            "",
            f"### [{name}]",
            "",
            str(section.__doc__),
            "",
            "| key | takes | default | meaning |",
            "|---" * 4 + "|",
        ]
        for key, field in section.model_fields.items():
            lines.append("| `{}` | {} | `{}` | {} |".format(key, *_describe(field)))
    return "\n".join(lines) + "\n"


def json_schema() -> dict[str, Any]:
    schema = Config.model_json_schema()
    for section in schema["properties"].values():
        section.pop("default", None)  # each key states its own
    return schema | {"title": "titanlite job"}
