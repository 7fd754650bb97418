import base64
import json
import os
import random
import shutil

import pytest
import tokenizers
import torch
import transformers
from harness import token_file
from hf_jobs import logits, rows, source_text, train
from hf_models import command, load_reference, refused
from safetensors import safe_open
from sentencepiece import SentencePieceTrainer

from titanlite.checkpoint.store import find_checkpoint
from titanlite.data import load_tokenizer
from titanlite.data.tokenizer import PROBE
from titanlite.errors import ConfigError
from titanlite.huggingface import export as exporting
from titanlite.huggingface.output_folder import output_folder
from titanlite.huggingface.pretrained import open_pretrained
from titanlite.huggingface.tokenizer_files import write_tokenizer


@pytest.fixture(scope="module")
def tokens(tmp_path_factory):
    return token_file(tmp_path_factory.mktemp("tokens"))


@pytest.fixture(scope="module")
def run(tmp_path_factory, tokens):
    folder = tmp_path_factory.mktemp("run")
    train(folder, "--checkpoint.interval 2 --model.tokenizer_path bytes --training.dataset", tokens)
    return folder


@pytest.mark.parametrize(
    ("flags", "model_type"),
    [
        ("--model.name llama2", "llama"),
        ("--model.name llama3 --model.rope_theta 2e4 --model.tie_embeddings", "llama"),
        ("--model.name qwen2 --model.no-tie_embeddings", "qwen2"),
        ("--model.name qwen3", "qwen3"),
        ("--model.name llama3 --model.qk_norm", "qwen3"),
    ],
)
def test_transformers_computes_the_same_logits(tmp_path, tokens, capsys, flags, model_type):
    trainer = train(tmp_path, flags, "--training.dataset", tokens)
    command(capsys, "export", tmp_path, out := tmp_path / "new/out")
    model, ids = (
        load_reference(out),
        rows(tokens, 16).reshape(1, -1),
    )  # long enough for RoPE's scaling to show
    torch.testing.assert_close(model(ids).logits, logits(trainer, ids), atol=1e-4, rtol=0)
    assert model.config.model_type == model_type
    assert (
        model.lm_head.weight is model.model.embed_tokens.weight
    ) == trainer.engine.shape.tie_embeddings
    assert open_pretrained(out).shape == trainer.engine.shape
    assert transformers.AutoTokenizer.from_pretrained(out)(PROBE).input_ids == list(PROBE.encode())


def test_shards_are_loaded_and_written_one_at_a_time(run, tmp_path, monkeypatch):
    monkeypatch.setattr(exporting, "SHARD_BYTES", 50_000)
    saved, loaded = find_checkpoint(run), []
    exporting.export(saved, tmp_path / "whole", "float32")
    load = saved.load_weights
    saved.load_weights = lambda weights: (
        loaded.append(sum(each.nbytes for each in weights.values())),
        load(weights),
    )
    exporting.export(saved, out := tmp_path / "out", "bfloat16")
    index = json.loads((out / "model.safetensors.index.json").read_text())
    assert len(loaded) == len(set(index["weight_map"].values())) > 3 and max(loaded) <= 50_000
    assert sum(loaded) == index["metadata"]["total_size"] == 2 * saved.shape.parameters
    assert {
        safe_open(out / file, "pt").get_tensor(key).dtype
        for key, file in index["weight_map"].items()
    } == {torch.bfloat16}
    rounded = {
        name: each.bfloat16().float()
        for name, each in load_reference(tmp_path / "whole").state_dict().items()
    }
    torch.testing.assert_close(load_reference(out).state_dict(), rounded, atol=0, rtol=0)
    assert transformers.AutoConfig.from_pretrained(out).dtype == torch.bfloat16


def test_a_run_gives_its_newest_step_and_a_step_gives_itself(run, tmp_path, capsys):
    sources = {"run": run, "newest": run / "checkpoint/step-4", "older": run / "checkpoint/step-2"}
    (tmp_path / "run").mkdir()  # an empty folder will do
    for name, source in sources.items():
        command(capsys, "export", source, tmp_path / name)
    weights = [(tmp_path / name / "model.safetensors").read_bytes() for name in sources]
    assert weights[0] == weights[1] != weights[2]
    os.umask(umask := os.umask(0))
    assert {each.stat().st_mode & 0o777 for each in (tmp_path / "run").iterdir()} == {
        0o666 & ~umask
    }


