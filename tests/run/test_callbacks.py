"""Callbacks, titanlite.train, and how the ranks agree on a stop."""

import gc
import logging
import os
import signal
import sys
import threading
import time
import warnings

import pytest
import torch
import torch.distributed as dist
from harness import titanlite as command
from small_runs import VALIDATED, At, checkpoints, column, rows, small

import titanlite
from scripts.dump_folder import tensorboard_values
from titanlite.config import Config, to_toml
from titanlite.errors import ConfigError, RunError
from titanlite.log import logger
from titanlite.parallel.spawn import run_ranks
from titanlite.parallel.world import World
from titanlite.run import stopping


class Norms(titanlite.Callback):
    def before_update(self, run, gradients):
        for kind, tensors in (("gradient", gradients), ("weight", run.weights)):
            for name, each in tensors.items():
                # Weighing each element by its place shows up shards that are joined in a wrong order.
                norm = (each.flatten() * torch.linspace(1, 2, each.numel())).norm()
                if run.rank == 0:  # which has only the first pipeline stage
                    run.log({f"{kind}/{name}": norm})


@pytest.mark.parametrize(
    "more", ["", """--optimizer.groups '[{match = "embed*", frozen = true}]'"""]
)
def test_gradients_are_those_of_the_mean_loss_before_clipping_and_the_update(out, more):
    seen = {}

    class Keeping(titanlite.Callback):
        def before_update(self, run, gradients):
            seen["gradients"] = {name: each.clone() for name, each in gradients.items()}
            seen["before"] = {name: each.clone() for name, each in run.weights.items()}

        def after_step(self, run, result):
            seen["after"] = dict(run.weights)

    flags = (
        "--training.steps 1 --training.max_norm 0.01 --optimizer.weight_decay 0 --optimizer.eps 1"
    )
    (row,) = titanlite.train(small(out, flags, "--optimizer.lr 1", more), [Keeping()])
    whole = torch.cat([each.flatten() for each in seen["gradients"].values()])
    assert whole.norm().item() == pytest.approx(row["grad_norm"]) and row["grad_norm"] > 0.1
    assert seen["before"].keys() - seen["gradients"].keys() == (
        {"embedding.weight"} if more else set()
    )
    for name, gradient in seen["gradients"].items():  # AdamW's first update, worked out by hand
        clipped = gradient * 0.01 / row["grad_norm"]
        update = row["lr"] * clipped / (clipped.abs() + 1)
        torch.testing.assert_close(
            seen["before"][name] - seen["after"][name], update, atol=2e-7, rtol=1e-3
        )


def test_hooks_come_in_order_and_their_metrics_reach_every_output(out, log):
    calls = []

    class Telling(titanlite.Callback):
        def on_start(self, run):
            calls.append(f"start {run.step} with {len(run.rows)} rows")

        def before_update(self, run, gradients):
            calls.append(f"update {run.step}")

        def after_step(self, run, result):
            calls.append(f"step {run.step} {run.tokens_seen}{' logged' * run.is_log_step}")
            value = torch.tensor(run.step / 2)
            run.log({"half": value})
            value.zero_()

        def after_validation(self, run, metrics):
            calls.append(f"validation {run.step}")
            run.log({"twice": 2 * metrics["val_loss"]})
            run.stop()

        def on_end(self, run):
            calls.append(f"end {checkpoints(out)}")

    flags = (
        "--validation.freq 3 --metrics.log_freq 4 --metrics.enable_tensorboard --training.steps 4"
    )
    for _ in range(2):
        whole = titanlite.train(small(out, VALIDATED, flags), [Telling()])
    assert "; ".join(calls) == (
        "start 0 with 0 rows; update 1; step 1 32 logged; update 2; step 2 64; update 3; step 3 96; "
        "validation 3; end [2, 3]; "
        "start 3 with 4 rows; update 4; step 4 128 logged; validation 4; end [2, 3, 4]"
    )
    halves = [(1, 0.5), (2, 1.0), (3, 1.5), (4, 2.0)]
    assert whole == rows(out) and column(whole, "half") == halves and "loss" in whole[0]
    assert column(whole, "twice") == [(step, 2 * loss) for step, loss in column(whole, "val_loss")]
    assert tensorboard_values(*(out / "tb").iterdir())["half"] == [*map(list, halves)]
    assert all(f"half: {value:g}" in log.text for _, value in halves) and "twice: " in log.text
    assert "Stopped after step 3, because a callback asked" in log.text


