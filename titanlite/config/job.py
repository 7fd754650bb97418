"""Declares the keys that describe the job, what it reports, and how long its ranks wait."""

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from titanlite.config.section import Folder, Names, Section


class Job(Section):
    """The job as a whole."""

    config_file: str | None = None
    """The TOML file, or the name of a shipped one such as llama3_8b. Unset: debug_model."""
    dump_folder: Folder = "./outputs"
    """Where metrics, checkpoints and traces go."""
    description: str = "default job"
    """A line for the log."""
    print_config: bool = False
    """Log the resolved config at start-up."""
    save_config_file: Folder | None = None
    """Write the config to this file under dump_folder too. resolved_config.toml is always there."""
    callbacks: Names = []
    """Your own callbacks, each as module:name: a subclass of titanlite.Callback, or an instance."""


class Metrics(Section):
    """The console, metrics.jsonl, TensorBoard and Weights & Biases."""

    log_freq: PositiveInt = 10
    """Steps between log lines. The first and last step are logged too."""
    enable_tensorboard: bool = True
    """Write TensorBoard events."""
    save_tb_folder: Folder = "tb"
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
    save_traces_folder: Folder = "profile_traces"
    """Where traces go, under job.dump_folder."""
    profile_freq: PositiveInt = 10
    """Steps between traces, and between snapshots."""
    profiler_warmup: NonNegativeInt = 3
    """Steps that the profiler runs before it records."""
    profiler_active: PositiveInt = 1
    """Steps in a trace."""
    enable_memory_snapshot: bool = False
    """Write a memory snapshot every profile_freq steps, and on running out of memory."""
    save_memory_snapshot_folder: Folder = "memory_snapshot"
    """Where snapshots go, under job.dump_folder."""


class Comm(Section):
    """Collectives."""

    init_timeout_seconds: PositiveInt = 300
    """How long a rank waits for the others until the first step, which compiles, is done."""
    train_timeout_seconds: PositiveInt = 100
    """How long it waits after that."""
