"""Each kind of tokenizer gives its own library's ids, with one separator between documents."""

import argparse
import base64
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import sentencepiece
import tokenizers
from data_helpers import corpus, jsonl, tokens_of, write
from huggingface_hub import hf_hub_download

from titanlite.cli import tokenize
from titanlite.data import load_tokenizer, packing
from titanlite.errors import ConfigError

TEXTS = [
    "Hello, world!",
    "  two spaces\n\n\tand a tab ",
    "I'LL pay 1234567.89",
    "naïve 日本語 🙂",
    "a",
]
CODE = Path(argparse.__file__).read_text()
NAMES = ["bytes", "gpt2", "smollm", "t5", "unigram", "bpe", "tiktoken"]


@pytest.fixture(scope="module")
def kinds(tmp_path_factory):
    """name: (model.tokenizer_path, the reference's encode, ids before a document, the id after it)"""
    from transformers.convert_slow_tokenizer import TikTokenConverter, bytes_to_unicode

    def from_json(library):
        return lambda text: library.encode(text, add_special_tokens=False).ids

    def from_hub(repo, eos):
        return (
            repo,
            from_json(tokenizers.Tokenizer.from_file(hf_hub_download(repo, "tokenizer.json"))),
            [],
            eos,
        )

    def from_model(path, start, eos):
        return str(path), sentencepiece.SentencePieceProcessor(str(path)).encode, start, eos

    folder = tmp_path_factory.mktemp("tokenizers")
    flags = f"--train-vocab {folder}/mine.model --vocab-size 600 --training.dataset {write(folder / 'a.txt', CODE)}"
    tokenize.main(flags.split())
    # GPT-2's first merges in Llama 3's file format. transformers converts that with its own copy of the split pattern.
    gpt2 = json.loads(
        Path(hf_hub_download("openai-community/gpt2", "tokenizer.json")).read_bytes()
    )["model"]["vocab"]
    byte = {char: value for value, char in bytes_to_unicode().items()}
    lines = [
        f"{base64.b64encode(bytes(map(byte.get, word))).decode()} {i}\n"
        for word, i in gpt2.items()
        if i < 3000
    ]
    ranks = str(write(folder / "ranks" / "tokenizer.model", "".join(lines)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TIKTOKEN_CACHE_DIR", "")
        converted = TikTokenConverter(ranks, extra_special_tokens=[]).converted()
    return {
        "bytes": ("bytes", lambda text: list(text.encode()), [], 256),
        "gpt2": from_hub("openai-community/gpt2", 50256),
        "smollm": from_hub("HuggingFaceTB/SmolLM2-135M", 0),  # its BOS is its EOS
        "t5": from_hub("google-t5/t5-small", 1),
        "unigram": from_model(
            shutil.copy(hf_hub_download("google-t5/t5-small", "spiece.model"), folder), [], 1
        ),
        "bpe": from_model(folder / "mine.model", [1], 2),
        "tiktoken": (ranks, from_json(converted), [3000], 3001),
    }


@pytest.mark.parametrize("name", NAMES)
def test_packed_ids_equal_the_reference_librarys(tmp_path, monkeypatch, kinds, name):
    monkeypatch.setattr(
        packing, "PIECE_CHARS", 300
    )  # so that the long documents are cut in hundreds of places
    monkeypatch.setattr(packing, "BATCH_CHARS", 5000)
    path, encode, start, eos = kinds[name]
    texts = [*TEXTS, CODE, "日本語" * 400, "a  " * 400 + "b\n" * 400, *TEXTS]
    dataset = write(tmp_path / "a.jsonl", jsonl(texts))
    expected = [token for text in texts for token in [*start, *encode(text), eos]]
    assert tokens_of(dataset, "--model.tokenizer_path", Path(path), vocab_size=60_000) == expected


@pytest.mark.parametrize("name", NAMES[1:])
def test_a_folder_of_copies_is_the_same_tokenizer(tmp_path, kinds, name):
    tokenizer = load_tokenizer(kinds[name][0])
    for file, content in tokenizer.files.items():
        write(tmp_path / file, content)
    copy = load_tokenizer(str(tmp_path))
    assert copy.fingerprint == tokenizer.fingerprint
    assert copy.divisible == (name != "unigram")
    for text in TEXTS if name not in ("t5", "unigram") else TEXTS[:1]:  # T5 normalizes
        assert copy.decode([*copy.encode(text), copy.vocab_size + 5]) == text


def test_tiktoken_reads_a_special_tokens_name_as_text_and_an_empty_text_as_nothing(kinds):
    path, encode, _, _ = kinds["tiktoken"]
    assert load_tokenizer(path).encode("a<|end_of_text|>b") == encode("a<|end_of_text|>b")
    assert [load_tokenizer(kinds[name][0]).encode("") for name in ("tiktoken", "bpe")] == [[], []]


def test_tiktoken_survives_a_million_spaces(kinds):
    tokenizer, texts = load_tokenizer(kinds["tiktoken"][0]), ["a", "b" + " " * 1_100_000 + "c", "d"]
    assert [tokenizer.decode(ids) for ids in tokenizer.encode_batch(texts)] == texts


def words(tmp_path, **vocabulary):
    library = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({"?": 0, **vocabulary}, unk_token="?")
    )
    library.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    library.enable_truncation(2)
    library.enable_padding(length=9)
    return write(tmp_path / "words" / "tokenizer.json", library.to_str())


def test_settings_name_the_separators_and_nothing_is_truncated_padded_or_wrapped(tmp_path):
    path = words(tmp_path, a=1, big=70_000, start=2, end=3)
    with pytest.raises(ConfigError, match="no known token to end documents with"):
        load_tokenizer(str(path))
    write(
        path.with_name("tokenizer_config.json"),
        '{"bos_token": {"content": "start"}, "eos_token": "end"}',
    )
    dataset = write(tmp_path / "a.txt", "a big a a")
    assert tokens_of(dataset, "--model.tokenizer_path", path, vocab_size=70_001) == [
        1,
        70_000,
        1,
        1,
        3,
    ]
    with pytest.raises(ConfigError, match="has 70,001 ids, and the model's vocabulary only 70,000"):
        tokens_of(dataset, "--model.tokenizer_path", path, vocab_size=70_000)


def test_bad_tokenizers_are_explained(tmp_path):
    np.save(tmp_path / "ids.npy", np.arange(9))
    for path, message in [
        ("byte", "Did you mean bytes?"),
        (tmp_path / "absent.model", "does not exist"),
        (write(tmp_path / "a.json", "{}"), "cannot be read as a tokenizer"),
        (write(tmp_path / "a.model", ""), "a.model"),
        (tmp_path / "ids.npy", "cannot be read as a tokenizer"),
        (write(tmp_path / "b.model", "YQ== 5\n"), "not of Llama 3's kind"),
        (write(tmp_path / "c.model", "YQ== 0\n"), "not of Llama 3's kind"),
        (tmp_path, "holds no tokenizer.json"),
    ]:
        with pytest.raises(ConfigError) as caught:
            corpus("--model.tokenizer_path", Path(path))
        assert message in str(caught.value)
