"""The code that docs/tutorial.md and docs/extending.md show. The slow suite runs their commands too."""

import re

import pytest
from harness import ROOT, build, metrics, step, tiny

import titanlite
from titanlite.config import load_config
from titanlite.models import Block


def blocks(page, language):
    return re.findall(
        rf"^```{language}\n(.*?)^```", (ROOT / "docs" / page).read_text(), re.S | re.M
    )


def test_the_tutorials_gate_starts_as_the_baseline_and_then_learns(tmp_path):
    source = (ROOT / "examples/gated_attention.py").read_text()
    assert [each in source for each in blocks("tutorial.md", "python")] == [True, True]
    job = load_config(
        [f"--job.config_file={ROOT}/examples/gated_attention.toml", "--training.steps=3"]
    )
    job = job.replace({"validation.enable": False, "job.dump_folder": str(tmp_path / "baseline")})
    gated = {
        "model.block": "examples.gated_attention:GatedBlock",
        "job.callbacks": ["examples.gated_attention:GateGradients"],
        "job.dump_folder": str(tmp_path / "gated"),
    }
    baseline, ours = titanlite.train(job), titanlite.train(job.replace(gated))
    assert ours[0]["loss"] == pytest.approx(baseline[0]["loss"], rel=1e-6)
    assert ours[-1]["loss"] != baseline[-1]["loss"]
    assert min(metrics(tmp_path / "gated", "gate_gradient").values()) > 0


def test_the_guides_loss_groups_and_optimizer_run_together(tmp_path, monkeypatch):
    names = {"Block": Block}
    exec(*blocks("extending.md", "python"), names)
    monkeypatch.setitem(globals(), "QuietBlock", names["QuietBlock"])
    groups, optimizer = blocks("extending.md", "toml")
    (file := tmp_path / "job.toml").write_text(optimizer + groups)
    engine = build(
        tiny("--job.config_file", file, f"--model.n_layers 5 --model.block {__name__}:QuietBlock")
    )
    assert step(engine, 1).extras["energy"] > 0
    assert {name.split(".")[1] for name in engine.optimizer.state() if "layers" in name} == {"4"}
