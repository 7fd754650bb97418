"""What the benchmark runs."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Work:
    family: str
    dim: int
    layers: int
    heads: int
    kv_heads: int
    ffn: int
    vocab: int
    seq_len: int
    batch: int
    tied: bool = False
    accumulation: int = 1
    checkpointing: str = "none"  # none, op or full
    compiled: bool = True
    float8: bool = False
    own_flags: str = ""  # for tables without the peer
    device: str = "cuda"
    warmup: int = 3
    steps: int = 10

    @property
    def flags(self) -> list[str]:
        """Those that both trainers take."""
        values = {
            "model.name": self.family,
            "training.seq_len": self.seq_len,
            "training.local_batch_size": self.batch,
            "training.global_batch_size": self.batch * self.accumulation,
            "training.steps": self.warmup + self.steps,
            "training.mixed_precision_param": "bfloat16" if self.device == "cuda" else "float32",
            "lr_scheduler.warmup_steps": self.warmup,
            "optimizer.lr": 3e-4,
            "activation_checkpoint.mode": "selective"
            if self.checkpointing == "op"
            else self.checkpointing,
            "activation_checkpoint.selective_ac_option": "op",
        }
        if self.float8:
            values["model.converters"] = "quantize.linear.float8"
            values["quantize.linear.float8.filter_fqns"] = (
                "" if "--float8.head" in self.own_flags else "output"
            )
        return [f"--{key}={value}" for key, value in values.items()] + [
            "--compile.enable"
        ] * self.compiled


@dataclass(frozen=True)
class Table:
    title: str
    works: dict[str, Work]
    with_peer: bool = True


def toy(work: Work) -> Work:
    sizes = {
        "dim": 64,
        "layers": 2,
        "heads": 4,
        "kv_heads": 2,
        "ffn": 256,
        "vocab": 512,
        "seq_len": 32,
    }
    return replace(
        work,
        **sizes,  # type: ignore
        accumulation=min(2, work.accumulation),
        device="cpu",
        warmup=1,
        steps=2,
    )


def _modes(work: Work, *modes: str) -> dict[str, Work]:
    return {f"checkpointing {mode}": replace(work, checkpointing=mode) for mode in modes}


_CPU = Work("llama3", 512, 4, 8, 4, 1536, 32_000, 512, 4, device="cpu", warmup=2, steps=4)
_8B = Work("llama3", 4096, 8, 32, 8, 14336, 128_256, 8192, 1)
_GPU = {
    # torchtitan's Llama cannot tie its embeddings, so neither side does.
    "llama3-1b": (
        "Llama 3 1B, untied, 4 x 4096 tokens",
        Work("llama3", 2048, 16, 32, 8, 8192, 128_256, 4096, 4),
    ),
    "qwen3-1.7b": (
        "Qwen3 1.7B, 2 x 4096 tokens",
        Work("qwen3", 2048, 28, 16, 8, 6144, 151_936, 4096, 2, tied=True),
    ),
    "llama3-8b": ("8 layers of Llama 3 8B, 8192 tokens", _8B),
}
_LLMQ = replace(
    Work(
        "qwen2",
        1536,
        28,
        12,
        2,
        8960,
        151_936,
        1024,
        16,
        tied=True,
        accumulation=32,
        float8=True,
        warmup=1,
        steps=3,
    ),
    own_flags="--optimizer.moment_dtype bfloat16 --training.gather_once_per_step",
)
TABLES = {
    # On a CPU everything fits, and both trainers are fastest without checkpointing.
    "cpu-32k": Table(
        "dim 512, 4 layers, vocabulary 32,000, 4 x 512 tokens, float32", _modes(_CPU, "none")
    ),
    "cpu-128k": Table(
        "the same with vocabulary 128,256", _modes(replace(_CPU, vocab=128_256), "none")
    ),
    **{
        f"{name}-{precision}": Table(
            f"{title}, {precision}",
            _modes(replace(work, float8=precision == "float8"), "none", "op"),
        )
        for name, (title, work) in _GPU.items()
        for precision in ("bf16", "float8")
    },
    "float8-checkpointing": Table(
        "4 layers of Llama 3 8B, 8192 tokens. Float8 has to win in every mode",
        {
            f"{kind}, {mode}": work
            for kind in ("eager", "compiled", "float8")
            for mode, work in _modes(
                replace(_8B, layers=4, compiled=kind != "eager", float8=kind == "float8"),
                "none",
                "op",
                "full",
            ).items()
        },
        with_peer=False,
    ),
    "llmq-float8": Table(
        "Qwen2.5 1.5B, 524,288 tokens a step, bfloat16 moments. llmq reports 73,000 tokens/s on one H100",
        {
            "float8 blocks": _LLMQ,
            "float8 blocks and head": replace(_LLMQ, own_flags=f"{_LLMQ.own_flags} --float8.head"),
        },
        with_peer=False,
    ),
}
