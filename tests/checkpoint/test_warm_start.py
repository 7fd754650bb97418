"""Adding weights to a trained model, and what a load does when the tensors' names differ."""

import pytest
import torch
from harness import build, token_file
from runs import flags, listing, losses, run
from torch import nn

from titanlite.checkpoint.store import find_checkpoint
from titanlite.config import load_config
from titanlite.errors import ConfigError
from titanlite.huggingface.export import export
from titanlite.models import Block
from titanlite.parallel.spawn import run_ranks
from titanlite.run.matching import newly_frozen

DEEPER = "--model.n_layers 3 --checkpoint.initial_load_fresh layers.2.*"
EXTRA = "--model.block test_warm_start:Changing"


class Changing(Block):
    """The user's code, which has a gate or not under one name."""

    gated = True

    def __init__(self, shape):
        super().__init__(shape)
        if self.gated:
            self.gate = nn.Linear(shape.dim, shape.dim, bias=False)

    def forward(self, x, context):
        x = super().forward(x, context)
        return x * self.gate(x).sigmoid() if self.gated else x


def weights_of(place):
    saved = find_checkpoint(place)
    weights = {name: torch.empty(size) for name, size in saved.sizes("model").items()}
    saved.load_weights(weights)
    return weights


def assert_old_kept_and_new_initial(out, finished, *more):
    """The run had a rate of 0. A model of the new shape that was never loaded gives the initial values."""
    initial = build(load_config(flags(out, *more))).weights()
    old = weights_of(finished)
    assert set(initial) > set(old)
    torch.testing.assert_close(weights_of(out), initial | old, rtol=0, atol=0)


@pytest.mark.parametrize("source", ["checkpoint", "hugging face"])
def test_a_new_layer_starts_fresh_and_the_run_then_resumes(out, finished, tmp_path, source, log):
    origin = finished
    if source == "hugging face":
        export(find_checkpoint(finished), origin := tmp_path / "hf", "float32")
    warm = DEEPER, "--checkpoint.initial_load_path", origin, "--optimizer.lr 0"
    run(out, *warm, "--training.steps 1")
    assert "Starting from their initial values: layers.2.attention" in log.text
    run(out, *warm, "--training.steps 2")
    assert len(losses(out)) == 2 and "Settings have changed" not in log.text
    assert_old_kept_and_new_initial(out, finished, "--model.n_layers 3")


def test_a_block_with_a_new_gate_starts_from_a_stock_model(out, finished):
    warm = "--checkpoint.initial_load_fresh *.gate.weight --checkpoint.initial_load_path", finished
    run(out, EXTRA, *warm, "--optimizer.lr 0 --training.steps 1")
    assert_old_kept_and_new_initial(out, finished, EXTRA)


def test_a_grown_model_can_keep_the_step_and_the_data_position(out, finished):
    grown = (
        DEEPER,
        "--checkpoint.no-initial_load_model_only --checkpoint.initial_load_path",
        finished,
    )
    with pytest.raises(ConfigError, match=r"has no layers\.2\..*exclude_from_loading optimizer"):
        run(out, *grown)
    trainer = run(
        out,
        *grown,
        "--checkpoint.exclude_from_loading optimizer --training.steps 7 --optimizer.lr 0",
    )
    assert trainer.loader.state_dict()["samples"] == 7 * 4 and listing(out) == ["step-7"]
    assert_old_kept_and_new_initial(out, finished, "--model.n_layers 3")


@pytest.mark.parametrize(
    ("patterns", "message"),
    [
        ("layers.0.gate.weight", r"has no layers\.1\.gate\.weight\. To start new weights"),
        ("*.gate.weight,*.gait.weight", r'"\*\.gait\.weight", which matches no weight'),
        ("*gate*", r"would discard the layers\.0\.feed_forward\.gate_up\.weight"),
    ],
)
def test_patterns_must_name_exactly_the_new_weights(out, finished, patterns, message):
    with pytest.raises(ConfigError, match=message):
        run(
            out,
            EXTRA,
            "--checkpoint.initial_load_fresh",
            patterns,
            "--checkpoint.initial_load_path",
            finished,
        )


@pytest.mark.parametrize(
    ("gated", "message"),
    [
        (True, r"has layers\.0\.gate\.weight, layers\.1\.gate\.weight, which this model would not"),
        (False, r"has no layers\.0\.gate\.weight"),
    ],
)
def test_an_edit_to_the_blocks_code_is_refused_by_name(out, tmp_path, monkeypatch, gated, message):
    monkeypatch.setattr(Changing, "gated", gated)
    run(out, EXTRA, "--training.steps 1")
    monkeypatch.setattr(Changing, "gated", not gated)
    with pytest.raises(ConfigError, match=message):
        run(out, EXTRA)
    with pytest.raises(ConfigError, match=message):
        run(tmp_path / "warm", EXTRA, "--checkpoint.initial_load_path", out)


@pytest.mark.parametrize(
    ("wanted", "message"),
    [
        ({"a.w.mean": [2], "a.w.square": [2], "b.w.mean": [2]}, "has updates, which"),
        ({"a.w.mean": [2], "b.w.mean": [2], "updates": []}, r"has a\.w\.square, which"),
        ({"a.w.mean": [2], "a.w.square": [1], "updates": []}, r"another size for a\.w\.square"),
    ],
)
def test_optimizer_state_of_another_kind_is_refused(wanted, message):
    held = {"a.w.mean": [2], "a.w.square": [2], "b.w.mean": [2], "updates": []}
    with pytest.raises(ConfigError, match=message):
        newly_frozen(wanted, held, {"a.w", "b.w"}, "there")


def deepen(out, finished, layout):
    warm = (
        layout,
        "--model.n_layers 4 --optimizer.lr 0 --training.steps 1 --checkpoint.initial_load_path",
        finished,
    )
    with pytest.raises(
        ConfigError, match=r"has no layers\.3\."
    ):  # on the stage that lacks nothing, too
        run(out, *warm, "--checkpoint.initial_load_fresh layers.2.*")
    run(out, *warm, "--checkpoint.initial_load_fresh layers.[23].*")


@pytest.mark.slow
def test_new_layers_start_the_same_on_a_pipeline_of_sharded_stages(out, finished):
    token_file(out.parent)
    run_ranks(4, deepen, out, finished, "--parallelism.pipeline_parallel_degree 2")
    assert_old_kept_and_new_initial(out, finished, "--model.n_layers 4")
