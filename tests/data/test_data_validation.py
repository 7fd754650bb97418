"""The held-out set is the same at every call and in every layout, and shares no token with the training data."""

import numpy as np
import pytest
from data_helpers import (
    all_tokens,
    corpus,
    documents,
    held_out_rows,
    jsonl,
    mixture,
    packed,
    run,
    unpacked,
    write,
)
from harness import tiny

from titanlite.data import load_tokenizer, open_validation
from titanlite.errors import ConfigError


@pytest.fixture
def ids(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(10_000))
    return lambda *flags: corpus(
        "--training.dataset", tmp_path / "a.npy", *flags, vocab_size=10_000
    )


def test_a_fraction_is_scored_token_by_token_and_never_trained_on(ids):
    data = ids("--validation.enable --validation.fraction 0.1")
    for ranks in (1, 1, 3, 64):
        targets = np.array(held_out_rows(data, ranks))[:, 1:]
        assert targets[targets >= 0].tolist() == list(range(9001, 10_000))
    batches, _ = run(data, 40)
    assert 8960 < batches.max() < 9000
    assert np.array_equal(
        run(ids("--validation.fraction 0.1"), 40)[0], batches
    )  # validating changes no batch


@pytest.mark.parametrize("limit", ["--validation.samples 24", "--validation.steps 3"])
def test_a_limited_set_is_the_same_in_any_layout(ids, limit):
    def rows(ranks, flags):
        return held_out_rows(
            ids("--validation.enable --validation.fraction 0.5", limit, flags), ranks
        )

    expected = rows(1, "--training.local_batch_size 8")
    assert len(expected) == 24 and expected[0][0] == 5000 and expected[-1][0] > 9700
    assert rows(4, "--training.global_batch_size 8 --validation.local_batch_size 5") == expected
    assert rows(2, "--training.local_batch_size 1 --training.global_batch_size 8") == expected


def test_every_source_of_a_mixture_holds_out_its_fraction(tmp_path):
    for name, first in (("a", 0), ("b", 100)):
        np.save(tmp_path / f"{name}.npy", np.arange(first, first + 100))
    flags = mixture(tmp_path, *({"path": str(tmp_path / f"{name}.npy")} for name in "ab"))
    data = corpus(*flags, "--validation.enable --validation.fraction 0.05 --validation.seq_len 5")
    assert held_out_rows(data) == [[95, 96, 97, 98, 99, -1], [195, 196, 197, 198, 199, -1]]


def test_a_held_out_source_opens_without_the_training_data(tmp_path):
    path = write(tmp_path / "a.jsonl", jsonl(documents(9), "body"))
    config = tiny(
        "--training.dataset ./absent --validation.text_column body --validation.dataset", path
    )
    batches = open_validation(config, load_tokenizer("bytes"), vocab_size=320).batches(
        dp_rank=0, dp_size=1
    )
    targets = np.concatenate([batch.labels for batch in batches])
    assert targets[targets >= 0].tolist() == packed(documents(9))[1:]


def test_validation_files_among_the_training_files_are_pointed_out(tmp_path, log):
    path = write(tmp_path / "data" / "validation.jsonl", jsonl(documents(9)))
    corpus("--validation.enable --training.dataset", path.parent, "--validation.dataset", path)
    assert "validation.jsonl is in both the training and the validation data" in log.text


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "Validation has no data"),
        ("--validation.fraction 0.00001", "has 0 tokens, too few to score"),
        ("--validation.fraction 0.1 --validation.dataset sample", "both give validation data"),
    ],
)
def test_validation_without_data_is_refused(ids, flags, message):
    with pytest.raises(ConfigError, match=message):
        ids("--validation.enable", flags)


def test_the_sample_corpus_is_the_standard_library_less_a_held_out_part():
    data = corpus("--validation.enable")
    assert 8e6 < len(data.parts[0].content) < 20e6
    tokens = np.empty(len(data.parts[0].content), np.uint16)
    data.parts[0].content.read(0, tokens)
    text = tokens.astype(np.uint8).tobytes()
    held = [
        each.encode("latin-1")
        for each in unpacked(all_tokens(corpus("--training.dataset sample_validation")))
    ]
    assert b"class ArgumentParser(" in text
    assert len(held) == 8 and not any(each in text for each in held)
    assert (np.array(held_out_rows(data))[:, 1:] >= 0).sum() == sum(
        len(each) + 1 for each in held
    ) - 1
