"""torch.compile, block by block: one graph serves every block, so compile time does not grow with depth."""

from collections.abc import Callable
from typing import Any

import torch

from titanlite.config import Config
from titanlite.errors import ConfigError, did_you_mean
from titanlite.models import Decoder
from titanlite.parallel.recompute import BlockForward
from titanlite.shims import async_tp
from titanlite.shims.compiler import RecomputeWeightCasts, prepare_compiler


def compiled(
    config: Config, function: Callable[..., Any], *, dynamic: bool = False, **options: Any
) -> Any:
    backend, known = config.compile.backend, torch.compiler.list_backends(exclude_tags=())
    if backend not in known:
        raise ConfigError(
            f'compile.backend = "{backend}" is not a backend.{did_you_mean(backend, known)} Use inductor.'
        )
    prepare_compiler()
    inductor_options = options if backend == "inductor" else None
    return torch.compile(
        function, backend=backend, fullgraph=True, dynamic=dynamic, options=inductor_options
    )


def compile_blocks(config: Config, forwards: list[BlockForward]) -> list[BlockForward]:
    options: dict[str, Any] = {"custom_partitioner_fn": RecomputeWeightCasts()}
    if config.float8.enable and config.float8.recipe_name != "tensorwise":
        # A saved scale must fit the recomputed tensor, so both have to be rounded alike; otherwise NaNs follow.
        options["emulate_precision_casts"] = True
    if config.parallelism.enable_async_tensor_parallel:
        options |= async_tp.INDUCTOR_OPTIONS
    each_once = {forward: compiled(config, forward, **options) for forward in set(forwards)}
    return [each_once[forward] for forward in forwards]


def compile_loss(config: Config, model: Decoder) -> None:
    if model.head is not None:
        kernels = model.head.kernels
        for name in kernels.fusable:
            setattr(kernels, name, compiled(config, getattr(kernels, name)))
