"""`titanlite tokenize`, and training on what it leaves."""

import math
import os
import shutil
import sys

import pytest
import sentencepiece
from data_helpers import documents, jsonl, packed, tokens_of, write
from harness import TINY, metrics, titanlite, words

from titanlite.cli import tokenize
from titanlite.data import tokenizing
from titanlite.errors import ConfigError


@pytest.fixture
def text(tmp_path):
    return write(tmp_path / "a.jsonl", jsonl([*documents(200), None]))


def test_tokenize_fills_the_cache_and_writes_a_folder(tmp_path, text, monkeypatch):
    done = titanlite("tokenize --training.dataset", text, "--out", tmp_path / "tokens")
    assert done.stdout.splitlines()[1].split()[2:] == [
        "200",
        "1",
        f"{len(packed(documents(200))):,}",
    ]
    monkeypatch.delattr(tokenizing, "read_rows")
    assert tokens_of(text) == tokens_of(tmp_path / "tokens") == packed(documents(200))


def test_bad_input_ends_with_status_2_and_no_traceback(text):
    done = titanlite("tokenize --data.text_column body --training.dataset", text, status=2)
    assert 'The columns are ["text"]' in done.stderr and "Traceback" not in done.stderr


def test_a_trained_vocabulary_has_the_size_asked_for_and_loses_nothing(tmp_path, text):
    tokenize.main(
        words(
            "--vocab-size 285 --training.dataset",
            text,
            "--train-vocab",
            tmp_path / "new" / "a.model",
        )
    )
    library, unseen = (
        sentencepiece.SentencePieceProcessor(str(tmp_path / "new" / "a.model")),
        "  Ünseen\n\t日本 ﬁ ",
    )
    assert library.vocab_size() == 285 and len(library.encode("x" * 32)) < 8
    assert library.decode(library.encode(unseen)) == unseen


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--out .", "is not empty"),
        ("--out a.jsonl/tokens", "cannot be written"),
        ("--vocab-size 300", "Add --train-vocab"),
        ("--out a.jsonl", "is a file"),
        ("--out s3://bucket/tokens", "must be a local path"),
        ("--train-vocab memory://a.model", "must be a local path"),
        ("--data.cache_folder s3://bucket", "must be a local path"),
        ("--train-vocab old.model", "does not exist yet"),
        ("--train-vocab new.model", "--vocab-size 32000 does not suit this text: .*too high"),
        (
            "--train-vocab new.model --vocab-size 9",
            "--vocab-size 9 does not suit this text: .*smaller",
        ),
        ("--train-vocab new.model --vocab-size 0", "--vocab-size 0"),
    ],
)
def test_tokenize_refuses_and_overwrites_nothing(tmp_path, text, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    write("old.model", "precious")
    with pytest.raises(ConfigError, match=message):
        tokenize.main(words(flags, "--training.dataset", text))
    assert (tmp_path / "old.model").read_text() == "precious" and not (
        tmp_path / "new.model"
    ).exists()


@pytest.mark.slow
def test_training_and_validation_losses_are_the_same_on_one_rank_and_on_two(tmp_path, text):
    flags = (
        TINY,
        "--training.global_batch_size 8 --validation.enable --validation.fraction 0.1 --training.dataset",
    )
    two = sys.executable, "-m", "titanlite.cli.launch"
    titanlite("train", *flags, text, "--job.dump_folder", tmp_path / "1")
    titanlite(*flags, text, "--job.dump_folder", tmp_path / "2", program=two, env={"NGPU": "2"})
    for key in ("loss", "val_loss"):
        assert metrics(tmp_path / "2", key) == pytest.approx(metrics(tmp_path / "1", key), rel=1e-5)
    assert metrics(tmp_path / "1", "val_loss")[4] < math.log(320)


@pytest.mark.parametrize("out", ["new/tokens", "empty"])
def test_an_interrupted_write_leaves_nothing(tmp_path, text, monkeypatch, out):
    def interrupt(source, target, size):
        target.write(b"half")
        raise KeyboardInterrupt

    (tmp_path / "empty" / "lost+found").mkdir(parents=True)  # as a mount point has
    before, flags = (
        set(tmp_path.rglob("*")),
        words("--training.dataset", text, "--out", tmp_path / out),
    )
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(shutil, "copyfileobj", interrupt)
        tokenize.main(flags)
    assert set(tmp_path.rglob("*")) == before
    tokenize.main(flags)
    assert tokens_of(tmp_path / out) == packed(documents(200))


def test_a_killed_write_is_done_again_and_a_whole_one_is_kept(tmp_path, text):
    flags = words("--training.dataset", text, "--out", tmp_path / "tokens")
    tokenize.main(flags)
    with pytest.raises(ConfigError, match="is not empty"):
        tokenize.main(flags)
    (tmp_path / "tokens" / "00000.npy").rename(tmp_path / "tokens" / "00000.npy.0123.partial")
    tokenize.main(flags)
    assert sorted(os.listdir(tmp_path / "tokens")) == ["00000.npy", "titanlite_tokens.json"]
