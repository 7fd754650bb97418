"""Tasks of lm-evaluation-harness, against the harness's own `hf` model."""

import json
import math
import random
from unittest import mock

import numpy as np
import pytest
import tokenizers
import torch
from eval_jobs import WORDS, data_flags, items, jsonl, recording, sentence, trained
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
    (nameless := tmp_path / "nameless.yaml").write_text("task: [piqa]")
    assert "Give them a name" in refused(
        capsys, "evaluate", tmp_path, "--validation.tasks", nameless
    )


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


def published_rows(path, generator):
    """Return made-up rows with the columns of a dataset that the harness's own tasks read."""

    def text():
        return sentence(generator, 1, 4)

    def texts(count):
        return [text() for _ in range(count)]

    makers = {
        "piqa": lambda n: {"goal": text(), "sol1": text(), "sol2": text(), "label": n % 2},
        "winogrande": lambda n: {
            "sentence": f"{text()} _ {text()}",
            **dict(zip(("option1", "option2"), texts(2), strict=True)),
            "answer": str(n % 2 + 1),
        },
        "ai2_arc": lambda n: {
            "question": text(),
            "choices": {"text": texts(3), "label": list("ABC")},
            "answerKey": "ABC"[n % 3],
        },
        "mmlu": lambda n: {"question": text(), "choices": texts(4), "answer": n % 4},
        "lambada": lambda n: {"text": sentence(generator, 3, 6)},
        "wikitext": lambda n: {"page": sentence(generator, 1, 150)},
    }
    [make] = (each for name, each in makers.items() if name in path)
    return [make(n) for n in range(4)]


@pytest.mark.slow
def test_the_harness_own_tasks_get_its_scores_with_a_tokenizer_that_adds_a_bos(
    tmp_path, capsys, monkeypatch
):
    import datasets
    from lm_eval.tasks import TaskManager

    def load_dataset(path, name=None, **_):
        splits = "train", "dev", "validation", "test"
        rows = {each: published_rows(path, random.Random(f"{name}{each}")) for each in splits}
        return datasets.DatasetDict({k: datasets.Dataset.from_list(v) for k, v in rows.items()})

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    save_reference(tmp_path, "llama3", tokenizer=False)
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([f" {each}" for each in WORDS], 290, 1, False, ["<s>", "</s>"])
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", 0)]
    )
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings | {"eos_token": "</s>"}))

    # Among these are a tag, a group, and a task whose contexts differ while its choice is fixed.
    names, manager = (
        ["piqa", "winogrande", "ai2_arc", "mmlu_other", "lambada_openai"],
        TaskManager(),
    )
    for tasks, shots in ((names, 2), (["wikitext"], 0)):
        expected, answers = theirs(tmp_path, tasks, 96, manager, num_fewshot=shots)
        with mock.patch("titanlite.evaluation.harness.TaskManager", lambda: manager):
            metrics, scores, _ = ours(
                capsys, tmp_path, tasks, 96, "--validation.num_fewshot", shots
            )
        assert metrics == pytest.approx(expected, rel=1e-4)
        if shots:
            assert sorted(scores) == pytest.approx(sorted(each for each, _ in answers), rel=1e-5)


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
    openings = [{"context": "", "rest": each} for each in ("A cat", "<|endoftext|>A cat")]
    tasks = [task(tmp_path, "openings", openings, LAST_WORD)]
    (_, answers), (_, scores, _) = theirs(model, tasks, 2048), ours(capsys, model, tasks, 2048)
    np.testing.assert_allclose(scores, [each[0] for each in answers], atol=2e-4)