def test_an_extra_loss_reaches_every_output_and_the_callbacks(out, log):
    seen = []

    class Reading(titanlite.Callback):
        def after_step(self, run, result):
            seen.append((run.step, result.extras["z_loss"].item()))

    flags = "--training.z_loss 1e-2 --training.steps 2 --metrics.enable_tensorboard"
    assert column(titanlite.train(small(out, flags), [Reading()]), "z_loss") == seen
    board = tensorboard_values(*(out / "tb").iterdir())["z_loss"]
    assert board == [[step, pytest.approx(value)] for step, value in seen] and len(seen) == 2
    assert f"z_loss: {seen[1][1]:.5g}" in log.text


class Misspelt(titanlite.Callback):
    def on_step(self, run): ...


STOP_AT_2 = At(2, lambda run: run.stop())


def test_the_config_names_classes_and_instances(out):
    whole = titanlite.train(small(out, f"--job.callbacks {__name__}:Norms {__name__}:STOP_AT_2"))
    assert [step for step, _ in column(whole, "gradient/norm.weight")] == [1, 2]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("nowhere:Mine", "cannot be imported"),
        ("os:getcwd", "not a subclass of titanlite.Callback"),
        (f"{__name__}:Misspelt", "on_step is not a hook"),
        (f"{__name__}:At", "needs arguments"),
    ],
)
def test_what_is_no_callback_is_refused(out, name, expected):
    with pytest.raises(ConfigError, match=f'job.callbacks has "{name}".*{expected}'):
        titanlite.train(small(out, "--job.callbacks", name))


class Early(titanlite.Callback):
    def on_start(self, run):
        run.log({"a": 1})


@pytest.mark.parametrize(
    ("callback", "expected"),
    [
        (At(1, lambda run: run.log({"loss": 1})), '"loss" is taken'),
        (At(1, lambda run: run.log({"a": torch.ones(2)})), 'logged a Tensor as "a"'),
        (Early(), "in on_start or on_end"),
    ],
)
def test_a_metric_that_cannot_be_recorded_is_an_error(out, callback, expected):
    with pytest.raises(RunError, match=expected):
        titanlite.train(small(out), [callback])


def test_a_save_that_cannot_happen_is_pointed_out(out, log):
    titanlite.train(
        small(out, "--checkpoint.no-enable --training.steps 1"), [At(1, lambda run: run.save())]
    )
    assert "asked to save step 1, but saving is off" in log.text


def process_state():
    quieted = logging.getLogger("torchao")
    return (
        (gc.isenabled(), bool(gc.get_freeze_count())),
        [signal.getsignal(each) for each in stopping.SIGNALS],
        (list(logger.handlers), logger.level, logger.propagate, list(logging.root.handlers)),
        (quieted.level, list(warnings.filters), torch.are_deterministic_algorithms_enabled()),
        dist.is_initialized() and len(dist.distributed_c10d._world.pg_map),
        dist.is_initialized()
        and dist.group.WORLD._get_backend(torch.device("cpu")).options._timeout,
        [os.environ.get(name) for name in ("RANK", "WORLD_SIZE")],
    )


def test_train_leaves_the_process_as_it_was(out, tmp_path, capsys, monkeypatch):
    gc.unfreeze()
    logger.setLevel(logging.NOTSET)
    monkeypatch.setattr(logging.getLogger("torchao"), "level", logging.INFO)
    monkeypatch.setattr(stopping, "_STARTED", time.time() - 7200)  # a notebook is open for hours
    flags = "--training.enable_cpu_offload --debug.deterministic --training.time_limit_minutes 60"
    (path := tmp_path / "job.toml").write_text(to_toml(small(out, flags, "--training.steps 2")))
    before = process_state()
    first = titanlite.train(path)
    assert process_state() == before and len(first) == 2 and "step:  2" in capsys.readouterr().out
    gc.disable()
    try:
        with pytest.raises(ZeroDivisionError):
            titanlite.train(small(out, flags), [At(4, lambda run: 1 / 0)])
        assert not gc.isenabled()
    finally:
        gc.enable()
    assert process_state() == before and rows(out)[:2] == first


def test_train_works_off_the_main_thread(out):
    thread = threading.Thread(target=titanlite.train, args=[small(out, "--training.steps 1")])
    thread.start(), thread.join()
    assert len(rows(out)) == 1


