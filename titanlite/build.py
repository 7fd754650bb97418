"""The only place where the parts are wired together."""

import os
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from titanlite.config import Config, Shape
from titanlite.config.checks import ZERO_BUBBLE
from titanlite.errors import ConfigError
from titanlite.float8.convert import apply_float8, has_float8_matmul, refresh_scales
from titanlite.float8.selection import choose_layers, describe
from titanlite.log import logger
from titanlite.models import Decoder, create_model
from titanlite.optim import Optimizer
from titanlite.optim.adamw import AdamW, narrow_update
from titanlite.optim.muon import Muon
from titanlite.optim.optimizer import Rule
from titanlite.parallel.compile import compile_blocks, compile_loss, compiled
from titanlite.parallel.context import apply_context_parallel
from titanlite.parallel.fsdp import apply_fsdp
from titanlite.parallel.layout import stage_layers, stage_ranks
from titanlite.parallel.pipeline import PipelineRunner
from titanlite.parallel.recompute import block_forwards
from titanlite.parallel.runner import Runner
from titanlite.parallel.tensor import apply_tensor_parallel
from titanlite.parallel.weights import initialize, materialize
from titanlite.parallel.world import World
from titanlite.shims import async_tp
from titanlite.shims.tensors import plain


@dataclass
class Engine:
    """This rank's share of the model, and what trains it."""

    config: Config
    shape: Shape
    world: World
    parts: list[Decoder]  # one, or this rank's pipeline stages
    runner: Runner
    optimizer: Optimizer

    def weights(self) -> dict[str, Tensor]:
        """By name, sharing the parameters' memory. After writing into them, call `weights_changed`."""
        return {name: plain(each) for part in self.parts for name, each in part.named_parameters()}

    def initialize(self) -> None:
        for part in self.parts:
            initialize(part, self.config.debug.seed, self.world.device)
        self.weights_changed()

    def weights_changed(self) -> None:
        float8, offloaded = self.config.float8, self.config.training.enable_cpu_offload
        # An offloaded weight loses its precomputed scale on the way to the device, and is scaled there.
        if float8.enable and float8.precompute_float8_dynamic_scale_for_fsdp and not offloaded:
            refresh_scales(nn.ModuleList(self.parts))


def build_engine(
    config: Config, shape: Shape, world: World, separator: int | None = None
) -> Engine:
    """The weights have memory but no values yet: initialize or load them."""
    _check_machine(config, world.device, separator)
    parts = build_parts(config, shape, world)
    for part in parts:
        materialize(
            part, torch.device("cpu") if config.training.enable_cpu_offload else world.device
        )
    runner = (PipelineRunner if world.layout.pipeline > 1 else Runner)(
        parts, config, world, separator
    )
    optimizer = _build_optimizer(config, shape, world, parts)
    world.set_timeout(
        config.comm.init_timeout_seconds
    )  # a mesh's groups begin with torch's default
    return Engine(config, shape, world, parts, runner, optimizer)


def compute_dtype(config: Config, device: torch.device) -> torch.dtype:
    name = config.training.mixed_precision_param
    return getattr(
        torch, name if name != "auto" else "bfloat16" if device.type == "cuda" else "float32"
    )


def build_parts(config: Config, shape: Shape, world: World) -> list[Decoder]:
    """On the meta device: float8, tensor and context parallelism, checkpointing, compile, FSDP."""
    layout, dtype = world.layout, compute_dtype(config, world.device)
    float8_layers = _choose_float8_layers(config, shape, world)
    forwards = block_forwards(
        config.activation_checkpoint, shape.n_layers, reduced_outputs=layout.tensor > 1
    )
    if config.compile.covers("model"):
        forwards = compile_blocks(config, forwards)
    if overlapped := config.parallelism.enable_async_tensor_parallel:
        async_tp.enable(world.axis("tensor"))
    parts = []
    for layers, rank in zip(stage_layers(config, shape), stage_ranks(config), strict=True):
        if rank != world.pipeline_rank:
            continue
        model = create_model(config.model, shape, layers, dtype)
        if model.head is not None:
            model.head.chunk_tokens = config.training.loss_chunk_tokens
        if config.float8.enable:
            apply_float8(
                model, config.float8, float8_layers, world.device, fsdp=world.mesh is not None
            )
        if config.model.print_after_conversion:
            logger.info("%s", model)
        if layout.tensor > 1:
            apply_tensor_parallel(model, world.axis("tensor"), overlapped=overlapped)
        if layout.context > 1:
            apply_context_parallel(model, world.axis("context"), layout.tensor)
        for index, block in model.layers.items():
            block.forward = partial(forwards[int(index)], block)  # type: ignore[method-assign,arg-type]
        if config.compile.covers("loss"):
            compile_loss(config, model)
        if world.mesh is not None:
            apply_fsdp(model, config, world)
        parts.append(model)
    return parts


def _choose_float8_layers(config: Config, shape: Shape, world: World) -> set[str]:
    if not config.float8.enable:
        return set()
    reasons = choose_layers(config, shape, world.layout)
    logger.info("%s", describe(reasons, config))
    if config.float8.emulate or not has_float8_matmul(world.device):
        logger.info("Float8 matmuls are emulated: the same rounding, without the speed.")
    if not config.compile.covers("model"):
        logger.warning(
            "Float8 without compile will be slow, because its casts are not fused. Add --compile.enable."
        )
    return {name for name, reason in reasons.items() if reason is None}


def _build_optimizer(config: Config, shape: Shape, world: World, parts: list[Decoder]) -> Optimizer:
    rest: dict[str, Tensor] = {
        name: each for part in parts for name, each in part.named_parameters()
    }
    groups: list[tuple[Rule, dict[str, Tensor]]] = []
    if config.optimizer.name == "Muon":
        matrices = {
            name: rest.pop(name)
            for name in list(rest)
            if name.startswith("layers.") and rest[name].ndim == 2
        }
        groups.append(
            (Muon(config.optimizer, shape, world, matrices, parts[0].compute_dtype), matrices)
        )
    narrow = (
        compiled(config, narrow_update, dynamic=True) if config.compile.enable else narrow_update
    )
    return Optimizer([*groups, (AdamW(config.optimizer, narrow), rest)], config, world)


def _check_machine(config: Config, device: torch.device, separator: int | None) -> None:
    problems, on_gpu = [], device.type == "cuda"
    if config.model.document_masking and on_gpu and not config.compile.covers("model"):
        problems.append(
            "On a GPU, model.document_masking uses a kernel that only compile builds. Set compile.enable."
        )
    if (
        config.parallelism.enable_async_tensor_parallel
        and config.float8.enable
        and on_gpu
        and not has_float8_matmul(device)
    ):
        problems.append(
            "parallelism.enable_async_tensor_parallel cannot fuse the float8 that this GPU has to emulate."
        )
    schedule = config.parallelism.pipeline_parallel_schedule
    if (
        config.parallelism.pipeline_parallel_degree > 1
        and schedule in ZERO_BUBBLE
        and torch.__version__ < "2.13"
    ):
        problems.append(
            f'parallelism.pipeline_parallel_schedule = "{schedule}" needs torch 2.13 or newer, and this is '
            f"{torch.__version__}. Use Interleaved1F1B."
        )
    if problems:
        raise ConfigError(*problems)
    if config.debug.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
