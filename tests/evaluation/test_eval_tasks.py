"""Task files, against transformers run on one text at a time."""

import gzip
import json
import os
import sys

import numpy as np
import pytest
import torch
from chats import TEMPLATE, chat_file, chats
from eval_jobs import data_flags, items, jsonl, recording, sets, trained
from flags import case
from harness import metrics, tiny, titanlite, token_file, words
from huggingface.hf_jobs import logits
from huggingface.hf_models import command, refused, save_reference

from titanlite.data import load_tokenizer
from titanlite.errors import ConfigError
from titanlite.evaluation import progress, tasks
from titanlite.evaluation.packing import Query, pack

GOOD = {"context": "Snow is", "choices": ["cold", "hot"], "answer": 0}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return folder, save_reference(folder, "qwen3 with all")  # it has sliding windows


def scores(capsys, folder, *flags):
    return json.loads(command(capsys, "evaluate", folder, "--json", *flags))


def by_hand(forward, rows, length=2048):
    """Return each item's log-probabilities, for a model of bytes."""
    found = []
    for row in rows:
        context, own = row["context"].rstrip().encode(), []
        for choice in row["choices"]:
            whole = f"{row['context']} {choice}".encode()
            ids = torch.tensor([*([] if context else [256]), *whole][-length - 1 :])
            picked = forward(ids[None, :-1])[0].log_softmax(1).gather(1, ids[1:, None])
            own.append(picked[len(context) - len(whole) :].sum().item())
        found.append(own)
    return found


@pytest.mark.parametrize("length", [2048, 20])
def test_a_file_gets_the_scores_of_transformers(model, tmp_path, capsys, length):
    (folder, reference), rows = model, items(31, context=(0, 6))
    flags = "--validation.tasks", jsonl(tmp_path / "my.quiz.jsonl", rows), "--validation.seq_len"
    with recording() as found:
        result = scores(capsys, folder, *flags, length)
    expected = by_hand(lambda ids: reference(ids).logits, rows, length)
    np.testing.assert_allclose(found[0][0], np.concatenate(expected), rtol=1e-5)
    right = [
        [np.argmax(each / np.array(by)) == row["answer"] for by in (1, [*map(len, row["choices"])])]
        for row, each in zip(rows, expected, strict=True)
    ]
    acc, acc_norm = np.mean(right, axis=0)
    assert result == {"task/my.quiz/acc": acc, "task/my.quiz/acc_norm": acc_norm}


@pytest.mark.parametrize(
    "code",
    [
        "--model.block huggingface.hf_jobs:ShiftBlock",  # it looks back, and must see no other choice
        "--model.converters eval_jobs:scale_logits",
    ],
)
def test_a_users_own_model_is_scored_as_it_is_trained(tmp_path, code):
    flags = f"{code} --optimizer.lr 0.03 --validation.seq_len 64"
    with recording() as found:
        trainer = trained(tiny(*data_flags(tmp_path), flags, "--job.dump_folder", tmp_path / "run"))
    expected = by_hand(lambda ids: logits(trainer, ids), items(23))
    np.testing.assert_allclose(found[-1][0], np.concatenate(expected), rtol=1e-5)


def test_shared_beginnings_are_computed_once_and_rows_of_one_length_go_together():
    generator = np.random.default_rng(0)
    examples, queries = generator.integers(1000, size=300), []
    for number in range(10):  # a few-shot task whose choices are single tokens
        question = [*examples, number, *generator.integers(1000, size=19)]
        queries += [Query(np.array([*question, letter]), 1) for letter in range(4)]
    [tree] = pack(queries, 1024, trees=True)
    assert tree.ids.shape == (1, 300 + 10 * 20) and len(tree.places) == 40
    assert [each.ids.shape for each in pack(queries, 1024, trees=False)][-2:] == [
        (3, 320),
        (1, 320),
    ]
    apart = [Query(np.full(size + 1, n), size) for n, size in enumerate([8, 50, 9, 49, 10, 7])]
    passes = pack(apart, 100, trees=True)
    assert [(each.ids.shape, each.branches) for each in passes] == [
        ((2, 50), False),
        ((4, 10), False),
    ]


