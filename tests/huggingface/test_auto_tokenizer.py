"""Text gets AutoTokenizer's ids, over tokenizer folders and texts that are generated at random."""

import io
import json
import random
import sys

import pytest
import tokenizers
import transformers
from harness import titanlite
from hf_jobs import source_text
from hf_models import edit_json
from sentencepiece import SentencePieceProcessor, SentencePieceTrainer
from tokenizers import processors

from titanlite.data import auto_tokenizer, load_tokenizer, packing, tokenizer_loading
from titanlite.errors import ConfigError
from titanlite.huggingface.tokenizer_files import write_tokenizer

SPECIAL = ["<unk>", "<s>", "</s>"]
ADDED = ["<turn>", "<stop>", "lighthouse"]
WORDS = [
    *SPECIAL,
    *ADDED,
    " ",
    "  ",
    "\n",
    "\r\n",
    "\t",
    "e\u0301",
    "東京",
    "🙂",
    "▁",
    "12345",
    "I'LL",
]


@pytest.fixture(scope="module")
def vocabularies():
    """kind: (its files, the number of its ids, the classes that a folder may name for it)"""
    text, generic = source_text()[:30_000], [None, "PreTrainedTokenizerFast"]

    def pieces(**settings):
        SentencePieceTrainer.train(
            sentence_iterator=iter(text.splitlines()), model_writer=(model := io.BytesIO()),
            vocab_size=500, model_type="bpe", byte_fallback=True, normalization_rule_name="identity",
            remove_extra_whitespaces=False, minloglevel=2, num_threads=1, **settings,
        )  # fmt: skip
        return {"tokenizer.model": model.getvalue()}, 500, [*generic, "LlamaTokenizer"]

    def trained(backend):
        backend.train_from_iterator([text], 500, show_progress=False, special_tokens=SPECIAL)
        return backend.to_str().encode()

    byte_level = trained(tokenizers.ByteLevelBPETokenizer())
    model, theirs = json.loads(byte_level)["model"], ["GPT2Tokenizer", "Qwen2Tokenizer"]
    merges = "#version: 0.2\n" + "".join(f"{a} {b}\n" for a, b in model["merges"])
    two_files = {"vocab.json": json.dumps(model["vocab"]).encode(), "merges.txt": merges.encode()}
    spaces = {"tokenizer.json": trained(tokenizers.SentencePieceBPETokenizer())}
    return {
        "bytes": ({"tokenizer.json": byte_level}, 500, [*generic, *theirs, "LlamaTokenizerFast"]),
        "two files": (two_files, 500, theirs),
        "spaces": (spaces, 500, [*generic, "LlamaTokenizerFast"]),
        "pieces": pieces(allow_whitespace_only_pieces=True),
        "pieces across words": pieces(split_by_whitespace=False),
    }


