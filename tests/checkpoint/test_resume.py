"""Every checkpoint key, in one process, against a run that was never stopped."""

import json
import shutil
import threading
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from harness import metrics, tiny, token_file
from runs import listing, losses, run
from safetensors.torch import load_file

from titanlite.checkpoint.format import named_tensors
from titanlite.checkpoint.store import find_checkpoint
from titanlite.config import load_config
from titanlite.data import load_tokenizer
from titanlite.errors import ConfigError
from titanlite.huggingface.pretrained import open_pretrained
from titanlite.shims import dcp as shim
from titanlite.trainer import train

FORMAT_1 = Path(__file__).parent / "format_1"


def stored(path, name, like):
    tensor = torch.empty_like(like)
    find_checkpoint(path).load({name: tensor})
    return tensor


def write_tokenizer(folder, *words):
    from tokenizers import Tokenizer, models

    tokenizer = Tokenizer(
        models.WordLevel({word: n for n, word in enumerate(["?", "END", *words])}, unk_token="?")
    )
    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"eos_token": "END"}')
    return folder


@pytest.mark.parametrize("mode", ["disabled", "async", "async_with_pinned_mem"])
def test_resume_is_bit_identical(out, finished, unbroken, mode, log):
    run(out, "--training.steps 3 --checkpoint.async_mode", mode)
    run(out, "--checkpoint.async_mode", mode)
    assert losses(out) == unbroken
    for key in ("grad_norm", "lr", "tokens_seen"):
        assert metrics(out, key) == metrics(finished, key)
    assert listing(out) == ["step-2", "step-3", "step-4", "step-6"]
    assert "after step 3" in log.text and "training.steps was 3 and is 6" in log.text
    assert "learning rate at step" not in log.text


def test_saving_is_on_by_default():
    assert tiny("--job.config_file llama3_8b").checkpoint.enable
    assert type(tiny().checkpoint)().enable


def test_an_async_save_holds_its_own_step_while_training_goes_on(out, finished, monkeypatch):
    moved_on, write = threading.Event(), shim.write_pieces
    monkeypatch.setattr(shim, "write_pieces", lambda *given: moved_on.wait(60) and write(*given))

    def before_step(trainer, step):
        if step == 4:  # step 3 has changed the weights, and nothing of step 2 is written yet
            assert listing(out) == [] or listing(out)[0].startswith(".")
            moved_on.set()

    trainer = run(out, "--checkpoint.async_mode async", before_step=before_step)
    for name, like in named_tensors(
        trainer.engine.weights(), trainer.engine.optimizer.state()
    ).items():
        assert torch.equal(
            *(stored(each / "checkpoint/step-2", name, like) for each in (out, finished))
        )


def test_a_finished_run_is_left_alone_and_can_be_extended(copy, unbroken, log):
    run(copy)
    assert "already reached step 6" in log.text
    assert losses(copy) == unbroken and listing(copy) == ["step-2", "step-4", "step-6"]
    run(copy, "--training.steps 8 --lr_scheduler.total_steps None")
    assert losses(copy)[:6] == unbroken and len(losses(copy)) == 8
    # By hand: 2e-3 x (1 - 3/4), then 2e-3 x (1 - 3/6).
    assert "learning rate at step 6 was 0.0005, and is 0.001" in log.text


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("--model.n_layers 1", "model.n_layers was 2 and is 1"),
        ("--model.rope_theta 10000", "model.rope_theta was 500000.0 and is 10000.0"),
        ("--model.block titanlite.models:Block", "model.block was unset"),
        ("--model.converters builtins:id", r"model.converters was \[\] and is"),
        ("--optimizer.name Muon", "exclude_from_loading optimizer"),
        ("--training.seq_len 16", "training.seq_len was 32 and is 16"),
        ("--checkpoint.load_step 3", "Use 2, 4 or 6"),
        ("--checkpoint.initial_load_path elsewhere", "began from random weights"),
    ],
)
def test_another_run_is_refused_and_nothing_is_lost(copy, unbroken, change, message):
    with pytest.raises(ConfigError, match=message):
        run(copy, "--training.steps 8", change)
    assert losses(copy) == unbroken and listing(copy) == ["step-2", "step-4", "step-6"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (
            "--checkpoint.enable --checkpoint.exclude_from_loading optimiser",
            "Did you mean optimizer",
        ),
        ("--checkpoint.enable --checkpoint.load_step -2", "checkpoint.load_step"),
        ("--checkpoint.no-enable --checkpoint.load_step 2", "need checkpoint.enable"),
        ("--checkpoint.no-enable --checkpoint.last_save_in_hf", "needs checkpoint.enable"),
        ("--checkpoint.no-initial_load_model_only", "needs checkpoint.initial_load_path"),
    ],
)
def test_a_key_that_cannot_take_effect_is_refused(flags, message):
    with pytest.raises(ConfigError, match=message):
        tiny(flags)


