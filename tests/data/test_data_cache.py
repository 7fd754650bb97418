"""Text is tokenized once, whatever happens to the process or the cache. Token files are checked once."""

import json
import multiprocessing
import os
import re
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
from data_helpers import all_tokens, corpus, documents, jsonl, packed, run, tokens_of, write

from titanlite.data import formats, load_tokenizer, progress, shards, tokenizing
from titanlite.data.tokenizer import ByteTokenizer
from titanlite.errors import ConfigError

TEXTS = documents(90)
FORMAT_1 = Path(__file__).parent / "format_1"


@pytest.fixture
def job(tmp_path, monkeypatch):
    """Three files that make a shard each."""
    monkeypatch.setattr(tokenizing, "SHARD_BYTES", 100)
    for i in range(3):
        write(tmp_path / "data" / f"{i}.jsonl", jsonl(TEXTS[30 * i : 30 * i + 30]))
    return tmp_path / "data", "--data.cache_folder", tmp_path / "cache"


@pytest.fixture
def encoded(tmp_path, monkeypatch):
    """Gives the documents that any process has tokenized since it was last called."""
    record, encode = write(tmp_path / "encoded", ""), ByteTokenizer.encode_batch

    def spy(self, texts):
        if os.environ.get("DIE_AT") in texts:
            os.kill(os.getpid(), signal.SIGKILL)
        with record.open("a") as file:
            file.write("".join(text + "\n" for text in texts))
        return encode(self, texts)

    def take():
        texts = record.read_text().split()
        record.write_text("")
        return texts

    monkeypatch.setattr(ByteTokenizer, "encode_batch", spy)
    return take


def in_processes(count, function):
    processes = [multiprocessing.get_context("fork").Process(target=function) for _ in range(count)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    return [process.exitcode for process in processes]


def test_only_what_changed_is_tokenized_again(job, encoded, tmp_path):
    assert tokens_of(*job) == packed(TEXTS) and encoded() == TEXTS
    assert (
        tokens_of(shutil.copytree(job[0], tmp_path / "copy"), *job[1:]) == packed(TEXTS)
        and encoded() == []
    )
    file = job[0] / "1.jsonl"
    before, changed = file.stat(), [text.replace("d40:", "D40:") for text in TEXTS]
    file.write_bytes(jsonl(changed[30:60]))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))  # as rsync leaves it
    assert tokens_of(*job) == packed(changed) and encoded() == changed[30:60]


def test_the_column_is_part_of_the_key(tmp_path):
    path = write(tmp_path / "a.jsonl", '{"text": "a", "title": "b"}')
    assert tokens_of(path) == packed("a") and tokens_of(path, "--data.text_column title") == packed(
        "b"
    )


def test_a_later_start_reads_no_text_and_no_tokens(job, tmp_path, monkeypatch):
    np.save(tmp_path / "a.npy", np.arange(99))
    expected = tokens_of(*job), tokens_of(tmp_path / "a.npy")
    for module, name in [(shards, "_scan"), (tokenizing, "_sha256"), (formats, "opened")]:
        monkeypatch.delattr(module, name)
    assert (tokens_of(*job), tokens_of(tmp_path / "a.npy")) == expected


def test_ranks_that_start_together_share_one_build(job, encoded):
    assert in_processes(4, lambda: sys.exit(tokens_of(*job) != packed(TEXTS))) == [0] * 4
    assert sorted(encoded()) == sorted(TEXTS)


def test_a_killed_build_keeps_its_finished_shards(job, encoded, monkeypatch):
    monkeypatch.setenv("DIE_AT", TEXTS[45])
    assert in_processes(1, lambda: tokens_of(*job)) == [-signal.SIGKILL]
    assert encoded() == TEXTS[:30] and list(job[2].rglob("*.partial"))
    monkeypatch.delenv("DIE_AT")
    assert tokens_of(*job) == packed(TEXTS) and encoded() == TEXTS[30:]
    assert not list(job[2].rglob("*.partial"))


@pytest.mark.parametrize(
    ("pattern", "damage"),
    [
        ("*.npy", Path.unlink),
        ("*.npy", lambda path: path.write_bytes(path.read_bytes()[:-8])),
        ("*.npy", lambda path: path.write_bytes(path.read_bytes()[:-8] + bytes(8))),
        ("*.json", lambda path: path.write_bytes(b"")),
    ],
)
def test_a_damaged_cache_is_made_again(job, pattern, damage):
    tokens_of(*job)
    for path in list(job[2].rglob(pattern)):
        damage(path)
    assert tokens_of(*job) == packed(TEXTS)


def test_a_file_that_grows_during_the_build_is_refused(job, monkeypatch):
    def read_rows(file, column):
        write(file.name, jsonl(TEXTS))
        return formats.read_rows(file, column)

    monkeypatch.setattr(tokenizing, "read_rows", read_rows)
    with pytest.raises(ConfigError, match="changed while it was being read"):
        tokens_of(*job)


def test_a_cache_that_cannot_be_written_names_its_setting(job):
    with pytest.raises(ConfigError, match=r"cannot be written.*data\.cache_folder"):
        tokens_of(job[0], "--data.cache_folder", job[0] / "0.jsonl")


@pytest.mark.parametrize("terminal", [False, True])
def test_progress_is_shown_inside_one_long_document(tmp_path, monkeypatch, capsys, terminal):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    monkeypatch.setenv("TERM", "xterm")
    corpus("--data.cache_folder cache --training.dataset", write("a.txt", "word " * 840_000))
    shown = capsys.readouterr().err
    assert re.search(r"Tokenizing a.txt.* 2\d%", shown) and ("of 4 MB" in shown) != terminal


def test_a_token_folder_and_a_position_of_format_1_stay_valid():
    """The files in format_1 are never written again: users hold their like."""
    data = corpus("--training.seq_len 4 --training.dataset", FORMAT_1 / "tokens")
    assert all_tokens(data) == packed(
        ["The first document.", "Le deuxième.", "And the third, which is the last."]
    )
    saved = json.loads((FORMAT_1 / "position.json").read_text())
    assert run(data, 3, batch=4, state=saved["state"])[0].tolist() == saved["next_batches"]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "00000.npy").unlink(), "is damaged"),
        (
            lambda folder: np.save(folder / "00000.npy", np.ones(99, "u2")),
            "does not match its checksum",
        ),
        (lambda folder: write(folder / "titanlite_tokens.json", '{"format": 2}'), "has format 2"),
    ],
)
def test_a_damaged_token_folder_is_refused(tmp_path, damage, message):
    damage(folder := shutil.copytree(FORMAT_1 / "tokens", tmp_path / "tokens"))
    with pytest.raises(ConfigError, match=message):
        tokens_of(folder)


def test_a_token_folder_needs_the_tokenizer_that_made_it():
    name = "HuggingFaceTB/SmolLM2-135M"
    with pytest.raises(ConfigError, match="made with another tokenizer"):
        tokens_of(
            FORMAT_1 / "tokens",
            "--model.tokenizer_path",
            name,
            vocab_size=load_tokenizer(name).vocab_size,
        )
