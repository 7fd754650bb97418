"""Damage, full disks, divergence, signals and the clock, in one process."""

import json
import os
import pickle
import resource
import shutil
import signal
import time
import zlib
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from harness import metrics, tiny
from runs import flip, listing, losses, poison, run

from titanlite.checkpoint.claim import claimed
from titanlite.checkpoint.store import MANIFEST, find_checkpoint, numbered, open_checkpoint
from titanlite.errors import ConfigError, RunError
from titanlite.parallel.spawn import run_ranks
from titanlite.run import stopping
from titanlite.run.failures import explained, memory_advice

FILES = ["__0_0.distcp", ".metadata", "state.json", "config.toml", MANIFEST]
DAMAGES = {
    "flip": flip,
    "cut": lambda path: os.truncate(path, path.stat().st_size // 2),
    "remove": Path.unlink,
}


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("file", FILES)
def test_a_damaged_checkpoint_is_passed_over(copy, unbroken, file, damage, log):
    DAMAGES[damage](copy / "checkpoint/step-6" / file)
    run(copy, "--checkpoint.keep_latest_k 1")
    assert "Passing over the checkpoint" in log.text and "after step 4" in log.text
    assert losses(copy) == unbroken
    assert (
        listing(copy)[0] == "step-6" and len(list(copy.glob("checkpoint/superseded-*/step-6"))) == 1
    )


def test_any_flipped_bit_of_a_shard_is_found(copy):
    path = copy / "checkpoint/step-6"
    described = open_checkpoint(path).metadata.state_dict_metadata
    tensors = {name: torch.empty(each.size) for name, each in described.items()}
    for share in (0, 0.0001, 0.1, 0.37, 0.9, 0.99999):
        flip(path / FILES[0], share)
        with pytest.raises(ConfigError, match="does not match its checksum"):
            open_checkpoint(path).load(tensors)
        flip(path / FILES[0], share)


@pytest.mark.parametrize(
    "damages", [("cut",) * 3, ("flip",) * 3, ("flip", "cut", "flip"), ("cut", "flip", "cut")]
)
def test_with_no_sound_checkpoint_the_run_does_not_start_over(copy, unbroken, damages):
    for step, damage in zip((2, 4, 6), damages, strict=True):
        DAMAGES[damage](copy / f"checkpoint/step-{step}" / FILES[0])
    with pytest.raises(ConfigError, match=r"No checkpoint in .* is sound"):
        run(copy)
    assert losses(copy) == unbroken and len(listing(copy)) == 3


def test_a_damaged_load_step_is_not_replaced_by_another(copy):
    flip(copy / "checkpoint/step-4" / FILES[0])
    with pytest.raises(ConfigError, match="step-4 cannot be used"):
        run(copy, "--checkpoint.load_step 4")


def test_a_newer_format_is_refused_not_passed_over(copy):
    (copy / "checkpoint/step-6" / MANIFEST).write_text('{"format": 3}')
    with pytest.raises(ConfigError, match="has format 3"):
        run(copy)


class Payload:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("kind", ["call", "bytes entry", "piece"])
def test_loading_runs_no_code(copy, tmp_path, kind):
    """The checksums are mended, as they would be in a checkpoint that someone made on purpose."""
    path, marker, name = copy / "checkpoint/step-6", tmp_path / "ran", "optimizer.updates"
    metadata = open_checkpoint(path).metadata
    if kind == "call":
        metadata = Payload(marker)
    else:
        torch.save(Payload(marker), path / "extra")
        place, content = (
            next(v for k, v in metadata.storage_data.items() if k.fqn == name),
            (path / "extra").read_bytes(),
        )
        place.relative_path, place.offset, place.length, place.crc32 = (
            "extra",
            0,
            len(content),
            zlib.crc32(content),
        )
        if kind == "bytes entry":
            metadata.state_dict_metadata[name] = torch.distributed.checkpoint.BytesStorageMetadata()
    (path / ".metadata").write_bytes(content := pickle.dumps(metadata))
    manifest = json.loads((path / MANIFEST).read_text())
    manifest["files"][".metadata"] = {"bytes": len(content), "crc32": zlib.crc32(content)}
    (path / MANIFEST).write_text(json.dumps(manifest))
    with pytest.raises(ConfigError, match="titanlite never writes"):
        find_checkpoint(path).load({name: torch.zeros(())})
    assert not marker.exists()


def test_a_warm_start_imports_only_what_the_user_names(out, tmp_path):
    block = "--model.block titanlite.models:Block --training.steps 1"
    run(tmp_path / "theirs", block)
    with pytest.raises(ConfigError, match=r'trained with model.block = "titanlite.models:Block"'):
        run(out, "--checkpoint.initial_load_path", tmp_path / "theirs")
    assert run(out, block, "--checkpoint.initial_load_path", tmp_path / "theirs").step == 1


def test_between_any_two_file_operations_every_visible_checkpoint_is_whole(copy, monkeypatch):
    """What a kill would leave, through a save, setting later checkpoints aside, and retention."""
    seen = []

    def watched(operation):
        def call(*given, **named):
            steps = [open_checkpoint(path).step for _, path in numbered(copy / "checkpoint")]
            seen.append(steps)
            return operation(*given, **named)

        return call

    for name in ("rename", "unlink", "rmdir", "fsync"):
        monkeypatch.setattr(os, name, watched(getattr(os, name)))
    run(copy, "--checkpoint.load_step 2 --checkpoint.keep_latest_k 1 --training.steps 3")
    states = [steps for index, steps in enumerate(seen) if steps not in seen[:index]]
    assert states == [[6, 4, 2], [4, 2], [2], [3, 2], [3]]


@pytest.mark.parametrize("mode", ["disabled", "async"])
def test_a_full_disk_stops_the_run_with_the_cause(out, unbroken, mode):
    def fill_disk(trainer, step):
        if step == 4:
            trainer.saver.wait()
            resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, limits[1]))  # a shard has 1.7 MB
        if step == 5:  # an asynchronous failure does not wait for the next save to show
            trainer.saver._pending.exception()
        assert step < 6

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        with pytest.raises(RunError, match=r"step-4 could not be saved: .*File too large"):
            run(
                out,
                "--checkpoint.keep_latest_k 1 --checkpoint.async_mode",
                mode,
                before_step=fill_disk,
            )
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert listing(out) == ["step-2"]
    run(out)
    assert losses(out) == unbroken


