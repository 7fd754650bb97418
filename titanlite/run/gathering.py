"""Shows a sharded model's weights and gradients to a callback as one process would have them.

Nothing is sent until a tensor is read. Reading one is a collective, and gives every rank a whole
float32 copy of it, also the ranks of other pipeline stages.
"""

import functools
from collections.abc import Callable, Iterator, Mapping

import torch
import torch.distributed as dist
from torch import Tensor

from titanlite.build import Engine
from titanlite.shims.tensors import whole


class _Lazy(Mapping[str, Tensor]):
    def __init__(self, names: list[str], read: Callable[[str], Tensor]) -> None:
        self._names, self._read = dict.fromkeys(names), read

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._names:
            raise KeyError(name)
        return self._read(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def whole_weights(engine: Engine) -> Mapping[str, Tensor]:
    shards = engine.weights()
    names = list(engine.policy.inventory.weights)
    return _Lazy(names, lambda name: _gather(engine, name, shards.get(name)))


def whole_gradients(engine: Engine, share: Tensor) -> Mapping[str, Tensor]:
    """Return the gradients of the step's mean loss. `share` is what `runner.train` returned."""
    engine.optimizer.fill_gradients()
    parameters = engine.optimizer.parameters

    @functools.cache
    def tokens() -> Tensor:
        return engine.world.sum(share[1].clone()).clamp(min=1)

    def read(name: str) -> Tensor:
        shard = parameters[name].grad if name in parameters else None
        if name in parameters and shard is None:
            raise RuntimeError("A step's gradients can be read only in before_update.")
        return _gather(engine, name, shard).div_(tokens())

    return _Lazy([k for k, v in engine.policy.inventory.weights.items() if v.trainable], read)


@torch.no_grad()
def _gather(engine: Engine, name: str, shard: Tensor | None) -> Tensor:
    """Gather a tensor from its shards. A rank that holds another pipeline stage has none."""
    world, size = engine.world, engine.policy.inventory.weights[name].size
    copy = torch.zeros(size, dtype=torch.float32, device=world.device)
    if shard is not None:
        copy.copy_(whole(shard.to(world.device)))
    if world.layout.pipeline > 1:
        dist.all_reduce(copy, group=world.axis("pipeline").get_group())
    return copy
