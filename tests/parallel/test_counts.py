"""The speed and memory levers, guarded by counting: graphs, matmuls, casts, saved bytes and collectives."""

import gc
from collections import Counter

import pytest
import torch
from flags import case
from graphs import calls, interpreted
from harness import build, random_batch, step
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from titanlite.parallel.spawn import run_ranks

BLOCKS = "--compile.components model"
RECIPES = ["", "tensorwise", "rowwise", "gw_hp"]
MODES = ["none", "op", "lean", "full"]
QUICK = {
    ("", "op"),
    ("", "lean"),
    ("tensorwise", "none"),
    ("tensorwise", "op"),
    ("tensorwise", "full"),
    ("rowwise", "op"),
}
# Per token, in bfloat16: qkv 256, attention 128, out 64 and gate/up 256 values; and 8 float32 log-sum-exps.
SAVED_BYTES = {"op": 2 * 704 + 32, "lean": 2 * 448 + 32, "full": 0}
RECOMPUTED_MATMULS = {"none": 0, "op": 0, "lean": 1, "full": 3}
# Tensorwise casts inputs and gradients, since its weights were cast before the step. Without
# checkpointing it keeps one input. Rowwise needs a cast for each direction of scaling.
FORWARD_CASTS = {"": 0, "tensorwise": 4, "rowwise": 8, "gw_hp": 8}
BACKWARD_CASTS = {
    "": [0] * 4,
    "tensorwise": [7, 8, 8, 8],
    "rowwise": [15, 16, 18, 22],
    "gw_hp": [8, 8, 10, 14],
}


def saved(forward):
    """What the forward graph makes and keeps for backward. Scales are too small to count."""
    values = [
        node.meta["val"]
        for node in forward.graph.output_node().args[0][1:]
        if node.op != "placeholder"
    ]
    return [each for each in values if each.numel() > 320]


@pytest.mark.parametrize(
    ("recipe", "mode"),
    [
        pytest.param(r, m, marks=[] if (r, m) in QUICK else pytest.mark.slow)
        for r in RECIPES
        for m in MODES
    ],
)
def test_one_graph_with_the_least_work(recipe, mode):
    with interpreted() as graphs:
        engine = build(
            case(
                f"compile bf16 qwen3 {recipe} {mode}",
                BLOCKS,
                "--model.n_layers 3 --training.local_batch_size 3",
            )
        )
        step(engine, 1)
        step(engine, 2)
    forward, backward = graphs  # one pair for all blocks and steps; a graph break would have raised
    assert [len(calls(each, "mm", "addmm", "_scaled_mm")) for each in graphs] == [
        4,
        8 + RECOMPUTED_MATMULS[mode],
    ]
    assert len(calls(forward, "_scaled_mm")) == 4 * bool(recipe)
    casts = [
        sum("float8" in str(node.args[1]) for node in calls(each, "convert_element_type"))
        for each in graphs
    ]
    kept = (recipe, mode) == ("rowwise", "none")  # forward makes one of backward's casts
    assert casts == [FORWARD_CASTS[recipe] + kept, BACKWARD_CASTS[recipe][MODES.index(mode)]]
    assert all(
        len(each) in (3, 96) for each in saved(forward)
    )  # sequences or tokens: no copy of a weight
    if mode != "none":
        assert sum(each.nbytes for each in saved(forward)) == 96 * SAVED_BYTES[mode]
    if mode != "full":
        assert not calls(backward, "_scaled_dot_product_flash_attention_for_cpu")


def test_every_second_block_makes_two_graphs_and_documents_no_more():
    with interpreted() as graphs:
        engine = build(
            case("compile every2 documents", BLOCKS, "--model.n_layers 4 --model.vocab_size 16")
        )
        for number in (
            1,
            2,
            3,
        ):  # one token in 16 ends a document, so their lengths differ every time
            step(engine, number)
    assert sum(not each.is_backward for each in graphs) == 2


@pytest.mark.parametrize(
    ("mode", "matmuls"), [("none", 12), ("op", 12), ("lean", 13), ("full", 15)]
)
@pytest.mark.parametrize("recipe", ["", "tensorwise"])
def test_eager_checkpointing_recomputes_what_it_says(recipe, mode, matmuls):
    engine = build(case(f"{recipe} {mode}"))
    with Operators() as seen:
        engine.runner.train(random_batch(engine))
    # The head adds two. Uncompiled, torchao's layer saves its inputs last, so recomputation runs on through `down`.
    assert seen["mm"] + seen["_scaled_mm"] == 2 + 2 * (matmuls + (recipe != "" and mode != "none"))