def test_a_file_as_people_save_it_gives_the_same_result(model, tmp_path, capsys):
    rows = items(9)
    expected = scores(capsys, model[0], "--validation.tasks", jsonl(tmp_path / "q.jsonl", rows))
    untidy = [
        {
            "Answer": float(row["answer"]),
            "id": 1,
            "CONTEXT ": row["context"],
            "choices": row["choices"],
        }
        for row in rows
    ]
    text = "\ufeff\r\n" + "\r\n\r\n".join(json.dumps(row, ensure_ascii=False) for row in untidy)
    variants = {
        "q.JSONL": text.encode(),
        "q.ndjson.gz": gzip.compress(text.encode()),
        "q.json": json.dumps(rows, indent=2).encode(),
    }
    for name, content in variants.items():
        (tmp_path / name).write_bytes(content)
        assert scores(capsys, model[0], "--validation.tasks", tmp_path / name) == expected
    longer = jsonl(tmp_path / "q.jsonl", rows + items(5, seed=1))
    assert (
        scores(capsys, model[0], "--validation.tasks", longer, "--validation.task_limit", 9)
        == expected
    )


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (GOOD | {"answer": 2}, "line 3 has the answer 2, and needs .* from 0 to 1"),
        (GOOD | {"answer": -1}, "line 3 has the answer -1"),
        (GOOD | {"answer": "1"}, 'line 3 has the answer "1"'),
        (GOOD | {"answer": True}, "line 3 has the answer true"),
        (GOOD | {"answer": [0]}, r"line 3 has the answer \[0\]"),
        (GOOD | {"choices": "ab"}, 'line 3 has the choices "ab"'),
        (GOOD | {"choices": ["a"]}, "line 3 .* two or more"),
        (GOOD | {"choices": ["a", 2]}, "line 3 has the choice 2"),
        (GOOD | {"choices": ["a", ""]}, 'line 3 has the choice ""'),
        (GOOD | {"context": None}, "line 3 has the context null"),
        (GOOD | {"context": "\ud800"}, "line 3 has half of a"),
        ({"question": "?"}, 'line 3 has no "context"'),
        ("text", "line 3 is not an object"),
        (GOOD | {"choices": ["a", "b" * 40]}, "line 3 has a choice of 41 tokens.* at least 41"),
    ],
)
def test_a_bad_row_is_refused_with_its_file_and_line(tmp_path, row, message):
    (path := tmp_path / "bad.jsonl").write_text(f"{json.dumps(GOOD)}\n\n{json.dumps(row)}\n")
    with pytest.raises(ConfigError, match=rf"bad\.jsonl[:,] {message}"):
        tasks._open_tasks(tiny("--validation.tasks", path), load_tokenizer("bytes"), 320, 32)


def test_every_fault_is_reported_before_the_first_step(tmp_path, monkeypatch, log):
    def start(*flags):
        with pytest.raises(ConfigError) as refusal:
            trained(tiny(*data_flags(tmp_path), "--job.dump_folder", tmp_path / "run", *flags))
        assert "step:" not in log.text
        return str(refusal.value)

    (tmp_path / "other").mkdir()
    (broken := tmp_path / "broken.jsonl").write_text(f"{json.dumps(GOOD)}\n{{]\n")
    files = tmp_path / "quiz.jsonl", jsonl(tmp_path / "other/quiz.jsonl", [GOOD])
    message = start("--validation.tasks", *files, broken, jsonl(tmp_path / "empty.jsonl", []))
    for part in (
        "the task quiz twice",
        "broken.jsonl: the record at line 2",
        "empty.jsonl has no rows",
    ):
        assert part in message
    assert "no such local file" in start("--validation.tasks", tmp_path / "absent.jsonl")
    assert "num_fewshot is for tasks of" in start("--validation.num_fewshot 2")
    assert "cannot be tokenized" in start("--training.dataset", token_file(tmp_path))
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    assert "pip install 'titanlite[eval]'" in start("--validation.tasks piqa")


def test_a_run_with_tasks_alone_logs_them_and_evaluate_repeats_them(
    tmp_path, capsys, log, monkeypatch
):
    monkeypatch.setattr(progress, "FIRST_SECONDS", 0)
    flags = (
        "--validation.sets [] --validation.local_batch_size 1 --checkpoint.enable --job.dump_folder"
    )
    run, rows = tmp_path / "run", items(5, context=(9, 12))
    other = jsonl(tmp_path / "other.jsonl", rows)
    trainer = trained(tiny(*data_flags(tmp_path), flags, run, "--validation.tasks", other))
    assert "The task other has 5 items of more than 32 tokens" in log.text
    assert "other.jsonl, line 1. validation.seq_len = " in log.text
    assert "Scoring the tasks: " in log.text and "validate step:  4  task/other/acc: " in log.text
    assert scores(capsys, run) | {"step": 4} == trainer.records.rows()[-1]
    acc, acc_norm = (metrics(run, f"task/other/{each}")[4] for each in ("acc", "acc_norm"))
    plain = f"task/other/acc: {acc:.5g}  task/other/acc_norm: {acc_norm:.5g}\n"
    assert command(capsys, "evaluate", run) == plain
    named = scores(capsys, run, "--validation.tasks", tmp_path / "quiz.jsonl")
    assert list(named) == ["task/quiz/acc", "task/quiz/acc_norm"]


