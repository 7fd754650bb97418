"""The base of every config section. A field's docstring is its help text and its entry in the reference."""

import os
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    ValidationInfo,
    field_validator,
)

# In a flag, and in older files, a list is a comma-separated string.
Names = Annotated[
    list[str],
    BeforeValidator(
        lambda v: (
            [name.strip() for name in v.split(",") if name.strip()] if isinstance(v, str) else v
        )
    ),
]
# Neither TOML nor --key=~/x goes through a shell, and a folder named "~" is a trap.
Folder = Annotated[str, AfterValidator(os.path.expanduser)]


def positive_or(meaning: str) -> AfterValidator:
    """For a count in which -1 has this meaning."""

    def check(value: int) -> int:
        if value < 1 and value != -1:
            raise ValueError(f"it must be positive, or -1 for {meaning}")
        return value

    return AfterValidator(check)


def alternatives(annotation: Any) -> list[Any]:
    """The plain types and literal values that a field admits."""
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    if get_origin(annotation) is Annotated:
        return alternatives(get_args(annotation)[0])
    if get_origin(annotation) in (None, list):
        return [annotation]
    return [each for arg in get_args(annotation) for each in alternatives(arg)]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        use_attribute_docstrings=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        frozen=True,
    )

    @field_validator("*", mode="before")
    @classmethod
    def _tidy(cls, value: Any, info: ValidationInfo) -> Any:
        admitted = alternatives(cls.model_fields[str(info.field_name)].annotation)
        if isinstance(value, bool) and bool not in admitted:
            raise ValueError(
                "it is not a switch, and needs a value"
            )  # pydantic would read true as 1
        if value == "" and type(None) in admitted:  # TOML has no null
            return None
        if isinstance(value, str):  # choices match in any letter case
            return next(
                (
                    each
                    for each in admitted
                    if isinstance(each, str) and each.lower() == value.lower()
                ),
                value,
            )
        return value