def test_refusals_lose_nothing_and_leave_nothing(run, tmp_path, capsys):
    (kept := tmp_path / "notes.txt").write_text("mine")
    assert "is not an empty folder" in refused(capsys, "export", run, tmp_path)
    assert "is not an empty folder" in refused(capsys, "export", run, kept)
    assert "cannot be written" in refused(capsys, "export", run, kept / "out")
    assert "holds no checkpoint" in refused(capsys, "export", tmp_path, tmp_path / "out")
    saved = find_checkpoint(run)
    saved.load_weights = lambda weights: [
        each.copy_(torch.tensor(1e5)) for each in weights.values()
    ]
    with pytest.raises(ConfigError, match="float16 cannot hold"):
        exporting.export(saved, tmp_path / "out", "float16")
    assert list(tmp_path.iterdir()) == [kept] and kept.read_text() == "mine"


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--model.block hf_jobs:ShiftBlock", 'model.block = "hf_jobs:ShiftBlock"'),
        (
            "--model.converters hf_jobs:scale_embedding",
            'model.converters = "hf_jobs:scale_embedding"',
        ),
        ("--model.qk_norm --model.qkv_bias", "model.qk_norm and model.qkv_bias"),
        ("--model.n_heads 12", "model.n_heads = 12 does not divide"),
    ],
)
def test_a_model_that_transformers_lacks_is_refused_by_name(
    tmp_path, tokens, capsys, flags, expected
):
    train(tmp_path, flags, "--training.steps 1 --training.dataset", tokens)
    assert expected in refused(capsys, "export", tmp_path, tmp_path / "out")
    with pytest.raises(ConfigError, match="cannot be exported"):
        train(tmp_path / "other", flags, "--checkpoint.last_save_in_hf --training.dataset", tokens)
    assert not (tmp_path / "other/metrics.jsonl").exists()


def test_as_plain_exports_stock_weights_and_no_others(tmp_path, tokens, capsys):
    flags = "--training.steps 1 --training.dataset", tokens
    trainer, out = (
        train(tmp_path, "--model.converters hf_jobs:only_watch", *flags),
        tmp_path / "out",
    )
    assert "--as-plain" in refused(capsys, "export", tmp_path, out)
    command(capsys, "export", tmp_path, out, "--as-plain")
    ids = rows(tokens)
    torch.testing.assert_close(
        load_reference(out)(ids).logits, logits(trainer, ids), atol=1e-4, rtol=0
    )
    train(own := tmp_path / "own", "--model.block hf_jobs:ShiftBlock", *flags)
    assert "has layers.0.mix" in refused(capsys, "export", own, tmp_path / "x", "--as-plain")


