"""Lists what torchtitan's keys, from mid-2024 to 0.2.2, mean in titanlite.

These are only tables. `torchtitan.translate` applies them, and docs/torchtitan.md explains them.
"""

from typing import Any


def _moved(old: str, new: str, keys: str) -> dict[str, str]:
    return {f"{old}.{key}": f"{new}.{key}" for key in keys.split()}


# An old key, and today's key of the same meaning.
RENAMED = {
    "job.print_args": "job.print_config",
    "model.hf_assets_path": "model.tokenizer_path",
    "training.batch_size": "training.local_batch_size",
    "training.warmup_steps": "lr_scheduler.warmup_steps",
    "training.data_parallel_degree": "parallelism.data_parallel_shard_degree",
    "training.compile": "compile.enable",
    **dict.fromkeys(("training.fp8_linear", "training.enable_fp8_linear"), "float8.enable"),
    **dict.fromkeys(
        ("training.enable_float8_linear", "float8.enable_float8_linear"), "float8.enable"
    ),
    "model.attn_mask_type": "model.document_masking",
    "validation.enabled": "validation.enable",
    "training.debug_moe_force_load_balance": "debug.moe_force_load_balance",
    "float8.moe_fqns_prototype": "quantize.grouped_mm.float8.fqns",
    "mx.moe_fqns_prototype": "quantize.grouped_mm.mx.fqns",
    "lr_scheduler.lr_min": "lr_scheduler.min_lr_factor",
    "checkpoint.enable_checkpoint": "checkpoint.enable",
    "checkpoint.model_weights_only": "checkpoint.last_save_model_only",
    "checkpoint.last_save_model_weights_only": "checkpoint.last_save_model_only",
    "checkpoint.initial_load_model_weights_only": "checkpoint.initial_load_model_only",
    "memory_estimation.enabled": "memory_estimation.enable",
    "experimental.custom_model_path": "experimental.custom_import",
    "experimental.custom_args_module": "job.custom_config_module",
    **_moved("training", "debug", "seed deterministic"),
    **_moved(
        "training",
        "float8",
        "enable_fsdp_float8_all_gather precompute_float8_dynamic_scale_for_fsdp",
    ),
    **_moved(
        "training",
        "parallelism",
        "data_parallel_replicate_degree data_parallel_shard_degree tensor_parallel_degree "
        "disable_loss_parallel fsdp_reshard_after_forward pipeline_parallel_degree",
    ),
    **_moved(
        "experimental",
        "parallelism",
        "enable_async_tensor_parallel pipeline_parallel_degree pipeline_parallel_split_points "
        "pipeline_parallel_schedule pipeline_parallel_schedule_csv enable_compiled_autograd "
        "context_parallel_degree context_parallel_rotate_method",
    ),
    **_moved(
        "quantize.linear.float8",
        "float8",
        "enable_fsdp_float8_all_gather precompute_float8_dynamic_scale_for_fsdp recipe_name "
        "filter_fqns emulate",
    ),
    **{
        f"training.float8_scaling_type_{each}": f"float8.scaling_type_{each}"
        for each in ("input", "weight", "grad_output")
    },
}

# An old switch, and today's switch of the opposite meaning.
INVERTED = {
    "metrics.rank_0_only": "metrics.save_for_all_ranks",
    "metrics.enable_color_printing": "metrics.disable_color_printing",
}

# Values that had other names, under the key as it was written or else under today's key.
RENAMED_VALUES: dict[str, dict[str, Any]] = {
    "training.fp8_linear": {"dynamic": True, "": False},
    "model.attn_mask_type": {"causal": False, "block_causal": True},
    "model.name": {"llama": "llama3"},
    "float8.recipe_name": {
        "all_axiswise": "rowwise",
        "lw_axiswise_with_gw_hp": "rowwise_with_gw_hp",
    },
    "parallelism.pipeline_parallel_schedule": dict.fromkeys(
        ("interleaved_1f1b", "flexible_interleaved_1f1b", "flexibleinterleaved1f1b"),
        "Interleaved1F1B",
    ),
}
RENAMED_CONVERTERS = {"quantize.linear.float8": "float8"}


def _each(keys: str, meaning: Any) -> dict[str, Any]:
    return dict.fromkeys(keys.split(), meaning)


_LOADER = "num_workers persistent_workers pin_memory prefetch_factor"

