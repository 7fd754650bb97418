"""A run on text and conversations, which resumes in another layout after each step."""

import pytest
from chats import chat_file, chats, with_template
from flags import FLAGS
from harness import metrics, token_file
from runs import run

from titanlite.parallel.spawn import run_ranks

LAYOUTS = {2: "fsdp", 3: "cp", 4: "pp", 5: "tp"}
MODELS = {"dense": FLAGS["lab"], "mixture": FLAGS["moe"]}


def launch(folder, model, step, *more):
    text, talk = folder.parent / "tokens.npy", folder.parent / "chat.jsonl"
    run(
        folder,
        f"""--data.sources '[{{path = "{text}"}}, {{path = "{talk}", weight = 3}}]'""",
        f"""--validation.sets '[{{name = "chat", path = "{talk}"}}]' --validation.freq 1""",
        "--training.dataset sample --training.seq_len 64 --training.global_batch_size 8",
        f"--model.n_layers 4 --validation.samples 5 --optimizer.eps 1e-3 --training.steps {step}",
        *(MODELS[model], *with_template(), *more),
    )


def one_step_in_each_layout(folder, model):
    for step, name in LAYOUTS.items():
        experts = FLAGS["ep"] * (model == "mixture" and name != "pp")
        launch(folder, model, step, FLAGS[name], experts)


@pytest.mark.slow
@pytest.mark.parametrize("model", MODELS)
def test_losses_and_scores_are_those_of_one_process(tmp_path, model):
    token_file(tmp_path, vocab=256), chat_file(tmp_path, chats(40))
    whole, moved = tmp_path / "whole", tmp_path / "moved"
    launch(whole, model, 6)
    launch(moved, model, 1, "--training.local_batch_size 8")
    run_ranks(2, one_step_in_each_layout, moved, model)
    launch(moved, model, 6, "--training.local_batch_size 1")
    extra = "energy" if model == "dense" else "balance_loss"
    for key in ("loss", "grad_norm", extra, "val_loss/chat", "bits_per_byte/chat"):
        assert len(expected := metrics(whole, key)) == 6
        assert metrics(moved, key) == pytest.approx(expected, rel=1e-5), key
