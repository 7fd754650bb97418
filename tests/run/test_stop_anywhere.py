"""A run that is stopped at any point of a step, and launched again, leaves an unbroken run's folder."""

import contextlib
import os
import shutil
import signal
import sys

import pytest
import torch
from harness import ROOT
from small_runs import VALIDATED, small

import titanlite
from scripts.dump_folder import contents, differences

# Everything is due in step 4, and nothing in steps 3 and 5, but for the callback's metrics.
EVERYTHING = (
    f"{VALIDATED} --metrics.log_freq 2 --metrics.enable_tensorboard --training.gc_freq 4 "
    "--checkpoint.keep_latest_k 1 --checkpoint.last_save_model_only --model.n_layers 1"
)
COSTLY = (
    "--profiling.enable_profiling --profiling.profile_freq 4 --profiling.profiler_warmup 1 "
    "--float8.enable --float8.health_freq 2 --model.tokenizer_path bytes "
    "--validation.generate_samples 1 --checkpoint.last_save_in_hf"
)


class Watching(titanlite.Callback):
    step = 0

    def before_update(self, run, gradients):
        self.step = run.step
        run.log({"norm": gradients["norm.weight"].norm()})

    def after_validation(self, run, metrics):
        run.log({"rows_before": len(run.rows)})


@contextlib.contextmanager
def before_each_line(of, action):
    """Calls `action` before each line that runs in the files under those paths."""
    prefixes = tuple(str(ROOT / "titanlite" / each) for each in of)

    def line(frame, event, argument):
        if event == "line":
            action()
        return line

    sys.settrace(lambda frame, *_: line if frame.f_code.co_filename.startswith(prefixes) else None)
    try:
        yield
    finally:
        sys.settrace(None)


def assert_relaunch_matches(config, unbroken, out, point):
    titanlite.train(config, [Watching()])
    assert dict(differences(contents(out), unbroken)) == {}, point
    shutil.rmtree(out)


def listing(folder):
    return [
        (root, name, os.stat(os.path.join(root, name)).st_size if name in files else 0)
        for root, folders, files in os.walk(folder)
        for name in sorted(folders + files)
    ]


@pytest.mark.parametrize(
    ("flags", "stride"), [("", 13), pytest.param(COSTLY, 1, marks=pytest.mark.slow)]
)
def test_a_kill_at_any_point(out, tmp_path, flags, stride):
    """What a kill leaves is the folder as it is at that moment, so one run gives every such state."""
    config, states = small(out, EVERYTHING, flags), []

    def copy_if_changed():
        if (now := listing(out)) and now not in states[-1:]:
            shutil.copytree(out, tmp_path / f"state-{len(states)}")
            states.append(now)

    watched = ["trainer.py", "metrics", "checkpoint", "run/outputs.py", "huggingface/export.py"]
    with before_each_line(watched, copy_if_changed):
        titanlite.train(config, [Watching()])
    unbroken = contents(out)
    shutil.rmtree(out)
    assert len(states) > 50
    for index in range(len(states) - 2, -1, -stride):
        (tmp_path / f"state-{index}").rename(out)
        assert_relaunch_matches(config, unbroken, out, set(states[index]) ^ set(states[index + 1]))


@pytest.mark.parametrize(
    ("flags", "stride", "grace"),
    [
        ("", 31, 60),
        pytest.param("--checkpoint.async_mode async", 1, 60, marks=pytest.mark.slow),
        pytest.param("", 9, 0, marks=pytest.mark.slow),  # which cuts validations short
    ],
)
def test_a_signal_at_any_point(out, log, monkeypatch, flags, stride, grace):
    config, cut_short = small(out, EVERYTHING, flags), 0
    monkeypatch.setattr("titanlite.run.observe.GRACE_SECONDS", grace)

    def launch(signal_at):
        """Counts the lines from the update of step 3 until that of step 5."""
        watching, lines = Watching(), []

        def count():
            if watching.step in (3, 4):
                lines.append(watching.step)
                if len(lines) == signal_at:
                    signal.raise_signal(signal.SIGTERM)

        with before_each_line(["trainer.py"], count):
            titanlite.train(config, [watching])
        return len(lines)

    points, unbroken = launch(None), contents(out)
    shutil.rmtree(out)
    assert points > 60
    for point in range(1, points + 1, stride):
        log.clear()
        launch(point)
        assert "because a signal came" in log.text
        cut_short += "was cut short" in log.text
        assert_relaunch_matches(config, unbroken, out, point)
    assert bool(cut_short) == (grace == 0)


def test_the_comparison_sees_a_difference_in_each_output(out):
    titanlite.train(small(out, EVERYTHING))
    first = contents(out)
    shutil.rmtree(out)
    titanlite.train(small(out, EVERYTHING, "--optimizer.eps 1e-7"))
    (out / "stray").touch()
    places = "\n".join(dict(differences(contents(out), first)))
    for each in (
        "/metrics.jsonl/",
        "/tb/",
        "step-6/model.",
        "step-6/optimizer.",
        "weights-6/",
        "stray",
    ):
        assert each in places
    assert [*differences([1.0], [1.0, 1.0])] and [*differences(torch.ones(1), torch.ones(2))]
