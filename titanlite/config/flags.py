"""Reads command-line flags, such as `--training.steps 500`, as settings.

A flag's value stays text, which validation converts as it does a quoted value in a file. Only
lists and tables are parsed here, as inline TOML.
"""

import re
from typing import Any, get_origin

import tomli

from titanlite.config.limits import parse_toml
from titanlite.config.schema import FIELDS
from titanlite.config.section import Settings, alternatives, is_free_table, spelling
from titanlite.config.torchtitan import todays_name

# A word that merely starts with dashes, such as the prompt "--- Chapter 1", is a value.
FLAG = re.compile(r"--(?P<name>[A-Za-z][\w.-]*)(=(?P<value>.*))?", re.DOTALL)


def parse_flags(argv: list[str], problems: list[str]) -> Settings:
    words: dict[str, list[str]] = {}
    values = None
    for word in argv:
        if flag := FLAG.fullmatch(word):
            name, values = flag["name"], [] if flag["value"] is None else [flag["value"]]
            section, _, key = spelling(name).rpartition(".")
            if table_entry(name) is None:
                name = spelling(name)
                if key.startswith("no_") and name not in FIELDS:
                    name = f"{section}.{key.removeprefix('no_')}"
                    if values:
                        problems.append(
                            f"{word} cannot take a value. Use --{name}={values[0]}, or no value."
                        )
                    values = ["false"]
            words[name] = values  # a repeated flag overrides, as launch scripts expect
        elif values is None:
            problems.append(
                f'"{word}" is not a flag. Flags look like --section.key value or '
                "--job.config_file FILE."
            )
        else:
            values.append(word)
    return [(name, _value(name, values, problems)) for name, values in words.items()]


def table_entry(name: str) -> tuple[str, str] | None:
    """Split a name such as optimizer.options.momentum into the free table's key and the entry's."""
    parts = name.split(".", 2)
    field = FIELDS.get(key := spelling(".".join(parts[:2])))
    return (key, parts[2]) if len(parts) == 3 and field and is_free_table(field) else None


def _value(name: str, words: list[str], problems: list[str]) -> Any:
    if not words:
        return True
    field, text = FIELDS.get(todays_name(name)), " ".join(words)
    admitted = alternatives(field.annotation) if field else []
    if table_entry(name) or (text.startswith(("[", "{")) and str not in admitted):
        try:
            return parse_toml(f"value = {text}", f"--{name}")["value"]
        except tomli.TOMLDecodeError as error:
            if list[str] not in admitted and {list, dict} & set(map(get_origin, admitted)):
                problems.append(
                    f"--{name} cannot be read as inline TOML: {error.msg}. Write a table as "
                    """'{key = "text", other = 1}', and a list of them in square brackets."""
                )
                return {} if field and is_free_table(field) else []
    if list[str] in admitted:
        return ",".join(words)
    if len(words) > 1 and field:
        problems.append(
            f"--{name} takes one value, and got {len(words)}: {text}. Quote a value with spaces."
        )
    return None if text == "None" and type(None) in admitted else words[0] if field else text
