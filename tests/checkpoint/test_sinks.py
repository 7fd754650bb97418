"""Each sink shows one run, although the run was killed after step 5 and went back to step 4."""

import shutil
import time

import pytest
from harness import metrics
from runs import losses, run

from scripts.dump_folder import wandb_runs

TAG = "loss_metrics/global_avg_loss"


def killed_and_resumed(out, *flags):
    run(out, "--training.steps 5", *flags)
    shutil.rmtree(out / "checkpoint/step-5")
    with (out / "metrics.jsonl").open("a") as file:
        file.write('{"step": 6, "lo')
    time.sleep(1 if "--metrics.enable_wandb" in flags else 0)  # its folders are named by the second
    run(out, *flags)


def scalars(folder):
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

    events = EventAccumulator(str(folder)).Reload()
    return [(each.step, each.tensor_proto.float_val[0]) for each in events.Tensors(TAG)]


def test_jsonl_and_tensorboard_continue(out, unbroken):
    killed_and_resumed(out, "--metrics.enable_tensorboard")
    assert losses(out) == unbroken
    (only,) = (out / "tb").iterdir()
    assert scalars(only) == [(step, pytest.approx(loss)) for step, loss in enumerate(unbroken, 1)]


def test_a_fresh_run_keeps_the_older_records(out, unbroken):
    for steps in (3, 2):
        run(out, f"--checkpoint.no-enable --metrics.enable_tensorboard --training.steps {steps}")
    (older,) = out.glob("metrics-*.jsonl")
    assert len(older.read_text().splitlines()) == 3 and list(metrics(out)) == [1, 2]
    assert [len(scalars(each)) for each in sorted((out / "tb").iterdir())] == [3, 2]


def test_samples_and_float8_health_reach_tensorboard(out, log):
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

    validating = "--validation.enable --validation.fraction 0.1 --validation.samples 2 --validation.generate_samples 1"
    validating += " --model.tokenizer_path bytes"  # token files alone do not say how to decode
    run(
        out,
        "--metrics.enable_tensorboard --training.steps 2 --float8.enable --float8.health_freq 2",
        validating,
    )
    events = EventAccumulator(str(next((out / "tb").iterdir()))).Reload()
    for tag in ("samples/1/text_summary", "float8_error/layers.0.attention.qkv.weight"):
        assert [each.step for each in events.Tensors(tag)] == [2]
    assert "Sample 1:" in log.text


@pytest.fixture
def offline_wandb(monkeypatch, tmp_path):
    import wandb

    settings = {"MODE": "offline", "SILENT": "true", "ERROR_REPORTING": "false", "CONSOLE": "off"}
    settings |= {"X_DISABLE_STATS": "true", "X_DISABLE_META": "true"}
    settings |= {f"{each}_DIR": tmp_path for each in ("CACHE", "CONFIG", "DATA")}
    for name, value in settings.items():
        monkeypatch.setenv(f"WANDB_{name}", str(value))
    yield
    wandb.teardown()


def test_offline_wandb_keeps_its_run_and_has_each_step_once(out, unbroken, offline_wandb):
    killed_and_resumed(out, "--metrics.enable_wandb")
    (rows,) = wandb_runs(out / "wandb")
    assert [(row["step"], row[TAG]) for row in rows] == list(enumerate(unbroken, 1))
