"""Provides the base class of every config section, and the types that several sections share.

A section declares each key as a field. The docstring under a field is the key's help text, and its
entry in the reference.
"""

import os
import re
from decimal import Decimal
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    NonNegativeInt,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic.fields import FieldInfo

from titanlite.storage import is_url

Settings = list[tuple[str, Any]]  # keys as the user spelt them, with their values
Table = dict[str, Any]  # values by `section.key`

# The context of validating a user's config. Rules that only apply in it can be tightened without
# shutting out the configs that are stored in older checkpoints.
FROM_USER = {"from": "user"}


def _split_at_commas(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    return [name.strip() for name in value.split(",") if name.strip()]


def _local(value: str, info: ValidationInfo) -> str:
    if info.context == FROM_USER and is_url(value):
        raise ValueError("it must be a local path. Of the outputs, checkpoint.folder takes a URL")
    return value


# In a flag, and in older files, a list is a comma-separated string.
Names = Annotated[list[str], BeforeValidator(_split_at_commas)]
Numbers = Annotated[list[NonNegativeInt], BeforeValidator(_split_at_commas)]
# A path or a URL. Neither TOML nor --key=~/x goes through a shell, so "~" is expanded here.
Place = Annotated[str, AfterValidator(os.path.expanduser)]
# A path that cannot be a URL.
Folder = Annotated[Place, AfterValidator(_local)]


def positive_or(meaning: str) -> AfterValidator:
    """Make the validator of a count in which -1 has this meaning."""

    def check(value: int) -> int:
        if value < 1 and value != -1:
            raise ValueError(f"it must be positive, or -1 for {meaning}")
        return value

    return AfterValidator(check)


def spelling(key: str) -> str:
    """Return a key as the schema spells it: letter case and hyphens do not matter."""
    return key.replace("-", "_").lower()


def alternatives(annotation: Any) -> list[Any]:
    """List the plain types and literal values that a field admits."""
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    if get_origin(annotation) is Annotated:
        return alternatives(get_args(annotation)[0])
    if get_origin(annotation) in (None, list, dict):
        return [annotation]
    return [each for arg in get_args(annotation) for each in alternatives(arg)]


def is_free_table(field: FieldInfo) -> bool:
    """Tell whether a key takes a table whose entries the schema does not know."""
    return any(get_origin(each) is dict for each in alternatives(field.annotation))


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        use_attribute_docstrings=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        frozen=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _respell_keys(cls, table: Any) -> Any:
        if not isinstance(table, dict):
            return table
        respelt = {spelling(str(key)): value for key, value in table.items()}
        if len(respelt) < len(table):
            raise ValueError("it has one key in two spellings")
        return respelt

    @field_validator("*", mode="before")
    @classmethod
    def _tidy_value(cls, value: Any, info: ValidationInfo) -> Any:
        admitted = alternatives(cls.model_fields[str(info.field_name)].annotation)
        if isinstance(value, bool) and bool not in admitted:  # pydantic would read true as 1
            raise ValueError(
                "it is not a switch, and needs a value. In a flag, join one that starts with "
                "dashes to its key, as in --section.key=--value"
            )
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if not isinstance(value, str):
            return value
        if value == "" and type(None) in admitted:  # TOML has no null
            return None
        if int in admitted and re.fullmatch(r"\d{1,30}(\.\d*)?[eE]\+?\d{1,2}", value.strip()):
            number = Decimal(value)  # pydantic reads 1e3 as a count, but not "1e3"
            return int(number) if number == int(number) else value
        choices = {each.lower(): each for each in admitted if isinstance(each, str)}
        return choices.get(value.lower(), value)
