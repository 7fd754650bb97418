"""A model that was taught to chat answers in `generate --chat`, and in transformers' pipeline."""

import json
import shutil

import pytest
import transformers
from chat_templates import (
    CHATML,
    LLAMA2,
    LLAMA3,
    SMOL,
    byte_level_folder,
    sentencepiece_folder,
    talk,
)
from harness import metrics, words
from hf_jobs import train, trained
from hf_models import command, refused, save_reference

from titanlite.config import load_config
from titanlite.errors import ConfigError

ANSWERS = {"Hi": "Ho", "Sky?": "Blue"}
OTHER = CHATML.replace("<|im_end|>", "<|eot|>")
QUIET = "--metrics.no-enable_tensorboard --validation.generate_samples 0 --validation.no-enable --metrics.log_freq 1"


def conversations(folder):
    rows = [talk(f"user:{question}", f"assistant:{text}") for question, text in ANSWERS.items()]
    rows.append(talk("system:Loud", "user:Hi", "assistant:HO"))
    path = folder / "chats.jsonl"
    path.write_text("".join(json.dumps({"messages": each}) + "\n" for each in rows))
    return path


def go_on(source, folder, *flags):
    job = "--training.seq_len 128 --training.local_batch_size 1 --training.steps 1 --optimizer.lr 0"
    place = ("--checkpoint.initial_load_path", source, "--job.dump_folder", folder)
    with trained(load_config(words(QUIET, job, "--checkpoint.enable", *place, *flags))):
        return folder


def ask(capsys, model, question, *flags):
    return command(
        capsys, "generate", model, "--chat", "--prompt", question, "--temperature=0", *flags
    )


def exported(capsys, run):
    command(capsys, "export", run, run / "model")
    return run / "model"


def settings(folder, name):
    return json.loads((folder / f"{name}.json").read_text())


@pytest.fixture(scope="module")
def taught(tmp_path_factory):
    """A base model with settings of its own, and a run that taught it a template that is gone."""
    folder = tmp_path_factory.mktemp("taught")
    save_reference(base := folder / "base", "llama2", tokenizer=False)
    named = [{"name": "default", "template": OTHER}, {"name": "tool_use", "template": OTHER}]
    byte_level_folder(base, chat_template=named, pad_token="<s>")
    (base / "generation_config.json").write_text(
        '{"eos_token_id": 1, "min_p": 0.1, "do_sample": true}'
    )
    (template := folder / "chat.jinja").write_text(CHATML)
    flags = ("--training.dataset", data := conversations(folder), "--data.chat_template", template)
    rate = "--optimizer.lr 0.01 --lr_scheduler.warmup_steps 2 --training.steps 40"
    go_on(
        base,
        folder / "run",
        *flags,
        rate,
        "--validation.enable --validation.freq 40 --validation.dataset",
        data,
    )
    template.unlink()
    return folder


def test_the_taught_answers_come_from_the_checkpoint_alone(taught, capsys, tmp_path):
    run = shutil.copytree(taught / "run", tmp_path / "run")
    model = exported(capsys, run)
    pipeline = transformers.pipeline("text-generation", model)
    for question, text in ANSWERS.items():
        assert ask(capsys, run, question) == ask(capsys, model, question) == f"{text}\n"
        [reply] = pipeline(talk(f"user:{question}"), do_sample=False)
        assert reply["generated_text"][-1] == {"role": "assistant", "content": text}
    assert ask(capsys, run, "Hi", "--system", "Loud") == "HO\n"
    assert pipeline.tokenizer.chat_template == CHATML and pipeline.tokenizer.pad_token == "<s>"
    assert "chat_template" not in settings(model, "tokenizer_config")
    assert settings(model, "generation_config") == {
        "eos_token_id": [3, 1],
        "min_p": 0.1,
        "do_sample": True,
    }
    assert settings(model, "config")["eos_token_id"][0] == 3
    assert not list(model.glob("titanlite*"))
    loss = float(command(capsys, "evaluate", run).split()[1])
    assert loss == pytest.approx(metrics(run, "val_loss")[40], abs=1e-5)


def test_later_runs_keep_the_template_unless_they_bring_another(taught, capsys, tmp_path):
    data, run = ("--training.dataset", taught / "chats.jsonl"), taught / "run"
    (text := tmp_path / "text.txt").write_text("Plain text. " * 100)
    on_text = go_on(run, tmp_path / "text", "--training.dataset", text)
    again = go_on(on_text, tmp_path / "again", *data, "--model.tokenizer_path", taught / "base")
    assert metrics(again)[1] == pytest.approx(metrics(run, "val_loss")[40], abs=1e-5)
    assert (exported(capsys, on_text) / "chat_template.jinja").read_text() == CHATML

    (tmp_path / "other.jinja").write_text(OTHER)
    changed = go_on(
        run, tmp_path / "changed", *data, "--data.chat_template", tmp_path / "other.jinja"
    )
    assert (exported(capsys, changed) / "chat_template.jinja").read_text() == OTHER
    assert settings(changed / "model", "generation_config")["eos_token_id"] == [6, 1]

    tokenizer = byte_level_folder(tmp_path / "tokenizer", chat_template=LLAMA3)
    brought = go_on(run, tmp_path / "brought", *data, "--model.tokenizer_path", tokenizer)
    theirs = transformers.AutoTokenizer.from_pretrained(exported(capsys, brought))
    assert theirs.chat_template == LLAMA3
    assert settings(brought / "model", "generation_config")["eos_token_id"] == [6, 7, 1]


