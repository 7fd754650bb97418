"""The exchange of rows on two ranks: where they go, how often, and when the ranks' work differs."""

import contextlib
import json
import os
import signal
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from flags import case, spreads_experts
from graphs import calls, interpreted
from harness import build, random_batch, step, token_file

from titanlite.parallel import exchange
from titanlite.parallel.exchange import combine, dispatch, plan_exchange
from titanlite.parallel.spawn import run_ranks
from titanlite.run import observe
from titanlite.shims.tensors import whole
from titanlite.trainer import Trainer

pytestmark = [spreads_experts, pytest.mark.xdist_group("exchange")]
MODES = ("none", "op", "lean", "full")


def random_counts():
    """[trial, rank, expert]. Most experts are idle, and in some trials a rank sends or gets nothing."""
    random = np.random.default_rng(0)
    counts = random.integers(4, size=(30, 2, 6)) * (random.random((30, 2, 6)) < 0.5)
    counts[0] = counts[1, 0] = counts[2, :, :3] = counts[3, :, 3:] = 0
    return counts


def labelled_rows(counts, rank):
    """Each row says its expert, its sender and its number."""
    return [[expert, rank, n] for expert, count in enumerate(counts[rank]) for n in range(count)]


def round_trips():
    rank, group, results = dist.get_rank(), dist.group.WORLD.group_name, []
    for counts in random_counts():
        rows = torch.tensor(labelled_rows(counts, rank)).view(-1, 3).float()
        own, *way = plan_exchange(torch.tensor(counts[rank]), len(rows), group, 2, False)
        [arrived] = dispatch([rows], *way, group)
        [returned] = combine([arrived], *way, group, len(rows))
        results.append((own.tolist(), arrived.tolist(), returned.tolist()))
    return results


def all_to_alls_of_a_step():
    counts = {}
    for mode in MODES:
        engine = build(case(f"moe ep {mode}"), 2)
        with mock.patch.object(exchange, "dist", wraps=dist) as seen:
            step(engine, 1)
        sent = [call.args[1] for call in seen.all_to_all_single.call_args_list]
        plans = sum(not each.is_floating_point() for each in sent)
        counts[mode] = plans, sum(each.shape[1:] == (64,) for each in sent)
    return counts


def router_errors():
    """How far the scores are from those of the float32 weight, while the rest is in bfloat16."""
    errors = []
    for names in ("ep", "tp offload"):
        engine = build(case(f"moe bf16 none {names}"), 2)
        exact = whole(engine.weights()["layers.1.feed_forward.router.weight"]).double()

        def record(router, inputs, scores, exact=exact):
            assert inputs[0].dtype == torch.bfloat16
            errors.append((scores - inputs[0].double() @ exact.T).abs().max().item())

        engine.parts[0].layers["1"].feed_forward.router.register_forward_hook(record)
        step(engine, 1)
    return errors


def validated(folder, names, stop=False):
    """The last rank has one sequence fewer to score, and nothing of the task. It gets the signal."""
    flags = (
        "--training.steps 2 --training.global_batch_size 4 --checkpoint.enable --validation.enable "
        "--validation.freq 1 --validation.samples 9 --validation.local_batch_size 1 "
        "--validation.fraction 0.1 --model.tokenizer_path bytes"
    )
    places = ["--training.dataset", folder / "tokens.npy", "--job.dump_folder", folder / names]
    config = case(names, flags, *places, "--validation.tasks", folder / "quiz.jsonl")
    with contextlib.closing(Trainer(config)) as trainer, pytest.MonkeyPatch.context() as patch:
        evaluate = trainer.engine.runner.evaluate

        def interrupted(batch):
            del trainer.engine.runner.evaluate
            os.kill(os.getpid(), signal.SIGTERM)
            return evaluate(batch)

        patch.setattr(observe, "GRACE_SECONDS", 0)
        if stop and trainer.world.rank == 1:
            trainer.engine.runner.evaluate = interrupted
        trainer.run()
        return trainer.records.rows()


def on_each_rank(folder):
    launches = validated(folder, "moe ep", stop=True), validated(folder, "moe ep")
    return round_trips(), all_to_alls_of_a_step(), router_errors(), launches


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exchange")
    token_file(folder, vocab=256)
    item = {"context": "One and one make", "choices": ["two", "ten"], "answer": 0}
    (folder / "quiz.jsonl").write_text(json.dumps(item))
    return folder


@pytest.fixture(scope="module")
def ranks(folder):
    return run_ranks(2, on_each_rank, folder)


def test_rows_reach_their_experts_in_order_and_come_back(ranks):
    for rank, (trips, *_) in enumerate(ranks):
        for counts, (own, arrived, returned) in zip(random_counts(), trips, strict=True):
            everyones = sorted(labelled_rows(counts, 0) + labelled_rows(counts, 1))
            assert arrived == [row for row in everyones if row[0] // 3 == rank] + [[0, 0, 0]]
            assert own == (counts.sum(0).reshape(2, 3)[rank] + [0, 0, 1]).tolist()
            assert returned == labelled_rows(counts, rank)


def test_a_layer_plans_once_and_only_full_checkpointing_sends_rows_again(ranks):
    assert ranks[0][1] == {"none": (2, 8), "op": (2, 8), "lean": (2, 8), "full": (2, 12)}


def test_fsdp_gathers_the_router_in_float32(ranks):
    assert ranks[0][2] == pytest.approx([0, 0], abs=1e-6)


def test_unequal_work_and_a_signal_to_one_rank_leave_no_rank_in_an_exchange(ranks, folder):
    expected = validated(folder, "moe")
    for *_, (stopped, resumed) in ranks:
        assert [(row["step"], "val_loss" in row) for row in stopped] == [(1, False)]
        for key in ("loss", "val_loss", "task/quiz/acc", "expert_load"):
            found, wanted = ([row[key] for row in x if key in row] for x in (resumed, expected))
            assert len(found) == 2 and found == pytest.approx(wanted, rel=1e-5), key


def half_masked(engine):
    """Only the first sequence has two conversations, so only its rank masks them."""
    batch = random_batch(engine)
    positions = np.array(batch.positions)
    if engine.world.rank == 0:
        positions[0] %= 16
    return engine.world.sum(engine.runner.evaluate(batch._replace(positions=positions))).tolist()


def compiled():
    counts = {}
    for mode in MODES:
        with interpreted() as graphs:
            engine = build(case(f"moe ep compile {mode}", "--compile.components model"), 2)
            for number in (1, 2):
                step(engine, number)
        operators = ("plan_exchange", "dispatch", "combine")
        counts[mode] = [[len(calls(graph, each)) for each in operators] for graph in graphs]
    with interpreted():
        return counts, half_masked(build(case("moe ep compile", "--compile.components model"), 2))


@pytest.mark.slow
def test_compiled_blocks_exchange_the_least_and_ranks_may_run_different_graphs():
    expected = half_masked(build(case("moe", "--training.local_batch_size 4")))
    for counts, share in run_ranks(2, compiled):
        assert counts == {mode: [[1, 1, 1], [0, 1 + (mode == "full"), 1]] for mode in MODES}
        assert share == pytest.approx(expected, rel=1e-6)
