"""This module lists the work that the benchmark runs, whether it is measured or modelled."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Model:
    """A model's shape is spelled out, so that both trainers are sure to build the same one."""

    family: str
    dim: int
    layers: int
    heads: int
    kv_heads: int
    ffn: int
    vocab: int
    tied: bool = False
    head_dim: int | None = None  # if it is not dim / heads
    experts: int = 0
    per_token: int = 0  # a token's experts are together as wide as `ffn`


@dataclass(frozen=True)
class Work:
    """This describes one run of a trainer."""

    model: Model
    seq_len: int
    batch: int  # sequences in one rank's microbatch
    accumulation: int = 1
    ranks: int = 1
    expert_degree: int = 1
    checkpointing: str = "none"  # none, op or full
    compiled: bool = True
    float8: bool = False
    shared_flags: str = ""  # for both trainers
    own_flags: str = ""  # for titanlite alone
    device: str = "cuda"
    warmup: int = 3
    steps: int = 10

    @property
    def rank_tokens(self) -> int:
        """Return the tokens that one rank trains on in a step."""
        return self.batch * self.accumulation * self.seq_len

    @property
    def flags(self) -> list[str]:
        """Return the flags that both trainers take."""
        mode = "selective" if self.checkpointing == "op" else self.checkpointing
        values = {
            "model.name": self.model.family,
            "training.seq_len": self.seq_len,
            "training.local_batch_size": self.batch,
            "training.global_batch_size": self.batch * self.accumulation * self.ranks,
            "training.steps": self.warmup + self.steps,
            "training.mixed_precision_param": "bfloat16" if self.device == "cuda" else "float32",
            "lr_scheduler.warmup_steps": self.warmup,
            "optimizer.lr": 3e-4,
            "activation_checkpoint.mode": mode,
            "activation_checkpoint.selective_ac_option": "op",
        }
        if self.expert_degree > 1:
            values["parallelism.expert_parallel_degree"] = self.expert_degree
        if self.float8:
            values["model.converters"] = "quantize.linear.float8"
            values["quantize.linear.float8.filter_fqns"] = (
                "" if "--float8.head" in self.own_flags else "output"
            )
        flags = [f"--{key}={value}" for key, value in values.items()]
        return flags + ["--compile.enable"] * self.compiled + self.shared_flags.split()

    def for_trainer(self, trainer: str) -> "Work":
        """Return the work as `trainer` runs it: the peer does without our own flags."""
        return self if trainer == "ours" else replace(self, own_flags="")

    def with_layers(self, layers: int) -> "Work":
        return replace(self, model=replace(self.model, layers=layers))

    def with_own_flags(self, *flags: str) -> "Work":
        return replace(self, own_flags=" ".join([*self.own_flags.split(), *flags]))

    def as_toy(self) -> "Work":
        """Shrink the work until a CPU runs it in seconds."""
        model = replace(self.model, dim=64, layers=2, heads=4, kv_heads=2, ffn=256, vocab=512)
        return replace(
            self,
            model=replace(model, head_dim=None, experts=min(16, model.experts)),
            seq_len=32,
            accumulation=min(2, self.accumulation),
            ranks=min(2, self.ranks),
            expert_degree=min(2, self.expert_degree),
            device="cpu",
            warmup=1,
            steps=2,
        )


@dataclass(frozen=True)
class Table:
    """A table runs one job in one or more settings.

    Beside the peer, the settings are alternatives, and each trainer's fastest counts. The first is
    the one that does the least work.
    """

    title: str
    settings: dict[str, Work]
    with_peer: bool = True
    baseline: str | None = None  # a setting whose speed the others' is divided by
    mark: tuple[str, int] | None = None  # who has published a speed for this job, and its tokens/s

    @property
    def trainers(self) -> list[str]:
        return ["ours", "peer"] if self.with_peer else ["ours"]

    @property
    def first(self) -> Work:
        return next(iter(self.settings.values()))


def _checkpointing(work: Work, *modes: str) -> dict[str, Work]:
    return {mode: replace(work, checkpointing=mode) for mode in modes or ("none", "op")}


def _float8(work: Work) -> Work:
    return replace(work, float8=True)


_BALANCED = "--debug.moe_force_load_balance"


def _beside_dense(title: str, work: Work) -> Table:
    """Compare a mixture of experts with the dense model of the same active size."""
    dense = replace(work, model=replace(work.model, experts=0, per_token=0), own_flags="")
    return Table(title, {"dense": dense, "experts": work}, with_peer=False, baseline="dense")


_SMALL = Model("llama3", dim=512, layers=4, heads=8, kv_heads=4, ffn=1536, vocab=32_000)
# torchtitan's Llama cannot tie its embeddings, so neither side does.
_LLAMA_1B = Model("llama3", dim=2048, layers=16, heads=32, kv_heads=8, ffn=8192, vocab=128_256)
_LLAMA_8B = Model("llama3", dim=4096, layers=32, heads=32, kv_heads=8, ffn=14336, vocab=128_256)
_QWEN3 = Model("qwen3", 2048, layers=28, heads=16, kv_heads=8, ffn=6144, vocab=151_936, tied=True)
_QWEN2 = Model("qwen2", 1536, layers=28, heads=12, kv_heads=2, ffn=8960, vocab=151_936, tied=True)

