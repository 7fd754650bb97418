"""Resolves a config, a model and a machine into one frozen record of how a run is carried out.

The builder and the planner both read this record, and neither derives a rule of its own from the
config. So `titanlite plan` describes the run that training would make, and refuses what it refuses.
This file does not import torch.
"""

import functools
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.metadata import version

from titanlite.config import Config, Shape
from titanlite.config.checks import ZERO_BUBBLE
from titanlite.config.groups import apply_groups
from titanlite.config.roles import SPLIT_DIMS, Inventory
from titanlite.config.shapes import width_problems
from titanlite.errors import ConfigError
from titanlite.float8.recipe import Recipe, resolve_recipe
from titanlite.parallel.layout import Layout, stage_layers, stage_ranks

MUON_ROUND = 2**28  # the elements that a rank orthogonalizes between two exchanges, at most


@dataclass(frozen=True)
class Machine:
    """What the policy needs to know about the hardware. The defaults describe an H100."""

    gpu: bool = True
    float8_matmul: bool = True
    prefers_cudnn: bool = True  # its attention is about twice as fast on Hopper, and slower before
    float8_experts: bool = True  # torchao's grouped float8 matmul is for Hopper alone


CPU = Machine(gpu=False, float8_matmul=False, prefers_cudnn=False)


@dataclass(frozen=True)
class Sharding:
    """How FSDP trades memory for traffic."""

    reshard_after_forward: bool
    gather_once: bool  # for each optimizer step, and not for each microbatch
    reduce_once: bool
    offload: bool


@dataclass(frozen=True)
class Policy:
    shape: Shape
    layout: Layout
    inventory: Inventory  # with the optimizer's groups applied
    machine: Machine
    seq_len: int
    dtype: str  # of compute
    attention_backend: str  # a key of models.context.BACKENDS
    chunk_tokens: int
    z_loss: float
    forced_routing: bool  # tokens go to the experts in turn, whatever the routers say
    recompute: tuple[str, ...]  # for each block: none, op, lean or full
    float8: Recipe | None
    sharding: Sharding | None  # None where one device holds the whole model
    early_float8_casts: bool  # without FSDP, weights are cast once a step and not by their layers
    async_tp: bool
    schedule: str | None  # of the pipeline
    stages: tuple[range, ...]  # the blocks of each pipeline stage
    stage_ranks: tuple[int, ...]
    backend: str  # of torch.compile
    compile_blocks: bool
    compile_loss: bool
    compile_update: bool
    conversations: bool = False  # they are trained on, so attention is masked by the positions

    @property
    def offload(self) -> bool:
        return self.sharding is not None and self.sharding.offload

    @property
    def narrow_gradients(self) -> bool:
        """Whether the update reads gradients in the precision in which backward made them."""
        return self.compile_update and self.sharding is None and self.layout.accumulation == 1

    @property
    def recasts_activations(self) -> bool:
        """Whether a compiled backward makes its float8 inputs again, where it could keep them.

        A wide model on one device is short of memory, and pays under 1% of a step for it.
        """
        return self.sharding is None and self.shape.dim >= 4096

    @property
    def extra_losses(self) -> tuple[str, ...]:
        return ("z_loss",) * bool(self.z_loss) + self.inventory.extra_losses


def compute_dtype_name(config: Config, *, gpu: bool) -> str:
    name = config.training.mixed_precision_param
    return name if name != "auto" else "bfloat16" if gpu else "float32"


