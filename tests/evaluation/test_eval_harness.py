"""Tasks of lm-evaluation-harness, against the harness's own `hf` model."""

import json
import math
import random

import numpy as np
import pytest
import torch
from eval_jobs import data_flags, items, jsonl, recording, sentence, trained
from harness import tiny
from huggingface.hf_models import command, refused, save_reference

pytest.importorskip("lm_eval")

CHOICES = {
    "output_type": "multiple_choice",
    "doc_to_text": "context",
    "doc_to_choice": "choices",
    "doc_to_target": "answer",
    "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
}
LAST_WORD = {
    "output_type": "loglikelihood",
    "doc_to_text": "{{context}}",
    "doc_to_target": "{{rest}}",
}
ROLLING = {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "{{text}}"}


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")


def task(folder, name, rows, settings):
    files = {"test": str(jsonl(folder / f"{name}.jsonl", rows))}
    table = {"task": name, "dataset_path": "json", "dataset_kwargs": {"data_files": files}}
    (path := folder / f"{name}.yaml").write_text(
        json.dumps(table | {"test_split": "test"} | settings)
    )
    return str(path)


def theirs(model, tasks, length, manager=None, **options):
    """Return the metrics under our names, and each request's answer."""
    from lm_eval import simple_evaluate
    from lm_eval.tasks import TaskManager

    found = simple_evaluate(
        "hf",
        {"pretrained": str(model), "dtype": "float32", "max_length": length},
        tasks,
        device="cpu",
        batch_size=8,
        bootstrap_iters=0,
        task_manager=manager or TaskManager(include_defaults=False),
        **options,
    )
    metrics = {
        f"task/{name}/{key.removesuffix(',none')}": value
        for name, values in found["results"].items()
        for key, value in values.items()
        if "," in key and "stderr" not in key
    }
    samples = found["samples"].values()
    return metrics, [each for docs in samples for doc in docs for each in doc["filtered_resps"]]


def ours(capsys, model, tasks, length, *flags):
    with recording() as found:
        flags = "--validation.tasks", *tasks, "--validation.seq_len", length, *flags
        return json.loads(command(capsys, "evaluate", model, "--json", *flags)), *found[0]


def test_each_kind_of_request_gets_the_answers_of_the_hf_model(tmp_path, capsys):
    reference, generator = save_reference(model := tmp_path / "model", "llama2"), random.Random(0)
    endings = []
    for number in range(12):  # half of them are what the model would write
        context = sentence(generator, 1, 4)
        best = reference(torch.tensor([list(context.encode())])).logits[0, -1].argmax().item()
        endings.append(
            {"context": context, "rest": chr(best) if 32 < best < 127 else "xy"[: number % 2 + 1]}
        )
    texts = [{"text": sentence(generator, 1, 30)} for _ in range(5)]
    tasks = [
        task(tmp_path, "choices", [row for row in items(20) if row["context"].strip()], CHOICES),
        task(tmp_path, "endings", [*endings, {"context": "", "rest": "a cat"}], LAST_WORD),
        task(tmp_path, "texts", texts, ROLLING),
    ]
    expected, answers = theirs(model, tasks, 24)
    metrics, scores, greedy = ours(capsys, model, tasks, 24)
    assert metrics == pytest.approx(expected, rel=1e-4) and len(metrics) == 7
    assert 0 < metrics["task/endings/acc"] < 1
    pairs = answers[: -len(texts)]
    np.testing.assert_allclose(scores[: len(pairs)], [each[0] for each in pairs], rtol=1e-5)
    assert greedy[: len(pairs)].tolist() == [each[1] for each in pairs]

    shots = task(tmp_path, "shots", items(12, context=(1, 3)), CHOICES | {"fewshot_split": "test"})
    expected, answers = theirs(model, [shots], 128, num_fewshot=2, limit=7)
    flags = "--validation.num_fewshot", 2, "--validation.task_limit", 7
    metrics, scores, _ = ours(capsys, model, [shots], 128, *flags)
    np.testing.assert_allclose(scores, [each[0] for each in answers], rtol=1e-5)
    assert metrics == expected


