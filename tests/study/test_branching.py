"""A run that goes on from another run's checkpoint, and what `plan` says that it costs."""

import json

import pytest
import torch
from harness import metrics
from study_runs import branch, flags, train

import titanlite
from titanlite.cli import plan
from titanlite.errors import ConfigError

DECAY = "--lr_scheduler.decay_steps 4"


@pytest.fixture(scope="module")
def trunk(tmp_path_factory):
    """It has 6 steps of 32 tokens, at a constant rate."""
    return train(tmp_path_factory.mktemp("branching") / "trunk")


def test_a_decay_from_a_trunk_ends_as_one_unbroken_run(trunk, tmp_path, log):
    child = branch(tmp_path / "child", trunk, "--training.tokens 320", DECAY)
    assert (
        "trains steps 7 to 10, after its parent's 192 tokens. Its learning rate goes from 0.002 to 0.0005."
        in log.text
    )
    assert "The learning rate at step" not in log.text
    whole = train(tmp_path / "whole", "--training.steps 10", DECAY)
    assert metrics(trunk) | metrics(child) == metrics(whole)
    ours, theirs = (titanlite.load_model(each).state_dict() for each in (child, whole))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_a_decay_that_should_have_begun_in_the_trunk_gets_a_warning(trunk, tmp_path, log):
    branch(tmp_path / "child", trunk, "--training.steps 7", DECAY)
    assert "The learning rate at step 6 was 0.002, and is 0.001 " in log.text


@pytest.mark.parametrize(
    ("length", "message"),
    [
        ("--training.steps 4", "To train 4 more, use 10"),
        (f"--training.tokens 128 {DECAY}", "To train 128 more, use 320"),
    ],
)
def test_a_length_that_leaves_out_the_parents_is_refused(trunk, tmp_path, length, message):
    with pytest.raises(ConfigError, match=message):
        branch(tmp_path / "child", trunk, length)
    assert not list(tmp_path.rglob("step-*"))


def test_a_run_that_takes_only_the_weights_is_told_so(trunk, tmp_path, log):
    child = train(tmp_path / "child", "--training.steps 1 --checkpoint.initial_load_path", trunk)
    assert list(metrics(child)) == [1] and "To go on from step 6 as a branch" in log.text


def test_plan_leaves_out_what_the_parent_has_paid_for(trunk, tmp_path, capsys):
    def planned(*more):
        plan.main(flags(tmp_path / "child", "--checkpoint.initial_load_path", trunk, *more))
        return capsys.readouterr().out

    alone = json.loads(planned("--json --training.steps 4"))
    assert (alone["steps"], alone["tokens"]) == (4, 128)
    # Like the trainer, it keeps the parent's batch of 4 if the config names none.
    whole = (
        "--checkpoint.no-initial_load_model_only --training.tokens 320 --training.global_batch_size"
    )
    assert json.loads(planned("--json", whole, -1)) == alone
    assert json.loads(planned("--json", whole, 8))["steps"] == 2
    text = planned(whole, 4)
    assert "After the parent's 6 steps: 128 tokens" in text and "the 2 that are kept" in text
