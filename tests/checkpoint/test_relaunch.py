"""A relaunch does what its config asks, or says that it did not."""

import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from runs import flip, listing, losses, run

from titanlite.checkpoint.folder import CheckpointFolder
from titanlite.checkpoint.format import named_tensors
from titanlite.checkpoint.location import LocalPath
from titanlite.checkpoint.store import find_checkpoint
from titanlite.errors import ConfigError
from titanlite.shims import dcp

AFRESH = "--checkpoint.exclude_from_loading optimizer,dataloader"


def warnings(log):
    return [each.getMessage() for each in log.records if each.levelname == "WARNING"]


@pytest.fixture
def same_data(finished):
    return "--training.dataset", finished.parent / "tokens.npy"


def test_an_exclusion_in_a_runs_first_launch_does_not_act_at_its_restart(out, unbroken):
    run(out, AFRESH, "--training.steps 3")
    run(out, AFRESH)
    assert losses(out) == unbroken


@pytest.mark.slow
def test_damage_does_not_leak_into_an_optimizer_that_starts_afresh(
    copy, same_data, finished, tmp_path
):
    """Step 7 holds the fresh optimizer, and its last piece is damaged. From step 6, the exclusion acts again."""
    command = *same_data, "--checkpoint.exclude_from_loading optimizer --lr_scheduler.total_steps 9"
    reference = shutil.copytree(finished, tmp_path / "reference")
    run(reference, *command, "--training.steps 9")
    run(copy, *command, "--training.steps 7")
    flip(copy / "checkpoint/step-7/__0_0.distcp", 0.9999)
    run(copy, *command, "--training.steps 9")
    assert losses(copy) == losses(reference)


def test_a_finished_run_says_which_settings_it_did_not_train_with(copy, same_data, log):
    run(copy, *same_data)
    assert warnings(log) == []
    run(copy, *same_data, "--optimizer.lr 0.5", AFRESH)
    exclusion, changes = warnings(log)
    assert "does not start afresh" in exclusion
    assert (
        changes.startswith("Nothing is trained")
        and "\n  optimizer.lr was 0.002 and is 0.5\n" in changes
    )


def test_only_what_somebody_changed_is_listed(copy, same_data, log):
    """The folder has moved, and the rest is the same run in other words."""
    respelt = "--training.global_batch_size -1 --model.rope_theta 500000 --job.description new"
    run(
        copy,
        *same_data,
        respelt,
        "--checkpoint.load_step 4 --lr_scheduler.total_steps None --optimizer.beta1 0.8",
    )
    assert (
        warnings(log)[0]
        == "Settings have changed that steer training:\n  optimizer.beta1 was 0.9 and is 0.8"
    )


def test_a_branch_lists_none_of_the_shape_keys_that_it_takes_over(
    out, finished, same_data, log, monkeypatch
):
    monkeypatch.chdir(finished)
    branch = *same_data, "--checkpoint.no-initial_load_model_only --checkpoint.initial_load_path"
    run(out, *branch, "checkpoint/step-4", "--training.steps 5")
    run(out, *branch, "./checkpoint/step-4/")
    assert warnings(log) == [] and "model." not in log.text
    run(out, *same_data, "--checkpoint.initial_load_path checkpoint/step-4")
    assert "no effect" in warnings(log)[0] and "initial_load_model_only was false" in log.text


def test_steps_past_the_schedule_are_named_with_their_rate(out, log):
    run(out, "--lr_scheduler.total_steps 3 --training.steps 4")
    run(out, "--lr_scheduler.total_steps 3 --training.steps 5 --lr_scheduler.min_lr_factor 0.5")
    assert (
        "total_steps = 3 ends before training.steps = 4, so from step 4 on the learning rate is 0 and"
        in log.text
    )
    assert "from step 5 on the learning rate is 0.001." in log.text


@pytest.mark.slow
def test_an_export_that_is_not_written_again_is_named(copy, log):
    run(copy, "--checkpoint.last_save_model_only")
    run(copy, "--checkpoint.export_dtype bfloat16")
    assert "weights-6 is there from an earlier launch" in log.text