def try_to_run(*arguments):
    with pytest.raises(ConfigError) as refusal:
        run(*arguments)
    return str(refusal.value)


def second_jobs(out, other):
    return [try_to_run(out), try_to_run(other, "--checkpoint.folder", out / "checkpoint")]


def test_two_jobs_cannot_write_one_folder(out, tmp_path, unbroken):
    refusals = []

    def intrude(trainer, step):
        if step == 3:
            refusals.extend(run_ranks(1, second_jobs, out, tmp_path / "other")[0])

    run(out, before_step=intrude)
    for refusal, key in zip(refusals, ("job.dump_folder", "checkpoint.folder"), strict=True):
        assert (
            refusal.startswith(key)
            and f"in use by another job (process {os.getpid()} on" in refusal
        )
    assert losses(out) == unbroken


def test_a_folder_that_cannot_be_written_is_refused_at_once(tmp_path):
    (tmp_path / "file").touch()
    with (
        pytest.raises(ConfigError, match="cannot be written"),
        claimed(tmp_path / "file/run", "key"),
    ):
        pass


@pytest.mark.parametrize("mode", ["disabled", "async"])
def test_nan_reaches_neither_the_weights_nor_a_checkpoint(out, finished, mode):
    trainers = []

    def before_step(trainer, step):
        trainers.append(trainer)
        poison(3)(trainer, step)

    with pytest.raises(RunError, match="diverged: step 3 "):
        run(out, "--metrics.log_freq 100 --checkpoint.async_mode", mode, before_step=before_step)
    assert listing(out) == ["step-2"] and trainers[0].step == 4
    weights = trainers[0].engine.weights()
    wanted = {name: torch.empty_like(each) for name, each in weights.items()}
    find_checkpoint(finished / "checkpoint/step-2").load_weights(wanted)
    torch.testing.assert_close(weights, wanted, rtol=0, atol=0)


