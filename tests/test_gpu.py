"""These tests check the values that only a real GPU can compute. Run them with --gpu.

With TITANLITE_TOY=1 they run on a CPU, to find typos beforehand.
"""

import os

import pytest
import torch
from flags import case
from harness import build, metrics, random_rows, step, titanlite

from titanlite.config import model_shape
from titanlite.data import make_batch
from titanlite.models import Decoder
from titanlite.models.experts import Experts

pytestmark = pytest.mark.gpu
TOY = bool(os.environ.get("TITANLITE_TOY"))
SIZE = "--model.dim 256 --model.head_dim 64 --model.ffn_dim 512 --model.vocab_size 1024 --training.seq_len 256"


def test_there_is_a_gpu():
    assert torch.cuda.is_available() != TOY


def test_verify_runs_on_it():
    """Its ranks are forked, which CUDA allows only if their parent never touched it."""
    assert (
        "on GPUs" in titanlite("verify --world-size 1 --training.enable_cpu_offload").stdout
    ) != TOY


@pytest.mark.parametrize(
    ("name", "tolerance"),
    [
        ("qwen2", 1e-4),
        ("bf16 qwen3 op", 0.05),
        ("bf16 compile qwen3 op once accumulate", 0.05),
        ("bf16 compile documents op", 0.05),
        ("bf16 compile tensorwise head8 op once accumulate", 0.25),
        ("bf16 compile rowwise full", 0.25),
        ("bf16 compile gw_hp lean qwen2", 0.25),
    ],
)
def test_gradients_equal_the_cpus_in_float32(name, tolerance):
    torch.compiler.reset()
    config = case(name, "--training.mixed_precision_param float32" * ("bf16" not in name), SIZE)
    engine = build(config)
    reference = Decoder(model_shape(config.model), document_masking=config.model.document_masking)
    reference.load_state_dict(engine.parts[0].state_dict())
    rows = random_rows(engine)
    rows[:, 37::101] = 1  # ends of documents
    rows = make_batch(rows, 1 if engine.config.model.document_masking else None)
    ids, labels, positions = map(torch.from_numpy, rows)
    expected = reference(ids, positions, labels)
    expected.backward()
    loss, tokens = engine.runner.train(rows).tolist()
    assert loss == pytest.approx(expected.item(), rel=tolerance / 10)
    assert tokens == (labels >= 0).sum()
    for (key, ours), theirs in zip(
        engine.parts[0].named_parameters(), reference.parameters(), strict=True
    ):
        assert (ours.grad.cpu() - theirs.grad).norm() <= tolerance * theirs.grad.norm(), key


@pytest.mark.parametrize(
    ("name", "tolerance"), [("bf16", 0.05), ("bf16 tensorwise experts8", 0.25)]
)
def test_the_experts_kernels_take_uneven_runs_and_give_idle_experts_no_gradient(name, tolerance):
    experts = build(case(f"moe none {name}", SIZE)).parts[0].layers["0"].feed_forward.experts
    reference = Experts(model_shape(case("moe", SIZE).model))
    reference.load_state_dict(experts.state_dict())
    counts = torch.tensor([0, 1, 130, 17, 0, 259, 3, 0])
    rows, upstream = torch.randn(2, int(counts.sum()), 256).bfloat16()
    results = []
    for layer, dtype in ((experts, torch.bfloat16), (reference, torch.float32)):
        device = layer.down.device
        x = rows.to(device, dtype, copy=True).requires_grad_()
        y = layer(x, counts.to(device), torch.ones(len(x), device=device))
        results.append([y, *torch.autograd.grad(y, [x, *layer.parameters()], upstream.to(y))])
    for ours, theirs in zip(*results, strict=True):
        assert (ours.cpu() - theirs).norm() <= tolerance * theirs.norm()
    assert not any(stack.cpu()[counts == 0].any() for stack in results[0][2:])


@pytest.mark.parametrize("name", ["bf16 accumulate", "bf16 muon moments16", "bf16 moe"])
def test_a_step_never_waits_for_the_device(name):
    engine = build(case(name, SIZE))
    step(engine, 1)
    if not TOY:
        torch.cuda.set_sync_debug_mode("error")
    try:
        result = step(engine, 2)
    finally:
        if not TOY:
            torch.cuda.set_sync_debug_mode("default")
    assert result.loss.isfinite()


def test_a_run_resumes_from_a_pinned_save_with_offloading(tmp_path):
    flags = "train --checkpoint.enable --checkpoint.async_mode async_with_pinned_mem --checkpoint.interval 2"
    flags += " --training.enable_cpu_offload --debug.deterministic --metrics.log_freq 1 --lr_scheduler.total_steps 6"
    flags += " --model.n_layers 2 --validation.samples 8 --profiling.enable_memory_snapshot --profiling.profile_freq 4"
    for folder, stops in (("whole", [6]), ("resumed", [3, 6])):
        for stop in stops:
            titanlite(flags, f"--training.steps {stop} --job.dump_folder", tmp_path / folder)
    assert metrics(tmp_path / "resumed") == metrics(tmp_path / "whole")
    assert list((tmp_path / "whole" / "memory_snapshot").rglob("rank0_*"))


@pytest.mark.parametrize(
    "flags",
    [
        "--float8.recipe_name tensorwise --float8.enable_fsdp_float8_all_gather --optimizer.name Muon",
        "--parallelism.tensor_parallel_degree 2 --parallelism.enable_async_tensor_parallel --float8.enable",
        "--parallelism.context_parallel_degree 2 --model.document_masking",
        "--parallelism.pipeline_parallel_degree 2",
    ],
)
def test_layouts_over_nccl(flags):
    assert TOY or torch.cuda.device_count() > 1, "this needs two GPUs"
    done = titanlite("verify --world-size 2 --compile.enable", flags)
    assert "PASSED" in done.stdout and ("on GPUs" in done.stdout) != TOY
