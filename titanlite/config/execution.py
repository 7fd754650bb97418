"""Defines the keys for parallelism, activation checkpointing, compile and float8."""

from typing import Annotated, Literal

from pydantic import AfterValidator, NonNegativeInt, PositiveInt

from titanlite.config.section import Names, Section, positive_or

Automatic = Annotated[int, positive_or("automatic")]


def _policy(value: str) -> str:
    if value.lower() not in ("op", "lean") and not (value.isdecimal() and int(value) > 0):
        raise ValueError('it must be "op", "lean" or a positive whole number')
    return value.lower()


class Parallelism(Section):
    """How the ranks share the work. All degrees but the experts' multiply to the ranks."""

    data_parallel_replicate_degree: PositiveInt = 1
    """Copies of the model. With sharding too, this is HSDP."""
    data_parallel_shard_degree: Automatic = -1
    """Ranks that shard one copy with FSDP2. -1 takes all that are left."""
    fsdp_reshard_after_forward: Literal["default", "always", "never"] = "default"
    """Free gathered weights after forward. never is ZeRO-2; default is always, except under
    pipelining."""
    tensor_parallel_degree: PositiveInt = 1
    """Ranks that split each matmul, with sequence parallelism and a vocabulary-sharded loss."""
    enable_async_tensor_parallel: bool = False
    """Overlap tensor parallelism's collectives with its matmuls. Needs compile."""
    context_parallel_degree: PositiveInt = 1
    """Ranks that split each sequence."""
    expert_parallel_degree: PositiveInt = 1
    """Ranks that split a mixture's experts and exchange tokens. It borrows them from the other
    degrees, except the pipeline's."""
    pipeline_parallel_degree: PositiveInt = 1
    """Ranks that split the layers."""
    pipeline_parallel_schedule: Literal[
        "1F1B", "GPipe", "Interleaved1F1B", "InterleavedZeroBubble", "ZBVZeroBubble"
    ] = "1F1B"
    """1F1B and GPipe give a rank one stage; the others give it two."""
    pipeline_parallel_microbatch_size: PositiveInt = 1
    """Sequences per pipeline microbatch."""


class ActivationCheckpoint(Section):
    """Recomputing activations in backward, to save memory."""

    mode: Literal["none", "selective", "full"] = "selective"
    """full recomputes every block."""
    selective_ac_option: Annotated[str, AfterValidator(_policy)] = "2"
    """op recomputes no matmul, lean also recomputes gate/up, and a number N recomputes every Nth
    block."""


class Compile(Section):
    """torch.compile."""

    enable: bool = False
    """Compile the components."""
    components: Names = ["model", "loss"]
    """model (block by block), loss (with the optimizer's update), or both."""
    backend: str = "inductor"
    """The torch.compile backend."""

    def covers(self, component: str) -> bool:
        return self.enable and component in self.components


class Float8(Section):
    """Float8 matmuls, through torchao."""

    enable: bool | None = None
    """Unset: on if model.converters has float8 or a recipe is named."""
    recipe_name: Literal["tensorwise", "rowwise", "rowwise_with_gw_hp"] | None = None
    """How tensors are scaled. Unset: tensorwise."""
    filter_fqns: Names = []
    """Layers whose name contains one of these stay in high precision. auto_filter_small_kn stands
    for small layers."""
    enable_fsdp_float8_all_gather: bool = False
    """Gather weights in float8. Tensorwise only."""
    precompute_float8_dynamic_scale_for_fsdp: bool = False
    """Find all weight scales for that gather in one all-reduce per step."""
    head: bool = False
    """Run the head's matmuls in float8 too, with tensorwise scales. Changes the numerics."""
    experts: bool = False
    """Run a mixture's experts in float8 too, with rowwise scales. On an H100 or a CPU."""
    emulate: bool = False
    """Multiply the float8 values in float32, as happens anyway on hardware without float8."""
    health_freq: NonNegativeInt = 0
    """Steps between reports of each layer's underflow and quantization error; 0 is never."""
