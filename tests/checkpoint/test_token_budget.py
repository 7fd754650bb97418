"""Runs whose length is training.tokens: resumed, extended, branched, and in another layout."""

import contextlib
import json
import logging

import pytest
from harness import metrics
from runs import flags, flip, losses

from titanlite.config import load_config
from titanlite.errors import ConfigError
from titanlite.parallel.spawn import run_ranks
from titanlite.run.callbacks import Callback
from titanlite.trainer import Trainer


def budgeted(folder, sequences, *more):
    """The flags of `runs.run`, with a budget of so many sequences in place of its 6 steps of 4."""
    words = flags(folder)
    for key in ("--training.steps", "--lr_scheduler.total_steps"):
        while key in words:
            del words[words.index(key) : words.index(key) + 2]
    tokens = int(sequences * load_config(words).training.seq_len)
    return [*words, f"--training.tokens={tokens}", *" ".join(more).split()]


class StopAfter(Callback):
    def __init__(self, step):
        self.step = step

    def after_step(self, run, result):
        if run.step == self.step:
            run.stop()


def run(folder, sequences, *more, stop=None):
    config = load_config(budgeted(folder, sequences, *more))
    with contextlib.closing(Trainer(config, [StopAfter(stop)])) as trainer:
        trainer.run()
    assert trainer.engine.config == trainer.config  # callbacks see the engine's
    return trainer


def sequences_seen(trainer):
    return trainer.tokens_seen / trainer.config.training.seq_len


@pytest.fixture
def log(caplog):
    caplog.set_level(logging.INFO, "titanlite")
    return caplog


def test_a_budget_gives_the_run_of_its_steps(out, unbroken, log):
    trainer = run(
        out, 20.5, "--job.save_config_file asked.toml --lr_scheduler.warmup_steps 0", stop=1
    )
    size = 4 * trainer.config.training.seq_len
    assert f"is 6 steps of {size} tokens, which make {6 * size:,}." in log.text
    stored = ["resolved_config.toml", "checkpoint/step-1/config.toml", "asked.toml"]
    resolved, saved, asked = (load_config([f"--job.config_file={out / x}"]) for x in stored)
    assert (resolved.training.steps, saved.training.steps) == (6, 6)
    assert asked.training.tokens == 20.5 * size / 4

    run(out.with_name("whole"), 20.5)
    assert losses(out.with_name("whole")) == unbroken


def test_the_other_form_of_a_length_is_no_change(copy, unbroken, log):
    decay = 6 - load_config(flags(copy)).lr_scheduler.warmup_steps
    words = budgeted(copy, 24, "--checkpoint.load_step 4")
    del words[
        words.index("--lr_scheduler.decay_ratio") : words.index("--lr_scheduler.decay_ratio") + 2
    ]
    with contextlib.closing(
        Trainer(load_config([*words, f"--lr_scheduler.decay_steps={decay}"]))
    ) as trainer:
        trainer.run()
    assert losses(copy) == unbroken
    assert "lr_scheduler" not in log.text and "training.steps was" not in log.text


def test_a_larger_budget_extends_a_run_and_a_spent_one_trains_nothing(copy, log):
    assert run(copy, 10).step == 6
    assert "nothing was trained" in log.text
    assert run(copy, 32).step == 8
    assert "training.steps was 6 and is 8" in log.text


def test_a_changed_batch_spends_what_is_left_of_the_budget(copy, log):
    trainer = run(copy, 40, "--training.global_batch_size 8")
    assert (trainer.step, sequences_seen(trainer)) == (8, 40)
    assert "is 8 steps: the first 6 had" in log.text
    assert run(copy, 40, "--training.global_batch_size 8").step == 8

    # The steps are counted again when damage leads back to before the batch changed.
    flip(next(copy.glob("checkpoint/step-8/*.distcp")))
    trainer = run(copy, 48, "--training.global_batch_size 4")
    assert (trainer.step, sequences_seen(trainer)) == (12, 48)


def test_a_branch_counts_its_parents_tokens_and_a_warm_start_does_not(finished, out):
    origin = f"--checkpoint.initial_load_path {finished}"
    run(out, 32, origin, "--checkpoint.no-initial_load_model_only")
    assert list(metrics(out))[-2:] == [7, 8]
    assert run(out.with_name("warm"), 8, origin).step == 2


def test_a_decay_that_is_too_long_is_refused_before_anything_is_written(out):
    words = budgeted(out, 24, "--lr_scheduler.decay_ratio None --lr_scheduler.decay_steps 7")
    with pytest.raises(ConfigError, match="gives the schedule 6 steps"):
        Trainer(load_config(words))
    assert not list(out.glob("*.toml"))


def first_steps(out, batch):
    run(out, 24, batch, stop=2)


def test_the_batch_of_the_first_layout_holds_in_the_next(out, unbroken):
    batch = "--training.global_batch_size -1 --training.local_batch_size 2"
    budgeted(out, 24)  # writes the tokens before the ranks look for them
    run_ranks(2, first_steps, out, batch)
    run(out, 24, batch)
    assert losses(out) == pytest.approx(unbroken, abs=1e-5)


def test_plan_counts_the_steps_of_its_world_size(capsys):
    from titanlite.cli.plan import main

    def plan(*more):
        main(
            [
                "--job.config_file=llama3_1b",
                "--training.seq_len=1000",
                "--training.local_batch_size=2",
                "--training.global_batch_size=-1",
                "--world-size=8",
                *more,
            ]
        )
        return capsys.readouterr().out

    assert "62,500 steps" in plan("--training.tokens=1B")
    by_tokens, by_steps = (
        json.loads(plan("--json", x)) for x in ("--training.tokens=1B", "--training.steps=62500")
    )
    assert by_tokens == by_steps