def test_the_tokenizer_is_kept_and_cannot_change(out, tmp_path):
    original = write_tokenizer(tmp_path / "one", "a")
    fingerprint = load_tokenizer(str(original)).fingerprint
    run(out, "--training.steps 2 --model.tokenizer_path", original)
    shutil.rmtree(original)
    kept = find_checkpoint(out).tokenizer_path
    assert load_tokenizer(kept).fingerprint == fingerprint
    with pytest.raises(ConfigError, match="is not the tokenizer of"):
        run(out, "--model.tokenizer_path", write_tokenizer(tmp_path / "two", "b"))
    run(
        out, "--checkpoint.keep_latest_k 1 --model.tokenizer_path", Path(kept)
    )  # which retention then removes
    assert listing(out) == ["step-6"]
    assert load_tokenizer(find_checkpoint(out).tokenizer_path).fingerprint == fingerprint


def test_load_step_goes_back_once_and_keeps_what_it_leaves(copy, unbroken, log):
    back = "--checkpoint.load_step 2 --optimizer.lr 1e-2"
    run(copy, back, "--training.steps 3")
    assert listing(copy)[:2] == ["step-2", "step-3"] and len(listing(copy)) == 3
    assert sorted(each.name for each in copy.glob("checkpoint/superseded-*/*")) == [
        "step-4",
        "step-6",
    ]
    superseded = (copy / "metrics-superseded.jsonl").read_text().splitlines()
    assert [json.loads(line)["loss"] for line in superseded] == unbroken[2:]
    run(copy, back)
    assert "after step 3" in log.text and losses(copy)[3] != unbroken[3]
    run(copy, "--checkpoint.load_step 2")  # other settings: going back again
    assert losses(copy) == unbroken


def test_the_optimizer_is_excluded_once(copy):
    afresh = "--checkpoint.exclude_from_loading optimizer,lr_scheduler --optimizer.name Muon"
    assert run(copy, afresh, "--training.steps 7").engine.optimizer.updates == 1
    assert run(copy, afresh, "--training.steps 8").engine.optimizer.updates == 2


@pytest.mark.parametrize(
    "once", ["--checkpoint.load_step 4", "--checkpoint.exclude_from_loading optimizer"]
)
def test_following_advice_on_memory_repeats_nothing_that_acts_once(copy, once, log):
    before = run(
        copy, once, "--training.steps 7 --training.global_batch_size -1"
    ).engine.optimizer.updates
    frugal = "--training.reduce_once_per_step --training.gather_once_per_step --training.loss_chunk_tokens 16"
    trainer = run(
        copy, once, frugal, "--data.prefetch 1 --training.steps 8"
    )  # and it names the global batch
    assert "after step 7" in log.text and trainer.engine.optimizer.updates == before + 1


