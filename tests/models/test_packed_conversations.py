"""A step on packed conversations, against transformers on one conversation at a time."""

import contextlib
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from chats import NONE, by_hand, chat_file, chats, unpack, with_template
from harness import tiny, token_file
from test_parity import assert_same_gradients, pair

from titanlite.config import model_shape
from titanlite.config.roles import stock_inventory
from titanlite.data import Batch
from titanlite.errors import ConfigError
from titanlite.evaluation.progress import Progress
from titanlite.models import Block
from titanlite.parallel.layout import resolve_layout
from titanlite.parallel.policy import Machine, resolve_policy
from titanlite.trainer import Trainer

CHATS = chats(12)


class NormBlock(Block):
    extra_losses = ("size",)

    def forward(self, x, context):
        x = super().forward(x, context)
        return x, {"size": x.square().mean(1)}


@pytest.fixture
def start(tmp_path):
    """Set a run up as `titanlite train` does, with the weights of a transformers model."""
    with contextlib.ExitStack() as trainers:

        def started(*flags):
            job = ("--training.seq_len 96 --training.dataset", chat_file(tmp_path, CHATS))
            config = tiny(*job, *with_template(), "--job.dump_folder", tmp_path / "run", *flags)
            trainer = trainers.enter_context(contextlib.closing(Trainer(config)))
            ours, theirs = pair("llama3")
            trainer.engine.parts[0].load_state_dict(ours.state_dict())
            trainer.engine.weights_changed()
            return trainer, theirs

        yield started


def alone(theirs, conversations):
    """The summed loss and squared log-normalizer, and the number of counted tokens."""
    logits = torch.cat([theirs(torch.tensor([ids])).logits[0] for ids, _ in conversations])
    labels = torch.tensor([label for _, own in conversations for label in own])
    loss = F.cross_entropy(logits, labels, ignore_index=NONE, reduction="sum")
    return loss, logits[labels != NONE].logsumexp(1).square().sum(), int((labels != NONE).sum())


def test_loss_and_gradients_are_those_of_each_conversation_alone(start):
    trainer, theirs = start("--training.global_batch_size 4 --training.z_loss 0.01")
    batch = next(trainer.loader)
    conversations = unpack([batch])
    assert len(conversations) > 8
    loss, squares, count = alone(theirs, conversations)
    (loss + 0.01 * squares).backward()
    share = trainer.engine.runner.train(batch)
    assert_same_gradients(trainer.engine.parts[0], theirs)
    result = trainer.engine.update(1, 1e-3, share)
    assert result.loss.item() == pytest.approx(loss.item() / count, rel=1e-5)
    assert result.extras["z_loss"].item() == pytest.approx(0.01 * squares.item() / count, rel=1e-5)


def test_text_beside_conversations_and_a_microbatch_with_no_label(start, tmp_path):
    paths = (token_file(tmp_path), tmp_path / "chat.jsonl")
    tables = ", ".join(f'{{path = "{each}"}}' for each in paths)
    trainer, theirs = start(
        f"--training.dataset sample --data.sources '[{tables}]' --training.global_batch_size 6"
    )
    batch = next(trainer.loader)
    batch.labels[2:4] = NONE  # the second of three microbatches
    texts = [(batch.inputs[row].tolist(), batch.labels[row].tolist()) for row in (0, 4)]
    loss, _, count = alone(theirs, texts + unpack([[field[[1, 5]] for field in batch]]))
    loss.backward()
    share = trainer.engine.runner.train(batch)
    assert_same_gradients(trainer.engine.parts[0], theirs)
    assert count > 2 * 96 and share[1] == count
    result = trainer.engine.update(1, 1e-3, share)
    assert result.loss.item() == pytest.approx(loss.item() / count, rel=1e-5)


def test_a_run_on_text_validates_on_conversations_and_trains_with_no_mask(start, tmp_path):
    sets = f"""--validation.sets '[{{name = "chat", path = "{tmp_path}/chat.jsonl"}}]'"""
    text = ("--model.tokenizer_path bytes --training.dataset", token_file(tmp_path))
    trainer, theirs = start(sets, *text)
    loss, _, count = alone(theirs, list(map(by_hand, CHATS)))
    found, mean = trainer.suite.score(trainer.engine, Progress()), loss.item() / count
    assert found.tokens == count  # each is one byte
    assert found.metrics["val_loss/chat"] == pytest.approx(mean, rel=1e-5)
    assert found.metrics["bits_per_byte/chat"] == pytest.approx(mean / math.log(2), rel=1e-5)
    assert not trainer.engine.parts[0].document_masking


def test_an_extra_loss_is_a_mean_over_each_conversation(start):
    trainer, theirs = start(f"--model.block {__name__}:NormBlock")
    batch, sizes = next(trainer.loader), []
    for layer in theirs.model.layers:
        layer.register_forward_hook(lambda _, __, x: sizes.append(x.square().mean()))
    expected = 0
    for conversation in unpack([batch]):
        sizes.clear()
        loss, _, count = alone(theirs, [conversation])
        (loss + count * sum(sizes)).backward()
        expected += count * sum(sizes).item()
    share = trainer.engine.runner.train(batch)
    assert share[2].item() == pytest.approx(expected, rel=1e-5)
    assert_same_gradients(trainer.engine.parts[0], theirs)


@pytest.mark.parametrize(
    "flags",
    [
        f"--model.block {__name__}:NormBlock --training.z_loss 0.01",
        "--float8.recipe_name tensorwise --float8.head --optimizer.name Muon",
    ],
)
def test_a_step_with_no_counted_token_changes_nothing(start, flags):
    trainer, _ = start(flags, "--optimizer.weight_decay 0")
    engine, batch = trainer.engine, next(trainer.loader)
    before = {name: each.clone() for name, each in engine.weights().items()}
    share = engine.runner.train(
        Batch(batch.inputs, np.full_like(batch.labels, NONE), batch.positions)
    )
    result = engine.update(1, 1e-2, share)
    engine.optimizer.guard.check()
    assert not any([result.loss, result.grad_norm, *result.extras.values()])
    assert all(torch.equal(each, before[name]) for name, each in engine.weights().items())


def test_a_gpu_needs_compile_for_conversations():
    config = tiny()
    shape = model_shape(config.model)
    job = (config, shape, stock_inventory(shape), resolve_layout(config, shape, 1), Machine())
    with pytest.raises(ConfigError, match=r"between packed conversations .* Set compile.enable"):
        resolve_policy(*job, conversations=True)