class Operators(TorchDispatchMode):
    def __enter__(self):
        self.seen = Counter()
        super().__enter__()
        return self.seen

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if any(each is not torch.Tensor and each is not torch.nn.Parameter for each in types):
            return NotImplemented  # look below DTensor and float8
        self.seen[op._opname] += (
            op.namespace != "fsdp"
        )  # its copies are named after the collectives
        return op(*args, **(kwargs or {}))


def test_a_step_never_waits_for_the_device():
    engine = build(case("tensorwise accumulate muon"))
    with Operators() as seen:
        step(engine, 1)
    assert seen["_fused_adamw_"] == 2 and not seen["_local_scalar_dense"] and not seen["nonzero"]


def test_weights_are_cast_once_per_step():
    """A user's own block may read the weights, so there it takes a request."""
    counts = []
    for name in ("own", "own once", ""):
        engine = build(case(f"tensorwise accumulate {name}"))
        with Operators() as seen:
            engine.runner.train(random_batch(engine))
        counts.append(seen["max"])
    # 8 layers and 8 microbatches. Each scales its input and gradient twice, and its weight twice or not at all.
    assert counts == [8 * 8 * 6, 8 * 8 * 4 + 8, 8 * 8 * 4 + 8]


def test_memory_does_not_grow_with_steps():
    def live_bytes():
        gc.collect()
        return sum(
            each.nbytes
            for each in gc.get_objects()
            if type(each) is torch.Tensor and not each.is_sparse
        )

    engine, sizes = build(case("op tensorwise once accumulate")), []
    for number in range(1, 7):
        step(engine, number)
        engine.optimizer.guard.check()
        sizes += [live_bytes()] if number in (2, 6) else []
    assert sizes[0] == sizes[1]


def count_collectives(names):
    counts = {}
    for name in names:
        engine = build(case(name), 2)
        step(engine, 1)
        with Operators() as seen:
            step(engine, 2)
        kinds = ("allgather", "reducescatter", "allreduce", "alltoall")
        counts[name] = tuple(
            sum(n for op, n in seen.items() if kind in op.replace("_", "")) for kind in kinds
        )
    with interpreted() as graphs:
        step(
            build(case("compile tensorwise gather8", BLOCKS, "--training.local_batch_size 3"), 2), 1
        )
    return counts, [list(each.shape) for each in saved(graphs[0]) if "float8" in str(each.dtype)]


def test_collectives_per_step_and_no_float8_weight_saved():
    # (all-gathers, reduce-scatters, all-reduces, all-to-alls) for 2 blocks. FSDP has 5 groups, and gathers the blocks
    # and the embedding again for backward. The one all-reduce carries the loss, the tokens and the gradient norm.
    expected = {
        "fsdp": (8, 5, 1, 0),
        "fsdp zero2": (5, 5, 1, 0),
        "fsdp accumulate": (32, 20, 1, 0),
        "fsdp accumulate once": (5, 5, 1, 0),
        "ddp accumulate": (0, 0, 6, 0),
        "fsdp tensorwise gather8": (8, 5, 2, 0),
        "fsdp muon": (8, 5, 1, 2),
        "cp": (8, 5, 1, 8),
    }
    counts, kept = run_ranks(2, count_collectives, list(expected))[0]
    assert counts == expected
    assert all(each[0] == 96 for each in kept)  # tokens


def gradient_dtypes_on_the_wire():
    dtypes = set()

    class Reductions(Operators):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.namespace == "c10d" and "reduce" in op._opname:
                dtypes.update(
                    each.dtype for each in tree_leaves(args) if isinstance(each, torch.Tensor)
                )
            return super().__torch_dispatch__(op, types, args, kwargs)

    for name in ("fsdp bf16", "ddp bf16"):
        engine = build(case(name), 2)
        with Reductions():
            engine.runner.train(random_batch(engine))
    return dtypes


def test_bfloat16_gradients_are_summed_in_float32():
    assert run_ranks(2, gradient_dtypes_on_the_wire) == [{torch.float32}] * 2
