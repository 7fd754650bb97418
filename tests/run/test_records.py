"""The dump folder tells the truth about one run, and no side output can end that run."""

import shutil
import sys
import types
from pathlib import Path

import pytest
import torch
from harness import ROOT
from small_runs import LOSS_TAG, At, checkpoints, column, crash, rows, small

import titanlite
from scripts.dump_folder import tensorboard_values
from titanlite.config import load_config, model_shape
from titanlite.errors import ConfigError, RunError

BOARD, WANDB = "--metrics.enable_tensorboard", "--metrics.enable_wandb"
PROFILED = "--profiling.enable_profiling --profiling.profile_freq 2 --profiling.profiler_warmup 1"


def boards(out):
    return [tensorboard_values(each)[LOSS_TAG] for each in sorted((out / "tb").iterdir())]


def garble(out):
    lines = (out / "metrics.jsonl").read_text().splitlines()
    (out / "metrics.jsonl").write_text("\n".join([lines[0], lines[1][:40], *lines[2:]]))


def other_run(flags):
    other = f"{BOARD} --optimizer.lr 0.05 --training.steps 3 {flags}"
    return lambda out: titanlite.train(small(out, other))


@pytest.mark.parametrize(
    "meanwhile",
    [
        other_run("--checkpoint.no-enable"),
        other_run("--checkpoint.load_only --checkpoint.load_step 2"),
        garble,
        lambda out: ((out / "metrics.jsonl").unlink(), shutil.rmtree(out / "tb")),
    ],
)
def test_a_resumed_run_has_its_own_rows_whatever_has_happened_to_the_folder(out, meanwhile):
    first = titanlite.train(small(out, BOARD))
    meanwhile(out)
    others = (
        set((out / "metrics.jsonl").read_text().splitlines()) if any(out.glob("*.jsonl")) else set()
    )
    whole = titanlite.train(small(out, BOARD, "--training.steps 8"))
    assert whole == rows(out) and whole[:6] == first and len(whole) == 8
    assert boards(out)[0] == [[step, pytest.approx(loss)] for step, loss in column(whole)]
    kept = {line for file in out.glob("*.jsonl") for line in file.read_text().splitlines()}
    assert others <= kept


def test_stops_add_no_rows(out, log):
    config = small(out, "--metrics.log_freq 5")
    titanlite.train(config, [At(2, lambda run: run.stop())])
    assert [row["step"] for row in titanlite.train(config)] == [1, 5, 6]
    assert "step:  2" in log.text and "step:  3" in log.text  # the console shows both launches


def fail(run):
    raise RunError("diverged")


@pytest.mark.parametrize(
    ("end", "change", "kept"),
    [(crash, "", False), (crash, "--optimizer.lr 0.1", True), (fail, "", True)],
)
def test_rows_after_the_checkpoint_are_kept_unless_they_are_computed_again(out, end, change, kept):
    with pytest.raises((KeyboardInterrupt, RunError)):
        titanlite.train(small(out), [At(4, end)])
    third = rows(out)[2]
    assert [row["step"] for row in titanlite.train(small(out, change))] == [1, 2, 3, 4, 5, 6]
    assert [rows(out, each.name) for each in out.glob("metrics-*")] == ([[third]] if kept else [])


def test_a_killed_run_whose_checkpoints_were_removed_keeps_its_rows(out):
    with pytest.raises(KeyboardInterrupt):
        titanlite.train(small(out), [At(6, crash)])
    shutil.rmtree(out / "checkpoint")
    titanlite.train(small(out))
    assert [len(rows(out, each.name)) for each in out.glob("metrics-*")] == [5]


def test_a_checkpoint_without_rows_takes_those_of_the_dump_folder(out):
    from titanlite.metrics.history import History

    (out / "tb/20250101-000000-000000").mkdir(parents=True)
    lines = ['{"step": 1}', '{"ste', '{"step": 2}', '{"step": 3}']
    (out / "metrics.jsonl").write_text("\ufeff" + "\r\n\r\n".join(lines))
    history = History.restore(2, lambda name: None, small(out))
    assert history.rows() == [{"step": 1}, {"step": 2}] and history.name.startswith("2025")


@pytest.fixture
def wandb(monkeypatch):
    """A stand-in for the service, with the steps of each run under its id."""
    service = types.ModuleType("wandb")
    service.__spec__, service.Error = object(), type("Error", (Exception,), {})
    service.runs, service.down = {}, False

    def reach():
        if service.down:
            raise service.Error("The network is down.")

    def init(id, config, **options):
        reach()
        id, service.config = id or f"run{len(service.runs)}", config
        logged = service.runs.setdefault(id, [])
        return types.SimpleNamespace(
            id=id,
            offline=False,
            step=logged[-1][0] + 1 if logged else 0,
            log=lambda row, step, commit: (reach(), logged.append((step, row[LOSS_TAG]))),
            finish=reach,
        )

    service.init = init
    monkeypatch.setitem(sys.modules, "wandb", service)
    return service


@pytest.mark.parametrize(
    ("end", "change", "runs"), [(crash, "", 1), (crash, "--optimizer.lr 0.1", 2), (fail, "", 2)]
)
def test_wandb_gets_each_step_once_and_a_new_run_for_another_course(out, wandb, end, change, runs):
    with pytest.raises((KeyboardInterrupt, RunError)):
        titanlite.train(small(out, WANDB), [At(4, end)])
    whole = titanlite.train(small(out, WANDB, change))
    assert len(wandb.runs) == runs and [*wandb.runs.values()][-1] == column(whole)