def test_an_update_that_overflows_is_not_saved(out):
    with pytest.raises(RunError, match="is not finite"):
        run(out, "--optimizer.lr 1e300 --checkpoint.interval 1")
    assert listing(out) == []


@pytest.mark.parametrize("factor", [float("nan"), 1e4])
def test_the_allowance_of_skipped_steps_is_for_the_whole_run(out, factor, log):
    policy = "--training.max_skipped_steps 2 --training.skip_grad_norm 100"
    trainer = run(out, policy, "--training.steps 4", before_step=poison(2, 3, factor=factor))
    assert trainer.engine.optimizer.updates == 2 and "(2 of 2 allowed): step 3" in log.text
    with pytest.raises(RunError, match="diverged: step 5 "):
        run(out, policy, before_step=poison(5, factor=factor))
    assert (
        run(out).engine.optimizer.updates == 4
    )  # with no allowance left, good steps are still good


@pytest.mark.parametrize("number", stopping.SIGNALS)
def test_a_signal_finishes_the_step_and_saves(out, unbroken, number, log, request):
    handler = signal.default_int_handler  # so that it passes under nohup, which ignores SIGHUP
    inherited = signal.signal(number, handler)
    request.addfinalizer(lambda: signal.signal(number, inherited))
    run(
        out,
        "--checkpoint.async_mode async",
        before_step=lambda _, step: step == 3 and signal.raise_signal(number),
    )
    assert (
        listing(out) == ["step-2", "step-3"]
        and "Stopped after step 3, because a signal came" in log.text
    )
    assert signal.getsignal(number) is handler
    run(out)
    assert losses(out) == unbroken


def test_a_stop_saves_before_it_validates(out, log, monkeypatch):
    monkeypatch.setattr("titanlite.run.observe.GRACE_SECONDS", 60)
    validating = (
        "--validation.enable --validation.fraction 0.1 --validation.samples 2 --validation.freq 3"
    )
    run(
        out,
        validating,
        before_step=lambda _, step: step == 3 and signal.raise_signal(signal.SIGTERM),
    )
    assert log.text.index("step-3 in") < log.text.index("validate step")
    run(out, validating)
    assert list(metrics(out, "val_loss")) == [3, 6]


def test_the_time_limit_leaves_room_for_the_save(out, monkeypatch, log):
    clock = SimpleNamespace(now=time.time())
    monkeypatch.setenv(stopping.LAUNCH_TIME, str(clock.now - 120))
    monkeypatch.setattr(stopping, "time", SimpleNamespace(time=lambda: clock.now))

    def slow(trainer, step):
        clock.now += 600 if step == 1 else 300  # the first compiles, and predicts nothing
        trainer.saver.seconds = 100

    # Step 3 ends at 1320 s. A step and two saves more would end at 1820 s.
    run(out, "--training.time_limit_minutes 30 --checkpoint.interval 100", before_step=slow)
    assert listing(out) == ["step-3"] and "because training.time_limit_minutes is near" in log.text


def test_running_out_of_memory_names_the_settings_that_would_help():
    config = tiny("--training.reduce_once_per_step")
    advice = r"(?s)Out of memory.*no-reduce_once_per_step.*local_batch_size 1"
    with pytest.raises(RunError, match=advice), explained(config):
        torch.empty(2**60, dtype=torch.uint8)
    frugal = memory_advice(tiny("--training.local_batch_size 1 --activation_checkpoint.mode full"))
    assert "local_batch_size" not in frugal and "activation_checkpoint" not in frugal
    for line in memory_advice(config).splitlines():
        if line.startswith("  --"):
            assert tiny("--training.reduce_once_per_step", line.partition(",")[0]) != config


def test_other_errors_keep_their_traceback():
    with pytest.raises(RuntimeError, match="a bug"), explained(tiny()):
        raise RuntimeError("a bug")


def test_a_copy_made_elsewhere_resumes(copy, out, unbroken):
    shutil.copytree(copy / "checkpoint/step-4", out / "checkpoint/step-4")
    run(out)
    assert losses(out) == unbroken
