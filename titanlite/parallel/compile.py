"""Applies torch.compile. One graph serves every block, so compile time does not grow with depth."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from titanlite.errors import ConfigError, did_you_mean
from titanlite.models.projection import Fuse
from titanlite.parallel.policy import Policy
from titanlite.parallel.recompute import BlockForward
from titanlite.shims import async_tp
from titanlite.shims.compiler import RecomputeCasts, prepare_compiler


def compiler(backend: str) -> Fuse:
    """Return a function that compiles functions, each one once."""
    if backend not in (known := torch.compiler.list_backends(exclude_tags=())):
        raise ConfigError(
            f'compile.backend = "{backend}" is not a backend.{did_you_mean(backend, known)} '
            "Use inductor."
        )
    prepare_compiler()

    @functools.cache
    def fuse(function: Callable[..., Any], *, dynamic: bool = False, **options: Any) -> Any:
        passed = options if backend == "inductor" else None
        return torch.compile(
            function, backend=backend, fullgraph=True, dynamic=dynamic, options=passed
        )

    return fuse


def compile_blocks(policy: Policy, forwards: list[BlockForward]) -> list[BlockForward]:
    partitioner = RecomputeCasts(of_activations=policy.recasts_activations)
    options: dict[str, Any] = {"custom_partitioner_fn": partitioner}
    if policy.float8 and not policy.float8.tensorwise:
        # A saved scale must fit the recomputed tensor, so both must round alike, or NaNs follow.
        options["emulate_precision_casts"] = True
    if policy.async_tp:
        options |= async_tp.INDUCTOR_OPTIONS
    fuse = compiler(policy.backend)
    return [fuse(forward, **options) for forward in forwards]