def test_an_outage_of_wandb_refuses_only_a_new_run_and_is_made_up_for(out, wandb, log):
    wandb.down = True
    with pytest.raises(ConfigError, match=r"metrics\.enable_wandb: The network is down"):
        titanlite.train(small(out, WANDB))
    wandb.down = False
    outage = At(2, lambda run: setattr(wandb, "down", True))
    for steps in (4, 5):  # it fails in the first launch, and is still down for the second
        log.clear()
        titanlite.train(small(out, WANDB, f"--training.steps {steps}"), [outage])
        assert log.text.count("Weights & Biases failed") == 1
    wandb.down = False
    whole = titanlite.train(small(out, WANDB))
    assert wandb.runs == {"run0": column(whole)} and len(whole) == 6


def block(path):
    """Puts a file where a folder was, or a folder where a file was."""
    if path.is_dir():
        shutil.rmtree(path), path.touch()
    else:
        path.unlink(), path.mkdir()


@pytest.mark.parametrize(
    ("flags", "fault", "title"),
    [
        (BOARD, lambda out: shutil.rmtree(out / "tb"), "TensorBoard"),
        ("", lambda out: block(out / "metrics.jsonl"), "Writing metrics.jsonl"),
        (PROFILED, lambda out: block(out / "profile_traces"), "The profiler"),
        (
            PROFILED,
            lambda out: (out / "profile_traces/iteration_2/rank0_trace.json/a").mkdir(parents=True),
            "The profiler",
        ),
    ],
)
def test_a_side_output_that_fails_gives_one_warning(out, log, flags, fault, title):
    whole = titanlite.train(small(out, flags), [At(1, lambda run: fault(out))])
    assert len(whole) == 6 and checkpoints(out)[-1] == 6
    assert log.text.count("training goes on") == log.text.count(f"{title} failed") == 1


def test_a_memory_snapshot_that_fails_gives_one_warning(out, log, monkeypatch):
    from titanlite.metrics import profiling

    monkeypatch.setattr(profiling, "record_allocations", lambda: None)
    monkeypatch.setattr(profiling, "dump_snapshot", lambda path: 1 / 0)
    config = small(out, "--profiling.enable_memory_snapshot --profiling.profile_freq 1")
    with profiling.profiling(config, torch.device("cuda"), 0, 0) as profiled:
        profiled(1), profiled(2)
    assert log.text.count("The memory snapshot failed") == 1


def test_metrics_jsonl_comes_back_whole_if_it_is_removed(out):
    removal = At(3, lambda run: (out / "metrics.jsonl").unlink())
    assert titanlite.train(small(out), [removal]) == rows(out) and len(rows(out)) == 6


@pytest.mark.parametrize(
    ("switch", "key"),
    [
        ("", "job.dump_folder"),
        ("", "job.save_config_file"),
        (BOARD, "metrics.save_tb_folder"),
        (PROFILED, "profiling.save_traces_folder"),
        ("--profiling.enable_memory_snapshot", "profiling.save_memory_snapshot_folder"),
    ],
)
def test_an_unusable_output_is_refused_before_any_work(out, log, switch, key):
    with pytest.raises(
        ConfigError, match=rf"^{key} = .* cannot be written .*Not a dir|not a folder"
    ):
        titanlite.train(small(out, switch, f"--{key}", ROOT / "README.md/inside"))
    assert not log.text
    with pytest.raises(ConfigError, match=rf"^{key} = .* must be a local path"):
        small(out, f"--{key} s3://bucket/run")


def test_the_shape_is_logged_and_the_resolved_config_gives_the_same_run(out, log):
    flags = "--model.ffn_dim None --training.global_batch_size -1 --job.save_config_file a/b.toml"
    config = small(out, flags, "--training.steps 2")
    first = titanlite.train(config)
    assert "Shape: dim = 16, n_layers = 2," in log.text and "ffn_dim = 768," in log.text
    stored = load_config(["--job.config_file", str(out / "resolved_config.toml")])
    assert (stored.model.ffn_dim, stored.training.global_batch_size) == (768, 2)
    assert model_shape(stored.model) == model_shape(config.model) and (out / "a/b.toml").exists()
    assert column(titanlite.train(stored.replace({"job.dump_folder": out / "again"}))) == column(
        first
    )


def test_a_finished_run_says_that_it_trained_nothing_and_keeps_its_config(out, log):
    first = titanlite.train(small(out, "--training.steps 2"))
    described = (out / "resolved_config.toml").read_text()
    log.clear()
    assert titanlite.train(small(out, "--training.steps 2 --optimizer.lr 0.5")) == first
    assert "nothing was trained" in log.text and "Training is complete" not in log.text
    assert (out / "resolved_config.toml").read_text() == described


def test_no_password_reaches_the_log_or_any_file_and_a_prompt_stays_as_it_is(out, log, wandb):
    secret = "--job.description=https://me:MADEUP@127.0.0.1/data?token=MADEUP"
    prompt = "https://example.invalid/?q=$$"
    more = f"--job.print_config --job.save_config_file mine.toml --validation.prompt={prompt}"
    titanlite.train(small(out, WANDB, BOARD, secret, more, "--training.steps 1"))
    stored = b"".join(each.read_bytes() for each in Path(out).rglob("*") if each.is_file())
    assert "https://***@127.0.0.1/data?***" in log.text
    assert "MADEUP" not in f"{log.text}{stored}{wandb.config}"
    assert prompt in (out / "resolved_config.toml").read_text()
