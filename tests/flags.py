"""Short names for flags, so that a case reads as "tp qwen3 rowwise full"."""

import dataclasses

import pytest
import torch
from harness import tiny

from titanlite.config import model_shape

_SELECTIVE = "--activation_checkpoint.mode selective --activation_checkpoint.selective_ac_option"
_SCHEDULE = "--parallelism.pipeline_parallel_schedule"
_GROUPS = (
    '{match = "embedding.weight", frozen = true}, {match = "layers.0.attention.qkv.*", frozen = true}, '
    '{match = "*norm*", weight_decay = 0.5, lr_scale = 2}, {match = "layers.1.*", lr_scale = 0.3}'
)
FLAGS = {
    "fsdp": "",
    "ddp": "--parallelism.data_parallel_replicate_degree 2",
    "tp": "--parallelism.tensor_parallel_degree 2",
    "tp4": "--parallelism.tensor_parallel_degree 4",
    "async": "--parallelism.tensor_parallel_degree 2 --parallelism.enable_async_tensor_parallel --compile.enable",
    "cp": "--parallelism.context_parallel_degree 2",
    "cp4": "--parallelism.context_parallel_degree 4",
    "pp": "--parallelism.pipeline_parallel_degree 2 --training.local_batch_size 4 --model.n_layers 4",
    "gpipe": f"{_SCHEDULE} GPipe",
    "interleaved": f"{_SCHEDULE} Interleaved1F1B",
    "zerobubble": f"{_SCHEDULE} InterleavedZeroBubble",
    "zbv": f"{_SCHEDULE} ZBVZeroBubble",
    "ep": "--parallelism.expert_parallel_degree 2",
    "ep4": "--parallelism.expert_parallel_degree 4",
    "moe": "--model.n_experts 8 --model.experts_per_token 2 --model.expert_dim 48 --model.balance_loss 0.05",
    "experts2": "--model.n_experts 2 --model.experts_per_token 1 --model.no-renormalize_top_k",
    "experts5": "--model.n_experts 5",
    "experts10": "--model.n_experts 10",
    "top1": "--model.experts_per_token 1 --model.balance_loss 0.001",
    "mixed": "--model.dense_layers 0",
    "frozen_experts": """--optimizer.groups '[{match = "*.experts.*", frozen = true}]'""",
    "only_experts": """--optimizer.groups '[{match = "*.experts.*"}, {match = "*", frozen = true}]'""",
    "clipped": "--training.max_norm 0.1",
    "forced": "--debug.moe_force_load_balance",
    "starved": "--model.converters starving:starve_experts",
    "zero2": "--parallelism.fsdp_reshard_after_forward never",
    "offload": "--training.enable_cpu_offload",
    "accumulate": "--training.global_batch_size 16",
    "once": "--training.gather_once_per_step --training.reduce_once_per_step",
    "batch1": "--training.local_batch_size 1",
    "long": "--training.seq_len 256",
    "qwen2": "--model.name qwen2",
    "qwen3": "--model.name qwen3",
    "onekv": "--model.n_kv_heads 1",
    "uneven": "--model.dim 63 --model.ffn_dim 102 --model.vocab_size 322",
    "documents": "--model.document_masking",
    "chat": "",  # `measure` is told of conversations by an argument
    "none": "--activation_checkpoint.mode none",
    "op": f"{_SELECTIVE} op",
    "lean": f"{_SELECTIVE} lean",
    "every2": f"{_SELECTIVE} 2",
    "full": "--activation_checkpoint.mode full",
    "compile": "--compile.enable",
    "bf16": "--training.mixed_precision_param bfloat16",
    "tensorwise": "--float8.recipe_name tensorwise",
    "rowwise": "--float8.recipe_name rowwise",
    "gw_hp": "--float8.recipe_name rowwise_with_gw_hp",
    "gather8": "--float8.enable_fsdp_float8_all_gather --float8.precompute_float8_dynamic_scale_for_fsdp",
    "head8": "--float8.head",
    "experts8": "--float8.experts",
    "own": "--model.block examples.my_model:SandwichBlock --model.converters examples.my_model:scale_embeddings",
    "lab": "--model.block lab:LabBlock --training.z_loss 0.01",
    "groups": f"--optimizer.groups '[{_GROUPS}]'",
    "lower_frozen": """--optimizer.groups '[{match = "embedding.*", frozen = true}, {match = "layers.[01].*", frozen = true}]'""",
    "sgd": "--optimizer.name torch.optim:SGD --optimizer.options.momentum 0.9 --optimizer.eps 1e-8 --optimizer.lr 1",
    "adam": "--optimizer.name torch.optim:Adam",
    "published": "",  # see shape_of
    "sometimes": "--model.block lab:SometimesBlock",
    "odd": "--model.vocab_size 326",
    "muon": "--optimizer.name Muon",
    "moments16": "--optimizer.moment_dtype bfloat16",
}


def case(names, *more):
    # A large epsilon makes AdamW's first update follow the gradient, not only its sign.
    return tiny(
        "--optimizer.eps 1e-3 --optimizer.lr 1e-2", *(FLAGS[each] for each in names.split()), *more
    )


def shape_of(names):
    """`published` adds what only a Hugging Face model can bring: biases, a window and YaRN."""
    shape = model_shape(case(names).model)
    extras = {
        "out_bias": True,
        "ffn_bias": True,
        "qkv_bias": True,
        "sliding_window": 9,
        "windowed_layers": (1,),
    }
    yarn = {"rope_type": "yarn", "rope_original_length": 16, "rope_attention_factor": 1.2}
    return dataclasses.replace(shape, **extras, **yarn) if "published" in names else shape


OLD_TORCH = torch.__version__ < "2.13"
spreads_experts = pytest.mark.skipif(OLD_TORCH, reason="experts on their own mesh need torch 2.13")


def supported(names):
    """The cases that this torch can run."""

    def needs_new_torch(words):
        own_mesh = "moe" in words and words & {"ep", "ep4", "tp", "tp4", "async", "experts2"}
        return own_mesh or words & {"zerobubble", "zbv"}

    return [each for each in names if not (OLD_TORCH and needs_new_torch(set(each.split())))]