_CPU = Work(_SMALL, seq_len=512, batch=4, device="cpu", warmup=2, steps=6)
_1B = Work(_LLAMA_1B, seq_len=4096, batch=4)
_QWEN = Work(_QWEN3, seq_len=4096, batch=2)
_8B = Work(_LLAMA_8B, seq_len=8192, batch=1).with_layers(8)
_FSDP = Work(
    _LLAMA_8B,
    seq_len=8192,
    batch=1,
    ranks=8,
    shared_flags="--parallelism.fsdp_reshard_after_forward=never",
)
_FSDP_FLOAT8 = replace(
    _float8(_FSDP),
    shared_flags=f"{_FSDP.shared_flags} --quantize.linear.float8.enable_fsdp_float8_all_gather "
    "--quantize.linear.float8.precompute_float8_dynamic_scale_for_fsdp",
)
_LLMQ = Work(
    _QWEN2,
    seq_len=1024,
    batch=16,
    accumulation=32,
    float8=True,
    own_flags="--optimizer.moment_dtype bfloat16 --training.gather_once_per_step",
    warmup=1,
    steps=3,
)
# With 4 of the 48 layers goes a twelfth of the vocabulary. The whole head, which costs both models
# the same, would flatter the ratio.
_A3B_LAYERS = Model("qwen3", 2048, 4, 32, 4, 6144, 12_672, head_dim=128, experts=128, per_token=8)
# Balanced routing is forced, since the stand-in's routers see only zeros.
_A3B = Work(
    _A3B_LAYERS,
    seq_len=4096,
    batch=8,
    accumulation=16,
    own_flags=_BALANCED,
    warmup=1,
    steps=3,
)
# This is the job of the published mark, which forces balanced routing too.
_A3B_WHOLE = replace(
    _A3B,
    model=replace(_A3B_LAYERS, layers=48, vocab=151_936),
    batch=4,
    ranks=8,
    checkpointing="full",
)
_CPU_EXPERTS = replace(_CPU, model=replace(_SMALL, vocab=2048, experts=16, per_token=4), batch=8)

TABLES = {
    # On a CPU everything fits, and both trainers are fastest without checkpointing.
    "cpu-32k": Table("a small Llama, vocabulary 32,000", _checkpointing(_CPU, "none")),
    "cpu-128k": Table(
        "a small Llama, vocabulary 128,256",
        _checkpointing(replace(_CPU, model=replace(_SMALL, vocab=128_256)), "none"),
    ),
    "cpu-moe": _beside_dense("a small Llama with 4 of 16 experts", _CPU_EXPERTS),
    "llama3-8b-bf16": Table("8 layers of Llama 3 8B, bf16", _checkpointing(_8B)),
    "llama3-8b-float8": Table("8 layers of Llama 3 8B, float8", _checkpointing(_float8(_8B))),
    "llama3-8b-float8-head": Table(
        "8 layers of Llama 3 8B, float8, with our float8 head",
        _checkpointing(_float8(_8B).with_own_flags("--float8.head")),
    ),
    "qwen3-1.7b-bf16": Table("Qwen3 1.7B, bf16", _checkpointing(_QWEN)),
    "qwen3-1.7b-float8": Table("Qwen3 1.7B, float8", _checkpointing(_float8(_QWEN))),
    "llama3-1b-bf16": Table("Llama 3 1B, bf16", _checkpointing(_1B)),
    "llama3-1b-float8": Table("Llama 3 1B, float8", _checkpointing(_float8(_1B))),
    "fsdp-8b-bf16": Table("Llama 3 8B on 8 GPUs, bf16", _checkpointing(_FSDP)),
    "fsdp-8b-float8": Table(
        "Llama 3 8B on 8 GPUs, float8 all-gather", _checkpointing(_FSDP_FLOAT8)
    ),
    "llmq-float8": Table(
        "Qwen2.5 1.5B, float8, 524,288 tokens a step, bfloat16 moments",
        {"blocks": _LLMQ, "head": _LLMQ.with_own_flags("--float8.head")},
        with_peer=False,
    ),
    "llama3-8b-muon": Table(
        "8 layers of Llama 3 8B, bf16, with Muon",
        _checkpointing(_8B.with_own_flags("--optimizer.name=Muon"), "none"),
        with_peer=False,
    ),
    "moe-30b-layers": _beside_dense("4 layers of Qwen3 30B-A3B, 524,288 tokens a step", _A3B),
    "moe-30b-layers-short": _beside_dense(
        "4 layers of Qwen3 30B-A3B, 32,768 tokens a step", replace(_A3B, accumulation=1)
    ),
    "moe-30b-layers-float8": Table(
        "4 layers of Qwen3 30B-A3B, with attention in float8, and with the experts too",
        {"attention": _float8(_A3B), "experts": _float8(_A3B).with_own_flags("--float8.experts")},
        with_peer=False,
        baseline="attention",
    ),
    "qwen3-30b-a3b": Table(
        "Qwen3 30B-A3B on 8 GPUs, bf16, with balanced routing",
        {"fsdp": _A3B_WHOLE, "expert-parallel": replace(_A3B_WHOLE, expert_degree=8)},
        with_peer=False,
        mark=("NeMo Automodel on 8 H100s", 12_040),
    ),
    "float8-checkpointing": Table(
        "4 layers of Llama 3 8B, where float8 has to win in every checkpointing mode",
        {
            f"{kind}-{mode}": replace(work, compiled=kind != "eager", float8=kind == "float8")
            for kind in ("eager", "compiled", "float8")
            for mode, work in _checkpointing(_8B.with_layers(4), "none", "op", "full").items()
        },
        with_peer=False,
    ),
}

MEASURED_BY_DEFAULT = ["cpu-32k", "cpu-128k"]
MODELLED_BY_DEFAULT = [
    "llama3-8b-bf16",
    "llama3-8b-float8",
    "llama3-8b-float8-head",
    "qwen3-1.7b-bf16",
    "llama3-1b-float8",
    "fsdp-8b-bf16",
    "fsdp-8b-float8",
    "llmq-float8:head",
    "llama3-8b-muon",
    "moe-30b-layers",
    "moe-30b-layers-short",
]
