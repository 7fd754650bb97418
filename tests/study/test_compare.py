"""`titanlite compare`: its table, its clock, and the history that it shows for a branch."""

import json
import math
import re
import shutil
import sys

import pytest
from harness import ROOT, metrics, titanlite, words
from study_runs import branch, train

from titanlite import Callback
from titanlite.cli import average
from titanlite.cli import compare as command
from titanlite.errors import ConfigError, RunError
from titanlite.metrics import reporter
from titanlite.study.comparison import gather
from titanlite.study.plot import draw


@pytest.fixture
def compare(capsys):
    """Returns the table's cells by their labels, and the whole text under None."""

    def run(*arguments):
        capsys.readouterr()
        command.main(words(*arguments))
        text = capsys.readouterr().out
        lines = (re.split(r"\s{2,}", line.strip()) for line in text.splitlines())
        return {label: cells for label, *cells in lines} | {None: text}

    return run


def curve(run, metric="loss", axis="tokens"):
    """The points of the run and of its ancestors."""
    (entry,) = gather([str(run)])
    return [
        point for each in entry.stretches for point in zip(*each.points(axis, metric), strict=True)
    ]


def logged(run, last=math.inf, shift=0):
    return [(32 * (step + shift), loss) for step, loss in metrics(run).items() if step <= last]


class Acts(Callback):
    def __init__(self, action):
        self.action = action

    def after_step(self, run, result):
        self.action(run)


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    """A trunk of 6 steps, a child from step 4 to 8, and a grandchild from step 6 to 9."""
    folder = tmp_path_factory.mktemp("family")
    train(folder / "trunk")
    branch(
        folder / "child",
        folder / "trunk/checkpoint/step-4",
        "--training.steps 8 --optimizer.lr 0.01",
    )
    branch(folder / "grandchild", folder / "child/checkpoint/step-6", "--training.steps 9")
    return folder


@pytest.fixture
def copy(family, tmp_path):
    return shutil.copytree(family, tmp_path / "copy")


def test_the_table(family, tmp_path, compare):
    own = Acts(lambda run: run.step == 2 and run.log({"task/own/acc": 0.25}))
    other = train(tmp_path / "other", "--optimizer.lr 0.02 --model.ffn_dim 48", callbacks=[own])
    table = compare(family / "trunk", other)
    assert table["status"] == ["finished"] * 2 and table["tokens"] == ["192"] * 2
    settings = {label: cells for label, cells in table.items() if label and "." in label}
    assert settings.pop("training.dataset") and settings == {
        "model.ffn_dim": ["32", "48"],
        "optimizer.lr": ["0.002", "0.02"],
    }
    for name in ("loss", "val_loss"):
        finals = [metrics(each, name)[6] for each in (family / "trunk", other)]
        assert list(map(float, table[name])) == pytest.approx(finals, abs=1e-4)
    assert table["task/own/acc"] == ["-", "0.25 (step 2)"]
    only = compare(other, "--metric task/* --metric val_loss")
    assert {"task/own/acc", "val_loss"} <= set(only) and "loss" not in only


def test_a_branch_has_its_ancestors_history_up_to_the_branching_points(family, compare):
    trunk, child, grandchild = (family / each for each in ("trunk", "child", "grandchild"))
    assert curve(grandchild) == logged(trunk, 4) + logged(child, 6) + logged(grandchild)
    assert [x for x, _ in curve(grandchild)] == [32 * step for step in range(1, 10)]
    assert [x for x, _ in curve(grandchild, "val_loss", "steps")] == [3, 6, 9]
    assert curve(child / "checkpoint/step-6") == logged(trunk, 4) + logged(child, 6)
    text = compare(trunk, child, grandchild)[None]
    assert "child branched from trunk at step 4." in text
    assert "grandchild branched from child at step 6." in text


def test_a_parent_that_is_retrained_moved_or_deleted(tmp_path, compare):
    trunk = train(tmp_path / "trunk", "--training.steps 4")
    child = branch(tmp_path / "child", trunk, "--training.steps 5")
    branch(child, trunk, "--training.steps 6")  # a resume keeps the lineage
    whole = logged(trunk) + logged(child)
    train(trunk, "--checkpoint.load_step 2 --optimizer.lr 0.05")
    assert curve(child) == whole != logged(trunk, 4) + logged(child)
    assert "branched from trunk at" not in compare(trunk, child)[None]
    shutil.rmtree(trunk)
    assert curve(child) == whole and "has been moved or deleted" in compare(child)[None]


