"""Every config key, declared once. Validation, --help, the reference page and the JSON Schema come from here."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from titanlite.config.checkpoint import Checkpoint
from titanlite.config.data import Data, Validation
from titanlite.config.section import Folder, Names, Section, positive_or


def _policy(value: str) -> str:
    if value.lower() not in ("op", "lean") and not (value.isdecimal() and int(value) > 0):
        raise ValueError('it must be "op", "lean" or a positive whole number')
    return value.lower()


Automatic = Annotated[int, positive_or("automatic")]
Fraction = Annotated[float, Field(ge=0, le=1)]
Beta = Annotated[float, Field(ge=0, lt=1)]


class Job(Section):
    """The job as a whole."""

    config_file: str | None = None
    """The TOML file, or the name of a shipped one such as llama3_8b. Without it, debug_model is used."""
    dump_folder: Folder = "./outputs"
    """Where metrics, checkpoints and traces go."""
    description: str = "default job"
    """A line for the log."""
    print_config: bool = False
    """Log the resolved config at start-up."""
    save_config_file: str | None = None
    """Write the resolved config, as TOML, to this file under dump_folder."""


class Model(Section):
    """The architecture. Unset shape keys come from the flavor."""

    name: Literal["llama2", "llama3", "qwen2", "qwen3"] = "llama3"
    """The model family."""
    flavor: str = "debugmodel"
    """The preset size within the family, such as 8B."""
    tokenizer_path: str | None = None
    """bytes, a SentencePiece or tiktoken .model, a tokenizer.json, a folder or a Hub id. Unset: that of
    checkpoint.initial_load_path, or else bytes."""
    block: str | None = None
    """A block of your own, as module:Class, a subclass of titanlite.models.Block."""
    converters: Names = []
    """Changes made to the model before it is sharded: float8, or a function of your own as module:function."""
    print_after_conversion: bool = False
    """Log the model's modules."""
    document_masking: bool = False
    """No attention across packed documents; positions restart with each."""
    dim: PositiveInt | None = None
    """Width of the residual stream."""
    n_layers: PositiveInt | None = None
    """Number of blocks."""
    n_heads: PositiveInt | None = None
    """Query heads."""
    n_kv_heads: PositiveInt | None = None
    """Key and value heads. A flavor without grouped queries keeps one per query head."""
    head_dim: PositiveInt | None = None
    """Width of a head: dim / n_heads, unless the flavor fixes it as Qwen3's do."""
    ffn_dim: PositiveInt | None = None
    """Hidden width of the feed-forward layer."""
    vocab_size: PositiveInt | None = None
    """Rows of the embedding; at least the tokenizer's size."""
    rope_theta: PositiveFloat | None = None
    """Base of the rotary frequencies."""
    rope_scaling_factor: Annotated[float, Field(ge=1)] | None = None
    """Llama 3's stretch of the low frequencies; 1 is none."""
    norm_eps: PositiveFloat | None = None
    """Epsilon of the RMS norms."""
    qk_norm: bool | None = None
    """Normalize each query and key head, as Qwen3 does."""
    qkv_bias: bool | None = None
    """Add a bias to queries, keys and values, as Qwen2 does."""
    tie_embeddings: bool | None = None
    """Share one matrix between the embedding and the head."""

    @property
    def tokenizer(self) -> str:
        return self.tokenizer_path or "bytes"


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
    """Sequences per optimizer step, reached by gradient accumulation. -1 is one local batch per rank."""
    steps: PositiveInt = 10000
    """The step after which the run stops."""
    max_norm: NonNegativeFloat = 1.0
    """Clip the gradient to this norm; 0 turns clipping off."""
    mixed_precision_param: Literal["auto", "bfloat16", "float32"] = "auto"
    """The precision of compute: auto is bfloat16 on a GPU and float32 on a CPU. Weights stay in float32."""
    mixed_precision_reduce: Literal["float32"] = "float32"
    """The precision in which gradients are summed."""
    gather_once_per_step: bool = False
    """Cast and gather weights once per optimizer step, not per microbatch. Holds a whole low-precision copy."""
    reduce_once_per_step: bool = False
    """Reduce gradients once per optimizer step, not per microbatch. Holds whole float32 gradients."""
    loss_chunk_tokens: PositiveInt | None = None
    """The most tokens whose logits exist at once. Unset: 2048 on a GPU and 512 on a CPU."""
    enable_cpu_offload: bool = False
    """Keep weights, gradients and optimizer state in host memory."""
    gc_freq: PositiveInt = 50
    """Steps between Python garbage collections, which all ranks then make together."""
    max_skipped_steps: NonNegativeInt = 0
    """How many bad steps (non-finite, or above skip_grad_norm) the run may skip before it stops."""
    skip_grad_norm: PositiveFloat | None = None
    """A step whose gradient norm, before clipping, exceeds this is a bad step."""
    time_limit_minutes: PositiveFloat | None = None
    """Save and exit before this much wall-clock time has passed since launch."""


class Optimizer(Section):
    """The optimizer."""

    name: Literal["AdamW", "Muon"] = "AdamW"
    """Muon updates the blocks' matrices, and leaves the rest to AdamW."""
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
    decay_type: Literal["linear", "cosine", "sqrt"] = "linear"
    """The shape of the decay."""
    min_lr_factor: Fraction = 0.0
    """The floor of the decay, as a share of the peak."""