def save(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(
            content if isinstance(content, bytes) else json.dumps(content).encode()
        )
    return folder


def random_folder(rng, folder, vocabularies):
    files, size, classes = vocabularies[rng.choice(sorted(vocabularies))]
    files, settings = dict(files), {}
    if "tokenizer.json" in files and (
        template := rng.choice(["", "<s> $A", "<s> $A </s>", "</s> $A"])
    ):
        backend = tokenizers.Tokenizer.from_buffer(files["tokenizer.json"])
        backend.post_processor = processors.TemplateProcessing(
            template, None, [("<s>", 1), ("</s>", 2)]
        )
        backend.enable_truncation(8)
        files["tokenizer.json"] = backend.to_str().encode()
    if name := rng.choice(classes):
        settings["tokenizer_class"] = name
    for key in (
        "add_bos_token",
        "add_eos_token",
        "add_prefix_space",
        "legacy",
        "split_special_tokens",
    ):
        if rng.random() < 0.5:
            settings[key] = rng.random() < 0.5
    added, place = dict(enumerate(ADDED, size)), rng.choice(["nowhere", "file", "settings"])
    if place == "file":
        files["added_tokens.json"] = {token: number for number, token in added.items()}
    elif place == "settings":
        flags = ("lstrip", "rstrip", "normalized", "special")
        settings["added_tokens_decoder"] = {
            number: {"content": token} | {flag: rng.random() < 0.5 for flag in flags}
            for number, token in added.items()
        }
    names = {"bos_token": rng.choice(["<s>", "</s>"]), "eos_token": rng.choice(["</s>", "<stop>"])}
    if place != "settings" and rng.random() < 0.5:
        files["special_tokens_map.json"] = names
    else:
        settings |= names
    if "tokenizer.model" not in files and (kind := rng.choice([None, "llama", "qwen2", "qwen3"])):
        files["config.json"] = {"model_type": kind}
    return save(folder, files | {"tokenizer_config.json": settings})


def random_text(rng):
    text = source_text()
    starts = rng.sample(range(len(text)), rng.randrange(1, 30))
    return "".join(rng.choice([rng.choice(WORDS), text[n : n + rng.randrange(60)]]) for n in starts)


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 9))]
)
def test_documents_get_auto_tokenizers_ids_and_so_does_an_export(
    tmp_path, monkeypatch, vocabularies, seed
):
    monkeypatch.setattr(packing, "PIECE_CHARS", 100)  # so that long documents are cut
    rng = random.Random(seed)
    for number in range(40):
        folder = random_folder(rng, tmp_path / str(number), vocabularies)
        theirs, ours = (
            transformers.AutoTokenizer.from_pretrained(folder),
            load_tokenizer(str(folder)),
        )
        kind = rng.choice(["llama", "qwen2", "qwen3"])
        write_tokenizer(
            ours, out := save(folder / "out", {"config.json": {"model_type": kind}}), kind
        )
        exported, end = transformers.AutoTokenizer.from_pretrained(out), theirs.eos_token_id
        assert (ours.eos_id, exported.eos_token_id) == (end, end), folder
        assert ours.vocab_size == max(theirs.get_vocab().values()) + 1
        ends_itself = theirs("a").input_ids[-1] == end
        for text in (random_text(rng) + "." for _ in range(8)):
            ids = theirs(text).input_ids
            assert packing.pack(ours, [text]).tolist() == ids + [end] * (not ends_itself), (
                folder,
                text,
            )
            assert exported(text).input_ids == ids, (folder, text)


def test_a_bare_file_keeps_its_own_librarys_ids(tmp_path, vocabularies):
    [content] = vocabularies["pieces"][0].values()
    expected = [1, *SentencePieceProcessor(model_proto=content).encode(" a</s>"), 2]
    alone = save(tmp_path / "alone", {"tokenizer.model": content, "config.json": {"colour": "red"}})
    others = {"tokenizer_config.json": {"eos_token": "<s>"}, "mine.model": content}
    shared = save(tmp_path / "shared", vocabularies["bytes"][0] | others)
    for path in (alone, shared / "mine.model"):
        assert packing.pack(load_tokenizer(str(path)), [" a</s>"]).tolist() == expected
    bare = save(tmp_path / "json", vocabularies["bytes"][0])
    assert load_tokenizer(str(bare)).start_ids == [1]


def test_settings_apply_to_a_file_that_is_named_and_may_have_a_bom(tmp_path, vocabularies):
    [content] = vocabularies["pieces"][0].values()
    settings = {"tokenizer_class": "LlamaTokenizer", "eos_token": "<stop>"}
    clean = save(
        tmp_path / "clean", {"tokenizer.model": content, "tokenizer_config.json": settings}
    )
    odd = json.dumps(settings, indent=1).replace("\n", "\r\n").encode("utf-8-sig")
    save(tmp_path / "odd", {"own.model": content, "tokenizer_config.json": odd})
    paths = (clean, clean / "tokenizer.model", tmp_path / "odd", tmp_path / "odd/own.model")
    assert len({load_tokenizer(str(path)).fingerprint for path in paths}) == 1
    assert load_tokenizer(str(clean)).eos_id == 500


