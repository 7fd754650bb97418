"""Named validation sets, and the bytes that bits per byte divides by."""

import base64
import io
import json
import math

import numpy as np
import pytest
import tokenizers
from eval_jobs import jsonl, sets, trained
from harness import tiny, token_file
from sentencepiece import SentencePieceTrainer

from titanlite.cli import main
from titanlite.data import load_tokenizer, make_batch
from titanlite.data.packing import pack
from titanlite.data.sources import has_unnamed_validation
from titanlite.errors import ConfigError
from titanlite.evaluation.token_bytes import count_bytes

TEXTS = ["It's the naïve café,  in 東京 🙂\n\treturn None\r\n", "a", "東", "def main(): pass ▂"]


def byte_level(folder, **options):
    tokenizer = tokenizers.ByteLevelBPETokenizer(**options)
    tokenizer.train_from_iterator(TEXTS, 280, 1, False, ["<s>", "</s>"])
    tokenizer.add_tokens(["naïve"])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder / "tokenizer.json"


def tiktoken(folder):
    tokens = [*(bytes([each]) for each in range(256)), b"he", b" t", b" the", "東".encode()[:2]]
    lines = (f"{base64.b64encode(each).decode()} {rank}\n" for rank, each in enumerate(tokens))
    (folder / "tokenizer.model").write_text("".join(lines))
    return folder / "tokenizer.model"


def sentencepiece(folder):
    SentencePieceTrainer.train(
        sentence_iterator=iter(["the cat in the café", "a pass"]),
        model_writer=(model := io.BytesIO()),
        vocab_size=280,
        model_type="bpe",
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    return folder / "tokenizer.model"


def converted(folder):
    sentencepiece(folder)
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    return folder


TOKENIZERS = {
    "bytes": lambda folder: "bytes",
    "byte-level BPE": byte_level,
    "byte-level BPE that adds a space": lambda folder: byte_level(folder, add_prefix_space=True),
    "tiktoken": tiktoken,
    "SentencePiece": sentencepiece,
    "SentencePiece as transformers converts it": converted,
}


@pytest.mark.parametrize("kind", TOKENIZERS)
def test_the_bytes_of_the_labels_are_those_of_the_text_however_it_is_cut(tmp_path, kind):
    tokenizer = load_tokenizer(str(TOKENIZERS[kind](tmp_path)))
    texts = [each.replace("naïve", "naive") for each in TEXTS] if "space" in kind else TEXTS
    ids = np.array([tokenizer.eos_id, *pack(tokenizer, texts), *[-1] * 7])
    for length in (1, 3, 7):  # which cut through characters and words
        rows = np.lib.stride_tricks.sliding_window_view(ids, length + 1)[::length]
        assert count_bytes(tokenizer, make_batch(rows)) == len("".join(texts).encode())


def test_sets_are_scored_one_by_one_and_together(tmp_path, capsys, log):
    texts = {"english": ["A short text.", "And a second, " * 9], "kanji": ["東京" * 4]}
    paths = {k: jsonl(tmp_path / f"{k}.jsonl", [{"body": x} for x in v]) for k, v in texts.items()}
    flags = "--validation.text_column body --checkpoint.enable --job.dump_folder", tmp_path / "run"
    data = jsonl(tmp_path / "train.jsonl", [{"text": "Some text to learn. " * 50}])
    row = trained(tiny("--training.dataset", data, sets(**paths), *flags)).records.rows()[-1]
    assert "validate step:  4  val_loss/kanji: " in log.text

    def evaluate(*flags):
        capsys.readouterr()
        main(["evaluate", str(tmp_path / "run"), *map(str, flags)])
        return capsys.readouterr().out

    # The first byte of a set is not predicted. Each end of a text is, and has no bytes.
    tokens, size = {"english": 13 + 126 + 1, "kanji": 24}, {"english": 13 + 126 - 1, "kanji": 23}
    expected, total = {"step": 4}, 0
    for name, path in paths.items():
        alone = "--validation.dataset", path, "--validation.text_column", "body", "--json"
        loss = json.loads(evaluate(*alone))["val_loss"]
        expected[f"val_loss/{name}"] = loss
        expected[f"bits_per_byte/{name}"] = loss * tokens[name] / size[name] / math.log(2)
        total += loss * tokens[name]
    assert row == pytest.approx(
        expected | {"val_loss": total / 164, "val_perplexity": math.exp(total / 164)}
    )
    assert json.loads(evaluate("--json")) | {"step": 4} == pytest.approx(row)
    first, english, _ = evaluate().splitlines()
    assert first.endswith("tokens: 164") and english.startswith("val_loss/english: ")


def test_a_set_leaves_val_loss_to_the_data_that_had_it(tmp_path, log):
    tokens = token_file(tmp_path, count=2000)
    flags = "--training.steps 1 --validation.enable --validation.fraction 0.1 --training.dataset"
    before, after = (
        trained(tiny(flags, tokens, "--job.dump_folder", tmp_path / str(len(more)), *more))
        for more in ([], [sets(ids=tokens), "--validation.samples 7"])
    )
    before, after = before.records.rows()[-1], after.records.rows()[-1]
    assert after.pop("val_loss/ids") != before["val_loss"] and after == before
    assert "no bits per byte, because model.tokenizer_path" in log.text
    assert "tokens.npy is in both the training and the validation data" in log.text


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ('{name = "a", path = "x"}, {name = "a", path = "y"}', 'two sets have the name "a"'),
        ('{name = "a/b", path = "x"}', "only letters, digits"),
        ('{path = "x"}', "name is missing"),
        ('{name = "a", path = "./absent"}', '"./absent" matches no file'),
    ],
)
def test_a_bad_set_is_refused_at_start_up(tmp_path, tables, message):
    flags = "--training.dataset", token_file(tmp_path), "--job.dump_folder", tmp_path / "run"
    with pytest.raises(ConfigError, match=message):
        trained(tiny(*flags, f"--validation.sets '[{tables}]'"))


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--training.dataset sample", True),
        ("--training.dataset c4", False),
        ("--training.dataset c4 --validation.steps 5", True),
        ("--training.dataset ./own --validation.steps 5", False),
        ("--training.dataset ./own --validation.fraction 0.1", True),
    ],
)
def test_beside_tasks_a_default_dataset_is_scored_only_if_it_is_small(flags, expected):
    assert has_unnamed_validation(tiny("--validation.tasks piqa", flags)) == expected