def test_a_run_from_the_weights_of_an_average_is_drawn_after_them(family, tmp_path, compare):
    average.main(words(family / "trunk", family / "child", "--out", mean := tmp_path / "mean"))
    after = train(tmp_path / "after", "--training.steps 2 --checkpoint.initial_load_path", mean)
    before = logged(family / "trunk", 4) + logged(family / "child")
    assert curve(after) == before + logged(after, shift=8)
    (tmp_path / "scores.json").write_text(json.dumps({"val_loss": 1.5}, indent=1))
    table = compare(mean, after, tmp_path / "scores.json", "--plot", tmp_path / "plot.svg")
    assert table["status"] == ["average", "finished", "file"]
    assert table["tokens"] == ["256", "320", "-"]
    assert table["val_loss"][::2] == ["-", "1.5"]  # the mean has no score of its sources'
    assert "after took its weights from the average" in table[None]


def test_time_is_that_of_the_steps_that_the_run_has_kept(tmp_path, monkeypatch, compare):
    """Step N takes N seconds. The run is stopped between two rows, and later killed."""
    now = [0.0]
    monkeypatch.setattr(reporter.time, "perf_counter", lambda: now[0])

    class Clock(Callback):
        def __init__(self, stop=None, kill=None):
            self.stop, self.kill = stop, kill
            now[0] += 5000

        def after_step(self, run, result):
            now[0] += run.step
            if run.step == self.kill:
                raise KeyboardInterrupt
            if run.step == self.stop:
                run.stop()

        def after_validation(self, run, metrics):
            now[0] += 100

    run, job = tmp_path / "run", "--metrics.log_freq 4 --training.steps 10 --checkpoint.interval 7"
    train(run, job, callbacks=[Clock(stop=5)])
    assert compare(run)["status"] == ["unfinished, 50%"]
    with pytest.raises(KeyboardInterrupt):
        train(run, job, callbacks=[Clock(kill=9)])
    assert compare(run)["status"] == ["running or killed, 80%"]
    train(run, job, callbacks=[Clock()])
    assert [x for x, _ in curve(run, "loss", "seconds")] == [1, 10, 36, 55]
    assert [x for x, _ in curve(run, "val_loss", "seconds")] == [6, 21, 45, 55]

    whole = "--checkpoint.no-initial_load_model_only --checkpoint.initial_load_path"
    child = train(tmp_path / "child", job, whole, run / "checkpoint/step-7", callbacks=[Clock()])
    table = compare(run, child)
    assert table["training time"] == ["55.0 s"] * 2
    assert table["of it, in this run"] == ["55.0 s", "27.0 s"]


def test_a_run_that_diverged(tmp_path, compare):
    with pytest.raises(RunError):
        train(tmp_path / "run", "--optimizer.lr 1e30")
    table = compare(tmp_path / "run", "--plot", tmp_path / "plot.png")
    assert table["status"] == ["diverged"] and "has loss" in table[None]
    train(tmp_path / "run")
    assert compare(tmp_path / "run")["status"] == ["finished"]


def test_a_run_of_the_first_release(tmp_path, compare):
    """It stored its config in checkpoints alone, and no clock. This one ran on two ranks."""
    old = tmp_path / "old"
    shutil.copytree(ROOT / "tests/checkpoint/format_1/step-2", old / "checkpoint/step-2")
    rows = [
        {"step": 1, "loss": 5.0, "tokens_seen": 32, "tps": 4.0, "mfu": None},
        {"step": 3, "loss": None, "tokens_seen": 96, "tps": 16.0, "mfu": None},
        {"step": 4, "val_loss": 4.0},
    ]
    text = "\ufeff" + "\r\n\r\n".join(map(json.dumps, rows)) + '\r\n{"step": 5, "lo'
    (old / "metrics.jsonl").write_text(text)
    assert curve(old, "val_loss") == [(128, 4.0)]
    assert curve(old, "val_loss", "seconds") == [(4 + 2 + 1, 4.0)]
    table = compare(old, "--plot", tmp_path / "plot.pdf", "--x time")
    assert (table["status"], table["training time"]) == (["unfinished, 80%"], ["~7.0 s"])
    assert table["loss"] == ["not finite (step 3)"] and "left out: 1" in table[None]
    shutil.rmtree(old / "checkpoint")
    assert "settings are unknown" in compare(old)[None]


