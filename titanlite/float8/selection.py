"""Which layers run in float8. It does not import torch."""

from titanlite.config import Config, Shape
from titanlite.errors import ConfigError
from titanlite.parallel.layout import Layout

AUTO_FILTER = "auto_filter_small_kn"
# torchtitan's names for the matrices inside each of ours. Filtering any of them filters the fused whole.
PARTS = {
    "attention.qkv": ("attention.wq", "attention.wk", "attention.wv"),
    "attention.out": ("attention.wo",),
    "feed_forward.gate_up": ("feed_forward.w1", "feed_forward.w3"),
    "feed_forward.down": ("feed_forward.w2",),
}
HEAD_NAMES = ("head", "output", "lm_head")


def too_small(recipe: str, rows: int, columns: int) -> bool:
    """Where the casts cost more than float8 saves, by torchao's measurements on an H100."""
    if recipe == "tensorwise":
        return columns <= 4096 and rows <= 1024
    return rows <= 2048 or columns <= 1024 or (rows <= 4096 and columns <= 2048)


def local_size(shape: Shape, kind: str, tensor_degree: int) -> tuple[int, int]:
    rows, columns = shape.linears[kind]
    by_column = kind in ("attention.qkv", "feed_forward.gate_up")
    return (rows // tensor_degree, columns) if by_column else (rows, columns // tensor_degree)


def choose_layers(config: Config, shape: Shape, layout: Layout) -> dict[str, str | None]:
    """For each linear layer of the blocks, why it stays in high precision; None if it is converted."""
    float8 = config.float8
    filters = [
        each for each in float8.filter_fqns if each != AUTO_FILTER and each not in HEAD_NAMES
    ]
    reasons: dict[str, str | None] = {}
    unused, problems = set(filters), set()
    for layer in range(shape.n_layers):
        for kind, parts in PARTS.items():
            rows, columns = local_size(shape, kind, layout.tensor)
            matched = {
                each
                for each in filters
                if any(each in f"layers.{layer}.{name}" for name in (kind, *parts))
            }
            unused -= matched
            reason = None
            if matched:
                reason = "filtered"
            elif rows % 16 or columns % 16:
                reason = f"{rows} x {columns} is not a multiple of 16"
            elif AUTO_FILTER in float8.filter_fqns and too_small(
                str(float8.recipe_name), rows, columns
            ):
                reason = f"{rows} x {columns} is too small to gain"
            elif float8.enable_fsdp_float8_all_gather and rows % (
                shards := layout.shard * layout.context
            ):
                problems.add(
                    f"float8.enable_fsdp_float8_all_gather needs equal shards, and {shards} ranks do not divide the "
                    f"{rows} rows of {kind}. Turn it off, or change parallelism.data_parallel_shard_degree."
                )
            reasons[f"layers.{layer}.{kind}"] = reason
    for each in unused:
        problems.add(
            f'float8.filter_fqns has "{each}", which matches no layer. Remove it, or use part of a name such as '
            f"layers.0.attention.qkv; a block has {', '.join(PARTS)}."
        )
    if float8.head and (named := set(float8.filter_fqns) & set(HEAD_NAMES)):
        problems.add(f'float8.head is on, and float8.filter_fqns has "{named.pop()}". Remove one.')
    if all(reasons.values()) and not float8.head:
        why = "; ".join(sorted({str(reason) for reason in reasons.values()}))
        problems.add(
            f"float8.enable would convert no layer ({why}). Change float8.filter_fqns, or turn float8 off."
        )
    if problems:
        raise ConfigError(*sorted(problems))
    return reasons


def describe(reasons: dict[str, str | None], config: Config) -> str:
    def kinds(wanted: str | None) -> str:
        names = [name.split(".", 2)[2] for name, reason in reasons.items() if reason == wanted]
        return ", ".join(f"{names.count(kind)} {kind}" for kind in dict.fromkeys(names))

    converted = sum(reason is None for reason in reasons.values())
    kept = [f"{kinds(reason)} ({reason})" for reason in dict.fromkeys(reasons.values()) if reason]
    head = (
        "The head is in float8 too." if config.float8.head else "The head stays in high precision."
    )
    return (
        f"Float8 {config.float8.recipe_name}: converted {converted} of {len(reasons)} linear layers: {kinds(None)}. "
        + (f"Not converted: {'; '.join(kept)}. " if kept else "")
        + head
    )