@pytest.mark.parametrize(
    ("flags", "warning"),
    [
        ("--validation.tasks '' --validation.task_limit 3", "task_limit and num_fewshot are not"),
        ("--validation.sets [] --validation.samples 3", "task_limit limits the tasks"),
    ],
)
def test_a_limit_on_nothing_gets_a_warning(tmp_path, log, flags, warning):
    trained(tiny(*data_flags(tmp_path), flags, "--job.dump_folder", tmp_path / "run"))
    assert warning in log.text


def test_evaluate_repeats_the_row_of_a_mixture_that_learnt_conversations(tmp_path, capsys):
    talk = chat_file(tmp_path, chats(9, "held out", 1), "held.jsonl")
    text = jsonl(tmp_path / "text.jsonl", [{"text": "Some text. " * 9}])
    (template := tmp_path / "chat.jinja").write_text(TEMPLATE)
    named = sets(talk=talk, text=text)
    config = case(
        "moe",
        *("--training.dataset", chat_file(tmp_path, chats(40)), "--data.chat_template", template),
        *(named, "--validation.tasks", quiz := jsonl(tmp_path / "q.jsonl", items(9))),
        "--training.seq_len 64 --validation.seq_len 48 --validation.task_limit 4",
        *("--checkpoint.enable --job.dump_folder", run := tmp_path / "run"),
    )
    row = trained(config).records.rows()[-1]
    template.unlink()
    assert scores(capsys, run) | {"step": 4} == pytest.approx(row) and len(row) == 9
    # What the flags name is scored alone and whole, at the length of the run's validation.
    only_sets = scores(capsys, run, *words(named))
    assert only_sets == pytest.approx(
        {k: row[k] for k in row if not k.startswith(("task", "step"))}
    )
    with recording() as found:
        assert list(scores(capsys, run, "--validation.tasks", quiz)) == list(row)[-2:]
    assert len(found[0][0]) == sum(len(each["choices"]) for each in items(9))


def test_tasks_turn_validation_on_unless_it_is_turned_off(tmp_path):
    assert tiny("--validation.tasks a.jsonl").validation.enable
    assert not tiny("--validation.tasks a.jsonl --validation.no-enable").validation.enable
    (file := tmp_path / "job.toml").write_text(
        '[validation]\nenable = false\ntasks = ["~/a.jsonl"]'
    )
    off = tiny("--job.config_file", file).validation
    assert (off.enable, off.tasks) == (False, [os.path.expanduser("~/a.jsonl")])
    assert tiny("--job.config_file", file, "--validation.tasks b,c").validation.enable


def test_a_broken_model_has_no_score(tmp_path, capsys):
    reference = save_reference(tmp_path, "llama2")
    reference.model.norm.weight[0] = torch.nan
    reference.save_pretrained(tmp_path)
    result = scores(capsys, tmp_path, "--validation.tasks", jsonl(tmp_path / "q.jsonl", [GOOD]))
    assert result == {"task/q/acc": None, "task/q/acc_norm": None}


def test_a_token_without_a_row_is_refused(tmp_path):
    config = tiny("--validation.tasks", jsonl(tmp_path / "q.jsonl", [GOOD]))
    with pytest.raises(ConfigError, match=r"q\.jsonl, line 1 has the token id 119"):
        tasks._open_tasks(config, load_tokenizer("bytes"), 119, 32)


def test_a_checkpoint_cannot_have_a_yaml_file_run(tmp_path, capsys):
    flags = "--validation.no-enable --validation.tasks theirs.yaml --training.steps 1 --checkpoint.enable"
    trained(tiny(*data_flags(tmp_path), flags, "--job.dump_folder", tmp_path / "run"))
    assert "theirs.yaml, and a task's YAML file can run code" in refused(
        capsys, "evaluate", tmp_path / "run"
    )


@pytest.mark.slow
def test_under_torchrun_stdout_has_one_object_and_nothing_else(model, tmp_path, capsys):
    (tmp_path / "noisy.py").write_text(
        "import os\ndef talk(model):\n    print('Python')\n    os.write(1, b'C')\n"
    )
    flags = "--validation.tasks", jsonl(tmp_path / "q.jsonl", items(9))
    program = sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"
    done = titanlite(
        "-m titanlite evaluate",
        model[0],
        *flags,
        "--json --model.converters noisy:talk",
        program=program,
        cwd=tmp_path,
    )
    assert json.loads(done.stdout) == scores(capsys, model[0], *flags)