def test_an_empty_folder_is_filled_and_not_replaced(run, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    command(capsys, "export", run, ".")
    assert {"config.json", "model.safetensors"} < set(os.listdir()) and not list(
        tmp_path.glob(".*")
    )
    assert "is not a local folder" in refused(capsys, "export", run, "s3://bucket/model")


@pytest.mark.parametrize("exists", [False, True])
def test_an_interrupted_or_killed_export_leaves_nothing_for_long(
    run, tmp_path, monkeypatch, exists
):
    saved, out = find_checkpoint(run), tmp_path / "out"
    if exists:
        out.mkdir()

    def interrupt(saved, parameters, folder):
        exporting_elsewhere = output_folder(tmp_path / "other", last="")
        with exporting_elsewhere:  # it must not take this export's folder for an abandoned one
            shutil.copytree(folder.parent, f"{folder.parent}-killed")
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(exporting, "_write_weights", interrupt)
        exporting.export(saved, out, "float32")
    assert [each.name[-7:] for each in tmp_path.rglob(".*")] == ["-killed"]
    assert not (out / "config.json").exists()
    exporting.export(saved, out, "float32")
    assert not list(tmp_path.rglob(".*")) and (out / "config.json").exists()


def sentencepiece(**settings):
    def write(folder):
        with (path := folder / "own.model").open("wb") as file:
            lines = iter(source_text().splitlines())
            SentencePieceTrainer.train(
                sentence_iterator=lines,
                model_writer=file,
                vocab_size=900,
                minloglevel=2,
                num_threads=1,
                **settings,
            )
        return path

    return write


def _byte_level_bpe(special):
    backend = tokenizers.ByteLevelBPETokenizer()
    backend.train_from_iterator([source_text()], 900, show_progress=False, special_tokens=special)
    return backend


def tiktoken(folder):
    backend = _byte_level_bpe([])
    ascii_tokens = (
        backend.decode([index]).encode() for index in range(256, backend.get_vocab_size())
    )
    pieces = [
        *(bytes([each]) for each in range(256)),
        *ascii_tokens,
        b"1234",
        b"123",
        "東".encode(),
    ]
    (folder / "own.model").write_bytes(
        b"".join(b"%s %d\n" % (base64.b64encode(p), n) for n, p in enumerate(pieces))
    )
    return folder / "own.model"


def json_file(folder):
    _byte_level_bpe(["<s>", "</s>"]).save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "LlamaTokenizer",
        "add_bos_token": False,
        "eos_token": "</s>",
        "chat_template": "{{ messages[0].content }}!",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


LLAMA2 = {
    "model_type": "bpe",
    "byte_fallback": True,
    "split_digits": True,
    "allow_whitespace_only_pieces": True,
}
LLAMA2 |= {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}
TOKENIZERS = {
    "bytes": lambda folder: "bytes",
    "sentencepiece": sentencepiece(**LLAMA2),
    "sentencepiece with symbols": sentencepiece(
        **LLAMA2, user_defined_symbols=["<a.b>", "self"], add_dummy_prefix=False, bos_id=-1
    ),
    "sentencepiece normalizing": sentencepiece(model_type="bpe"),
    "sentencepiece unigram": sentencepiece(),
    "tiktoken": tiktoken,
    "json": json_file,
}


@pytest.mark.parametrize("kind", TOKENIZERS)
def test_auto_tokenizer_gives_the_ids_of_training(tmp_path, kind):
    ours, rng, text = (
        load_tokenizer(str(TOKENIZERS[kind](tmp_path))),
        random.Random(0),
        source_text(),
    )
    texts = [text[start : start + 200] for start in rng.sample(range(len(text)), 100)]
    texts += [
        "",
        " ",
        "  a  ",
        "a\n",
        "x<a.b>y myself",
        "ﬁ① e\u0301 é",
        "\x00\x7f\xad 1234567",
        PROBE,
    ]
    for model_type in ("llama", "qwen2", "qwen3"):
        (out := tmp_path / model_type).mkdir()
        (out / "config.json").write_text(json.dumps({"model_type": model_type}))
        write_tokenizer(ours, out, model_type)
        theirs, again = transformers.AutoTokenizer.from_pretrained(out), load_tokenizer(str(out))
        assert (len(theirs), theirs.bos_token_id, theirs.eos_token_id) == (
            ours.vocab_size,
            ours.bos_id,
            ours.eos_id,
        )
        assert (again.start_ids, again.eos_id) == (ours.start_ids, ours.eos_id)
        for each in texts:
            assert theirs(each).input_ids == ours.start_ids + ours.encode(each), (model_type, each)
            assert again.encode(each) == ours.encode(each)
            if theirs.unk_token_id not in ours.encode(each) and "⁇" not in (
                decoded := ours.decode(ours.encode(each))
            ):
                assert theirs.decode(theirs(each).input_ids, skip_special_tokens=True) == decoded
    if kind == "json":
        assert (
            theirs.apply_chat_template([{"role": "user", "content": "hi"}], tokenize=False) == "hi!"
        )


def test_a_run_on_token_files_can_be_given_its_tokenizer(tmp_path, tokens, capsys, log):
    train(tmp_path, "--model.vocab_size 912 --training.steps 1 --training.dataset", tokens)
    exporting.export(find_checkpoint(tmp_path), tmp_path / "bytes", "float32")
    assert "names no tokenizer" in log.text
    vocabulary = TOKENIZERS["sentencepiece"](tmp_path)
    command(capsys, "export", tmp_path, tmp_path / "out", "--tokenizer", vocabulary)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert theirs(PROBE).input_ids == [1, *load_tokenizer(str(vocabulary)).encode(PROBE)]
    assert "has 1,159 ids" in refused(
        capsys, "export", tmp_path, tmp_path / "x", "--tokenizer", tiktoken(tmp_path)
    )