def resolve_policy(
    config: Config,
    shape: Shape,
    inventory: Inventory,
    layout: Layout,
    machine: Machine,
    *,
    conversations: bool = False,
) -> Policy:
    """Return the policy, or raise a ConfigError with every reason why the run cannot be made."""
    training, parallelism, optimizer = config.training, config.parallelism, config.optimizer
    dtype, sharding = compute_dtype_name(config, gpu=machine.gpu), _sharding(config, layout)
    if problems := [
        *_machine_problems(config, inventory, machine, dtype, conversations),
        *width_problems(shape, dtype),
        *_expert_problems(shape, inventory, layout, machine),
        *_model_problems(inventory, layout.tensor, layout.pipeline > 1),
    ]:
        raise ConfigError(*problems)
    recipe = None
    if config.float8.enable:
        shards = layout.shard * layout.context if sharding else None
        emulated = machine.gpu and not machine.float8_matmul
        recipe = resolve_recipe(config.float8, inventory, layout.tensor, shards, emulated=emulated)
    # A user's own code may read a layer's weight, which it could not do with a float8 one.
    early = training.gather_once_per_step or not config.model.custom
    # In float32, and on the host, torch's own fused update is as good as a compiled one.
    narrow = dtype == "bfloat16" and not training.enable_cpu_offload
    backend: str = config.model.attention_backend
    if backend == "auto" or not machine.gpu:
        backend = "prefer cudnn" if machine.prefers_cudnn else "prefer flash"
    return Policy(
        shape=shape,
        layout=layout,
        inventory=apply_groups(inventory, tuple(optimizer.groups), optimizer.weight_decay),
        machine=machine,
        seq_len=training.seq_len,
        dtype=dtype,
        attention_backend=backend,
        chunk_tokens=training.loss_chunk_tokens or (2048 if machine.gpu else 512),
        z_loss=training.z_loss,
        forced_routing=config.debug.moe_force_load_balance,
        recompute=_recompute(config, shape.n_layers),
        float8=recipe,
        sharding=sharding,
        early_float8_casts=bool(early and recipe and recipe.tensorwise and not sharding),
        async_tp=parallelism.enable_async_tensor_parallel,
        schedule=parallelism.pipeline_parallel_schedule if layout.pipeline > 1 else None,
        stages=tuple(stage_layers(config, shape)),
        stage_ranks=tuple(stage_ranks(config)),
        backend=config.compile.backend,
        compile_blocks=config.compile.covers("model"),
        compile_loss=config.compile.covers("loss"),
        compile_update=config.compile.covers("loss")
        and (narrow or optimizer.moment_dtype == "bfloat16"),
        conversations=conversations,
    )


def _sharding(config: Config, layout: Layout) -> Sharding | None:
    training, choice = config.training, config.parallelism.fsdp_reshard_after_forward
    if layout.world_size == 1 and not training.enable_cpu_offload:
        return None
    reshard = choice == "always" or (choice == "default" and layout.pipeline == 1)
    return Sharding(
        reshard_after_forward=reshard and not training.gather_once_per_step,
        gather_once=training.gather_once_per_step,
        reduce_once=training.reduce_once_per_step,
        offload=training.enable_cpu_offload,
    )


def _recompute(config: Config, layers: int) -> tuple[str, ...]:
    settings = config.activation_checkpoint
    mode = settings.selective_ac_option if settings.mode == "selective" else settings.mode
    if not mode.isdecimal():
        return (mode,) * layers
    return tuple("none" if (index + 1) % int(mode) else "full" for index in range(layers))


def torch_release() -> tuple[int, ...]:
    """Return torch's major and minor version, without importing it."""
    text = sys.modules["torch"].__version__ if "torch" in sys.modules else _installed_torch()
    return tuple(map(int, text.split(".")[:2]))


@functools.cache
def _installed_torch() -> str:
    return version("torch")


