"""Every layout against one process. A group of ranks runs all its cases in one launch."""

import functools
import itertools
import tempfile
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from flags import case, shape_of, supported
from graphs import calls, interpreted

from titanlite.parallel.spawn import run_ranks
from titanlite.shims.async_tp import count_fused_calls
from titanlite.verify.compare import compare, idle_reference, limits
from titanlite.verify.measure import measure, plain_config

CPU = torch.device("cpu")
QUICK = {
    1: [
        "once accumulate bf16 qwen3",
        "once accumulate tensorwise head8",
        "offload",
        "lab groups bf16 muon",
        "lab sgd op",
        "documents every2",
    ],
    2: [
        *(
            "fsdp",
            "fsdp qwen3 zero2 op",
            "fsdp uneven qwen3 muon",
            "fsdp once accumulate lean",
            "fsdp bf16",
        ),
        *(
            "fsdp offload qwen2 muon moments16",
            "fsdp tensorwise gather8",
            "fsdp rowwise full",
            "fsdp tensorwise head8",
        ),
        *("ddp", "ddp qwen3 accumulate zero2", "ddp offload tensorwise gather8"),
        *(
            "tp",
            "tp qwen2 uneven",
            "tp qwen3 op muon",
            "tp bf16",
            "tp offload zero2 qwen3 documents",
        ),
        *(
            "tp tensorwise gather8 op",
            "tp tensorwise head8 qwen2",
            "tp rowwise lean",
            "tp gw_hp full qwen3",
        ),
        *("tp own op", "pp own", "cp", "cp onekv documents qwen3 op", "cp rowwise"),
        *(
            "pp",
            "pp gpipe accumulate documents",
            "pp interleaved full",
            "pp zerobubble",
            "pp zbv muon",
        ),
        *(
            "pp tensorwise gather8 op",
            "pp bf16 offload",
            "pp zerobubble rowwise",
            "pp zbv tensorwise gather8",
        ),
        *("async op qwen3", "async tensorwise", "pp compile op"),
        *("fsdp lab groups muon", "fsdp lab adam bf16 once accumulate", "ddp lab accumulate"),
        *(
            "fsdp sometimes accumulate groups",
            "ddp sometimes bf16 once accumulate",
            "tp sometimes accumulate",
        ),
        *("tp lab groups op muon", "cp lab documents"),
        *("pp lab groups", "pp gpipe lab lower_frozen sgd", "pp zerobubble lab"),
        *("tp published tensorwise", "tp published documents", "cp published", "pp published"),
        *(
            "fsdp chat",
            "tp chat lab",
            "cp chat lab accumulate",
            "pp chat lab",
            "ep moe chat accumulate",
        ),
        *("moe fsdp experts5 muon", "moe tp qwen3 mixed", "moe ep qwen3 starved clipped full"),
    ],
    4: [
        *(
            "fsdp uneven",
            "ddp accumulate muon",
            "ddp tensorwise gather8 once accumulate",
            "tp4 qwen3",
        ),
        *(
            "tp uneven qwen3 muon",
            "tp tensorwise gather8 zero2",
            "ddp tp qwen2 offload",
            "tp rowwise op",
        ),
        *("tp lab groups adam", "cp4 documents", "cp uneven", "cp tp qwen3 documents op"),
        *(
            "pp accumulate once",
            "pp tp muon",
            "pp zerobubble accumulate",
            "pp zbv ddp",
            "pp interleaved cp documents",
        ),
        *("moe ddp ep clipped lean", "moe cp tp ep4 starved", "moe pp ep zbv none"),
    ],
}
PRODUCT = [
    " ".join(each).strip()
    for each in itertools.product(
        ("", "tensorwise gather8", "rowwise", "gw_hp"), ("none", "op", "full"), ("", "compile")
    )
]
SLOW = {
    2: [f"{layout} {rest}" for layout in ("fsdp", "tp qwen3") for rest in PRODUCT]
    + [
        f"{layout} {model} compile op"
        for layout in ("fsdp", "cp", "pp", "async")
        for model in ("lab", "published")
    ]
    + [
        *("tp compile full", "tp lab sgd odd compile lean"),
        *("async rowwise", "async tensorwise batch1 gather8"),
        "fsdp lab tensorwise gather8 groups",
        "pp gpipe tensorwise head8 odd",
        "tp lab tensorwise head8 odd",
    ]
    + [f"async {rest}" for rest in PRODUCT if "compile" in rest],
    4: [f"{layout} {rest}" for layout in ("ddp qwen2", "tp") for rest in PRODUCT]
    + [
        "async pp full",
        "async rowwise op published",
        "async cp tensorwise op",
        "pp interleaved tensorwise gather8 compile op",
        "cp compile op",
        *(
            "cp tp chat lab",
            "pp cp chat lab accumulate",
            "pp zerobubble chat",
            "tp chat compile op",
        ),
    ],
    8: [
        *(
            "pp tp",
            "pp tp interleaved tensorwise gather8 op",
            "pp tp zerobubble muon",
            "pp tp compile full",
        ),
        *("ddp tp qwen3", "cp tp documents accumulate", "pp cp tp"),
    ],
}


