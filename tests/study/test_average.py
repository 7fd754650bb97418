"""`titanlite average`, against means of the weights as torch's own reader returns them."""

# ruff: noqa: F811

import json
import re
import shutil
import subprocess
import sys
import warnings

import pytest
import torch
from harness import ROOT, metrics, token_file, words
from s3_server import s3  # noqa: F401
from safetensors.torch import load_file
from study_runs import branch, flags, train
from torch.distributed import checkpoint as dcp

import titanlite
from titanlite.checkpoint.location import locate
from titanlite.checkpoint.store import find_checkpoint
from titanlite.cli import average as command
from titanlite.cli import compare, evaluate, export, generate
from titanlite.config import load_config
from titanlite.errors import ConfigError
from titanlite.parallel.spawn import run_ranks
from titanlite.study import average as writing
from titanlite.study import mean

MIXTURE = "--model.name qwen3 --model.n_experts 4 --model.experts_per_token 2 --model.expert_dim 16"
AFRESH = "--checkpoint.exclude_from_loading optimizer"


def average(*arguments):
    command.main(words(*arguments))


def weights_of(folder):
    reader = dcp.FileSystemReader(folder)
    stored = reader.read_metadata().state_dict_metadata
    tensors = {k: torch.empty(v.size) for k, v in stored.items() if k.startswith("model.")}
    with warnings.catch_warnings(action="ignore"):
        dcp.load(tensors, storage_reader=reader, no_dist=True)
    return tensors


def assert_is_mean(out, *sources):
    """It must be the float32 number that is nearest to the true mean."""
    loaded = [weights_of(each) for each in sources]
    total = {name: sum(each[name].double() for each in loaded) for name in loaded[0]}
    expected = {name: (each / len(loaded)).float() for name, each in total.items()}
    torch.testing.assert_close(weights_of(out), expected, rtol=0, atol=0)


def step(run, number):
    return run / f"checkpoint/step-{number}"


@pytest.fixture(scope="module")
def trunk(tmp_path_factory):
    return train(tmp_path_factory.mktemp("average") / "trunk", "--checkpoint.export_dtype bfloat16")


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(mean, "PIECE_ELEMENTS", 112)
    monkeypatch.setattr(writing, "SHARD_BYTES", 30_000)


def test_the_mean_is_exact_in_any_order_and_any_stored_precision(
    trunk, tmp_path, small_pieces, log
):
    sources = [step(trunk, 4), trunk / "checkpoint/weights-6", step(trunk, 2)]
    average(*sources, "--out", tmp_path / "mean")
    assert_is_mean(tmp_path / "mean", *sources)
    saved = find_checkpoint(tmp_path / "mean")
    assert saved.step == 6 and not saved.sizes("optimizer") and "unrelated" not in log.text
    assert len(list((tmp_path / "mean").glob("*.distcp"))) > 1


def test_a_runs_folder_stands_for_its_newest_checkpoints(trunk, tmp_path):
    (tmp_path / "empty").mkdir()
    average(trunk, "--out", tmp_path / "empty", step(trunk, 2))
    assert_is_mean(tmp_path / "empty", step(trunk, 6), step(trunk, 2))
    average(trunk, "--last 2 --out", tmp_path / "last")
    assert_is_mean(tmp_path / "last", step(trunk, 6), step(trunk, 4))


def in_layouts(folder, model, layouts):
    for number, layout in enumerate(layouts, 1):
        train(folder / "run", model, layout, f"--training.steps {2 * number}")


@pytest.mark.parametrize(
    ("model", "layouts"),
    [
        (
            "--model.block lab:LabBlock --model.dim 15",  # with a scalar, and a 3-D weight
            [
                "",
                "--parallelism.tensor_parallel_degree 2",
                "--parallelism.pipeline_parallel_degree 2",
            ],
        ),
        pytest.param(
            MIXTURE,
            ["", "--parallelism.expert_parallel_degree 2"],
            marks=pytest.mark.slow,
        ),
    ],
)
def test_checkpoints_of_different_layouts(tmp_path, small_pieces, model, layouts):
    flags(tmp_path / "run")  # it writes the tokens, which the ranks would race for
    run_ranks(2, in_layouts, tmp_path, model, layouts)
    train(tmp_path / "run", model, f"--training.steps {2 * len(layouts) + 2}")
    sources = sorted((tmp_path / "run/checkpoint").glob("step-*"))
    assert len(sources) == len(layouts) + 1
    average(*sources, "--out", tmp_path / "mean")
    assert_is_mean(tmp_path / "mean", *sources)


