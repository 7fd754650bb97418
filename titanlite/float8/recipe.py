"""Decides which layers run in float8 and how. The rest of titanlite knows only the `Recipe`.

It does not import torch, so the planner can use it.
"""

import functools
from collections import Counter
from dataclasses import dataclass

from titanlite.config.execution import Float8
from titanlite.config.roles import Inventory, Weight
from titanlite.errors import ConfigError

AUTO_FILTER = "auto_filter_small_kn"
FLOAT8_HEAD_SPAN = 8  # the most chunks whose gradients wait, at a byte a logit, for one matmul
HEAD_NAMES = ("head", "output", "lm_head")
# torchtitan's names for the matrices inside each of ours. Filtering one filters the fused whole.
ALIASES = {
    "attention.qkv": ("attention.wq", "attention.wk", "attention.wv"),
    "attention.out": ("attention.wo",),
    "feed_forward.gate_up": ("feed_forward.w1", "feed_forward.w3"),
    "feed_forward.down": ("feed_forward.w2",),
    "feed_forward.router": ("moe.router.gate",),
}


@dataclass(frozen=True, eq=False)
class Recipe:
    name: str
    reasons: dict[str, str | None]  # why each linear layer of the blocks is not converted, or None
    head: bool
    gathers_weights: bool  # FSDP gathers them in float8
    precomputes_scales: bool
    emulated: bool  # torchao multiplies in float32
    experts: frozenset[str] = frozenset()  # the layers of experts that are converted

    @property
    def tensorwise(self) -> bool:
        """One scale serves every matmul that uses a tensor, so it can be cast early, and once."""
        return self.name == "tensorwise"

    @functools.cached_property
    def layers(self) -> set[str]:
        return {name for name, reason in self.reasons.items() if reason is None}

    def __str__(self) -> str:
        def kinds(wanted: str | None) -> str:
            counts = Counter(kind_of(name) for name, why in self.reasons.items() if why == wanted)
            return ", ".join(f"{count} {kind}" for kind, count in counts.items())

        kept = [f"{kinds(why)} ({why})" for why in dict.fromkeys(self.reasons.values()) if why]
        return (
            f"Float8 {self.name}: converted {len(self.layers)} of {len(self.reasons)} linear "
            f"layers: {kinds(None)}. "
            + (f"Not converted: {'; '.join(kept)}. " if kept else "")
            + (f"Layers of experts, rowwise: {len(self.experts)}. " if self.experts else "")
            + ("The head is in float8 too." if self.head else "The head stays in high precision.")
        )


def kind_of(layer: str) -> str:
    """Return a layer's name within its block."""
    return layer.split(".", 2)[2]


def resolve_recipe(
    settings: Float8,
    inventory: Inventory,
    tensor_degree: int,
    shards: int | None,
    *,
    emulated: bool,
) -> Recipe:
    """Return the recipe, or refuse settings that defeat it. `shards` is None without FSDP."""
    gathers = settings.enable_fsdp_float8_all_gather and shards is not None
    return _resolve(
        inventory,
        str(settings.recipe_name),
        tuple(settings.filter_fqns),
        tensor_degree,
        shards if gathers else None,
        head=settings.head,
        experts=settings.experts,
        precomputes=gathers and settings.precompute_float8_dynamic_scale_for_fsdp,
        emulated=emulated or settings.emulate,
    )


@functools.lru_cache(maxsize=256)  # the planner's search asks thousands of times
def _resolve(
    inventory: Inventory,
    name: str,
    filters: tuple[str, ...],
    tensor_degree: int,
    shards: int | None,
    *,
    head: bool,
    experts: bool,
    precomputes: bool,
    emulated: bool,
) -> Recipe:
    patterns = {each for each in filters if each != AUTO_FILTER and each not in HEAD_NAMES}
    reasons: dict[str, str | None] = {}
    unused, problems = set(patterns), set()
    for layer, weight in inventory.block_linears.items():
        kind, rows = kind_of(layer), weight.split_size(tensor_degree)[0]
        names = [layer, *(layer.replace(kind, each) for each in ALIASES.get(kind, ()))]
        matched = {each for each in patterns if any(each in known for known in names)}
        unused -= matched
        judged = name if AUTO_FILTER in filters else None
        reasons[layer] = "filtered" if matched else _why_not(weight, tensor_degree, judged)
        if reasons[layer] is None and shards and rows % shards:
            problems.add(
                f"float8.enable_fsdp_float8_all_gather needs equal shards, and {shards} ranks do "
                f"not divide the {rows} rows of {kind}. Turn it off, or change "
                "parallelism.data_parallel_shard_degree."
            )
    mixtures = {x.rpartition(".")[0] for x, each in inventory.weights.items() if each.role.experts}
    unused -= {each for each in patterns if any(each in layer for layer in mixtures)}
    converted = frozenset(x for x in mixtures if experts and not any(y in x for y in patterns))
    if experts and mixtures and not converted:
        problems.add("float8.experts is on, and float8.filter_fqns leaves out all. Change one.")
    for each in unused:
        problems.add(
            f'float8.filter_fqns has "{each}", which matches no layer. Remove it, or use part of a '
            "name such as layers.0.attention.qkv; a block has "
            f"{', '.join(dict.fromkeys(map(kind_of, reasons)))}."
        )
    if head and (named := set(filters) & set(HEAD_NAMES)):
        problems.add(f'float8.head is on, and float8.filter_fqns has "{named.pop()}". Remove one.')
    if all(reasons.values()) and not head and not converted:
        why = "; ".join(sorted({str(reason) for reason in reasons.values()}))
        problems.add(
            f"float8.enable would convert no layer ({why}). Change float8.filter_fqns, or turn "
            "float8 off."
        )
    if problems:
        raise ConfigError(*sorted(problems))
    return Recipe(name, reasons, head, shards is not None, precomputes, emulated, converted)


def _why_not(weight: Weight, tensor_degree: int, judged_for: str | None) -> str | None:
    rows, columns = weight.split_size(tensor_degree)
    if weight.role.float32:
        return "it stays in float32"
    if not weight.role.float8:
        return "its role or its own forward rules float8 out"
    if rows % 16 or columns % 16:
        return f"{rows} x {columns} is not a multiple of 16"
    if judged_for and _too_small(judged_for, rows, columns):
        return f"{rows} x {columns} is too small to gain"
    return None


def _too_small(recipe: str, rows: int, columns: int) -> bool:
    """Say whether the casts cost more than float8 saves, by torchao's measurements on an H100."""
    if recipe == "tensorwise":
        return columns <= 4096 and rows <= 1024
    return rows <= 2048 or columns <= 1024 or (rows <= 4096 and columns <= 2048)