def test_a_checkpoint_that_retention_removes_under_a_reader_is_not_called_damaged(copy):
    saved = find_checkpoint(copy)
    trainer = run(copy, "--training.steps 7 --checkpoint.keep_latest_k 1")
    with pytest.raises(
        ConfigError, match=r"step-6 was removed while it was being read.*keep_latest_k"
    ):
        saved.load_weights(trainer.engine.weights())


@pytest.mark.parametrize(
    "closed", ["checkpoint", "checkpoint/step-6/state.json", "checkpoint/step-6/__0_0.distcp"]
)
def test_a_missing_permission_is_neither_damage_nor_an_empty_folder(copy, monkeypatch, closed):
    def guarded(operation):  # root ignores permissions
        def call(path, *given, **named):
            if path == copy / closed:
                raise PermissionError(13, "Permission denied")
            return operation(path, *given, **named)

        return call

    with monkeypatch.context() as patch:
        patch.setattr(os, "listdir", guarded(os.listdir))
        patch.setattr(Path, "open", guarded(Path.open))
        with pytest.raises(ConfigError, match=r"checkpoint.* cannot be read: Permission denied"):
            run(copy)
    assert listing(copy) == ["step-2", "step-4", "step-6"]


def test_a_disk_too_small_for_a_checkpoint_is_named_at_start_up(copy, monkeypatch, log):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=10**6))
    run(copy)
    assert "has 0.001 GB free" in log.text


def test_a_kill_after_the_last_save_leaves_no_extra_checkpoint(out, copy, monkeypatch):
    command = "--checkpoint.keep_latest_k 1 --training.steps 4"
    with monkeypatch.context() as patch:
        patch.setattr(CheckpointFolder, "retain", lambda *_: None)
        run(out, command)
    run(out, command)
    assert listing(out) == ["step-4"]
    run(copy, "--checkpoint.keep_latest_k 1")  # a new limit waits for a new checkpoint
    assert len(listing(copy)) == 3


def test_an_interrupted_save_leaves_no_remains(out, monkeypatch):
    def interrupt(file, *_):
        file.write(b"half")
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(
            out,
            before_step=lambda _, step: (
                step == 3 and monkeypatch.setattr(dcp, "write_pieces", interrupt)
            ),
        )
    assert listing(out) == ["step-2"]


def test_an_interrupted_start_leaves_no_trial_file(out, monkeypatch):
    write = LocalPath.write

    def interrupted(path, content):
        write(path, content)
        raise KeyboardInterrupt

    monkeypatch.setattr(LocalPath, "write", interrupted)
    with pytest.raises(KeyboardInterrupt):
        run(out)
    assert not list(out.rglob(".titanlite-partial-*")) and not (out / "metrics.jsonl").exists()


FROZEN = """--optimizer.groups '[{match = "layers.0.*", frozen = true}]'"""


def test_frozen_weights_lose_their_state_and_the_others_keep_theirs(copy, finished, log):
    engine = run(copy, FROZEN, "--checkpoint.load_step 4 --training.steps 4").engine
    assert "The optimizer state of layers.0.attention.out.weight" in log.text
    state = named_tensors({}, engine.optimizer.state())
    stored = {name: torch.empty_like(each) for name, each in state.items()}
    find_checkpoint(finished / "checkpoint/step-4").load(stored)
    torch.testing.assert_close(state, stored, rtol=0, atol=0)
    assert engine.optimizer.updates == 4 and not any("layers.0." in name for name in state)


def test_thawing_needs_a_fresh_optimizer(out, log):
    run(out, FROZEN, "--training.steps 1")
    run(out, FROZEN, "--training.steps 2")
    assert warnings(log) == []
    with pytest.raises(ConfigError, match=r"has no layers\.0\..*exclude_from_loading optimizer"):
        run(out)
    trainer = run(out, "--checkpoint.exclude_from_loading optimizer --training.steps 3")
    assert trainer.engine.optimizer.updates == 1


def test_a_torch_optimizer_resumes_and_an_option_that_adds_state_is_refused(out, tmp_path):
    adam = "--optimizer.name torch.optim:Adam --training.steps 3"
    run(tmp_path / "whole", adam)
    run(out, adam, "--training.steps 1")
    with pytest.raises(ConfigError, match=r"has no embedding\.weight\.max_exp_avg_sq"):
        run(out, adam, "--optimizer.options.amsgrad true")
    run(out, adam)
    assert losses(out) == losses(tmp_path / "whole")
