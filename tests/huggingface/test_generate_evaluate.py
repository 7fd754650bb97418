import functools
import math
import re
import shutil

import pytest
import torch
import torch.nn.functional as F
from harness import metrics, token_file
from hf_jobs import SEQ_LEN, logits, rows, source_text, train
from hf_models import (
    KINDS,
    OPTIONS,
    command,
    edit_json,
    reference_loss,
    reference_text,
    refused,
    save_reference,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import titanlite
from titanlite.config.schema import Model
from titanlite.errors import ConfigError
from titanlite.evaluation import sampling
from titanlite.models import Block

OWN = "--model.block hf_jobs:ShiftBlock --model.converters hf_jobs:scale_embedding"


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    (path := tmp_path_factory.mktemp("text") / "text.txt").write_text(source_text()[:20_000])
    return path


def greedy(capsys, model, prompt="def main", count=30, flags=()):
    options = "--prompt", prompt, "--temperature", 0, "--max-new-tokens", count
    return command(capsys, "generate", model, *options, *flags)[:-1]


def score(capsys, *argv):
    printed = command(capsys, "evaluate", *argv)
    return [
        float(each)
        for each in re.fullmatch(
            r"loss: (\S+)  perplexity: (\S+)  tokens: (\d+)\n", printed
        ).groups()
    ]


@pytest.mark.parametrize("kind", KINDS | OPTIONS)
def test_temperature_0_prints_what_transformers_does(tmp_path, capsys, kind):
    save_reference(tmp_path, kind)
    assert greedy(capsys, tmp_path) == reference_text(tmp_path, "def main", 30) != "def main"


def test_the_models_own_stop_ids_and_penalty_apply(tmp_path, capsys):
    model = save_reference(tmp_path, "qwen3")
    plain = greedy(capsys, tmp_path)
    edit_json(tmp_path / "generation_config.json", repetition_penalty=1.5)
    assert plain != greedy(capsys, tmp_path) == reference_text(tmp_path, "def main", 30)
    first = model(torch.tensor([list(b"def main")])).logits[0, -1].argmax().item()
    edit_json(tmp_path / "generation_config.json", repetition_penalty=1, eos_token_id=[256, first])
    assert greedy(capsys, tmp_path) == "def main"


def test_a_checkpoint_continues_as_its_export_does(tmp_path, text, capsys):
    command(
        capsys,
        "tokenize",
        "--training.dataset",
        text,
        "--train-vocab",
        vocabulary := tmp_path / "v.model",
        "--vocab-size",
        400,
    )
    flags = "--model.vocab_size 400 --model.document_masking --checkpoint.last_save_in_hf --training.steps 20"
    train(
        tmp_path,
        flags,
        "--optimizer.lr 0.01 --training.dataset",
        text,
        "--model.tokenizer_path",
        vocabulary,
    )
    vocabulary.unlink()  # the checkpoint has its own copy
    expected = reference_text(out := tmp_path / "checkpoint/hf-20", "the parser", 30)
    assert (
        greedy(capsys, tmp_path, "the parser")
        == greedy(capsys, out, "the parser")
        == expected
        != "the parser"
    )


def test_the_cache_feeds_each_token_once(tmp_path, capsys, monkeypatch):
    save_reference(tmp_path, "llama2")
    seen, forward = [], Block.forward
    monkeypatch.setattr(
        Block,
        "forward",
        lambda self, x, context: (seen.append(len(x)), forward(self, x, context))[1],
    )
    greedy(capsys, tmp_path, "12345", 3)
    assert seen == [5] * 4 + [1] * 8


def test_a_users_own_layers_are_sampled_and_scored(tmp_path, text, capsys):
    flags = "--training.steps 30 --optimizer.lr 0.01 --validation.enable --validation.fraction 0.05 --validation.freq 30"
    trainer, ids = train(tmp_path, OWN, flags, "--training.dataset", text), list(b"the arg")
    for _ in range(20):
        ids.append(logits(trainer, torch.tensor([ids]))[0, -1].argmax().item())
    assert greedy(capsys, tmp_path, "the arg", 20, OWN.split()) == bytes(ids).decode()
    assert score(capsys, tmp_path, *OWN.split())[0] == pytest.approx(
        metrics(tmp_path, "val_loss")[30], abs=1e-5
    )


def test_load_model_needs_a_runs_own_code_named_again(tmp_path):
    flags = "--training.steps 1 --training.dataset", (tokens := token_file(tmp_path))
    trainer, ids, (_, block, _, converter) = train(tmp_path, OWN, *flags), rows(tokens), OWN.split()
    model = titanlite.load_model(tmp_path, block=block, converters=["float8", converter])
    assert torch.equal(
        model(ids, torch.arange(33).expand_as(ids)), logits(trainer, ids).flatten(0, 1)
    )
    with pytest.raises(ConfigError, match="name it again"):
        titanlite.load_model(tmp_path)
    with pytest.raises(ConfigError, match=r"has layers\.0\.mix"):
        titanlite.load_model(tmp_path, block="titanlite.models:Block", converters=[converter])


def test_a_window_in_a_users_block_is_sampled_as_it_is_trained(tmp_path, capsys):
    save_reference(tmp_path, "qwen3 with all")  # naming a block turns the cache off
    flags = "--model.block", "titanlite.models:Block"
    assert greedy(capsys, tmp_path, flags=flags) == reference_text(tmp_path, "def main", 30)


def test_a_token_without_a_row_matters_only_where_it_occurs(tmp_path, capsys):
    save_reference(folder := tmp_path / "model", "llama2")
    (text := tmp_path / "a.txt").write_text("def main")
    flags = "--validation.seq_len", 16, "--validation.dataset", text
    before = score(capsys, folder, *flags)
    edit_json(folder / "tokenizer_config.json", extra_special_tokens=[f"<{n}>" for n in range(64)])
    assert score(capsys, folder, *flags) == before
    assert greedy(capsys, folder, count=1)[:8] == "def main"
    text.write_text("a <63>")
    assert "token id 320" in refused(capsys, "evaluate", folder, *flags)
    assert "token id 320" in refused(capsys, "generate", folder, "--prompt", "<63>")


@pytest.mark.parametrize("key", OWN.split()[::2])
def test_no_command_imports_what_only_a_checkpoint_names(tmp_path, capsys, monkeypatch, key):
    flags = dict(zip(OWN.split()[::2], OWN.split()[1::2], strict=True))
    train(
        tmp_path,
        key,
        flags[key],
        "--training.steps 1 --training.dataset",
        tokens := token_file(tmp_path),
    )
    monkeypatch.delattr("pkgutil.resolve_name")
    warm = "--checkpoint.initial_load_path", tmp_path, "--training.dataset", tokens
    for argv in (
        ("generate", tmp_path),
        ("evaluate", tmp_path, "--validation.dataset", tokens),
        ("plan", "--dry-run", *warm),
        ("verify", "--world-size", 1, *warm),
    ):
        assert re.search(f"trained with {key[2:]} = .*{flags[key]}", refused(capsys, *argv))


def test_verify_and_tokenize_take_the_model_of_a_warm_start(tmp_path, text, capsys, monkeypatch):
    command(
        capsys,
        "tokenize",
        "--training.dataset",
        text,
        "--train-vocab",
        vocabulary := tmp_path / "v.model",
        "--vocab-size",
        400,
    )
    flags = "--model.vocab_size 400 --model.qk_norm --training.steps 1 --training.dataset"
    shape = train(tmp_path, flags, text, "--model.tokenizer_path", vocabulary).engine.shape
    warm, verified = ("--checkpoint.initial_load_path", tmp_path), []
    monkeypatch.setattr(
        "titanlite.verify.report.verify", lambda small, *rest: verified.append(small) or True
    )
    assert f"{shape.parameters:,} parameters" in command(capsys, "verify", "--world-size", 2, *warm)
    assert verified[0].model.qk_norm
    table = functools.partial(command, capsys, "tokenize", "--training.dataset", text)
    assert table(*warm) == table("--model.tokenizer_path", vocabulary) != table()


def test_sampling_follows_the_tempered_distribution():
    odds, generator = (
        torch.tensor([1.0, 2.0, 3.0]).log().expand(20_000, -1),
        torch.Generator().manual_seed(0),
    )
    for temperature, weights in (
        (1, [1, 2, 3]),
        (0.5, [1, 4, 9]),
        (1e-300, [0, 0, 1]),
        (0, [0, 0, 1]),
    ):
        shares = sampling.choose(odds, temperature, generator).bincount() / 20_000
        assert shares.tolist() == pytest.approx(
            [each / sum(weights) for each in weights], abs=0.015
        )


def test_each_row_ends_at_its_own_stop():
    script = iter(torch.tensor([[1, 2], [9, 3], [4, 9], [5, 5]]))
    ids = torch.full((2, 1), 9)  # a stop id in the prompt does not count
    assert sampling.sample(lambda *_: None, lambda *_: next(script), Model(), ids, 10, [9]) == [
        [1],
        [2, 3],
    ]


def test_seeds_empty_prompts_and_bad_options(tmp_path, capsys):
    save_reference(tmp_path, "llama2")
    first, again, other = (
        command(capsys, "generate", tmp_path, "--max-new-tokens", 9, "--seed", n) for n in (1, 1, 2)
    )
    assert first == again != other
    assert greedy(capsys, tmp_path, "東京", 0) == "東京"
    for flag, value in (
        ("--temperature", "-1"),
        ("--temperature", "nan"),
        ("--max-new-tokens", "-1"),
        ("--seed", "-1"),
    ):
        assert f"{flag} {value}" in refused(capsys, "generate", tmp_path, flag, value)
    assert "UTF-8" in refused(capsys, "generate", tmp_path, "--prompt", "\udcff")
    assert "does not exist" in refused(capsys, "generate", tmp_path / "absent")


def test_samples_reach_the_console_and_tensorboard_and_leave_training_as_it_was(
    tmp_path, text, log
):
    flags = (
        "--training.dataset",
        text,
        "--validation.enable --validation.fraction 0.01 --validation.freq 2",
    )
    train(tmp_path / "plain", *flags)
    train(
        tmp_path,
        *flags,
        "--validation.generate_samples 2 --validation.prompt class --metrics.enable_tensorboard",
    )
    assert metrics(tmp_path) == metrics(tmp_path / "plain")
    assert len(re.findall(r"Sample [12]: .class", log.text)) == 4
    events = (
        EventAccumulator(str(next((tmp_path / "tb").iterdir())))
        .Reload()
        .Tensors("samples/2/text_summary")
    )
    assert [each.step for each in events] == [2, 4] and b"class" in events[
        0
    ].tensor_proto.string_val[0]


def test_evaluate_gives_transformers_loss(tmp_path, capsys):
    model, tokens = (
        save_reference(tmp_path, "qwen2", tokenizer=False),
        token_file(tmp_path, count=11 * SEQ_LEN + 1),
    )
    expected = reference_loss(model, rows(tokens, 11))
    result = score(
        capsys, tmp_path, "--validation.dataset", tokens, "--validation.seq_len", SEQ_LEN
    )
    assert result == pytest.approx([expected, math.exp(expected), 11 * SEQ_LEN], rel=1e-5)
    assert "has no tokenizer" in refused(capsys, "evaluate", tmp_path)
    assert "The model comes first" in refused(capsys, "evaluate", "--validation.enable", tmp_path)


def test_evaluate_scores_a_checkpoint_as_its_run_did_unless_told_otherwise(tmp_path, text, capsys):
    flags = "--validation.enable --validation.fraction 0.1 --validation.steps 2 --training.global_batch_size 6"
    theirs = tmp_path / "their_cache"
    trainer = train(tmp_path, flags, "--training.dataset", text, "--data.cache_folder", theirs)
    shutil.rmtree(theirs)
    loss, _, count = score(capsys, tmp_path)
    assert not theirs.exists()
    assert (loss, count) == (
        pytest.approx(metrics(tmp_path, "val_loss")[4], abs=1e-5),
        2 * 6 * SEQ_LEN,
    )
    (other := tmp_path / "other.txt").write_text("Twenty-one characters")
    ids = torch.tensor([[*other.read_bytes(), 256]])
    expected = F.cross_entropy(logits(trainer, ids[:, :-1])[0], ids[0, 1:]).item()
    for flag in ("--validation.dataset", "--training.dataset"):
        loss, _, count = score(capsys, tmp_path, flag, other)
        assert (loss, count) == (pytest.approx(expected, abs=1e-5), 21)