def test_a_run_scores_a_task_as_it_scores_the_same_file_and_keeps_its_random_state(tmp_path, log):
    rows = items(23)
    same = task(tmp_path, "same", rows, CHOICES)
    endless = task(tmp_path, "endless", [{"text": "x" * 300}], ROLLING)  # one word of 1,700 nats
    flags = "--validation.tasks", tmp_path / "quiz.jsonl", same, endless, "--validation.freq 2"
    random.seed(5), np.random.seed(5), torch.manual_seed(5)
    expected = random.random(), np.random.rand(), torch.rand(1)
    random.seed(5), np.random.seed(5), torch.manual_seed(5)
    more = "--optimizer.lr 0.03 --validation.seq_len 16 --job.dump_folder", tmp_path / "run"
    trainer = trained(tiny(*data_flags(tmp_path), *flags, *more))
    assert (random.random(), np.random.rand(), torch.rand(1)) == expected
    first, last = (row for row in trainer.records.rows() if "val_loss" in row)
    for row in (first, last):
        assert all(
            row[f"task/same/{each}"] == row[f"task/quiz/{each}"] for each in ("acc", "acc_norm")
        )
    assert last["task/endless/word_perplexity"] is None and "endless has no score" in log.text


def test_tasks_that_cannot_run_are_refused_by_name(tmp_path, capsys):
    save_reference(tmp_path, "llama2")
    tasks = (
        task(
            tmp_path,
            "writing",
            items(2),
            {"output_type": "generate_until", "doc_to_text": "context", "doc_to_target": "context"},
        ),
        task(tmp_path, "mistyped", items(2), CHOICES | {"doc_to_text": "{{question}}"}),
    )
    message = refused(capsys, "evaluate", tmp_path, "--validation.tasks", *tasks)
    assert "The task writing generates text" in message
    assert 'mistyped.yaml", which lm-evaluation-harness cannot prepare' in message
    assert "'question' is undefined" in message


@pytest.mark.slow
def test_groups_and_names_go_through_the_harness_index(tmp_path, capsys):
    save_reference(tmp_path, "llama2")
    for name, count in (("small", 4), ("large", 12)):
        task(tmp_path, name, items(count, seed=count), CHOICES)
    summary = [{"metric": "acc", "weight_by_size": True}]
    table = {"group": "both", "task": ["small", "large"], "aggregate_metric_list": summary}
    (group := tmp_path / "group.yaml").write_text(json.dumps(table))
    metrics, *_ = ours(capsys, tmp_path, [group], 64)
    weighted = (metrics["task/small/acc"] + 3 * metrics["task/large/acc"]) / 4
    assert math.isclose(metrics["task/both/acc"], weighted) and weighted > 0
    assert "Did you mean piqa?" in refused(
        capsys, "evaluate", tmp_path, "--validation.tasks", "PIQA"
    )


@pytest.mark.slow
def test_smollm2_gets_the_log_likelihoods_of_the_hf_model(tmp_path, capsys):
    model = "HuggingFaceTB/SmolLM2-135M"
    rows = [
        ("The capital of France is", ["Paris", "Paris, Texas", "Rome"]),
        (
            "Question: How do you boil an egg?\nAnswer: ",
            ["Put it in hot water.", "Put it in the freezer."],
        ),
        ("def add(a, b):\n   ", ["return a + b", "return a - b", "  pass"]),
        ("", ["Once upon a time", "naïve 東京 🙂"]),
        ("<|endoftext|>One, two,", ["three", "three"]),
    ]
    rows = [{"context": context, "choices": choices, "answer": 0} for context, choices in rows]
    tasks = [task(tmp_path, "real", rows, CHOICES)]
    expected, answers = theirs(model, tasks, 2048)
    for entry in (tasks, [tmp_path / "real.jsonl"]):
        metrics, scores, greedy = ours(capsys, model, entry, 2048)
        np.testing.assert_allclose(scores, [each[0] for each in answers], atol=2e-4)
        assert greedy.tolist() == [each[1] for each in answers] and greedy.any()
        assert metrics == expected