def test_only_what_changes_ids_changes_the_fingerprint(tmp_path, vocabularies):
    bare = load_tokenizer(str(save(tmp_path, vocabularies["pieces"][0]))).fingerprint
    save(tmp_path, {"tokenizer_config.json": {"tokenizer_class": "LlamaTokenizer"}})
    seen = [bare, load_tokenizer(str(tmp_path)).fingerprint]
    for change in (
        {"chat_template": "hi"},
        {"add_bos_token": True},
        {"split_special_tokens": True},
    ):
        edit_json(tmp_path / "tokenizer_config.json", **change)
        seen.append(load_tokenizer(str(tmp_path)).fingerprint)
    assert seen[1] == seen[2] and len(set(seen)) == 4


def test_copies_keep_their_ids_under_another_transformers_until_they_are_edited(
    tmp_path, vocabularies, monkeypatch
):
    first = save(tmp_path / "a", vocabularies["bytes"][0] | {"tokenizer_config.json": {}})
    tokenizer = load_tokenizer(str(first))
    copy, ask = save(tmp_path / "b", tokenizer.files), auto_tokenizer._ask_transformers
    monkeypatch.setattr(
        auto_tokenizer, "_ask_transformers", lambda *args: ask(*args) | {"eos_id": 7}
    )
    monkeypatch.setattr("importlib.metadata.version", lambda name: "99")
    tokenizer_loading._read.cache_clear()
    assert [load_tokenizer(str(each)).eos_id for each in (first, copy)] == [7, 2]
    edit_json(copy / "tokenizer_config.json", pad_token="<s>")
    assert load_tokenizer(str(copy)).eos_id == 7
    tokenizer_loading._read.cache_clear()


def test_a_second_launch_imports_neither_transformers_nor_torch(tmp_path, vocabularies):
    save(tmp_path, vocabularies["bytes"][0] | {"tokenizer_config.json": {"eos_token": "<s>"}})
    load_tokenizer(str(tmp_path))
    code = (
        "import sys; from titanlite.data import load_tokenizer;"
        "print(load_tokenizer(sys.argv[1]).eos_id, {'transformers', 'torch'} & set(sys.modules))"
    )
    assert titanlite(tmp_path, program=(sys.executable, "-c", code)).stdout == "1 set()\n"


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"tokenizer_config.json": b"{"}, "tokenizer_config.json"),
        ({"special_tokens_map.json": b"[1]"}, "special_tokens_map.json"),
        ({"config.json": b"{"}, "config.json"),
        ({"tokenizer_config.json": {"tokenizer_class": "ByT5Tokenizer"}}, "ByT5Tokenizer"),
        (
            {
                "tokenizer_config.json": {
                    "tokenizer_class": "Own",
                    "auto_map": {"AutoTokenizer": ["own.Own", None]},
                },
                "own.py": b"raise SystemExit",
            },
            "needs code of its own",
        ),
    ],
)
def test_settings_that_cannot_be_followed_are_refused(tmp_path, vocabularies, files, expected):
    with pytest.raises(ConfigError, match=expected):
        load_tokenizer(str(save(tmp_path, vocabularies["bytes"][0] | files)))


@pytest.mark.parametrize(
    "name",
    [
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        pytest.param("google-t5/t5-small", marks=pytest.mark.slow),
    ],
)
def test_published_tokenizers(name):
    theirs, text = transformers.AutoTokenizer.from_pretrained(name), "A <|im_start|> and </s>,  12."
    ids = theirs(text).input_ids
    ids += [theirs.eos_token_id] * (ids[-1] != theirs.eos_token_id)
    assert packing.pack(load_tokenizer(name), [text]).tolist() == ids