def test_it_is_evaluated_exported_sampled_and_continued(trunk, tmp_path, capsys):
    average(trunk, "--last 3 --out", out := tmp_path / "mean")
    expected = weights_of(out)
    evaluate.main(words(out))
    scored = float(capsys.readouterr().out.split()[1])
    assert scored != pytest.approx(metrics(trunk, "val_loss")[6], abs=1e-4)
    export.main(words(out, tmp_path / "hf", "--dtype float32"))
    exported = load_file(tmp_path / "hf/model.safetensors")
    assert torch.equal(exported["lm_head.weight"], expected["model.head.weight"])
    generate.main(words(out, "--prompt a"))
    assert capsys.readouterr().out.startswith("a")

    start = "--optimizer.lr 0 --checkpoint.initial_load_path", out
    anew = train(tmp_path / "anew", *start, "--training.steps 1")
    assert metrics(anew, "val_loss") == {1: pytest.approx(scored, abs=1e-5)}
    onward = *start, "--training.steps 7 --checkpoint.no-initial_load_model_only"
    with pytest.raises(ConfigError, match=r"only weights.*exclude_from_loading optimizer"):
        train(tmp_path / "on", *onward)
    on = train(tmp_path / "on", *onward, "--checkpoint.exclude_from_loading optimizer")
    assert metrics(on, "tokens_seen") == {7: 7 * 32}
    assert find_checkpoint(on).state["data"]["samples"] == 7 * 4
    with pytest.raises(ConfigError, match=r"is a checkpoint.*initial_load_path"):
        train(out)


def test_an_export_keeps_what_the_first_model_brought(tmp_path):
    export.main(words(ROOT / "tests/huggingface/format_1/warm", base := tmp_path / "base"))
    (base / "generation_config.json").write_text('{"temperature": 0.25}')
    (base / "chat_template.jinja").write_text("{{ messages }}")
    job = "--training.seq_len 8 --training.steps 2 --checkpoint.enable --checkpoint.interval 1"
    job = words(job, "--validation.generate_samples 0 --checkpoint.initial_load_path", base)
    job += words("--training.dataset", token_file(tmp_path, vocab=200))
    titanlite.train(load_config([*job, f"--job.dump_folder={tmp_path / 'run'}"]))
    average(tmp_path / "run", "--last 2 --out", tmp_path / "mean")
    for name in ("run", "mean"):
        export.main(words(tmp_path / name, tmp_path / f"{name}-hf"))
    ours, theirs = (
        {each.name: each.read_bytes() for each in (tmp_path / name).iterdir()}
        for name in ("mean-hf", "run-hf")
    )
    assert ours.pop("model.safetensors") != theirs.pop("model.safetensors") and ours == theirs
    assert json.loads(ours["generation_config.json"])["temperature"] == 0.25
    assert any(b"{{ messages }}" in each for each in ours.values())


def test_a_fine_tune_keeps_its_template_when_averaged_with_its_base(tmp_path, log):
    """The base has counted more tokens, but the fine-tune has seen those and its own."""
    base = train(tmp_path / "base", "--model.tokenizer_path bytes --training.steps 2")
    template = (ROOT / "examples/chatml.jinja").read_text()
    for name, text in (("tuned", template), ("other", template.replace("im_start", "turn"))):
        (tmp_path / f"{name}.jinja").write_text(text)
        job = "--training.dataset", ROOT / "examples/lighthouse.jsonl", "--validation.no-enable"
        job += "--data.chat_template", tmp_path / f"{name}.jinja", "--training.seq_len 256"
        job += ("--training.steps 1 --training.global_batch_size 1",)
        train(tmp_path / name, *job, "--checkpoint.initial_load_path", base)
    average(base, tmp_path / "tuned", "--out", tmp_path / "mean")
    export.main(words(tmp_path / "mean", tmp_path / "hf"))
    assert (tmp_path / "hf/chat_template.jinja").read_text() == template
    assert "is not kept" not in log.text
    average(tmp_path / "tuned", tmp_path / "other", "--out", tmp_path / "both")
    assert f"The chat template of {step(tmp_path / 'other', 1)} is not kept" in log.text


