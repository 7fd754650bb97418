"""Shards weights, gradients and optimizer state with FSDP2.

Plain replication and tensor parallelism go through it too, with one shard, for mixed precision.
A mixture's experts may be sharded over other ranks than the rest of their block.
"""

import itertools
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, fully_shard

from titanlite.config.roles import Inventory
from titanlite.models import Decoder
from titanlite.parallel.policy import Sharding, torch_release
from titanlite.parallel.world import World
from titanlite.shims.fsdp import gather_in_place
from titanlite.shims.fsdp_parameters import gather_in_float32, placing_on, skip_needless_division
from titanlite.shims.tensors import zero_gradient


def apply_fsdp(model: Decoder, sharding: Sharding, inventory: Inventory, world: World) -> None:
    mesh = world.axis("replicate", "shard") if world.layout.replicate > 1 else world.axis("shard")
    # The blocks' other input holds RoPE's tables, which must stay in float32.
    precision = MixedPrecisionPolicy(model.compute_dtype, torch.float32, cast_forward_inputs=False)
    options: dict[str, Any] = {"mesh": mesh, "mp_policy": precision}
    if sharding.offload:
        options["offload_policy"] = CPUOffloadPolicy(pin_memory=world.device.type == "cuda")
    reshard = sharding.reshard_after_forward
    for index, block in model.layers.items():
        experts, placing = _declaring("experts", block, f"layers.{index}", inventory), None
        if experts and world.layout.separates_experts(model.shape):
            placing = placing_on(_expert_shards(world), experts)
        fully_shard(block, reshard_after_forward=reshard, shard_placement_fn=placing, **options)
    # Tied weights stay with the root, in one group. The head's backward needs no weight, but FSDP
    # would gather it again regardless, so the head keeps it.
    if not model.shape.tie_embeddings:
        if model.embedding is not None:
            fully_shard(model.embedding, reshard_after_forward=reshard, **options)
        if model.head is not None:
            fully_shard(model.head, reshard_after_forward=False, **options)
    fully_shard(model, reshard_after_forward=False, **options)
    # Copies from the host overlap only on FSDP's own streams. The in-place gather relies on FSDP's
    # internals, so it serves only the releases that it was tested on.
    if not sharding.offload and torch_release() < (2, 15):
        gather_in_place(model)
        units: list[Any] = [model.embedding, *model.layers.values(), model.head]
        units = [model, *(each for each in units if isinstance(each, FSDPModule))]
        for unit, following in itertools.pairwise(units):
            unit.set_modules_to_forward_prefetch([following])
    uncast = _declaring("float32", model, "", inventory)
    for module in model.modules():
        if isinstance(module, FSDPModule):
            if uncast and model.compute_dtype != torch.float32:
                gather_in_float32(module, uncast)
            # Gradients are summed. The optimizer divides once, by the step's count of tokens.
            module.set_gradient_divide_factor(1.0)
            module.set_force_sum_reduction_for_comms(True)  # gloo has no pre-multiplied sum
            skip_needless_division(module)


def _declaring(field: str, module: nn.Module, prefix: str, inventory: Inventory) -> set[Tensor]:
    """Return the module's parameters whose role has this field set."""
    named = module.named_parameters(prefix)
    return {each for name, each in named if getattr(inventory.weights[name].role, field)}


def _expert_shards(world: World) -> DeviceMesh:
    mesh, copied = world.expert_mesh(), world.layout.expert_replicate > 1
    return mesh["expert_replicate", "expert_shard"] if copied else mesh["expert_shard"]


def allow_unused_parameters(model: Decoder) -> None:
    """Give a zero gradient to each parameter that a block's forward does not use.

    FSDP reduces the gradients that exist as one flat buffer. If the ranks used different
    parameters, it would add unrelated values together, or hang.
    """
    for block in model.layers.values():
        if any(each.requires_grad for each in block.parameters()):
            block.register_forward_pre_hook(_needing_gradient, prepend=True)
            block.register_forward_pre_hook(_filling_after_backward)


def _needing_gradient(block: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...] | None:
    x, *rest = inputs
    if x.requires_grad or not torch.is_grad_enabled():
        return None
    return x.detach().requires_grad_(), *rest


def _filling_after_backward(block: nn.Module, inputs: tuple[Any, ...]) -> None:
    # The input's gradient is ready when the block's backward is over, just before FSDP reduces.
    if torch.is_grad_enabled():
        inputs[0].register_hook(partial(_fill, [p for p in block.parameters() if p.requires_grad]))


def _fill(parameters: list[nn.Parameter], gradient: Tensor) -> None:
    for each in parameters:
        if each.grad is None:
            each.grad = zero_gradient(each, summand=True)


def prepare_microbatch(model: FSDPModule, sharding: Sharding, *, last: bool) -> None:
    """Put off what need not happen before the step's last microbatch."""
    model.set_requires_gradient_sync(last or not sharding.reduce_once)
    model.set_requires_all_reduce(last)  # between replicas, waiting costs no memory
    model.set_reshard_after_backward(last or not sharding.gather_once)


def release_weights(model: Decoder) -> None:
    """Free the weights that a forward with no backward left gathered. A save would store them."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
