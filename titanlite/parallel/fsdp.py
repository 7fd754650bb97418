"""FSDP2. It also gives plain replication and tensor parallelism their mixed precision, with one shard."""

from typing import Any

import torch
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, fully_shard

from titanlite.config import Config
from titanlite.models import Decoder
from titanlite.parallel.world import World


def reshards_after_forward(config: Config) -> bool:
    choice = config.parallelism.fsdp_reshard_after_forward
    if config.training.gather_once_per_step:
        return False
    return choice == "always" or (
        choice == "default" and config.parallelism.pipeline_parallel_degree == 1
    )


def apply_fsdp(model: Decoder, config: Config, world: World) -> None:
    options: dict[str, Any] = {
        "mesh": world.axis("replicate", "shard")
        if world.layout.replicate > 1
        else world.axis("shard"),
        # The blocks' other input holds RoPE's angles, which must stay in float32.
        "mp_policy": MixedPrecisionPolicy(
            model.compute_dtype, torch.float32, cast_forward_inputs=False
        ),
    }
    if config.training.enable_cpu_offload:
        options["offload_policy"] = CPUOffloadPolicy(pin_memory=world.device.type == "cuda")
    reshard = reshards_after_forward(config)
    for block in model.layers.values():
        fully_shard(block, reshard_after_forward=reshard, **options)
    # Tied weights stay with the root, in one group. The head's backward needs no weight, so it could let go of its
    # own; but FSDP would gather it again regardless.
    if not model.shape.tie_embeddings:
        for table in (model.embedding, model.head):
            if table is not None:
                fully_shard(
                    table, reshard_after_forward=reshard and table is model.embedding, **options
                )
    fully_shard(model, reshard_after_forward=False, **options)
    for module in model.modules():
        if (
            isinstance(module, FSDPModule) and options["mesh"].size() > 1
        ):  # alone, it would copy to divide by 1
            # Gradients are summed; the optimizer divides once, by the step's count of tokens.
            module.set_gradient_divide_factor(1.0)
            module.set_force_sum_reduction_for_comms(True)  # gloo has no pre-multiplied sum


def prepare_microbatch(model: FSDPModule, config: Config, *, last: bool) -> None:
    """Put off what need not happen before the step's last microbatch."""
    model.set_requires_gradient_sync(last or not config.training.reduce_once_per_step)
    model.set_requires_all_reduce(last)  # between replicas: waiting costs no memory
    model.set_reshard_after_backward(last or not config.training.gather_once_per_step)


def release_weights(model: Decoder) -> None:
    """After a forward with no backward, some groups still hold gathered weights, which a save would store."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