def test_train_takes_a_shipped_name_and_checks_a_config_that_was_built_in_python(monkeypatch):
    monkeypatch.setattr("titanlite.trainer.train", lambda config, *more: config)
    assert titanlite.train("llama3_8b").model.flavor == "8B"
    assert titanlite.train(Config(float8={"recipe_name": "rowwise"})).float8.enable is True
    with pytest.raises(ConfigError, match="does not divide"):
        titanlite.train(Config().replace({"parallelism.tensor_parallel_degree": 3}))
    with pytest.raises(ConfigError, match="cannot take"):
        titanlite.train({"training.steps": 1})


def test_importing_titanlite_does_not_import_torch():
    code = "import sys, titanlite; print('torch' in sys.modules, *sorted(titanlite.__all__))"
    assert (
        command(program=(sys.executable, "-c", code)).stdout
        == "False Callback Run load_model train\n"
    )
    assert all(callable(getattr(titanlite, name)) for name in titanlite.__all__)


def on_two_ranks(root, layouts):
    rank, found = dist.get_rank(), {}
    del os.environ["RANK"], os.environ["WORLD_SIZE"]  # as in a group of the user's own
    titanlite.train(small(root / "first", "--training.steps 1"))  # it imports what adds filters
    before = process_state()
    for index, flags in enumerate(layouts):
        # Only rank 1 asks, and in steps in which nothing else makes the ranks wait for each other.
        mine = [
            At(2, lambda run: (run.save(), run.log({"rank": rank}))),
            At(3, lambda run: run.stop()),
        ]
        config = small(root / str(index), "--metrics.log_freq 9 --checkpoint.interval 9", flags)
        found[flags] = titanlite.train(config, [Norms(), *(mine if rank == 1 else [])])
    assert process_state() == before
    os.environ.update(RANK=str(rank), WORLD_SIZE="2")
    return found, signal_on_one_rank(root / "signalled", rank)


def signal_on_one_rank(folder, rank):
    """Returns the steps in which this rank made a blocking reduction, and how the run went."""
    from titanlite.trainer import Trainer

    waited, overtaken = set(), folder.with_name("overtaken")
    trainer = Trainer(
        small(folder, "--metrics.log_freq 9 --checkpoint.interval 9 --training.steps 9")
    )
    exchange = trainer._agreement.exchange
    trainer.world.max = lambda tensor: (waited.add(trainer.step), World.max(trainer.world, tensor))[
        1
    ]

    def slowly(request, wait):
        if trainer.step == 2 and rank == 1:  # it holds its vote back until rank 0 is a step ahead
            deadline = time.monotonic() + 120
            while not overtaken.exists() and time.monotonic() < deadline:
                time.sleep(0.01)
            assert overtaken.exists()
        answer = exchange(request, wait=wait)
        if trainer.step == 2 and rank == 0:
            overtaken.touch()
        if trainer.step == 3 and rank == 1:
            signal.raise_signal(signal.SIGTERM)
        return answer

    trainer._agreement.exchange = slowly
    trainer.run()
    trainer.close()
    return waited, trainer.step


@pytest.mark.parametrize(
    "axes",
    [
        ["pipeline_parallel"],
        pytest.param(
            [
                "data_parallel_shard",
                "tensor_parallel",
                "context_parallel",
                "data_parallel_replicate",
            ],
            marks=pytest.mark.slow,
        ),
    ],
)
def test_any_one_rank_is_heard_in_every_layout(tmp_path, axes):
    alone = titanlite.train(small(tmp_path / "alone", "--training.steps 3"), [Norms()])
    layouts = [f"--parallelism.{axis}_degree 2" for axis in axes]
    for found, signalled in run_ranks(2, on_two_ranks, tmp_path, layouts):
        for index, whole in enumerate(found.values()):
            assert checkpoints(tmp_path / str(index)) == [2, 3] and column(whole, "rank") == [
                (2, 1)
            ]
            for ours, reference in zip(whole, alone, strict=True):
                norms = {name: value for name, value in reference.items() if "/" in name}
                assert {name: ours[name] for name in norms} == pytest.approx(norms, rel=1e-4)
        # The signal is voted on after step 4, and the answer is read after step 5.
        assert signalled == ({1, 5}, 5) and checkpoints(tmp_path / "signalled") == [5]