# A mixture computes in low precision only with forced routing, since rounding changes the choices.
SLOW[2] += [
    f"moe {layout} {mode}"
    for layout in ("tp ep starved", "cp ep documents", "ddp ep starved", "tp")
    for mode in ("none", "op", "lean", "full")
] + [
    *("moe cp documents", "moe pp", "moe ep offload muon", "moe ddp ep accumulate sgd"),
    *("moe tp ep frozen_experts op", "moe ep forced bf16 tensorwise gather8 once accumulate"),
    "moe ep starved compile full",
    *("moe ep compile none mixed muon", "moe cp ep compile lean", "moe ep top1"),
    *("moe async ep op starved", "moe async forced tensorwise full"),
    "moe tp ep forced tensorwise experts8",
    *("moe tp ep forced rowwise", "moe ep forced gw_hp"),
    *(
        "moe fsdp forced bf16",
        "moe pp forced bf16",
        "moe tp forced bf16 offload muon moments16 long",
    ),
    *("moe ep only_experts", "moe ep lower_frozen", "moe ep groups adam", "moe ep zero2 qwen3"),
    *("moe ep published", "moe ep experts2", "moe pp zerobubble none", "moe ep sometimes"),
]
SLOW[4] += [
    f"moe pp ep starved {schedule}"
    for schedule in ("", "gpipe accumulate", "interleaved full", "zerobubble none", "compile op")
] + [
    *("moe ep experts10 muon", "moe experts2"),
    *("moe ep starved offload", "moe ep4 muon", "moe ddp ep4 once accumulate", "moe ddp"),
    *("moe tp ep muon", "moe tp4 ep", "moe cp4 ep documents", "moe cp tp", "moe ddp tp ep"),
    *("moe experts5 muon", "moe tp experts5 adam", "moe experts2 ep muon", "moe pp tp"),
    *("moe ep forced bf16 once accumulate", "moe pp ep forced bf16", "moe pp cp ep mixed"),
]
SLOW[8] += ["moe pp tp ep muon", "moe ddp cp ep starved clipped", "moe ep experts10 clipped muon"]


def run_cases(names, folder):
    for name in names:
        with interpreted() as graphs, count_fused_calls() as fused:
            found = measure(case(name), dist.get_world_size(), shape_of(name), "chat" in name)
        plans = [len(calls(each, "plan_exchange")) for each in graphs]
        torch.save((found, len(fused), sum(plans)), folder / f"{name}-{dist.get_rank()}")
        dist.barrier()


@functools.cache
def outcomes(size, slow):
    """Each case's results by rank, or its crash. After a crash, a new launch takes the cases that are left."""
    names, results = supported((SLOW if slow else QUICK)[size]), {}
    with tempfile.TemporaryDirectory() as folder:
        while left := [name for name in names if name not in results]:
            crash = None
            try:
                run_ranks(size, run_cases, left, Path(folder))
            except Exception as error:
                crash = error
            for name in left:
                files = [Path(folder, f"{name}-{rank}") for rank in range(size)]
                if not all(each.exists() for each in files):
                    results[name] = crash
                    break
                results[name] = [torch.load(each) for each in files]
    return results


def parameters():
    for slow, table in enumerate([QUICK, SLOW]):
        for size, names in table.items():
            marks = [pytest.mark.xdist_group(f"layouts-{size}-{slow}"), *[pytest.mark.slow] * slow]
            for name in supported(names):
                yield pytest.param(size, slow, name, marks=marks, id=f"{size}-{name}")


@pytest.mark.parametrize(("size", "slow", "name"), list(parameters()))
def test_layout_equals_one_process(size, slow, name):
    config, ranks = case(name), outcomes(size, slow)[name]
    if isinstance(ranks, Exception):
        raise ranks
    reference = measure(plain_config(config, size, CPU), 1, shape_of(name), "chat" in name)
    assert idle_reference(reference) is None
    allowed = limits(config, CPU)
    if config.float8.enable and not {"tp", "async", "cp", "compile", "ep"} & set(name.split()):
        allowed["gradients"] = (
            1e-5  # with whole microbatches on each rank, every scale is the reference's
        )
    assert [
        each
        for each in compare([found for found, *_ in ranks], reference, allowed)
        if not each.passed
    ] == []
    assert all((fused > 0) == ("async" in name) for _, fused, _ in ranks)
    if config.compile.enable and config.parallelism.expert_parallel_degree > 1:
        # One graph trains every block under every routing, and one validates. Backward has no plan.
        assert {plans for *_, plans in ranks} == {2}
    if name in ("async tensorwise", "async rowwise"):
        # Each of 2 blocks fuses 8 matmuls in each of 2 steps, and 4 in the validation.
        assert [fused for _, fused, _ in ranks] == [2 * (2 * 8 + 4)] * 2