@pytest.mark.slow
def test_branches_of_earlier_releases_are_followed_by_their_paths(tmp_path, monkeypatch, compare):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "study").mkdir()
    trunk, child, grandchild = (
        tmp_path.joinpath("study", each).relative_to(tmp_path) for each in "abc"
    )
    train(trunk, "--training.steps 4")
    branch(child, trunk, "--training.steps 6")
    train(trunk)  # so its newest checkpoint is no longer the branching point
    branch(grandchild, child / "checkpoint/step-6", "--training.steps 7")
    for name in ("lineage.json", "clock.ndjson"):
        for each in list(tmp_path.rglob(name)):
            each.unlink()
    whole = logged(trunk, 4) + logged(child) + logged(grandchild)
    monkeypatch.chdir("/")
    shutil.rmtree(tmp_path / child / "checkpoint/step-6")
    assert curve(tmp_path / grandchild) == whole
    shutil.rmtree(tmp_path / trunk)
    assert curve(tmp_path / grandchild) == whole[4:]
    assert "moved or deleted, so its history" in compare(tmp_path / grandchild)[None]


def test_the_plot_draws_each_run_from_its_parents_last_point(family):
    entries = gather([str(family / "child")])
    figure = draw(entries, ["loss"], "tokens")
    grey, own = (line.get_xydata().tolist() for line in figure.axes[0].lines)
    points = [list(each) for each in curve(family / "child")]
    assert (grey, own) == (points[:4], points[3:])
    assert [each.get_text() for each in figure.legends[0].texts] == ["earlier history", "child"]


def test_a_short_branch_of_a_long_run_gets_half_of_the_plot(tmp_path):
    trunk = train(
        tmp_path / "trunk", "--training.steps 24 --checkpoint.interval 24 --validation.no-enable"
    )
    child = branch(tmp_path / "child", trunk, "--training.steps 26")
    for runs, first, title in (
        ([child], 22, "tokens (the beginning is cut off)"),
        ([trunk, child], 1, "tokens"),
    ):
        (panel,) = draw(gather(list(map(str, runs))), ["loss"], "tokens").axes
        assert (panel.lines[0].get_xdata()[0], panel.get_xlabel()) == (32 * first, title)


def test_single_layers_metrics_are_shown_on_request(tmp_path, compare):
    rows = tmp_path / "metrics.jsonl"
    rows.write_text(json.dumps({"step": 1, "expert_load": 2, "expert_load/0": 1.5}))
    assert "expert_load/0" not in (table := compare(rows)) and table["expert_load"] == ["2"]
    assert compare(rows, "--metric expert_load/*")["expert_load/0"] == ["1.5"]


def test_a_branch_whose_parent_is_named_nowhere(copy, compare):
    """An earlier release began it, and its last launch left checkpoint.initial_load_path out."""
    (copy / "trunk/lineage.json").write_text('{"format": 1, "ancestors": null, "failure": null}')
    assert "no earlier history is shown" in compare(copy / "trunk")[None]


def test_bad_arguments(copy, compare):
    run = copy / "trunk"
    (copy / "child/lineage.json").write_text("{")
    (copy / "grandchild/lineage.json").write_text('{"format": 2}')
    for arguments, message in [
        ((copy / "none",), "does not exist"),
        ((copy,), "It holds runs, such as"),
        ((copy / "tokens.npy",), "holds no metrics"),
        ((run, copy / "child/../trunk"), "named twice"),
        ((copy / "child",), "damaged lineage.json"),
        ((copy / "grandchild",), "Upgrade"),
        ((run, "--metric val_los"), "Did you mean val_loss"),
        ((run, "--x time"), "Add --plot"),
        ((run, "--plot", copy / "plot.txt"), "no image format"),
        ((run, "--plot", copy / "tokens.npy/plot.png"), "cannot be written"),
    ]:
        with pytest.raises(ConfigError, match=message):
            compare(*arguments)


IMPORTS = """
import sys, titanlite.cli as cli
cli.main(sys.argv[1:3])
cli.main(["plan"])
assert "matplotlib" not in sys.modules
cli.main()
assert "torch" not in sys.modules
"""


def test_it_needs_no_torch_and_only_a_plot_needs_matplotlib(family, tmp_path):
    arguments = "compare", family / "child", "--plot", tmp_path / "new/plot.PNG"
    options = {"program": (sys.executable, "-c", IMPORTS), "env": {"MPLBACKEND": "a notebook's"}}
    assert "val_loss" in titanlite(*arguments, **options).stdout
    assert (tmp_path / "new/plot.PNG").read_bytes().startswith(b"\x89PNG")
