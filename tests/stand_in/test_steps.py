"""Each CUDA-only branch takes its steps, launches the kernels that it should, and never waits."""

import json
import os
import re
from pathlib import Path

import pytest
from chats import chat_file, chats, with_template
from on_cuda import LAYERS, train

slow = pytest.mark.slow
LAUNCHES = Path(__file__).with_name("launches.json")
# A block has 4 matmuls in forward, and each has 2 in backward. The head has 3 for each chunk.
BLOCK, HEAD = 12, 3


@pytest.mark.parametrize(
    ("names", "ranks"),
    [
        ("none", 1),
        ("compile none", 1),
        ("compile tensorwise head8 op", 1),
        ("compile tensorwise gather8 zero2 none", 2),
    ],
)
def test_a_step_launches_what_it_did_and_never_waits(names, ranks, tmp_path):
    """After a change that is meant to move these counts, run with TITANLITE_UPDATE_LAUNCHES=1."""
    counts = train(tmp_path, names, ranks=ranks).counts
    assert (counts.waits, counts.matmuls) == (0, LAYERS * BLOCK + HEAD)
    found = {"launches": counts.launches, "collectives": counts.collectives}
    if os.environ.get("TITANLITE_UPDATE_LAUNCHES"):
        table = json.loads(LAUNCHES.read_text()) | {names: found}
        LAUNCHES.write_text(json.dumps(table, indent=2) + "\n")
    assert found == json.loads(LAUNCHES.read_text())[names], "see this test's docstring"


@slow
@pytest.mark.parametrize(
    ("names", "narrow", "wide", "attentions"),
    [
        ("op", 0, 12, 2),
        ("compile op qwen3 moments16", 0, 12, 2),
        ("compile full qwen2", 0, 15, 3),  # backward needs no output of the block's last matmul
        ("compile lean", 0, 13, 2),
        ("tensorwise none", 12, 0, 2),
        ("compile tensorwise full", 15, 0, 3),
        ("compile rowwise op", 12, 0, 2),
        ("compile gw_hp none", 8, 4, 2),  # the weights' gradients stay in bfloat16
    ],
)
def test_recipes_and_checkpointing_modes(names, narrow, wide, attentions, tmp_path):
    """The counts are for one block: its float8 matmuls, its others and its attention kernels."""
    run = train(tmp_path, names)
    assert run.number_of("float8 matmul") == LAYERS * narrow
    assert run.number_of("matmul") == LAYERS * wide + HEAD
    assert run.number_of("attention") == LAYERS * attentions
    assert run.counts.waits == 0


@slow
def test_checkpointing_every_other_block(tmp_path):
    run = train(tmp_path, "every2")
    assert (run.number_of("attention"), run.counts.waits) == (3 + 2, 0)


@slow
@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise"])
def test_the_float8_head_runs_in_float8(recipe, tmp_path):
    run = train(tmp_path, f"{recipe} head8 none")
    assert (run.number_of("float8 matmul"), run.counts.waits) == (LAYERS * BLOCK + HEAD, 0)


@slow
def test_accumulation_repeats_the_matmuls(tmp_path):
    run = train(tmp_path, "accumulate once none")
    assert (run.counts.matmuls, run.counts.waits) == (16 // 2 * (LAYERS * BLOCK + HEAD), 0)


@slow
def test_document_masks_use_the_sparse_kernel(tmp_path):
    run = train(tmp_path, "compile documents op", "--data.separator_id 1")
    templates = [each for each in run.names("triton") if each.startswith("triton_tem")]
    assert (len(templates), run.number_of("attention"), run.counts.waits) == (2 * LAYERS, 0, 0)


@slow
def test_conversations_use_the_sparse_kernel_and_never_wait(tmp_path):
    data = ("--training.dataset", chat_file(tmp_path, chats(200)), *with_template())
    run = train(tmp_path, "compile op", *data, "--validation.enable --validation.fraction 0.1")
    templates = [each for each in run.names("triton") if each.startswith("triton_tem")]
    assert (len(templates), run.number_of("attention"), run.counts.waits) == (2 * LAYERS, 0, 0)


@pytest.mark.parametrize(
    ("names", "ranks"), [("muon none", 1), pytest.param("muon compile moments16", 2, marks=slow)]
)
def test_muon(names, ranks, tmp_path):
    run = train(tmp_path, names, ranks=ranks)
    own = [each for each in run.kernels if "muon" in each["callers"] and each["kind"] == "matmul"]
    assert own and all(each["name"].endswith("bfloat16") for each in own)
    assert run.counts.waits == 0


@pytest.mark.parametrize(
    ("names", "ranks"),
    [
        ("fsdp", 2),
        ("tp", 4),
        ("cp", 2),
        ("pp", 2),
        pytest.param("ddp", 4, marks=slow),
        pytest.param("fsdp accumulate once qwen3", 2, marks=slow),
        pytest.param("pp gpipe", 4, marks=slow),
        pytest.param("pp interleaved", 2, marks=slow),
        pytest.param("pp zbv none", 2, marks=slow),  # here rank 0 has the head too
        pytest.param("tp cp pp", 16, marks=slow),
        pytest.param("tp tensorwise gather8 compile op", 4, marks=slow),
    ],
)
def test_parallel_axes_over_nccl(names, ranks, tmp_path):
    counts = train(tmp_path, names, ranks=ranks).counts
    assert counts.collectives > 0 and counts.matmuls >= LAYERS * BLOCK
    assert counts.waits == 0


@slow
@pytest.mark.parametrize(("names", "at_least"), [("async none", 8), ("async rowwise none", 2)])
def test_async_tensor_parallelism_splits_the_matmuls_that_it_fuses(names, at_least, tmp_path, log):
    # The meter cannot see into the fused operators, but the driver counts their matmuls.
    counts = train(tmp_path, names, ranks=2, priced=False).counts
    fused = int(re.search(r"fused (\d+)", log.text)[1])
    assert fused >= at_least
    assert (counts.matmuls, counts.waits) == (LAYERS * (BLOCK + fused) + HEAD, 0)


@slow
def test_each_layer_adds_the_same_launches(tmp_path):
    two, three, four = (
        train(tmp_path / str(layers), "none", f"--model.n_layers {layers}").counts.launches
        for layers in (2, 3, 4)
    )
    assert 0 < three - two == four - three