def test_a_mixture_of_experts_is_exported_and_continued(tmp_path, small_pieces):
    run = train(tmp_path / "run", MIXTURE, "--training.steps 4")
    average(run, "--last 2 --out", out := tmp_path / "mean")
    exported = []
    for number, source in enumerate((out, step(run, 2), step(run, 4))):
        export.main(words(source, tmp_path / f"hf-{number}", "--dtype float32"))
        exported.append(load_file(tmp_path / f"hf-{number}/model.safetensors"))
    ours, first, second = exported
    assert any("experts.3" in name for name in ours)
    torch.testing.assert_close(ours, {name: (first[name] + second[name]) / 2 for name in first})
    on = branch(tmp_path / "on", out, MIXTURE, AFRESH, "--training.steps 5 --optimizer.lr 0")
    torch.testing.assert_close(weights_of(step(on, 5)), weights_of(out), rtol=0, atol=0)


def test_a_mean_that_takes_its_files_from_format_1(tmp_path):
    old = ROOT / "tests/checkpoint/format_1/step-2"
    job = words(
        "--job.config_file", old / "config.toml", "--training.dataset", old.parent / "tokens.npy"
    )
    titanlite.train(
        load_config(words(*job, "--training.steps 1 --job.dump_folder", tmp_path / "new"))
    )
    average(tmp_path / "new", old, "--out", out := tmp_path / "mean")
    export.main(words(out, tmp_path / "hf"))
    job += words(
        AFRESH, "--checkpoint.no-initial_load_model_only --checkpoint.initial_load_path", out
    )
    job += words("--training.steps 3 --optimizer.lr 0 --job.dump_folder", tmp_path / "on")
    titanlite.train(load_config(job))
    assert_is_mean(step(tmp_path / "on", 3), old, step(tmp_path / "new", 1))


def test_a_checkpoint_of_format_1_with_one_of_its_branch(tmp_path):
    old = ROOT / "tests/checkpoint/format_1/step-2"
    job = words("--job.config_file", old / "config.toml", "--job.dump_folder", tmp_path / "new")
    job += words("--training.dataset", old.parent / "tokens.npy", "--training.steps 3")
    job += words("--checkpoint.no-initial_load_model_only --checkpoint.initial_load_path", old)
    titanlite.train(load_config(job))
    average(old, tmp_path / "new", "--out", tmp_path / "mean")
    assert_is_mean(tmp_path / "mean", old, step(tmp_path / "new", 3))


def test_a_scalar_of_format_1_has_no_dimension():
    class Stored:
        def __init__(self, value):
            self.value, origin = value, torch.Size([0] * value.dim())
            place = dcp.metadata.ChunkStorageMetadata(origin, value.shape)
            described = dcp.TensorStorageMetadata(None, value.shape, [place])
            self.metadata = dcp.Metadata({"gain": described})

        def piece(self, name, offsets):
            return self.value

    sources = [Stored(torch.tensor(1.0)), Stored(torch.tensor([2.0]))]
    (piece,) = mean.mean_pieces(sources, "gain", torch.Size([1]), mean.Likeness(2))
    assert piece.tolist() == [1.5]


