"""Runs and token folders of format 1 keep their ids, where today's rule gives others.

format_1/ was written by commit bd9d450. The run "warm" began from a model whose tokenizer names a
BOS and never adds it. The run "scratch" used pieces/, a SentencePiece model with added tokens.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import transformers
from harness import metrics, words
from hf_jobs import trained
from hf_models import command

from titanlite.checkpoint.store import find_checkpoint
from titanlite.config import load_config
from titanlite.data import load_tokenizer, open_data, packing

FIXTURE = Path(__file__).with_name("format_1")
RUNS = json.loads((FIXTURE / "runs.json").read_text())
DOCS = [json.loads(line)["text"] for line in (FIXTURE / "docs.jsonl").read_text().splitlines()]
TOKENIZERS = {"warm": "warm/checkpoint/step-2/tokenizer", "scratch": "pieces"}


@pytest.fixture(autouse=True)
def copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURE, tmp_path / "copy"))


def old_ids(run):
    return np.load(f"{run}/tokens/00000.npy").tolist()


def ids_of(corpus):
    content = corpus.parts[0].content
    content.read(0, ids := np.empty(len(content), np.int64))
    return ids.tolist()


@pytest.mark.parametrize("run", RUNS)
def test_a_run_resumes_and_is_exported_with_the_ids_that_it_had(run, capsys):
    assert packing.pack(load_tokenizer(TOKENIZERS[run]), DOCS).tolist() != old_ids(run)
    flags = RUNS[run]["flags"], "--job.dump_folder", run
    for steps in (3, 4):  # the second launch resumes from a checkpoint of today's format
        with trained(
            load_config(words(*flags, "--lr_scheduler.total_steps 4 --training.steps", steps))
        ) as trainer:
            assert ids_of(trainer.corpus) == old_ids(run)
        assert metrics(run)[steps] == pytest.approx(RUNS[run]["losses"][steps - 1], abs=1e-5)
    for step in (2, 4):
        command(capsys, "export", f"{run}/checkpoint/step-{step}", out := f"out{step}")
        theirs = transformers.AutoTokenizer.from_pretrained(out)
        assert [
            n for text in DOCS for n in [*theirs(text).input_ids, theirs.eos_token_id]
        ] == old_ids(run)


@pytest.mark.parametrize("run", RUNS)
def test_a_token_folder_opens_and_cached_tokens_are_not_reused(run, log):
    config = load_config(
        words("--training.seq_len 16 --validation.no-enable --training.dataset", f"{run}/tokens")
    )
    tokenizer = load_tokenizer(TOKENIZERS[run])
    corpus = open_data(config, tokenizer, vocab_size=300)
    assert ids_of(corpus) == old_ids(run) and corpus.parts[0].separator == old_ids(run)[-1]
    assert "made by an earlier titanlite" in log.text
    text = config.replace({"training.dataset": "docs.jsonl"})
    earlier = load_tokenizer(TOKENIZERS[run], find_checkpoint(run).state["tokenizer"])
    assert ids_of(open_data(text, earlier, vocab_size=300)) == old_ids(run)
    theirs = transformers.AutoTokenizer.from_pretrained(TOKENIZERS[run])
    expected = [n for each in DOCS for n in [*theirs(each).input_ids, theirs.eos_token_id]]
    assert ids_of(open_data(text, tokenizer, vocab_size=300)) == expected


def test_a_checkpoint_is_scored_with_its_ids_when_its_tokenizer_is_named(capsys):
    flags = "--validation.dataset docs.jsonl --model.tokenizer_path pieces"
    printed = command(capsys, "evaluate", "scratch", *flags.split())
    assert printed.endswith(f"tokens: {len(old_ids('scratch')) - 1}\n")
    assert len(packing.pack(load_tokenizer("pieces"), DOCS)) != len(old_ids("scratch"))


def test_a_new_run_from_an_old_checkpoint_keeps_the_ids_that_the_model_learnt():
    flags = RUNS["warm"]["flags"], "--checkpoint.initial_load_path warm --training.steps 1"
    with trained(load_config(words(*flags, "--job.dump_folder new"))) as trainer:
        assert ids_of(trainer.corpus) == old_ids("warm")


def test_naming_the_original_folder_moves_a_model_to_todays_ids(log):
    flags = RUNS["scratch"]["flags"], "--checkpoint.initial_load_path scratch --training.steps 1"
    with trained(load_config(words(*flags, "--job.dump_folder new"))) as trainer:
        assert ids_of(trainer.corpus) == packing.pack(load_tokenizer("pieces"), DOCS).tolist()
    assert "otherwise than that model's own" in log.text
