"""Tells which tensors are still as `torch.empty` made them, even on the meta device.

A tensor's version counter would not do: it misses a write through `.data`.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class _Watcher(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.blank: dict[int, torch.UntypedStorage] = {}  # holding a storage keeps its id unique

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        if "empty" in op._opname:
            self.blank[id(result.untyped_storage())] = result.untyped_storage()
        elif not op.is_view:
            for each in tree_leaves((args, kwargs)):
                if isinstance(each, Tensor):
                    self.blank.pop(id(each.untyped_storage()), None)
        return result


class _MetaChecks(TorchFunctionMode):
    """Some initializers, such as trunc_normal_, only look at a meta tensor and return."""

    def __init__(self, watcher: _Watcher) -> None:
        super().__init__()
        self.watcher = watcher

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__self__", None) is Tensor.is_meta:
            self.watcher.blank.pop(id(args[0].untyped_storage()), None)
        return func(*args, **kwargs or {})


@contextlib.contextmanager
def watching_blanks() -> Iterator[Callable[[Tensor], bool]]:
    """Yield a function that says whether a tensor made in here was never written or read."""
    with _Watcher() as watcher, _MetaChecks(watcher):
        yield lambda tensor: id(tensor.untyped_storage()) in watcher.blank