# Keys whose value cannot change what is trained, with the reason.
IGNORED: dict[str, str] = {
    "float8.force_recompute_fp8_weight_in_bwd": "float8 weights are always recomputed in backward",
    **_each("optimizer.implementation optimizer.fused", "the optimizer is always fused"),
    "model.use_flex_attn": "the mask decides which attention kernel runs",
    "debug.deterministic_warn_only": "a kernel without a deterministic form is an error",
    **_each(
        "parallelism.disable_loss_parallel training.enable_loss_parallel",
        "the full logits never exist",
    ),
    **_each(
        "parallelism.context_parallel_rotate_method parallelism.context_parallel_load_balancer",
        "context parallelism exchanges heads, which balances the work",
    ),
    "parallelism.expert_parallel_comm_backend": "tokens always travel by torch's all-to-all",
    **_each(
        "parallelism.pipeline_parallel_split_points parallelism.module_fqns_per_model_part "
        "parallelism.pipeline_parallel_layers_per_stage "
        "parallelism.pipeline_parallel_first_stage_less_layers "
        "parallelism.pipeline_parallel_last_stage_less_layers "
        "experimental.pipeline_parallel_split_mode",
        "pipeline stages are balanced automatically",
    ),
    **{
        f"{section}.dataloader.{key}": "one thread prefetches the batches"
        for section in ("training", "validation")
        for key in _LOADER.split()
    },
    **_each(
        "activation_checkpoint.early_stop activation_checkpoint.preserve_rng_state "
        "activation_checkpoint.debug activation_checkpoint.determinism_check "
        "activation_checkpoint.per_op_sac_force_recompute_mm_shapes_by_fqns",
        "mode and selective_ac_option alone decide what is recomputed",
    ),
    **_each(
        "comm.trace_buf_size comm.save_traces_folder comm.save_traces_file_prefix",
        "torch's TORCH_FR_* variables control the flight recorder",
    ),
    **_each("job.use_for_integration_test training.gc_debug", "it served torchtitan's own tests"),
    **_each(
        "mx.use_fp8_dim1_cast_triton_kernel mx.mxfp8_dim1_cast_kernel_choice mx.recipe_name "
        "mx.filter_fqns quantize.linear.mx.recipe_name quantize.linear.mx.filter_fqns "
        "quantize.linear.mx.mxfp8_dim1_cast_kernel_choice quantize.grouped_mm.mx.recipe_name "
        "fault_tolerance.replica_id fault_tolerance.group_size fault_tolerance.min_replica_size "
        "fault_tolerance.semi_sync_method fault_tolerance.sync_steps "
        "fault_tolerance.should_quantize fault_tolerance.fragment_sync_delay "
        "fault_tolerance.fragment_update_alpha fault_tolerance.process_group "
        "fault_tolerance.process_group_timeout_ms memory_estimation.disable_fake_mode "
        "checkpoint.enable_ft_dataloader_checkpoints activation_checkpoint.memory_budget "
        "activation_checkpoint.visualize_memory_budget_pareto "
        "parallelism.pipeline_parallel_expert_parallel_overlap",
        "it tunes a feature that is off",
    ),
}

# Features that titanlite lacks: the values that leave each off, and what to say about any other.
LACKING: dict[str, tuple[tuple[Any, ...], str]] = {
    "model.norm_type": (
        ("rmsnorm", "fused_rmsnorm", "compiled_rmsnorm"),
        "Llama and Qwen use RMSNorm",
    ),
    "optimizer.early_step_in_backward": (
        (False,),
        "clipping needs the whole gradient before any update",
    ),
    "training.dtype": (
        ("float32",),
        "weights stay in float32; optimizer.moment_dtype saves memory instead",
    ),
    "training.data_parallel_type": (
        ("fsdp",),
        "give parallelism.data_parallel_replicate_degree a number instead",
    ),
    "checkpoint.interval_type": (
        ("steps",),
        "the interval is in steps; see also training.time_limit_minutes",
    ),
    "checkpoint.create_seed_checkpoint": (
        (False,),
        "every layout starts from the same weights without one",
    ),
    "checkpoint.initial_load_in_hf_quantized": ((False,), "quantized weights cannot be loaded"),
    "parallelism.enable_compiled_autograd": (
        (False,),
        "compile.enable compiles backward block by block",
    ),
    "parallelism.pipeline_parallel_schedule_csv": (("",), "choose a pipeline_parallel_schedule"),
    "memory_estimation.enable": ((False,), "use `titanlite plan`"),
    "comm.mode": (("default",), "use `titanlite verify`"),
    "fault_tolerance.enable": ((False,), "use checkpoints with `torchrun --max-restarts`"),
    **_each("experimental.custom_import job.custom_config_module", (("",), "use model.converters")),
    "parallelism.expert_tensor_parallel_degree": (
        (1,),
        "a rank holds whole experts; raise parallelism.expert_parallel_degree instead",
    ),
    **_each(
        "quantize.grouped_mm.float8.fqns quantize.grouped_mm.mx.fqns",
        (([], ""), "use float8.enable with float8.experts"),
    ),
    **_each(
        "float8.scaling_type_input float8.scaling_type_weight float8.scaling_type_grad_output",
        (
            ("dynamic",),
            "delayed scaling took its scales from earlier steps, so a sudden large value "
            "overflowed, and torchao removed it. Dynamic scaling is the only kind",
        ),
    ),
}

# A count of pipeline microbatches, which becomes their size once the local batch is known.
MICROBATCH_COUNT = "experimental.pipeline_parallel_microbatches"
LOAD_IN_HF = "checkpoint.initial_load_in_hf"
KEYS = {*RENAMED, *INVERTED, *IGNORED, *LACKING, MICROBATCH_COUNT, LOAD_IN_HF}

LACKING_SCHEDULES = ("loopedbfs", "dualpipev", "pipelineschedulesingle", "pipelineschedulemulti")
# Flavors that are one of ours with some keys set.
FLAVORS: dict[str, dict[str, Any]] = {
    **_each("llama3/8b_flex llama3/8b_varlen", {"flavor": "8B", "document_masking": True}),
    **_each(
        "llama3/debugmodel_flex_attn llama3/debugmodel_varlen_attn",
        {"flavor": "debugmodel", "document_masking": True},
    ),
    "qwen3/debugmodel_moe": {
        **{"flavor": "30B-A3B", "dim": 256, "n_layers": 8, "n_heads": 16, "n_kv_heads": 8},
        **{"ffn_dim": 3072, "vocab_size": 2048, "n_experts": 64},
    },
    "llama2/271m": {"flavor": "7B", "dim": 1024, "n_layers": 16, "n_heads": 8, "ffn_dim": 2816},
    "llama2/1b": {"flavor": "7B", "dim": 2048, "n_layers": 18, "n_heads": 16, "ffn_dim": 5632},
    "llama2/26b": {"flavor": "13B", "n_layers": 80},
}
