"""Builds a rank's share of the model and what trains it. Only here are the parts wired together."""

import os
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from titanlite.config import Config, Shape
from titanlite.config.roles import Counts, count_model
from titanlite.errors import ConfigError
from titanlite.float8.convert import apply_float8, refresh_scales
from titanlite.log import logger
from titanlite.models import Decoder, Mixture, create_model
from titanlite.models.declarations import model_inventory
from titanlite.models.draw import name_seed
from titanlite.models.initialize import InitialValues
from titanlite.models.projection import Fuse, unfused
from titanlite.optim import Optimizer, StepResult
from titanlite.optim.adamw import AdamW
from titanlite.optim.external import External
from titanlite.optim.factory import Factory
from titanlite.optim.muon import Muon
from titanlite.optim.rule import Rule, Trainable
from titanlite.parallel.compile import compile_blocks, compiler
from titanlite.parallel.context import apply_context_parallel
from titanlite.parallel.copies import WorkingCopies
from titanlite.parallel.experts import apply_expert_parallel, set_token_slice
from titanlite.parallel.fsdp import allow_unused_parameters, apply_fsdp
from titanlite.parallel.layout import Layout
from titanlite.parallel.pipeline import PipelineRunner
from titanlite.parallel.policy import CPU, Machine, Policy, compute_dtype_name, resolve_policy
from titanlite.parallel.recompute import block_forwards, mark_recomputed_layers
from titanlite.parallel.runner import Runner
from titanlite.parallel.tensor import apply_tensor_parallel
from titanlite.parallel.weights import initialize, materialize, refuse_writes_in_forward
from titanlite.parallel.world import World
from titanlite.shims import async_tp
from titanlite.shims.tensors import plain


@dataclass
class Engine:
    """This rank's share of the model, and what trains it."""

    config: Config
    policy: Policy
    world: World
    parts: list[Decoder]  # one, or this rank's pipeline stages
    runner: Runner
    optimizer: Optimizer  # it has no parameters if the engine is not for training

    @property
    def shape(self) -> Shape:
        return self.policy.shape

    @property
    def counts(self) -> Counts:
        return count_model(self.policy.inventory, self.shape, self.policy.seq_len)

    def weights(self) -> dict[str, Tensor]:
        """Return the weights by name. After writing into them, call `weights_changed`."""
        return {name: plain(each) for part in self.parts for name, each in part.named_parameters()}

    def forward_dtype(self, name: str) -> torch.dtype:
        """Return the precision in which forward sees a weight."""
        exact = self.policy.inventory.weights[name].role.float32
        return torch.float32 if exact else getattr(torch, self.policy.dtype)

    def initialize(self, names: Collection[str] | None = None) -> None:
        """Give every weight, or those named, its initial values."""
        model, seed = self.config.model, self.config.debug.seed
        values = InitialValues(model, self.shape, self.policy.inventory, seed)
        initialize(self.weights(), values, names)
        self.weights_changed()

    def seed_step(self, step: int) -> None:
        """Make the random numbers of a user's code repeatable, also after a resume."""
        if self.config.model.custom or ":" in self.config.optimizer.name:
            torch.manual_seed(name_seed(self.config.debug.seed, f"{step}/{self.world.rank}"))

    def update(self, step: int, lr: float, share: Tensor) -> StepResult:
        """Update the weights from the gradients that `runner.train` left."""
        result = self.optimizer.step(step, lr, share)
        self._refresh_scales()
        return result._replace(expert_loads=self.runner.expert_loads)

    def weights_changed(self) -> None:
        self.runner.copies.outdate()
        self._refresh_scales()

    def _refresh_scales(self) -> None:
        # An offloaded weight loses its precomputed scale on the way to the device.
        if self.policy.float8 and self.policy.float8.precomputes_scales and not self.policy.offload:
            refresh_scales(nn.ModuleList(self.parts))


def compute_dtype(config: Config, device: torch.device) -> torch.dtype:
    return getattr(torch, compute_dtype_name(config, gpu=device.type == "cuda"))


def policy_for(
    config: Config, shape: Shape, layout: Layout, device: torch.device, conversations: bool = False
) -> Policy:
    """Resolve the policy for this device, and for the model as the user's code declares it."""
    machine = CPU
    if device.type == "cuda":
        capability = torch.cuda.get_device_capability(device)
        machine = Machine(
            float8_matmul=capability >= (8, 9),
            prefers_cudnn=capability >= (9, 0),
            float8_experts=capability == (9, 0),
        )
    inventory = model_inventory(config.model, shape)
    return resolve_policy(config, shape, inventory, layout, machine, conversations=conversations)


def build_engine(
    config: Config,
    shape: Shape,
    world: World,
    *,
    training: bool = True,
    conversations: bool = False,
) -> Engine:
    """Build the engine. Its weights have memory but no values yet: initialize or load them."""
    policy = policy_for(config, shape, world.layout, world.device, conversations)
    return assemble(config, policy, world, build_parts(config, policy, world), training=training)


