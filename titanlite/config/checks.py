"""Finds the problems of a config that involve several keys.

The checks that need the number of ranks are in parallel/layout.py, and those that need the hardware
are in parallel/policy.py.
"""

from collections.abc import Iterator

from titanlite.config.length import length_problems
from titanlite.config.schema import Config, Optimizer
from titanlite.config.shapes import Shape, divisors, model_shape, needs_experts
from titanlite.errors import ConfigError, did_you_mean, either

ZERO_BUBBLE = ("InterleavedZeroBubble", "ZBVZeroBubble")


def stages_per_rank(config: Config) -> int:
    """Count the pipeline stages that each rank runs."""
    if config.parallelism.pipeline_parallel_degree == 1:
        return 1
    return 1 if config.parallelism.pipeline_parallel_schedule in ("1F1B", "GPipe") else 2


def config_problems(config: Config) -> list[str]:
    """Return a message for each problem."""
    problems = [
        *_feature_problems(config),
        *length_problems(config),
        *_pipeline_problems(config),
        *config.checkpoint.problems(),
    ]
    if config.checkpoint.initial_load_path is None:  # otherwise the shape is not known yet
        try:
            problems += shape_problems(config, model_shape(config.model))
        except ConfigError as error:
            problems += error.problems
    return problems


def _feature_problems(config: Config) -> Iterator[str]:
    float8, training, profiling = config.float8, config.training, config.profiling
    for name in config.compile.components:
        if name not in ("model", "loss"):
            yield f'compile.components has "{name}". Use model, loss or both.'
    for name in config.model.converters:
        if ":" not in name:
            yield (
                f'model.converters has "{name}", which is not '
                f"supported.{did_you_mean(name, ['float8'])} Use float8, or a function of your own "
                "as module:function."
            )
    if config.parallelism.enable_async_tensor_parallel:
        if config.parallelism.tensor_parallel_degree == 1:
            yield (
                "parallelism.enable_async_tensor_parallel needs "
                "parallelism.tensor_parallel_degree above 1."
            )
        if not config.compile.covers("model") or config.compile.backend != "inductor":
            yield (
                "parallelism.enable_async_tensor_parallel is a pass of the inductor compiler. Set "
                'compile.enable, with "model" in compile.components and compile.backend = '
                '"inductor".'
            )
        if float8.enable and float8.emulate:
            yield (
                "parallelism.enable_async_tensor_parallel cannot fuse the matmuls of "
                "float8.emulate. Turn one off."
            )
    gathers = float8.enable_fsdp_float8_all_gather
    if float8.enable and gathers and float8.recipe_name != "tensorwise":
        yield (
            "float8.enable_fsdp_float8_all_gather cannot work with float8.recipe_name = "
            f'"{float8.recipe_name}": forward scales a weight by row and backward does not, so one '
            "gathered float8 copy cannot serve both. Turn the float8 all-gather off, or use "
            "tensorwise."
        )
    if float8.enable and float8.precompute_float8_dynamic_scale_for_fsdp and not gathers:
        yield (
            "float8.precompute_float8_dynamic_scale_for_fsdp needs "
            "float8.enable_fsdp_float8_all_gather."
        )
    if config.optimizer.moment_dtype == "bfloat16" and config.optimizer.beta2 > 0.99:
        yield (
            f"optimizer.beta2 = {config.optimizer.beta2} changes the second moment by less than "
            'bfloat16 can resolve. Use at most 0.99, or optimizer.moment_dtype = "float32".'
        )
    yield from _optimizer_problems(config.optimizer)
    if training.skip_grad_norm is not None and not training.max_skipped_steps:
        yield "training.skip_grad_norm needs training.max_skipped_steps above 0."
    profiled = profiling.profiler_warmup + profiling.profiler_active
    if profiling.enable_profiling and profiling.profile_freq < profiled:
        yield (
            f"profiling.profile_freq = {profiling.profile_freq} is less than "
            f"profiling.profiler_warmup + profiling.profiler_active = {profiled}. Raise it."
        )


