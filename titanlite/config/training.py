"""Defines the keys that steer training: the batch, the optimizer, its schedule and the seed."""

import re
from decimal import Decimal
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from titanlite.config.section import Section, Table, positive_or

Automatic = Annotated[int, positive_or("automatic")]
Fraction = Annotated[float, Field(ge=0, le=1)]
Beta = Annotated[float, Field(ge=0, lt=1)]

# The keys of a pair are two ways to give one length.
ALTERNATIVES = (
    ("training.steps", "training.tokens"),
    ("lr_scheduler.decay_ratio", "lr_scheduler.decay_steps"),
)
_UNITS = {"": 1, "K": 10**3, "M": 10**6, "B": 10**9, "T": 10**12}


def displaced_by(changes: Table) -> set[str]:
    """Return the keys that these changes override by setting their alternatives."""
    given = {key for key, value in changes.items() if value not in (None, "")}
    return {key for pair in ALTERNATIVES if given & set(pair) for key in pair} - changes.keys()


def _token_count(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    written = re.fullmatch(r"(\d[\d_]{0,30}(?:\.\d{1,15})?) ?([KMBT]?)", value.strip().upper())
    if written and (count := Decimal(written[1]) * _UNITS[written[2]]) == int(count):
        return int(count)
    raise ValueError(
        'it must be a whole number of tokens, such as 2e11, "200B" or "1.5T". The units are K, M, '
        "B and T"
    )


Tokens = Annotated[PositiveInt, BeforeValidator(_token_count, json_schema_input_type=int | str)]


class Training(Section):
    """Data, batch, precision and length of the run."""

    dataset: str = "sample"
    """sample (embedded), c4, a Hub id, or a local file, folder or glob."""
    dataset_path: str | None = None
    """Where a named dataset such as c4_test lies."""
    seq_len: PositiveInt = 2048
    """Tokens per sequence."""
    local_batch_size: PositiveInt = 8
    """Sequences per forward pass on one data-parallel rank."""
    global_batch_size: Automatic = -1
    """Sequences per optimizer step, reached by gradient accumulation. -1 is one local batch per
    rank."""
    steps: PositiveInt = 10000
    """The step after which the run stops."""
    tokens: Tokens | None = None
    """A budget in place of steps, such as "200B", "1.5T" or 2e11. The run stops at the first step
    that reaches it."""
    max_norm: NonNegativeFloat = 1.0
    """Clip the gradient to this norm; 0 turns clipping off."""
    z_loss: NonNegativeFloat = 0.0
    """The weight of the squared log-normalizer, which keeps logits from drifting. 1e-4 is usual."""
    mixed_precision_param: Literal["auto", "bfloat16", "float32"] = "auto"
    """The precision of compute: auto is bfloat16 on a GPU and float32 on a CPU. Weights stay in
    float32."""
    mixed_precision_reduce: Literal["float32"] = "float32"
    """The precision in which gradients are summed."""
    gather_once_per_step: bool = False
    """Cast and gather weights once per optimizer step, not per microbatch. Holds a whole
    low-precision copy."""
    reduce_once_per_step: bool = False
    """Reduce gradients once per optimizer step, not per microbatch. Holds whole float32
    gradients."""
    loss_chunk_tokens: PositiveInt | None = None
    """The most tokens whose logits exist at once. Unset: 2048 on a GPU and 512 on a CPU."""
    enable_cpu_offload: bool = False
    """Keep weights, gradients and optimizer state in host memory."""
    gc_freq: PositiveInt = 50
    """Steps between Python garbage collections, which all ranks then make together."""
    max_skipped_steps: NonNegativeInt = 0
    """How many bad steps (non-finite, or above skip_grad_norm) the run may skip before it
    stops."""
    skip_grad_norm: PositiveFloat | None = None
    """A step whose gradient norm, before clipping, exceeds this is a bad step."""
    time_limit_minutes: PositiveFloat | None = None
    """Save and exit before this much wall-clock time has passed since launch."""


class Group(Section):
    """Parameters that the optimizer treats apart. The first group that matches a name wins."""

    match: str
    """A glob on parameter names, such as "embedding.*" or "layers.*.attention.*"."""
    lr_scale: PositiveFloat = 1.0
    """Multiplies the learning rate."""
    weight_decay: NonNegativeFloat | None = None
    """Replaces optimizer.weight_decay, for norms and biases too."""
    frozen: bool = False
    """Never update these parameters. They then need no gradient and no optimizer state."""

    @model_validator(mode="after")
    def _frozen_alone(self) -> "Group":
        if self.frozen and (self.lr_scale != 1 or self.weight_decay):
            raise ValueError("a frozen group takes no lr_scale and no weight_decay")
        return self


def _optimizer_name(name: str) -> str:
    built_in = {"adamw": "AdamW", "muon": "Muon"}
    if name.lower() not in built_in and ":" not in name:
        raise ValueError("it must be AdamW, Muon, or a class such as torch.optim:SGD")
    return built_in.get(name.lower(), name)


class Optimizer(Section):
    """The optimizer."""

    name: Annotated[str, AfterValidator(_optimizer_name)] = "AdamW"
    """AdamW, Muon (for the blocks' matrices, with AdamW for the rest), or any torch optimizer as
    module:Class."""
    options: dict[str, Any] = {}
    """The keyword arguments of an optimizer named as module:Class."""
    groups: list[Group] = []
    """Parameters with their own rate or decay, or frozen, as [[optimizer.groups]] tables."""
    lr: NonNegativeFloat = 8e-4
    """The peak learning rate. Muon's updates are scaled to AdamW's size, so the two share it."""
    beta1: Beta = 0.9
    """Decay of AdamW's first moment."""
    beta2: Beta = 0.95
    """Decay of AdamW's second moment."""
    eps: PositiveFloat = 1e-8
    """Added to AdamW's denominator."""
    weight_decay: NonNegativeFloat = 0.1
    """Decoupled weight decay. Norms and biases are exempt."""
    moment_dtype: Literal["float32", "bfloat16"] = "float32"
    """bfloat16 halves the optimizer's memory, and changes the numerics."""
    muon_momentum: Beta = 0.95
    """Muon's Nesterov momentum."""


class LrScheduler(Section):
    """Warm-up, a stable phase, then decay."""

    warmup_steps: NonNegativeInt = 200
    """Steps of linear warm-up. The last of them has the peak rate."""
    total_steps: PositiveInt | None = None
    """The schedule's length. Unset: training.steps."""
    decay_ratio: Fraction | None = None
    """The final share of the schedule that decays. Unset: all of it after warm-up."""
    decay_steps: NonNegativeInt | None = None
    """How many steps at the end of the schedule decay, in place of decay_ratio."""
    decay_type: Literal["linear", "cosine", "sqrt"] = "linear"
    """The shape of the decay."""
    min_lr_factor: Fraction = 0.0
    """The floor of the decay, as a share of the peak."""


class Debug(Section):
    """Reproducibility."""

    seed: NonNegativeInt = 0
    """Seeds the weights and the data order."""
    deterministic: bool = False
    """Use deterministic kernels only. Slower; a GPU needs it to repeat a run bit for bit."""
    moe_force_load_balance: bool = False
    """Send tokens to the experts in turn, whatever the routers say. It is for measuring speed."""
