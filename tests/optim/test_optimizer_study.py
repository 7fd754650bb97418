"""The parts of scripts/compare_optimizers.py: its text, its search and its decay branches."""

import itertools
import math

import pytest

import titanlite
from benchmarks import documentation_text, optimizers
from benchmarks.tuning import coordinate_search, is_bracketed, length_to_reach
from titanlite.config import load_config

LENGTHS = (100, 200, 400, 800)


def test_the_search_follows_a_slanted_valley_and_tries_no_point_twice():
    def loss(point):
        x, y = point[0] - 3, point[1] + 2
        return x * x + y * y + 0.9 * x * y if point[0] < 4 else math.inf

    tried = list(coordinate_search(loss, axes=2))
    losses = dict(tried)
    assert len(losses) == len(tried)
    assert min(losses, key=losses.get) == (3, -2)
    assert is_bracketed(losses, 0, 3) and is_bracketed(losses, 1, -2)


def test_a_search_that_is_cut_short_runs_no_more_and_is_not_bracketed():
    calls = []
    search = coordinate_search(lambda point: calls.append(point) or -point[0], axes=2)
    losses = dict(itertools.islice(search, 3))
    assert calls == [(0, 0), (1, 0), (2, 0)]
    assert not is_bracketed(losses, 0, 2) and not is_bracketed(losses, 1, 0)


@pytest.mark.parametrize(
    ("answer", "runs"), [(300, [400, 200]), (150, [400, 200, 100]), (500, [400, 800])]
)
def test_a_length_is_interpolated_between_the_fewest_runs(answer, runs):
    calls = []

    def loss(length):
        calls.append(length)
        return 9 - math.log(length)

    assert length_to_reach(9 - math.log(answer), loss, LENGTHS, 400) == pytest.approx(answer)
    assert calls == runs


@pytest.mark.parametrize("target", [0, 9])
def test_a_length_is_never_extrapolated(target):
    with pytest.raises(SystemExit, match="enclose"):
        length_to_reach(target, lambda length: 9 - math.log(length), LENGTHS, 400)


def write_docs(docs, texts):
    for name, text in texts.items():
        package, _, rest = name.partition("/")
        path = docs / package / "html/_sources" / f"{rest}.rst.txt"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


def test_each_english_document_is_read_once(tmp_path):
    write_docs(tmp_path, {"python3.11/a": "one", "python3-doc/a": "one"})
    with pytest.raises(SystemExit, match="Install Debian's python3-doc and linux-doc"):
        documentation_text.read_documents(tmp_path)
    write_docs(tmp_path, {"linux-doc-6.1/x/b": "two", "linux-doc-6.1/translations/b": "due"})
    assert sorted(documentation_text.read_documents(tmp_path)) == ["one", "two"]


@pytest.mark.slow
def test_a_decay_branch_ends_as_a_whole_run_does_and_is_trained_once(tmp_path, monkeypatch):
    names = [f"{package}/{n}" for package in ("python3", "linux-doc") for n in range(20)]
    write_docs(tmp_path / "docs", {name: f"This is the page {name}. " * 20 for name in names})
    documentation_text.prepare(tmp_path / "docs", tmp_path, vocab_size=300)
    monkeypatch.setattr(optimizers, "LENGTHS", (5, 10))
    flags = "--job.config_file tiny_muon --compile.no-enable --lr_scheduler.warmup_steps 2"
    job = load_config(f"{flags} --training.global_batch_size 2".split())
    study, point = optimizers.Study(tmp_path, job), (0, -1, 1, 0)
    branches = [study.test_loss("Muon", point, seed=1, steps=steps) for steps in (10, 5)]

    settings = optimizers.optimizer_settings("Muon", point) | {"debug.seed": 1}
    for steps, loss in zip((10, 5), branches, strict=True):
        settings |= {"training.steps": steps, "job.dump_folder": tmp_path / f"whole{steps}"}
        rows = titanlite.train(study.job.replace(settings | {"validation.split": "test"}))
        assert rows[-1]["val_loss"] == loss

    monkeypatch.delattr(optimizers.Study, "_train")
    retuned = job.replace({"optimizer.lr": 1, "optimizer.groups": []})
    assert optimizers.Study(tmp_path, retuned).test_loss("Muon", point, 1, 5) == branches[1]
    with pytest.raises(SystemExit, match="another job"):
        optimizers.Study(tmp_path, job.replace({"model.dim": 32}))
