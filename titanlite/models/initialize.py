"""Decides each parameter's initial values.

The first of these that has a say wins: the block's `initial_value`, the values that the user's
constructor or converter gave the parameter, and the `start` of its role.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn

from titanlite.config import Shape
from titanlite.config.model import Model
from titanlite.config.roles import Inventory, Role, Weight, describe_weight
from titanlite.errors import ConfigError
from titanlite.models.create import construct
from titanlite.models.decoder import Block, Decoder
from titanlite.models.draw import draw, name_seed
from titanlite.models.layers import initializer
from titanlite.shims.usage import watching_blanks


class InitialValues:
    """Gives any slice of any parameter, the same on every rank and device."""

    def __init__(self, settings: Model, shape: Shape, inventory: Inventory, seed: int) -> None:
        self.shape, self.weights, self.seed = shape, inventory.weights, seed
        self._constructed: dict[str, Tensor] = {}
        self._model = self._run_constructors(settings) if settings.custom else None

    def fill(self, name: str, out: Tensor, ranges: Sequence[range]) -> None:
        """Write the elements with these indices along each dimension to `out`."""
        whole = self._from_block(name, out.device)
        whole = self._constructed.get(name) if whole is None else whole
        if whole is None:
            draw(out, ranges, name, self.weights[name], self.shape, self.seed)
            return
        if not whole.isfinite().all():
            raise ConfigError(f"model.block or model.converters gives {name} non-finite values.")
        index = tuple(slice(each.start, each.stop) for each in ranges)
        out.copy_(whole.reshape(self.weights[name].size)[index])

    def _drawn(self, name: str, weight: Weight, device: torch.device) -> Tensor:
        out, ranges = torch.empty(weight.size, device=device), [range(n) for n in weight.size]
        return draw(out, ranges, name, weight, self.shape, self.seed).cpu()

    def _from_block(self, name: str, device: torch.device) -> Tensor | None:
        if self._model is None or not name.startswith("layers."):
            return None
        _, index, own_name = name.split(".", 2)
        block = self._model.layers[index]
        if not isinstance(block, Block) or type(block).initial_value is Block.initial_value:
            return None
        default = self._constructed.get(name)
        default = (
            self._drawn(name, self.weights[name], device) if default is None else default.clone()
        )
        with _seeded(self.seed, name):
            value = block.initial_value(own_name, default)
        scalar = isinstance(value, Tensor) and value.numel() == default.numel() == 1
        if not scalar and not (isinstance(value, Tensor) and value.shape == default.shape):
            found = list(value.shape) if isinstance(value, Tensor) else value
            raise ConfigError(
                f"model.block's initial_value returned {found} for {name}. It must return a tensor "
                f"of the size {list(default.shape)}; `default` keeps the usual values."
            )
        return value

    def _run_constructors(self, settings: Model) -> Decoder:
        """Find the values that the user's code sets, which the meta device does not keep.

        A run on the meta device shows which parameters that code touches. A second run, on the
        CPU, gives their values. The others' memory is never written, so it costs nothing.
        """
        made: list[dict[str, nn.Parameter]] = []  # each of titanlite's layers' own, in order

        def note(layer: nn.Module) -> None:
            made.append(dict(layer.named_parameters(recurse=False)))

        with torch.device("meta"), _initializing(note), watching_blanks() as is_blank:
            sketch = construct(settings, self.shape)
        names = {each: name for name, each in sketch.named_parameters()}
        touched = [name for each, name in names.items() if not is_blank(each)]
        if not touched:
            return sketch
        numbers = itertools.count()

        def initialize(layer: nn.Module) -> None:
            # The user's code may scale the usual values, or build another parameter from them.
            number = next(numbers)
            for key, twin in made[number].items():
                if not is_blank(twin):
                    name = names.get(twin, f"replaced.{number}.{key}")
                    role = Role(start="zeros" if key == "bias" else None)
                    weight = self.weights.get(name) or describe_weight(name, twin.shape, role)
                    own = getattr(layer, key).detach()
                    own.copy_(self._drawn(name, weight, own.device).reshape(own.shape))

        with torch.device("cpu"), _initializing(initialize), _seeded(self.seed, "constructors"):
            model = construct(settings, self.shape)
        self._constructed = {name: model.get_parameter(name).detach() for name in touched}
        return model


@contextlib.contextmanager
def _initializing(initialize: Callable[[nn.Module], None]) -> Iterator[None]:
    token = initializer.set(initialize)
    try:
        yield
    finally:
        initializer.reset(token)


@contextlib.contextmanager
def _seeded(seed: int, name: str) -> Iterator[None]:
    """Make the random numbers that the user's code draws the same on every rank."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(name_seed(seed, name))
        yield
