"""Each sink shows one run, although the run was killed after step 5 and went back to step 4."""

import json
import shutil
import struct
import time

import pytest
from harness import metrics
from runs import losses, run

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


def wandb_records(content):
    """LevelDB's log format: blocks of 32 KiB, with fragments that each have a checksum, a length and a kind."""
    at, record = 7, b""
    while at < len(content):
        if -at % 32768 < 7:
            at += -at % 32768
        length, kind = struct.unpack_from("<HB", content, at + 4)
        record += content[at + 7 : at + 7 + length]
        at += 7 + length
        if kind in (1, 4):  # whole, or last
            yield record
            record = b""


def test_offline_wandb_keeps_its_run(out, unbroken, monkeypatch, tmp_path):
    import wandb
    from wandb.proto.wandb_internal_pb2 import Record

    settings = {"MODE": "offline", "SILENT": "true", "ERROR_REPORTING": "false", "CONSOLE": "off"}
    for name, value in (
        settings | {f"{each}_DIR": tmp_path for each in ("CACHE", "CONFIG", "DATA")}
    ).items():
        monkeypatch.setenv(f"WANDB_{name}", str(value))
    monkeypatch.setenv("WANDB_X_DISABLE_STATS", "true")
    monkeypatch.setenv("WANDB_X_DISABLE_META", "true")
    try:
        killed_and_resumed(out, "--metrics.enable_wandb")
    finally:
        wandb.teardown()
    files, curve = sorted(out.glob("wandb/offline-run-*/run-*.wandb")), []
    assert len(files) == 2 and files[0].name == files[1].name  # one run id
    for file in files:
        for data in wandb_records(file.read_bytes()):
            items = Record.FromString(data).history.item
            if row := {
                each.key or each.nested_key[0]: json.loads(each.value_json) for each in items
            }:
                curve.append((row["step"], row[TAG]))
    assert curve == list(enumerate(unbroken, 1))
