"""The optimizer step against torch.optim, on a plain mean loss."""

import copy

import pytest
import torch
from harness import build, random_batch, random_rows, step, tiny

from titanlite.data import make_batch
from titanlite.models.fusion import fuse, split
from titanlite.optim import learning_rate
from titanlite.optim.muon import orthogonalize


def reference_gradients(model, rows):
    tokens = torch.from_numpy(rows)
    logits = model(tokens[:, :-1].clamp(min=0), torch.arange(32).expand(len(rows), -1))
    loss = torch.nn.functional.cross_entropy(logits, tokens[:, 1:].flatten(), ignore_index=-1)
    model.zero_grad()
    loss.backward()
    return loss.item()


def assert_same_changes(engine, model, start, tolerance):
    for name, expected in model.named_parameters():
        assert (engine.weights()[name] - expected).norm() <= tolerance * (
            expected - start[name]
        ).norm(), name


@pytest.mark.parametrize(
    ("flags", "tolerance"),
    [
        ("--training.max_norm 0.5", 1e-4),
        ("--training.max_norm 0", 1e-4),
        ("--training.max_norm 100 --training.global_batch_size 6 --optimizer.beta1 0.8", 1e-4),
        ("--optimizer.moment_dtype bfloat16", 1e-2),
    ],
)
def test_adamw_with_clipping_and_accumulation(flags, tolerance):
    config = tiny("--model.name qwen2 --optimizer.eps 1e-4 --optimizer.weight_decay 0.3", flags)
    engine = build(config)
    model, start = copy.deepcopy(engine.parts[0]), copy.deepcopy(engine.weights())
    groups = [
        {"params": [p for p in model.parameters() if p.ndim == n], "weight_decay": d}
        for n, d in ((2, 0.3), (1, 0))
    ]
    adamw = torch.optim.AdamW(groups, betas=(config.optimizer.beta1, 0.95), eps=1e-4)
    for number, lr in enumerate([1e-3, 3e-3, 2e-3], 1):
        rows = random_rows(engine, number)
        rows[0, 9:] = -1  # microbatches with unequal counts
        result = engine.optimizer.step(number, lr, engine.runner.train(make_batch(rows)))
        loss = reference_gradients(model, rows)
        norm = torch.nn.utils.clip_grad_norm_(
            model.parameters(), config.training.max_norm or float("inf")
        )
        for group in adamw.param_groups:
            group["lr"] = lr
        adamw.step()
        assert result.loss.item() == pytest.approx(loss, rel=tolerance / 10)
        assert result.grad_norm.item() == pytest.approx(norm.item(), rel=tolerance)
    assert_same_changes(engine, model, start, tolerance)


def test_muon_equals_torchs_on_each_logical_matrix():
    engine = build(
        tiny("--optimizer.name Muon --training.max_norm 0 --training.local_batch_size 16")
    )
    model, start, shape = (
        copy.deepcopy(engine.parts[0]),
        copy.deepcopy(engine.weights()),
        engine.shape,
    )
    fused = {
        name: each
        for name, each in model.named_parameters()
        if name.startswith("layers") and each.ndim == 2
    }
    logical = {
        name: [each.clone() for each in split(name, weight.detach(), shape)]
        for name, weight in fused.items()
    }
    muon = torch.optim.Muon(
        [m for each in logical.values() for m in each], lr=1e-3, adjust_lr_fn="match_rms_adamw"
    )
    rest = [each for name, each in model.named_parameters() if name not in fused]
    groups = [
        {"params": [p for p in rest if p.ndim == n], "weight_decay": d}
        for n, d in ((2, 0.1), (1, 0))
    ]
    adamw = torch.optim.AdamW(groups, lr=1e-3, betas=(0.9, 0.95))
    for number in (1, 2, 3):
        step(engine, number, lr=1e-3)
        reference_gradients(model, random_rows(engine, number))
        for name, weight in fused.items():
            for matrix, gradient in zip(
                logical[name], split(name, weight.grad, shape), strict=True
            ):
                matrix.grad = gradient.clone()
        muon.step()
        adamw.step()
        for name, weight in fused.items():
            weight.data.copy_(fuse(name, logical[name], shape))
    assert_same_changes(engine, model, start, 0.06)  # torch orthogonalizes in bfloat16


@pytest.mark.parametrize("size", [(48, 96), (96, 48)])
def test_orthogonalizing_brings_singular_values_near_one(size):
    torch.manual_seed(0)
    values = torch.linalg.svdvals(orthogonalize(torch.randn(size) / 70)) / (0.2 * 96**0.5)
    assert 0.65 < values.min() < values.max() < 1.25


@pytest.mark.parametrize(
    "flags", ["", "--optimizer.name Muon", "--optimizer.moment_dtype bfloat16"]
)
def test_a_skipped_step_changes_nothing(flags):
    engines = [build(tiny("--training.max_skipped_steps 1", flags)) for _ in range(2)]
    for engine in engines:
        step(engine, 1)
    share = engines[0].runner.train(random_batch(engines[0]))
    engines[0].parts[0].layers["0"].attention.qkv.weight.grad[3, 3] = torch.nan
    engines[0].optimizer.step(2, 1e-2, share)
    for engine in engines:
        step(engine, 3)
    torch.testing.assert_close(engines[0].weights(), engines[1].weights(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ("--lr_scheduler.warmup_steps 0", [1, 5 / 6, 4 / 6, 3 / 6, 2 / 6, 1 / 6]),
        ("--lr_scheduler.decay_ratio 0.34", [0.5, 1, 1, 1, 1, 0.5]),
        ("--lr_scheduler.decay_ratio 0", [0.5, 1, 1, 1, 1, 1]),
        ("--lr_scheduler.decay_type cosine", [0.5, 1, 1, 0.853553, 0.5, 0.146447]),
        ("--lr_scheduler.decay_type sqrt", [0.5, 1, 1, 0.5, 0.292893, 0.133975]),
        ("--lr_scheduler.min_lr_factor 0.2", [0.5, 1, 1, 0.8, 0.6, 0.4]),
        (
            "--lr_scheduler.total_steps 4 --lr_scheduler.min_lr_factor 0.2",
            [0.5, 1, 1, 0.6, 0.2, 0.2],
        ),
        ("--lr_scheduler.total_steps 12", [0.5, 1, 1, 0.9, 0.8, 0.7]),
    ],
)
def test_schedules_worked_out_by_hand(flags, expected):
    config = tiny("--training.steps 6 --optimizer.lr 2 --lr_scheduler.decay_ratio None", flags)
    assert [learning_rate(config, number) / 2 for number in range(1, 7)] == pytest.approx(
        expected, abs=1e-6
    )
