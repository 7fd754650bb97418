"""Float8 training through torchao, which is imported only when float8 is on."""

from titanlite.float8.convert import (
    apply_float8,
    cast_weight,
    communicates_in_float8,
    float8_styles,
    refresh_scales,
)

__all__ = ["apply_float8", "cast_weight", "communicates_in_float8", "float8_styles", "refresh_scales"]