def test_validation_steps_count_the_global_batch_that_a_checkpoint_hands_down(copy):
    flags = "--validation.enable --validation.steps 3 --training.global_batch_size -1 --validation.dataset"
    held_out = run(copy, flags, token_file(copy)).corpus.held_out
    assert sum(len(each.inputs) for each in held_out.batches(dp_rank=0, dp_size=1)) == 3 * 4


def test_a_run_on_token_files_claims_no_tokenizer_when_they_are_gone(out, tmp_path):
    (tokens := tmp_path / "tokens").mkdir()
    token_file(tokens)
    run(out, "--training.steps 1 --training.dataset", tokens)
    shutil.rmtree(tokens)
    assert open_pretrained(out).tokenizer_path is None


def test_a_tilde_in_a_folder_is_the_home_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    config = tiny("--job.dump_folder=~/run --checkpoint.folder=~/saved")
    assert (config.job.dump_folder, config.checkpoint.folder) == (
        f"{tmp_path}/run",
        f"{tmp_path}/saved",
    )


def test_an_excluded_dataloader_starts_over(copy):
    trainer = run(
        copy,
        "--checkpoint.exclude_from_loading dataloader --training.seq_len 16 --training.steps 7",
    )
    assert trainer.loader.state_dict()["samples"] == 4 and trainer.engine.optimizer.updates == 7
    assert metrics(copy, "tokens_seen")[7] == 6 * 4 * 32 + 4 * 16


def test_load_only_changes_no_checkpoint(copy, unbroken):
    run(copy, "--checkpoint.load_only --checkpoint.load_step 2 --checkpoint.interval 1")
    assert losses(copy) == unbroken and listing(copy) == ["step-2", "step-4", "step-6"]


def test_a_run_that_ignores_checkpoints_says_so(copy, log):
    run(copy, "--checkpoint.no-enable --training.steps 1")
    assert "does not resume" in log.text and len(losses(copy)) == 1 and len(listing(copy)) == 3


def test_first_step_checkpoint_and_keeping_all(out):
    run(
        out,
        "--checkpoint.enable_first_step_checkpoint --checkpoint.interval 4 --checkpoint.keep_latest_k 0",
    )
    assert listing(out) == ["step-1", "step-4", "step-6"]


def test_retention_removes_only_what_titanlite_wrote(copy):
    folder = copy / "checkpoint"
    (folder / "step-1").mkdir()
    for mine in ("step-1/weights.bin", "step-2/notes.txt", "step-best"):
        (folder / mine).write_text("mine")
    run(copy, "--training.steps 10 --checkpoint.keep_latest_k 2")
    assert listing(copy) == ["step-1", "step-10", "step-2", "step-8", "step-best"]


def test_a_warm_start_takes_the_weights_and_is_needed_until_the_first_save(
    out, copy, unbroken, log
):
    warm = ("--debug.seed 1 --checkpoint.initial_load_path", copy / "checkpoint/step-4")
    (out / "checkpoint/.titanlite-partial-step-2-0").mkdir(parents=True)  # killed in its first save
    trainer = run(out, *warm, "--optimizer.lr 0 --training.steps 2")
    assert listing(out) == ["step-2"] and trainer.engine.optimizer.updates == 2
    for name, weight in trainer.engine.weights().items():
        assert torch.equal(weight, stored(warm[1], f"model.{name}", weight))
    shutil.rmtree(copy)
    run(out, *warm)
    assert "after step 2" in log.text and len(losses(out)) == 6


def test_a_whole_initial_load_continues_the_run_in_another_folder(out, finished, unbroken):
    run(
        out,
        "--checkpoint.no-initial_load_model_only --checkpoint.initial_load_path",
        finished / "checkpoint/step-2",
    )
    assert metrics(out) == dict(enumerate(unbroken[2:], 3))


