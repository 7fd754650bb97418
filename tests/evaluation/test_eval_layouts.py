"""Validation gives the same numbers in every layout, changes nothing, and gives way to a stop."""

import functools

import numpy as np
import pytest
from chats import chat_file, chats, with_template
from eval_jobs import (
    data_flags,
    in_layouts,
    sets,
    stopped_within_validation,
    together,
    with_and_without,
)
from flags import OLD_TORCH, supported

from titanlite.parallel.spawn import run_ranks

QUICK = ["fsdp", "tp", "cp", "pp interleaved", "ep moe", "tp tensorwise gather8 head8"]
SLOW = {
    2: [
        *("ddp", "pp", "fsdp offload", "pp zbv", "tp compile", "fsdp rowwise compile full"),
        *("tp qwen3", "tp moe", "tp lab", "pp lab", "fsdp sometimes"),
    ],
    3: ["fsdp"],
    4: [
        *("ddp", "pp tp", "cp tp", "pp interleaved", "pp cp tensorwise"),
        *("ep moe", "ep4 cp moe", "ep pp moe", "ep tp moe"),
    ],
}
MODELS = ("moe", "lab", "sometimes", "qwen3")  # the names that change the model


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("layouts")
    return folder, data_flags(folder)


@pytest.fixture(scope="module")
def alone(job):
    """Return what one process gets for a layout's model."""
    folder, flags = job
    scores = functools.cache(lambda model: in_layouts(folder / f"1{model}", flags, [model])[0])
    return lambda names: scores(" ".join(each for each in names.split() if each in MODELS))


@pytest.fixture(scope="module")
def two_ranks(job):
    if OLD_TORCH:
        pytest.skip("expert parallelism needs torch 2.13")
    folder, flags = job
    jobs = (
        (in_layouts, folder, flags, QUICK),
        (with_and_without, folder, flags, "ep moe tensorwise gather8", "--validation.no-enable"),
        (stopped_within_validation, folder, flags, "pp", 1),
    )
    return run_ranks(2, together, *jobs)


def check(names, found, expected):
    (row, scores, greedy), (reference, reference_scores, reference_greedy) = found, expected
    np.testing.assert_allclose(scores, reference_scores, rtol=1e-6, err_msg=names)
    assert (greedy == reference_greedy).all()
    # The sets are scored by the training model, in float8 if that is on. The tasks never are.
    float8 = "tensorwise" in names or "rowwise" in names
    assert row == pytest.approx(reference, rel=2e-2 if float8 else 1e-5), names


@pytest.mark.xdist_group("evaluation")
def test_every_layout_gives_the_numbers_of_one_process(two_ranks, alone):
    for results, _, _ in two_ranks:
        for names, found in zip(QUICK, results, strict=True):
            check(names, found, alone(names))


@pytest.mark.slow
@pytest.mark.parametrize("size", SLOW)
def test_so_do_the_other_layouts(job, alone, size):
    (folder, flags), layouts = job, supported(SLOW[size])
    for results in run_ranks(size, in_layouts, folder / f"slow{size}", flags, layouts):
        for names, found in zip(layouts, results, strict=True):
            check(names, found, alone(names))


@pytest.mark.slow
def test_a_set_of_conversations_gets_the_same_numbers_too(job):
    (folder, flags), layouts = job, ["fsdp", "tp", "cp", "pp", "fsdp compile"]
    named = sets(talk=chat_file(folder, chats(9, longest=3)), one=folder / "one.jsonl")
    flags = [*flags, named, *with_template(), "--validation.seq_len 48"]
    [expected] = in_layouts(folder / "talk1", flags, [""])
    for results in run_ranks(2, in_layouts, folder / "talk2", flags, layouts):
        for names, found in zip(layouts, results, strict=True):
            check(names, found, expected)


@pytest.mark.xdist_group("evaluation")
def test_validation_changes_no_bit_of_a_sharded_float8_mixture(two_ranks):
    for _, (validated, without), _ in two_ranks:
        assert validated == without


@pytest.mark.parametrize(
    "names", ["compile", pytest.param("compile bf16 tensorwise head8", marks=pytest.mark.slow)]
)
def test_tasks_compile_nothing_and_change_no_bit(job, names):
    with_tasks, without = with_and_without(*job, names, "--validation.tasks ''")
    assert with_tasks == without and without[-1] > 0


@pytest.mark.xdist_group("evaluation")
def test_a_signal_to_one_rank_cuts_a_validation_short_and_the_next_launch_does_it(two_ranks):
    for *_, (before, whole, first, second) in two_ranks:
        assert 2 <= before <= 6 < whole
        assert [(row["step"], "val_loss" in row) for row in first] == [(1, False), (2, False)]
        assert [row["loss"] for row in second[:2]] == [row["loss"] for row in first]
        assert [row["step"] for row in second if "task/quiz/acc" in row] == [2, 3]
