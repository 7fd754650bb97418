"""Counts the bytes that tensors hold, whether they are real or fake.

torch's own trackers hook modules, so they refuse a second microbatch and see nothing inside
compiled code.
"""

import contextlib
import itertools
import weakref
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.distributed.tensor._sharding_prop import ShardingPropagator
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    is_traceable_wrapper_subclass_type,
)
from torch.utils._pytree import tree_leaves

from titanlite.shims.patching import patched


class Tracker(TorchDispatchMode):
    """Sees every storage that an operator returns, and when it is resized or freed."""

    supports_higher_order_operators = True

    def __init__(self, buffered: Collection[Any] = ()) -> None:
        """Nothing inside an operator is seen. The `buffered` ones briefly hold two results."""
        super().__init__()
        self._buffered = buffered
        self.changes: list[tuple[int, int]] = []  # (which storage, by how many bytes)
        self._live: dict[int, list[int]] = {}  # by the storage's id: [which, its bytes]

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # otherwise dynamo would run the code uncompiled

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if any(map(is_traceable_wrapper_subclass_type, types)):
            return NotImplemented  # a DTensor or a float8 tensor unwraps itself, and comes back
        result = function(*args, **kwargs or {})
        if function is torch.ops._c10d_functional.wait_tensor.default:
            return args[0]  # as the real operator does; the fake one makes a copy
        for each in tree_leaves(result):
            if type(each) in (Tensor, FakeTensor) and each.device.type != "meta":
                self.note(each.untyped_storage())
        if function in self._buffered:
            size = max(each.nbytes for each in tree_leaves(result))
            self.changes += [(-1, size), (-1, -size)]
        return result

    def note(self, storage: torch.UntypedStorage) -> None:
        """Record a storage that is new, or whose size has changed."""
        if id(storage) not in self._live:
            self._live[id(storage)] = [len(self.changes), 0]
            weakref.finalize(storage, self._free, id(storage))
            self.changes.append((len(self.changes), 0))
        which, size = entry = self._live[id(storage)]
        if size != storage.nbytes():
            entry[1] = storage.nbytes()
            self.changes.append((which, entry[1] - size))

    def _free(self, key: int) -> None:
        which, size = self._live.pop(key)
        self.changes.append((which, -size))

    def identify(self, tensors: Iterable[Tensor]) -> set[int]:
        """Return the numbers of these tensors' storages, for `peak` to ignore."""
        return {self._live[id(each.untyped_storage())][0] for each in tensors}

    def peak(self, ignoring: set[int] | frozenset[int] = frozenset()) -> int:
        """Return the most bytes that were held at one time."""
        changes = (change for which, change in self.changes if which not in ignoring)
        return max(itertools.accumulate(changes))


@contextlib.contextmanager
def track_memory(buffered: Collection[Any] = ()) -> Iterator[Tracker]:
    """Track the tensors made in here. Compiled code counts only if it is first loaded in here."""
    tracker, resize = Tracker(buffered), torch.UntypedStorage.resize_
    infer = ShardingPropagator._propagate_tensor_meta_non_cached

    def resize_and_note(storage: torch.UntypedStorage, size: int) -> None:
        # This is how FSDP frees gathered weights.
        resize(storage, size)
        tracker.note(storage)

    def infer_unseen(*args: Any) -> Any:
        # DTensor finds shapes by running operators on whole fake tensors.
        with _disable_current_modes():
            return infer(*args)

    def allocate(size: Any, stride: Any, dtype: torch.dtype) -> Tensor:
        # Inductor's own function bypasses the dispatcher.
        return torch.empty_strided(size, stride, dtype=dtype)

    with (
        patched(torch.UntypedStorage, "resize_", resize_and_note),
        patched(ShardingPropagator, "_propagate_tensor_meta_non_cached", infer_unseen),
        patched(torch._C._dynamo.guards, "_empty_strided_cpu", allocate),
        tracker,
    ):
        yield tracker