def test_from_a_bucket_into_a_bucket(s3, trunk, tmp_path, capsys):
    for number in (4, 6):
        for file in locate(step(trunk, number)).files():
            (locate(f"{s3.url}/run/step-{number}") / file).write(
                (step(trunk, number) / file).read_bytes()
            )
    arguments = f"{s3.url}/run --last 2 --out {s3.url}/mean"
    s3.fail(1, lambda request: request.method == "PUT" and "titanlite.json" in request.path, 403)
    with pytest.raises(Exception, match="refused"):
        average(arguments)
    assert locate(f"{s3.url}/mean").files() == []
    average(arguments)
    s3.filesystem.get(f"{s3.url}/mean", str(tmp_path / "mean"), recursive=True)
    assert_is_mean(tmp_path / "mean", step(trunk, 4), step(trunk, 6))
    with pytest.raises(ConfigError, match="not an empty folder"):
        average(arguments)
    on = branch(tmp_path / "on", f"{s3.url}/mean", AFRESH, "--training.steps 7 --optimizer.lr 0")
    assert_is_mean(step(on, 7), step(trunk, 4), step(trunk, 6))
    compare.main(words(f"{s3.url}/run {s3.url}/mean", on))
    assert re.search(r"^tokens +192 +192 +224$", capsys.readouterr().out, re.M)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ("--model.n_layers 1", "model.n_layers is 1, not 2"),
        ("--model.rope_theta 100", r"model.rope_theta is 100.0, not 500000.0"),
        ("--model.block lab:LabBlock", "model.block is"),
        (
            f"--model.tokenizer_path {ROOT}/tests/huggingface/format_1/pieces --model.vocab_size 512",
            "another tokenizer",
        ),
    ],
)
def test_another_model_is_refused(trunk, tmp_path, other, message):
    train(tmp_path / "other", other, "--training.steps 1")
    with pytest.raises(ConfigError, match=message):
        average(trunk, tmp_path / "other", "--out", tmp_path / "mean")
    assert not (tmp_path / "mean").exists()


def test_unrelated_weights_get_a_warning(trunk, tmp_path, log):
    train(tmp_path / "other", "--debug.seed 1 --training.steps 1")
    average(trunk, tmp_path / "other", "--out", tmp_path / "mean")
    assert "weights are unrelated" in log.text


def test_bad_arguments(trunk, tmp_path):
    copy, out = shutil.copytree(step(trunk, 2), tmp_path / "copy"), tmp_path / "mean"
    for arguments, message in [
        ((trunk,), "two checkpoints or more.*--last"),
        ((trunk, step(trunk, 6)), "would count twice"),
        ((step(trunk, 2), trunk, copy), "would count twice"),
        ((trunk, tmp_path / "none"), "does not exist"),
        ((trunk, tmp_path), "holds no checkpoint"),
        ((trunk, "--last 4"), "more than the 3"),
        ((trunk, "--last 0"), "1 or more"),
        ((trunk, copy, "--last 2"), "is one checkpoint"),
        ((trunk, copy, "--out", copy), "not an empty folder"),
        ((trunk, copy, "--out", copy / "state.json/mean"), "cannot be written"),
    ]:
        with pytest.raises(ConfigError, match=message):
            average("--out", out, *arguments)
    assert sorted(each.name for each in tmp_path.iterdir()) == ["copy"]


def test_damage_or_an_interruption_leaves_nothing(trunk, tmp_path, monkeypatch):
    copy = shutil.copytree(step(trunk, 2), tmp_path / "copy")
    content = bytearray((copy / "__0_0.distcp").read_bytes())
    content[1000] ^= 1
    (copy / "__0_0.distcp").write_bytes(content)
    with pytest.raises(ConfigError, match="does not match its checksum"):
        average(trunk, copy, "--out", tmp_path / "mean")

    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(writing, "seal", interrupt)
    with pytest.raises(KeyboardInterrupt):
        average(trunk, "--last 2 --out", tmp_path / "mean")
    assert sorted(each.name for each in tmp_path.iterdir()) == ["copy"]


@pytest.mark.slow
def test_memory_follows_neither_the_model_nor_the_number_of_checkpoints():
    command = [sys.executable, ROOT / "scripts/benchmark_average.py"]
    printed = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    print(printed)
    first, *others = map(int, re.findall(r"grew by (\d+)", printed))
    assert len(others) == 2 and max(others) < 1.25 * first