def build_parts(config: Config, policy: Policy, world: World) -> list[Decoder]:
    """Build this rank's stages on the meta device, and apply each technique to them in turn."""
    _announce(config, policy)
    layout, fuse = world.layout, _fuse(policy, policy.compile_loss)
    forwards = block_forwards(policy)
    if policy.compile_blocks:
        forwards = compile_blocks(policy, forwards)
    if policy.async_tp:
        async_tp.enable(world.axis("tensor"))
    parts = []
    for layers, rank in zip(policy.stages, policy.stage_ranks, strict=True):
        if rank != world.pipeline_rank:
            continue
        model = create_model(config.model, policy.shape, layers, getattr(torch, policy.dtype))
        _configure(model, policy, fuse)
        if policy.float8:
            apply_float8(model, policy.float8, world.device, unfused if policy.offload else fuse)
        if config.model.print_after_conversion:
            logger.info("%s", model)
        if policy.shape.n_experts or policy.conversations:
            set_token_slice(model, world)
        if policy.shape.n_experts and policy.sharding:
            apply_expert_parallel(model, policy, world)
        if layout.tensor > 1:
            apply_tensor_parallel(model, world.axis("tensor"), policy)
        if layout.context > 1:
            apply_context_parallel(model, world.axis("context"))
        mark_recomputed_layers(model, policy)
        for index, block in model.layers.items():
            block.forward = partial(forwards[int(index)], block)  # type: ignore[method-assign,arg-type]
        if policy.sharding:
            apply_fsdp(model, policy.sharding, policy.inventory, world)
            if config.model.custom:
                allow_unused_parameters(model)
        if config.model.custom and (policy.sharding or policy.dtype != "float32"):
            refuse_writes_in_forward(model)
        parts.append(model)
    return parts


def assemble(
    config: Config, policy: Policy, world: World, parts: list[Decoder], *, training: bool = True
) -> Engine:
    """Give the parts their memory, a runner and an optimizer."""
    if config.debug.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    for part in parts:
        materialize(part, torch.device("cpu") if policy.offload else world.device)
    copies = WorkingCopies(parts[0], policy, _fuse(policy, policy.compile_loss))
    runner = (PipelineRunner if policy.schedule else Runner)(parts, policy, world, copies)
    declared = policy.inventory.weights
    trainables = [
        Trainable(name, parameter, declared[name], copies.by_weight.get(parameter))
        for part in parts
        for name, parameter in part.named_parameters()
        if training and declared[name].trainable
    ]
    rules = _update_rules(config, policy, world, trainables) if training else []
    optimizer = Optimizer(trainables, rules, config.training, policy, world)
    if config.model.custom:
        optimizer.watch_for_idle_parameters([n for n, each in declared.items() if each.trainable])
    world.set_timeout(config.comm.init_timeout_seconds)  # a mesh's groups begin with torch's own
    return Engine(config, policy, world, parts, runner, optimizer)


def _configure(model: Decoder, policy: Policy, fuse: Fuse) -> None:
    model.attention_backend = policy.attention_backend
    if policy.conversations:
        model.document_masking = model.weighs_extra_losses = True
    for name, parameter in model.named_parameters():
        declared = policy.inventory.weights.get(name)
        if declared is None or declared.size != parameter.shape:
            raise ConfigError(
                f"model.converters gives a pipeline stage {name}, which the whole model lacks or "
                "has in another size. A converter must treat a layer alike in every stage."
            )
        parameter.requires_grad_(declared.trainable)
    for module in model.modules():
        if isinstance(module, Mixture):
            module.forced_routing = policy.forced_routing
    if model.head is not None:
        model.head.chunk_tokens, model.head.z_loss = policy.chunk_tokens, policy.z_loss
        model.head.fuse = fuse


def _fuse(policy: Policy, wanted: bool) -> Fuse:
    return compiler(policy.backend) if wanted else unfused


def external_optimizer(config: Config, policy: Policy) -> Factory | None:
    """Return what makes the user's own optimizer, once it is known to be right in this layout."""
    if ":" not in config.optimizer.name:
        return None
    weights, layout = policy.inventory.weights.values(), policy.layout
    factory = Factory(config.optimizer, any(x.weight_decay for x in weights if x.trainable))
    shards = layout.shard * layout.context * layout.tensor * layout.expert
    factory.refuse_if_wrong(splits_weights=shards > 1, splits_layers=layout.pipeline > 1)
    if config.checkpoint.enable:
        factory.refuse_if_unresumable()
    return factory


def _update_rules(
    config: Config, policy: Policy, world: World, trainables: list[Trainable]
) -> list[Rule]:
    """Hand every trainable parameter to exactly one rule."""
    settings, fuse = config.optimizer, _fuse(policy, policy.compile_update)
    if factory := external_optimizer(config, policy):
        return [External(trainables, factory)]
    rules: list[Rule] = []
    if settings.name == "Muon":
        matrices = [each for each in trainables if each.declared.role.muon]
        trainables = [each for each in trainables if not each.declared.role.muon]
        rules.append(Muon(matrices, settings, world, policy.dtype, fuse))
    return [*rules, AdamW(trainables, settings, fuse if policy.compile_update else None)]


def _announce(config: Config, policy: Policy) -> None:
    if config.model.attention_backend != "auto" and not policy.machine.gpu:
        logger.info("model.attention_backend chooses among GPU kernels. A CPU has only one.")
    if policy.float8 is None:
        return
    logger.info("%s", policy.float8)
    if policy.shape.n_experts and not policy.float8.experts:
        logger.info("Without float8.experts, the experts compute in %s.", policy.dtype)
    if policy.float8.emulated or not policy.machine.gpu:
        logger.info("Float8 matmuls are emulated: the same rounding, without the speed.")
    if not policy.compile_blocks:
        logger.warning(
            "Float8 without compile will be slow, as its casts are not fused. Add --compile.enable."
        )