def test_a_marker_of_many_tokens_and_a_resume(tmp_path, capsys, log):
    (template := tmp_path / "chat.jinja").write_text(CHATML)
    run, given = tmp_path / "run", ("--data.chat_template", template)
    job = (
        "--training.seq_len 256 --training.local_batch_size 1 --optimizer.lr 0.01",
        "--training.dataset",
        conversations(tmp_path),
    )
    job += ("--lr_scheduler.total_steps 60",)
    train(run, *job, *given, "--training.steps 59")
    assert 'pipeline needs stop_sequence="<|im_end|>"' in log.text

    template.write_text(OTHER)
    with pytest.raises(ConfigError, match=r"data\.chat_template"):
        train(run, *job, *given, "--training.steps 60")
    template.unlink()
    with pytest.raises(ConfigError, match="Without the key, the model's own template is used"):
        train(run, *job, *given, "--training.steps 60")
    train(run, *job, "--training.steps 60")

    assert ask(capsys, run, "Sky?") == "Blue\n"
    pipeline = transformers.pipeline("text-generation", exported(capsys, run))
    [reply] = pipeline(talk("user:Sky?"), do_sample=False, stop_sequence="<|im_end|>")
    assert reply["generated_text"][-1]["content"] == "Blue<|im_end|>"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "tokenizer", "template"),
    [
        ("mixture", byte_level_folder, LLAMA3),
        ("qwen2", byte_level_folder, CHATML),
        ("llama3", sentencepiece_folder, LLAMA2),
    ],
    ids=["mixture", "qwen2", "sentencepiece"],
)
def test_every_kind_of_model_chats_from_a_token_folder_to_an_average(
    tmp_path, capsys, kind, tokenizer, template
):
    save_reference(base := tmp_path / "base", kind, tokenizer=False)
    (base / "generation_config.json").unlink()
    tokenizer(base)
    # The byte-level tokenizer would encode two line breaks otherwise in a prompt than in training.
    template = template.replace("strftime_now('%d %b %Y')", "''").replace(r"\n\n", r"\n")
    (file := tmp_path / "chat.jinja").write_text(template)
    given = ("--data.chat_template", file, "--training.dataset")
    tokens, run = tmp_path / "tokens", tmp_path / "run"
    command(
        capsys,
        "tokenize",
        "--model.tokenizer_path",
        base,
        *given,
        conversations(tmp_path),
        "--out",
        tokens,
    )
    job = "--optimizer.lr 0.01 --lr_scheduler.warmup_steps 2 --training.steps 40 --training.seq_len 256"
    go_on(base, run, *given, tokens, job, "--checkpoint.interval 38 --checkpoint.last_save_in_hf")
    file.unlink()
    command(capsys, "average", *run.glob("checkpoint/step-*"), "--out", mean := tmp_path / "mean")
    for model in (run / "checkpoint/hf-40", exported(capsys, mean)):
        pipeline = transformers.pipeline("text-generation", model)
        assert pipeline.tokenizer.chat_template == template
        [reply] = pipeline(talk("user:Sky?"), do_sample=False)
        answer = reply["generated_text"][-1]["content"]
        assert answer.strip() == "Blue" and ask(capsys, mean, "Sky?") == f"{answer}\n"


def test_an_added_end_token_that_is_not_special_gets_a_warning(tmp_path, capsys, log):
    theirs = transformers.AutoTokenizer.from_pretrained(byte_level_folder(tmp_path / "tokenizer"))
    theirs.add_tokens(["<end>"])
    theirs.save_pretrained(tmp_path / "tokenizer")
    (template := tmp_path / "chat.jinja").write_text(CHATML.replace("<|im_end|>", "<end>"))
    flags = ("--data.chat_template", template, "--model.tokenizer_path", tmp_path / "tokenizer")
    job = "--training.steps 1 --training.seq_len 64 --model.vocab_size 320 --training.dataset"
    train(run := tmp_path / "run", *flags, job, conversations(tmp_path))
    assert "one way before an answer" not in log.text
    assert '"<end>", which the tokenizer does not mark as special' in log.text
    assert settings(exported(capsys, run), "generation_config")["eos_token_id"] == [310, 1]


def test_a_template_without_conversations_is_kept(tmp_path, capsys, log):
    (template := tmp_path / "chat.jinja").write_text(
        "{% for m in messages %}{{ m.role }}:{{ m.content }}{{ eos_token }}{% endfor %}"
    )
    train(tmp_path, "--training.steps 1 --data.chat_template", template)
    assert "No training source holds conversations" in log.text
    assert 'does not write "assistant:" under add_generation_prompt' in log.text
    model = exported(capsys, tmp_path)
    assert (model / "chat_template.jinja").read_text() == template.read_text()
    assert settings(model, "generation_config")["eos_token_id"] == 256


def test_mistakes_with_chat(tmp_path, capsys):
    save_reference(tmp_path, "llama2")
    assert "has no chat template" in refused(capsys, "generate", tmp_path, "--chat", "--prompt=Hi")
    assert "--chat needs a message" in refused(capsys, "generate", tmp_path, "--chat")
    assert "Add --chat" in refused(capsys, "generate", tmp_path, "--system=x")


@pytest.mark.slow
def test_a_published_model_answers_as_in_transformers(capsys):
    question = "What is the capital of France?"
    pipeline = transformers.pipeline("text-generation", SMOL, dtype="float32")
    [reply] = pipeline(talk(f"user:{question}"), do_sample=False, max_new_tokens=30)
    expected = reply["generated_text"][-1]["content"]
    assert (
        "Paris" in expected
        and ask(capsys, SMOL, question, "--max-new-tokens=30") == f"{expected}\n"
    )