def _optimizer_problems(optimizer: Optimizer) -> Iterator[str]:
    if ":" not in optimizer.name:
        if optimizer.options:
            yield (
                "optimizer.options is for a class named as module:Class, not for "
                f'"{optimizer.name}". Use the other keys of [optimizer].'
            )
        return
    for key in sorted({"lr", "weight_decay", "params"} & optimizer.options.keys()):
        where = "optimizer.groups" if key == "params" else f"optimizer.{key}"
        yield f"optimizer.options has {key}. Set it as {where}."
    for key in ("moment_dtype", "muon_momentum"):
        if getattr(optimizer, key) != getattr(Optimizer(), key):
            yield f"optimizer.{key} does not apply to {optimizer.name}. Use optimizer.options."


def _pipeline_problems(config: Config) -> Iterator[str]:
    parallelism = config.parallelism
    if parallelism.pipeline_parallel_degree == 1:
        return
    if (schedule := parallelism.pipeline_parallel_schedule) in ZERO_BUBBLE:
        named = f'parallelism.pipeline_parallel_schedule = "{schedule}"'
        start = f"{named} runs backward in two halves, which"
        if config.compile.covers("model"):
            yield (
                f"{start} a compiled block cannot. Use Interleaved1F1B, or turn compile.enable off."
            )
        if config.activation_checkpoint.mode != "none":
            yield (
                f"{start} checkpointing cannot serve. Use Interleaved1F1B, or "
                'activation_checkpoint.mode = "none".'
            )
        if parallelism.fsdp_reshard_after_forward == "always":
            yield (
                f"{start} needs gathered weights. Use parallelism.fsdp_reshard_after_forward = "
                '"never".'
            )


def shape_problems(config: Config, shape: Shape) -> Iterator[str]:
    """Yield each reason why this shape cannot be split as the config asks."""
    if not shape.n_experts and config.model.balance_loss is not None:
        yield needs_experts("model.balance_loss")
    if not shape.n_experts and config.debug.moe_force_load_balance:
        yield needs_experts("debug.moe_force_load_balance")
    parallelism = config.parallelism
    tp, cp = parallelism.tensor_parallel_degree, parallelism.context_parallel_degree
    start = f"parallelism.tensor_parallel_degree = {tp} does not divide"
    if shape.n_kv_heads % tp:
        yield (
            f"{start} the model's {shape.n_kv_heads} KV heads. Use "
            f"{either(divisors(shape.n_kv_heads))}."
        )
    else:
        dense = not shape.n_experts or shape.dense_layers  # experts stay whole
        if dense and shape.ffn_dim % tp == 0 and (runs := shape.ffn_dim // shape.gate_run) % tp:
            yield (
                f"{start} the {runs} gate/up runs of model.ffn_dim = {shape.ffn_dim}. Use a degree "
                "of at most 16."
            )
        for key, size in (("ffn_dim", shape.ffn_dim), ("vocab_size", shape.vocab_size)):
            if size % tp and (dense or key != "ffn_dim"):
                yield (
                    f"{start} model.{key} = {size}. Use another degree, or model.{key} = "
                    f"{size + -size % tp}."
                )
        if (heads := shape.n_heads // tp) % cp:
            yield (
                f"parallelism.context_parallel_degree = {cp} does not divide the {heads} query "
                f"heads of a tensor-parallel rank. Use {either(divisors(heads))}."
            )
    if (ep := parallelism.expert_parallel_degree) > 1 and not shape.n_experts:
        yield (
            f"parallelism.expert_parallel_degree = {ep} needs a mixture of experts, and this model "
            "is dense. Use 1, or set model.n_experts."
        )
    if (pp := parallelism.pipeline_parallel_degree) > 1:
        if shape.tie_embeddings:
            yield (
                f"parallelism.pipeline_parallel_degree = {pp} would put the tied embedding and "
                "head on different ranks. Use another kind of parallelism, or "
                "model.tie_embeddings = false."
            )
        if (stages := pp * stages_per_rank(config)) > shape.n_layers:
            yield (
                f"parallelism.pipeline_parallel_degree = {pp} with "
                f"{parallelism.pipeline_parallel_schedule} makes {stages} stages, more than the "
                f"model's {shape.n_layers} layers. Lower the degree."
            )
    if config.float8.enable and config.float8.head and shape.dim % 16:
        yield f"float8.head needs model.dim = {shape.dim} to be a multiple of 16."
    if config.float8.enable and config.float8.experts:
        if not shape.n_experts:
            yield needs_experts("float8.experts")
        for key in ("dim", "expert_dim") if shape.n_experts else ():
            if (width := getattr(shape, key)) % 16:
                yield f"float8.experts needs model.{key} = {width} to be a multiple of 16."
