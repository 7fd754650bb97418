"""Makes a job small enough for any machine, with every feature of the original still on."""

import dataclasses
import math
from typing import Any

from titanlite.config import Config, Shape
from titanlite.config.checks import stages_per_rank
from titanlite.float8.recipe import Recipe, kind_of
from titanlite.parallel.layout import Layout
from titanlite.parallel.policy import Policy

SEQ_LEN = 128
SMALL = 5_000_000  # a user's own model of at most this many parameters keeps its sizes


def shrink(config: Config, policy: Policy) -> tuple[Config, Shape, int]:
    """Return the small job, its shape and its number of ranks. Each degree above 1 becomes 2."""
    layout, shape = policy.layout, policy.shape
    degrees = (layout.pipeline, layout.replicate, layout.shard, layout.context, layout.tensor)
    pp, replicate, shard, cp, tp = (min(2, each) for each in degrees)
    if layout.expert > 1 and layout.expert_shard > 1 and shard * cp * tp == 2:
        shard *= 2  # so that FSDP still shards each rank's experts
    # A user's block may have fixed sizes. Even degrees show that those can be halved.
    splitting = (layout.context, layout.tensor, layout.expert)
    halvable = all(each == 1 or each % 2 == 0 for each in splitting)
    if not (config.model.custom and shape.parameters <= SMALL and halvable):
        # A user's block, and a group's pattern, may single out any layer.
        every_layer = config.model.custom or config.optimizer.groups
        layers = shape.n_layers if every_layer else max(2, pp * stages_per_rank(config))
        shape = _small_shape(shape, layout, layers)
        if 0 < policy.shape.n_experts < layout.shard * layout.context * layout.tensor:
            # Ranks beyond the number of experts hold copies of them, and here they still do.
            shape, shard = dataclasses.replace(shape, n_experts=4), 8 // (cp * tp)
    microbatch = min(2, layout.microbatch)
    local = microbatch * (4 if pp > 1 else 1)
    batch = local * replicate * shard * min(2, layout.accumulation)
    changes: dict[str, object] = {
        "training.seq_len": _seq_len(config, shape, batch, cp * tp),
        "training.local_batch_size": local,
        "training.global_batch_size": batch,
        "training.loss_chunk_tokens": 64,
        "training.skip_grad_norm": None,
        "optimizer.lr": 1e-2,
        "parallelism.pipeline_parallel_degree": pp,
        "parallelism.pipeline_parallel_microbatch_size": microbatch,
        "parallelism.data_parallel_replicate_degree": replicate,
        "parallelism.data_parallel_shard_degree": shard,
        "parallelism.context_parallel_degree": cp,
        "parallelism.tensor_parallel_degree": tp,
        "parallelism.expert_parallel_degree": min(2, layout.expert),
        "validation.enable": False,
    }
    if ":" not in config.optimizer.name:
        # AdamW's first update is a gradient's sign, which rounding can flip. This smooths it.
        changes["optimizer.eps"] = 1e-3
    if (every := config.activation_checkpoint.selective_ac_option).isdecimal():
        changes["activation_checkpoint.selective_ac_option"] = str(min(2, int(every)))
    if policy.float8:
        changes["float8.filter_fqns"] = _filters(policy.float8, shape.n_layers)
    return config.replace(changes), shape, pp * replicate * shard * cp * tp


def _seq_len(config: Config, shape: Shape, batch: int, slices: int) -> int:
    """Return SEQ_LEN, or the multiple of it that a mixture needs to be compared fairly."""
    if not shape.n_experts:
        return SEQ_LEN
    # Routed in turn, tokens meet one process's experts only if each slice has whole turns.
    assignments = SEQ_LEN // slices * shape.experts_per_token
    length = SEQ_LEN * shape.n_experts // math.gcd(shape.n_experts, assignments)
    if config.optimizer.name != "Muon":
        return length
    # With fewer tokens than rows, an expert's gradient lacks directions. Muon fills those with
    # rounding errors.
    tokens = 2 * min(shape.dim, shape.expert_dim) * shape.n_experts / shape.experts_per_token
    return length * math.ceil(min(tokens / batch, 8 * SEQ_LEN) / length)


def _small_shape(shape: Shape, layout: Layout, layers: int) -> Shape:
    cp, tp = min(2, layout.context), min(2, layout.tensor)
    # Where context parallelism has to copy KV heads, it still does.
    kv_heads = tp if (shape.n_kv_heads // layout.tensor) % layout.context else tp * 2
    queries_per_kv = max(min(2, shape.n_heads // shape.n_kv_heads), math.ceil(cp * tp / kv_heads))
    windowed = shape.windowed_layers
    if layers != shape.n_layers and windowed:
        windowed = tuple(range(len(windowed) < shape.n_layers, layers))  # all, or all but one
    mixture: dict[str, Any] = {}
    if shape.n_experts:
        per_token = min(2, shape.experts_per_token)
        mixture = {"n_experts": 8, "experts_per_token": per_token, "expert_dim": 64}
        if layers != shape.n_layers and shape.dense_layers:
            mixture["dense_layers"] = (0,)
    return dataclasses.replace(
        shape,
        **mixture,
        dim=128,
        n_layers=layers,
        n_heads=kv_heads * queries_per_kv,
        n_kv_heads=kv_heads,
        head_dim=64,
        ffn_dim=256,
        vocab_size=510 if shape.vocab_size // layout.tensor % 16 else 512,  # the head pads or not
        sliding_window=shape.sliding_window and min(shape.sliding_window, SEQ_LEN // 4),
        windowed_layers=windowed,
    )


def _filters(recipe: Recipe, layers: int) -> list[str]:
    """Leave out a kind of layer that is never converted, and one example of any other left out."""
    converted = set(map(kind_of, recipe.layers))
    left = {kind_of(name): name for name, reason in recipe.reasons.items() if reason}
    filters = []
    for kind, name in left.items():
        example = name if int(name.split(".")[1]) < layers else f"layers.0.{kind}"
        filters.append(example if kind in converted else kind)
    return filters