def _machine_problems(
    config: Config, inventory: Inventory, machine: Machine, dtype: str, conversations: bool
) -> Iterator[str]:
    parallelism, schedule = config.parallelism, config.parallelism.pipeline_parallel_schedule
    piped = parallelism.pipeline_parallel_degree > 1
    if piped and schedule in ZERO_BUBBLE and (release := torch_release()) < (2, 13):
        yield (
            f'parallelism.pipeline_parallel_schedule = "{schedule}" needs torch 2.13 or newer, and '
            f"this is {release[0]}.{release[1]}. Use Interleaved1F1B."
        )
    if not machine.gpu:
        return
    masking = "model.document_masking" if config.model.document_masking else None
    masking = "the mask between packed conversations" if conversations else masking
    backend = config.model.attention_backend
    windowed = any(window < config.training.seq_len for window in inventory.windows)
    if (masking or windowed) and not config.compile.covers("model"):
        what = masking or "the model's sliding window"
        yield f"On a GPU, {what} uses a kernel that only compile builds. Set compile.enable."
    if backend != "auto" and (masking or dtype == "float32"):
        what = masking or "float32 compute"
        yield f'model.attention_backend = "{backend}" has no kernel for {what}. Use "auto".'
    emulated = config.float8.enable and not machine.float8_matmul
    if parallelism.enable_async_tensor_parallel and emulated:
        yield (
            "parallelism.enable_async_tensor_parallel cannot fuse the float8 that this GPU has to "
            "emulate. Turn one off."
        )
    native = config.float8.enable and not (emulated or config.float8.emulate)
    if native and config.float8.experts and not machine.float8_experts:
        yield "float8.experts needs a GPU of compute capability 9.0, such as an H100. Turn it off."


def _expert_problems(
    shape: Shape, inventory: Inventory, layout: Layout, machine: Machine
) -> Iterator[str]:
    if machine.gpu and (own := shape.n_experts // layout.expert) > 1023:
        yield (
            f"A GPU's grouped matmul takes at most 1,023 experts, and a rank would run {own:,}. "
            "Lower model.n_experts, or raise parallelism.expert_parallel_degree."
        )
    if layout.expert > 1 and (obstacle := inventory.expert_parallel_obstacle):
        yield f"Expert parallelism cannot split {obstacle}."
    if layout.separates_experts(shape) and (release := torch_release()) < (2, 13):
        if layout.expert > 1:
            what, remedy = f"parallelism.expert_parallel_degree = {layout.expert}", "use 1"
        elif layout.tensor > 1:
            what = f"parallelism.tensor_parallel_degree = {layout.tensor} with experts"
            remedy = "use 1"
        else:
            what = f"Sharding {shape.n_experts} experts over {layout.shard * layout.context} ranks"
            remedy = "raise parallelism.data_parallel_replicate_degree"
        yield (
            f"{what} needs torch 2.13 or newer, and this is {release[0]}.{release[1]}. Upgrade "
            f"torch, or {remedy}."
        )


@functools.lru_cache(maxsize=64)  # the planner's search asks thousands of times
def _model_problems(inventory: Inventory, degree: int, piped: bool) -> list[str]:
    """Return the first parameter that the layout cannot place, if there is one."""
    if degree > 1 and (obstacle := inventory.tensor_parallel_obstacle):
        return [f"Tensor parallelism cannot split {obstacle}."]
    for name, weight in inventory.weights.items():
        if piped and not name.startswith(("embedding.", "layers.", "norm.", "head.")):
            return [
                f"Pipeline parallelism has no stage for {name}. Put it in a block, the embedding "
                "or the head."
            ]
        if degree == 1:
            continue
        if weight.role.experts and weight.role.split != "replicated":
            return [
                f"Tensor parallelism keeps experts whole, and {name} has a Role with experts = "
                'True. Give it split = "replicated".'
            ]
        if weight.role.split is None:
            return [
                f"Tensor parallelism has no plan for {name}, which model.block or model.converters "
                'added. Give it a Role with split = "columns", "rows" or "replicated", as '
                "docs/extending.md shows."
            ]
        dim, pattern = SPLIT_DIMS.get(weight.role.split), sum(weight.role.matrices)
        unit = pattern if dim == 0 and pattern else 1  # a shard holds whole patterns
        if dim is not None and (dim >= len(weight.size) or weight.size[dim] // unit % degree):
            return [
                f"parallelism.tensor_parallel_degree = {degree} does not divide the "
                f"{weight.role.split} of {name}, whose size is {list(weight.size)}."
            ]
    return []
