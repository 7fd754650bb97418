"""A job small enough for any machine, with every feature of the original still on. It does not import torch."""

import math

from titanlite.config import Config, Shape
from titanlite.config.checks import stages_per_rank
from titanlite.float8.selection import choose_layers
from titanlite.parallel.layout import Layout


def shrink(config: Config, shape: Shape, layout: Layout) -> tuple[Config, int]:
    """The small job and its number of ranks. Each degree above 1 becomes 2."""
    pp, replicate, shard, cp, tp = (
        min(2, each)
        for each in (layout.pipeline, layout.replicate, layout.shard, layout.context, layout.tensor)
    )
    # Where context parallelism has to copy KV heads, it still does.
    kv_heads = tp if (shape.n_kv_heads // layout.tensor) % layout.context else tp * max(cp, 2)
    queries_per_kv = max(min(2, shape.n_heads // shape.n_kv_heads), math.ceil(cp * tp / kv_heads))
    microbatch = min(2, layout.microbatch)
    local = microbatch * (4 if pp > 1 else 1)
    changes: dict[str, object] = {
        "model.dim": 128,
        "model.n_layers": max(2, pp * stages_per_rank(config)),
        "model.n_heads": kv_heads * queries_per_kv,
        "model.n_kv_heads": kv_heads,
        "model.head_dim": 64,
        "model.ffn_dim": 256,
        "model.vocab_size": 512,
        **{
            f"model.{key}": getattr(shape, key) for key in ("qk_norm", "qkv_bias", "tie_embeddings")
        },
        "training.seq_len": 128,
        "training.local_batch_size": local,
        "training.global_batch_size": local * replicate * shard * min(2, layout.accumulation),
        "training.loss_chunk_tokens": 64,
        "training.skip_grad_norm": None,
        # AdamW's first update is a gradient's sign, which rounding can flip. This makes it follow the gradient.
        "optimizer.eps": 1e-3,
        "optimizer.lr": 1e-2,
        "parallelism.pipeline_parallel_degree": pp,
        "parallelism.pipeline_parallel_microbatch_size": microbatch,
        "parallelism.data_parallel_replicate_degree": replicate,
        "parallelism.data_parallel_shard_degree": shard,
        "parallelism.context_parallel_degree": cp,
        "parallelism.tensor_parallel_degree": tp,
        "checkpoint.initial_load_path": None,
        "validation.enable": False,
    }
    if (every := config.activation_checkpoint.selective_ac_option).isdecimal():
        changes["activation_checkpoint.selective_ac_option"] = str(min(2, int(every)))
    if config.float8.enable:
        changes["float8.filter_fqns"] = _filters(choose_layers(config, shape, layout), shape)
    return config.replace(changes), pp * replicate * shard * cp * tp


def _filters(reasons: dict[str, str | None], shape: Shape) -> list[str]:
    """A kind of layer that is never converted stays so; one that sometimes is stays so in the first block."""
    kept = {
        kind: [reasons[f"layers.{index}.{kind}"] for index in range(shape.n_layers)]
        for kind in shape.linears
    }
    return [kind if all(why) else f"layers.0.{kind}" for kind, why in kept.items() if any(why)]
