"""These features behave differently on a GPU, or exist only there."""

import contextlib
import re

import pytest
import torch
from harness import TINY, titanlite
from on_cuda import LAYERS, config_for, train

from benchmarks.stand_in.counters import counting
from titanlite.checkpoint.store import find_checkpoint
from titanlite.trainer import Trainer


@pytest.mark.parametrize(
    ("backend", "capability", "kernel"),
    [
        ("cudnn", (9, 0), "cudnn"),
        ("flash", (9, 0), "flash"),
        ("auto", (9, 0), "cudnn"),
        ("auto", (8, 0), "flash"),  # an A100
        ("cudnn", (8, 0), "cudnn"),
    ],
)
def test_attention_backend(backend, capability, kernel, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: capability)
    run = train(tmp_path, "none", f"--model.attention_backend {backend}")
    name = f"_scaled_dot_product_{kernel}_attention"
    assert run.names("attention") == [name] * LAYERS + [f"{name}_backward"] * LAYERS


@pytest.mark.parametrize(
    ("names", "multiple"),
    [
        ("none", 8),
        ("qwen3 none", 8),
        ("tensorwise head8 none", 16),
        pytest.param("compile none", 8, marks=pytest.mark.slow),
    ],
)
def test_an_unaligned_vocabulary_reaches_cublas_padded(names, multiple, tmp_path):
    """Its fast kernels need every size to be a multiple of 16 bytes."""
    run = train(tmp_path, names, "--model.vocab_size 509")
    labels = run.names("matmul") + run.names("float8 matmul")
    sizes = {int(size) for each in labels for size in re.findall(r"\d+", each.split()[1])}
    assert sizes and not {size for size in sizes if size % multiple}


def test_pinned_saves_take_the_memory_that_they_hold(tmp_path):
    # A vocabulary just over a power of two is the worst case for an allocator that rounds up.
    flags = "--checkpoint.enable --checkpoint.async_mode async_with_pinned_mem"
    config = config_for(tmp_path, "none", flags, "--model.vocab_size 33024 --checkpoint.interval 2")
    with contextlib.ExitStack() as resources:
        with counting() as counts:
            trainer = resources.enter_context(contextlib.closing(Trainer(config)))
            trainer.run()
        state = 12 * trainer.engine.shape.parameters  # float32 weights, and two moments
    assert state <= counts.pinned_bytes <= 1.05 * state
    assert find_checkpoint(str(tmp_path / "run")).step == 5


@pytest.mark.parametrize("ranks", [1, 2])
def test_offloading_updates_on_the_host(ranks, tmp_path):
    # The host divides the zeros that it reads by each other, so every step is skipped as bad.
    run = train(tmp_path, "offload none", "--training.max_skipped_steps 5", ranks=ranks)
    assert run.counts.matmuls == LAYERS * 12 + 3
    assert not [each for each in run.kernels if "adamw" in each["name"] + each["callers"]]


def test_verify_fails_on_a_device_that_computes_nothing():
    done = titanlite("verify --world-size 1", TINY, status=1)
    assert "on GPUs" in done.stdout
    assert "PASSED" not in done.stdout and "FAILED" in done.stdout + done.stderr
    assert "Traceback" not in done.stderr