def test_exports_stand_beside_a_resumable_checkpoint(copy, out):
    # The run is complete, as after a kill between its last save and the export.
    exports = "--checkpoint.last_save_model_only --checkpoint.last_save_in_hf --checkpoint.export_dtype bfloat16"
    weights = run(copy, exports).engine.weights()
    run(copy, exports)
    assert listing(copy) == ["hf-6", "step-2", "step-4", "step-6", "weights-6"]
    alone = copy / "checkpoint/weights-6"
    described = find_checkpoint(alone).metadata.state_dict_metadata
    assert {name: each.properties.dtype for name, each in described.items()} == {
        f"model.{name}": torch.bfloat16 for name in weights
    }
    for name, weight in weights.items():
        assert torch.equal(stored(alone, f"model.{name}", weight), weight.bfloat16().float())
    theirs = load_file(copy / "checkpoint/hf-6/model.safetensors")
    assert torch.equal(theirs["model.embed_tokens.weight"], weights["embedding.weight"].bfloat16())
    with pytest.raises(ConfigError, match="has only weights"):
        run(out, "--checkpoint.no-initial_load_model_only --checkpoint.initial_load_path", alone)


def test_find_checkpoint(finished, tmp_path):
    for path, step in (("", 6), ("checkpoint", 6), ("checkpoint/step-2", 2)):
        assert find_checkpoint(finished / path).step == step
    assert find_checkpoint(tmp_path) is None and find_checkpoint(tmp_path / "absent") is None
    with pytest.raises(ConfigError, match=r"is \[3\] here"):
        find_checkpoint(finished).load_weights({"embedding.weight": torch.empty(3)})


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_torchs_own_loader_reads_it(out):
    weights = run(out, "--training.steps 1").engine.weights()
    state = {"model": {name: torch.zeros_like(each) for name, each in weights.items()}}
    dcp.load(state, checkpoint_id=out / "checkpoint/step-1")
    torch.testing.assert_close(state["model"], weights, rtol=0, atol=0)


def test_format_1_still_resumes(out, monkeypatch, log):
    """Two ranks wrote it, and went on to the losses beside it. Users have such files: never write it again."""
    monkeypatch.chdir(FORMAT_1)
    shutil.copytree("step-2", out / "checkpoint/step-2")
    train(load_config(["--job.config_file=step-2/config.toml", f"--job.dump_folder={out}"]))
    wanted = json.loads(Path("losses.json").read_text())
    assert list(metrics(out).values()) == pytest.approx(wanted[2:], abs=1e-5)
    assert "Settings have changed" not in log.text  # though the shape and the config have new keys


def test_attached_files_are_those_of_the_moment_of_the_save(out):
    def attach(trainer, step):
        if step == 1:
            trainer.saver.attach(lambda: {"notes/deep/step": str(trainer.step).encode()})

    run(out, "--checkpoint.async_mode async --checkpoint.keep_latest_k 2", before_step=attach)
    saved = find_checkpoint(out / "checkpoint/step-4")
    assert saved.file("notes/deep/step") == b"4" and saved.file("absent") is None
    assert saved.files("notes") == {"deep/step": b"4"} and saved.local_folder("absent") is None
    assert (saved.local_folder("notes") / "deep/step").read_bytes() == b"4"
    assert listing(out) == ["step-4", "step-6"]


def add_scalar(model):
    model.norm.gain = torch.nn.Parameter(torch.tensor(0.25))
    model.norm.register_forward_hook(lambda norm, _, output: norm.gain * output)


def test_a_scalar_stored_with_no_dimension_resumes(tmp_path, monkeypatch):
    """Format 1 stored it so."""
    flags = f"--model.converters {__name__}:add_scalar"
    with monkeypatch.context() as as_before:
        as_before.setattr("titanlite.models.create._widen_scalars", lambda model: None)
        run(tmp_path / "old", flags, "--training.steps 2")
    assert find_checkpoint(str(tmp_path / "old")).sizes("model")["norm.gain"] == ()
    run(tmp_path / "old", flags)
    run(tmp_path / "new", flags)
    assert losses(tmp_path / "old") == pytest.approx(losses(tmp_path / "new"), rel=1e-6)
