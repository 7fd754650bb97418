import json
import re

import pytest
import torch
from harness import metrics, tiny
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from titanlite.config import model_shape
from titanlite.config.devices import find_device
from titanlite.metrics import reporter
from titanlite.metrics.history import History
from titanlite.metrics.records import Records
from titanlite.optim import StepResult
from titanlite.parallel.layout import resolve_layout
from titanlite.parallel.world import World
from titanlite.trainer import Trainer, train


@pytest.mark.parametrize(("tps", "mfu"), [(7448, 43.61), (1669, 9.77)])
def test_mfu_as_torchtitan_computes_it(tps, mfu):
    peak = find_device("NVIDIA H100 80GB HBM3").bf16_tflops
    assert reporter.throughput(tps, 57_914_449_920, peak)["mfu"] == pytest.approx(mfu, abs=0.005)


def test_an_unknown_device_has_no_mfu():
    assert find_device("NVIDIA A10G") is None and reporter.throughput(1, 1, None)["mfu"] is None


def test_tokens_per_second_are_per_device_with_accumulation_and_without_pauses(
    tmp_path, monkeypatch, log
):
    now = [100.0]
    monkeypatch.setattr(reporter.time, "perf_counter", lambda: now[0])
    config = tiny(
        "--training.global_batch_size 16 --training.steps 10 --metrics.peak_tflops 1e-3 --job.dump_folder",
        tmp_path,
    )
    shape = model_shape(config.model)
    world = World(resolve_layout(config, shape, 2), torch.device("cpu"), meshed=False)
    monkeypatch.setattr(world, "max", lambda each: each)  # there is no second rank to ask
    records = Records(config, world, History(0), "", continues=False)
    subject = reporter.Reporter(config, world, records, shape.flops_per_token(32), 0)
    with subject.paused():
        now[0] += 50
    now[0] += 2
    subject.log_step(4, StepResult(*torch.tensor([1.5, 2.5, 1.5])), 0.1, 1024, {})
    assert metrics(tmp_path, "tps") == {4: 4 * 16 * 32 / 2 / 2}  # in 2 seconds, on 2 devices
    assert metrics(tmp_path, "mfu")[4] == pytest.approx(100 * 512 * shape.flops_per_token(32) / 1e9)
    line = r"step:  4  loss:  1\.5000  grad_norm:  2\.5000  memory: +[\d.]+GiB\([\d.]+%\)  tps: 512  tflops: 0\.00  mfu: "
    assert re.search(line + r"[\d.]+%  \[40%, 0:00:03 left\]", log.text)


def test_what_a_run_writes(tmp_path):
    flags = (
        "--metrics.enable_tensorboard --metrics.log_freq 3 --training.steps 7 --validation.enable --validation.freq 4 "
        "--validation.samples 4 --profiling.enable_profiling --profiling.profile_freq 4 --optimizer.lr 0.01 "
        "--lr_scheduler.decay_ratio None --float8.enable --float8.health_freq 5 --job.dump_folder"
    )
    train(tiny(flags, tmp_path))
    first = json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[0])
    assert list(first) == [
        "step",
        "loss",
        "grad_norm",
        "lr",
        "tokens_seen",
        "tps",
        "tflops",
        "mfu",
        "memory_gib",
    ]
    assert metrics(tmp_path, "tokens_seen") == {1: 64, 3: 192, 6: 384, 7: 448}
    assert metrics(tmp_path, "lr") == pytest.approx({1: 0.005, 3: 0.01, 6: 0.004, 7: 0.002})
    assert list(metrics(tmp_path, "val_loss")) == [4, 7]
    events = EventAccumulator(str(next((tmp_path / "tb").iterdir()))).Reload()
    assert {
        each.step: each.value for each in events.Scalars("loss_metrics/global_avg_loss")
    } == pytest.approx(metrics(tmp_path))
    assert {"throughput(tps)", "memory/max_reserved(GiB)", "validation_metrics/loss"} < set(
        events.Tags()["scalars"]
    )
    assert [each.step for each in events.Scalars("float8_error/layers.0.attention.qkv.input")] == [
        5
    ]
    (trace,) = tmp_path.glob("profile_traces/*/*")
    assert trace.parent.name == "iteration_4" and "aten::_scaled_mm" in trace.read_text()


def test_the_rate_that_is_logged_is_the_one_applied(tmp_path):
    trainer = Trainer(
        tiny("--optimizer.lr 0.01 --optimizer.weight_decay 0 --job.dump_folder", tmp_path)
    )
    before = trainer.engine.weights()["norm.weight"].clone()
    trainer.train_step()
    trainer.close()
    # AdamW's first update has the size of the rate: half the peak, in the first of two warm-up steps.
    assert (trainer.engine.weights()["norm.weight"] - before).abs().max().item() == pytest.approx(
        0.005, rel=1e-3
    )