class Parallelism(Section):
    """How the ranks share the work. The degrees multiply to the number of ranks."""

    data_parallel_replicate_degree: PositiveInt = 1
    """Copies of the model. With sharding too, this is HSDP."""
    data_parallel_shard_degree: Automatic = -1
    """Ranks that shard one copy with FSDP2. -1 takes all that are left."""
    fsdp_reshard_after_forward: Literal["default", "always", "never"] = "default"
    """Free gathered weights after forward. never is ZeRO-2; default is always, except under pipelining."""
    tensor_parallel_degree: PositiveInt = 1
    """Ranks that split each matmul, with sequence parallelism and a vocabulary-sharded loss."""
    enable_async_tensor_parallel: bool = False
    """Overlap tensor parallelism's collectives with its matmuls. Needs compile."""
    context_parallel_degree: PositiveInt = 1
    """Ranks that split each sequence."""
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
    """op recomputes no matmul, lean also recomputes gate/up, and a number N recomputes every Nth block."""


class Compile(Section):
    """torch.compile."""

    enable: bool = False
    """Compile the components."""
    components: Names = ["model", "loss"]
    """model (block by block), loss, or both."""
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
    """Layers whose name contains one of these stay in high precision. auto_filter_small_kn stands for small layers."""
    enable_fsdp_float8_all_gather: bool = False
    """Gather weights in float8. Tensorwise only."""
    precompute_float8_dynamic_scale_for_fsdp: bool = False
    """Find all weight scales for that gather in one all-reduce per step."""
    head: bool = False
    """Run the head's matmuls in float8 too, with tensorwise scales. Changes the numerics."""
    emulate: bool = False
    """Multiply the float8 values in float32, as happens anyway on hardware without float8."""
    health_freq: NonNegativeInt = 0
    """Steps between reports of each layer's underflow and quantization error; 0 is never."""


class Metrics(Section):
    """The console, metrics.jsonl, TensorBoard and Weights & Biases."""

    log_freq: PositiveInt = 10
    """Steps between log lines. The first and last step are logged too."""
    enable_tensorboard: bool = True
    """Write TensorBoard events."""
    save_tb_folder: str = "tb"
    """Where they go, under job.dump_folder."""
    save_for_all_ranks: bool = False
    """Write TensorBoard events on every rank, under rank_N."""
    enable_wandb: bool = False
    """Log to Weights & Biases, which the WANDB_* variables configure."""
    disable_color_printing: bool = False
    """No colour, even on a terminal."""
    peak_tflops: PositiveFloat | None = None
    """The device's dense bfloat16 peak, for MFU. Unset: from the device table."""


class Profiling(Section):
    """Profiler traces and memory snapshots."""

    enable_profiling: bool = False
    """Write a Chrome trace every profile_freq steps."""
    save_traces_folder: str = "profile_traces"
    """Where traces go, under job.dump_folder."""
    profile_freq: PositiveInt = 10
    """Steps between traces, and between snapshots."""
    profiler_warmup: NonNegativeInt = 3
    """Steps that the profiler runs before it records."""
    profiler_active: PositiveInt = 1
    """Steps in a trace."""
    enable_memory_snapshot: bool = False
    """Write a memory snapshot every profile_freq steps, and on running out of memory."""
    save_memory_snapshot_folder: str = "memory_snapshot"
    """Where snapshots go, under job.dump_folder."""


class Comm(Section):
    """Collectives."""

    init_timeout_seconds: PositiveInt = 300
    """How long a rank waits for the others until the first step, which compiles, is done."""
    train_timeout_seconds: PositiveInt = 100
    """How long it waits after that."""


class Debug(Section):
    """Reproducibility."""

    seed: NonNegativeInt = 0
    """Seeds the weights and the data order."""
    deterministic: bool = False
    """Use deterministic kernels only. Slower; a GPU needs it to repeat a run bit for bit."""


class Config(Section):
    job: Job = Job()
    model: Model = Model()
    training: Training = Training()
    data: Data = Data()
    optimizer: Optimizer = Optimizer()
    lr_scheduler: LrScheduler = LrScheduler()
    parallelism: Parallelism = Parallelism()
    activation_checkpoint: ActivationCheckpoint = ActivationCheckpoint()
    compile: Compile = Compile()
    float8: Float8 = Float8()
    checkpoint: Checkpoint = Checkpoint()
    validation: Validation = Validation()
    metrics: Metrics = Metrics()
    profiling: Profiling = Profiling()
    comm: Comm = Comm()
    debug: Debug = Debug()

    def flat(self, **options: Any) -> dict[str, Any]:
        """By `section.key`. The options are model_dump's."""
        return {f"{name}.{k}": v for name, keys in self.model_dump(**options).items() for k, v in keys.items()}

    def replace(self, changes: dict[str, object]) -> "Config":
        """A copy with some `section.key` values changed."""
        table = self.model_dump(exclude_unset=True)
        for dotted, value in changes.items():
            section, key = dotted.split(".")
            table.setdefault(section, {})[key] = value
        return Config.model_validate(table)


SECTIONS: dict[str, type[Section]] = {name: type(field.default) for name, field in Config.model_fields.items()}
FIELDS = {f"{name}.{key}": field for name, section in SECTIONS.items() for key, field in section.model_fields.items()}
