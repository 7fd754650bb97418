"""Replaces an attribute of torch or torchao, after checking that it is still there.

A plain assignment to a name that a later release has dropped would succeed and do nothing.
"""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

from titanlite.errors import RunError

_INHERITED = object()


def patch(owner: Any, name: str, replacement: Any) -> None:
    """Replace `owner.name` for the rest of the process."""
    if inspect.getattr_static(owner, name, None) is None and not hasattr(owner, name):
        raise RunError(
            f"This version of torch or torchao has no {getattr(owner, '__name__', owner)}.{name}, "
            "which titanlite has to replace. Install the versions in scripts/constraints.txt."
        )
    setattr(owner, name, replacement)


@contextlib.contextmanager
def patched(owner: Any, name: str, replacement: Any) -> Iterator[None]:
    """Replace `owner.name` until the `with` block ends."""
    original = vars(owner).get(name, _INHERITED)
    patch(owner, name, replacement)
    try:
        yield
    finally:
        if original is _INHERITED:
            delattr(owner, name)
        else:
            setattr(owner, name, original)
