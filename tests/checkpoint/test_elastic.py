"""Resuming across layouts, and faults that strike one rank of several. Each group of ranks runs many cases."""

import os
import signal
from datetime import timedelta

import pytest
import torch.distributed as dist
from harness import token_file
from runs import flip, listing, losses, poison, run

from titanlite.errors import ConfigError, RunError
from titanlite.parallel.spawn import run_ranks
from titanlite.shims.launcher import fresh_store
from titanlite.shims.tensors import whole

TP, CP, PP = (
    f"--parallelism.{kind}_parallel_degree 2" for kind in ("tensor", "context", "pipeline")
)
HSDP = "--parallelism.data_parallel_replicate_degree 2"
GATHERED = "--float8.enable --float8.enable_fsdp_float8_all_gather --float8.precompute_float8_dynamic_scale_for_fsdp"
MUON = "--optimizer.name Muon --optimizer.moment_dtype bfloat16"
ASYNC = "--checkpoint.async_mode async"
# Validation gathers weights just before each save.
VALIDATED = (
    "--validation.enable --validation.freq 2 --validation.samples 4 --validation.fraction 0.1"
)


def chain(out, common, layouts, first=1):
    """One step in each layout."""
    for step, layout in enumerate(layouts, first):
        run(out, common, layout, f"--training.steps {step}", ASYNC * (step % 2))


def test_any_layout_resumes_any_other(out, unbroken):
    run(out, "--training.steps 1")
    layouts = [
        f"{TP} --activation_checkpoint.mode full",
        f"{HSDP} {CP}",
        PP,
        "--training.enable_cpu_offload",
    ]
    kept = "--training.global_batch_size -1"  # the checkpoint's then holds
    run_ranks(4, chain, out, kept, layouts, 2)
    run(out, kept)
    assert losses(out) == pytest.approx(unbroken, abs=1e-5)


def scales_fit_the_weights(trainer, step):
    config = trainer.config
    if (
        config.float8.precompute_float8_dynamic_scale_for_fsdp
        and not config.training.enable_cpu_offload
    ):
        name = "layers.0.attention.qkv.weight"
        scale = trainer.engine.parts[0].get_parameter(name)._local_tensor._precomputed_scale
        assert float(scale) == pytest.approx(
            448 / whole(trainer.engine.weights()[name]).abs().max().item()
        )


def stopped_and_not(root, cases):
    for index, case in enumerate(cases):
        run(root / f"whole-{index}", case, "--training.steps 4 --checkpoint.no-enable")
        run(root / f"broken-{index}", case, "--training.steps 2", ASYNC)
        run(
            root / f"broken-{index}", case, "--training.steps 4", before_step=scales_fit_the_weights
        )


def assert_bit_identical(root, ranks, cases):
    token_file(root)
    run_ranks(ranks, stopped_and_not, root, cases)
    for index, case in enumerate(cases):
        assert losses(root / f"broken-{index}") == losses(root / f"whole-{index}"), case


def test_the_same_layout_resumes_bit_for_bit(tmp_path):
    assert_bit_identical(
        tmp_path, 2, [f"{GATHERED} {VALIDATED}", f"{TP} {MUON} --model.name qwen3"]
    )


def faults_on_one_rank(root):
    rank, found = dist.get_rank(), {}

    def signal_rank_1(trainer, step):
        if rank == 1 and step == 3:
            os.kill(os.getpid(), signal.SIGUSR1)

    found["stopped at"] = run(root / "run", ASYNC, before_step=signal_rank_1).step
    if rank == 0:
        flip(root / "run/checkpoint/step-3/__1_0.distcp")
    dist.barrier()
    with pytest.raises(RunError) as error:
        run(root / "run", before_step=poison(5, rank=1))
    found["diverged"] = str(error.value)

    def break_disk(trainer, step):
        if rank == 1:
            draft = trainer.saver._folder.draft("step-6").path
            (draft / "__1_0.distcp").mkdir(parents=True, exist_ok=True)

    with pytest.raises(RunError) as error:
        run(root / "run", ASYNC, before_step=break_disk)
    found["unsaved"], found["left"] = str(error.value), listing(root / "run")
    with pytest.raises(ConfigError, match=r"different checkpoints \(none or step-4\)"):
        run(root / ("run" if rank == 0 else "elsewhere"))
    with pytest.raises(ConfigError, match="Every host must share this folder"):
        run(root / f"host-{rank}")
    run(root / "run", "--checkpoint.last_save_model_only --checkpoint.last_save_in_hf")
    return found


def test_a_fault_on_one_rank_is_met_by_all(out, unbroken):
    token_file(out.parent)
    for found in run_ranks(2, faults_on_one_rank, out.parent):
        assert found["stopped at"] == 3 and "diverged: step 5 " in found["diverged"]
        assert "step-6 could not be saved" in found["unsaved"] and "(rank 1)" in found["unsaved"]
        assert found["left"][:2] == ["step-2", "step-4"] and found["left"][2].startswith(
            "superseded"
        )
    assert losses(out) == pytest.approx(unbroken, abs=1e-5)
    assert {"hf-6", "step-6", "weights-6"} < set(listing(out))


def two_attempts(port):
    os.environ.update(
        MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), TORCHELASTIC_USE_AGENT_STORE="True"
    )
    rank, found = dist.get_rank(), []
    for attempt in range(2):
        kept = next(dist.rendezvous("env://"))[0]
        kept.add("titanlite/tickets", 1)  # a rank that died on its way in
        fresh = fresh_store(timedelta(minutes=5))["store"]
        found.append([store.check([f"address {rank}"]) for store in (kept, fresh)])
        for store in (kept, fresh):
            store.set(f"address {rank}", str(attempt))
        assert fresh.get(f"address {1 - rank}") == str(attempt).encode()
        dist.barrier()
    return found


def test_restarted_ranks_do_not_find_the_last_attempts_addresses():
    torchruns = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    assert run_ranks(2, two_attempts, torchruns.port) == [[[False, False], [True, False]]] * 2


def test_float8_and_recomputation_can_be_switched(out, unbroken):
    chain(
        out,
        "",
        [
            "",
            "--float8.enable",
            "--activation_checkpoint.mode full",
            "--float8.recipe_name rowwise",
            "",
        ],
    )
    assert losses(out) == pytest.approx(unbroken[:5], abs=0.03) and losses(out)[1] != unbroken[1]


@pytest.mark.slow
def test_compile_can_be_switched(out, unbroken):
    chain(out, "", ["", "--compile.enable", ""])
    assert losses(out) == pytest.approx(unbroken[:3], abs=1e-5)


@pytest.mark.slow
def test_more_layouts_resume_bit_for_bit(tmp_path):
    interleaved = (
        f"{PP} --parallelism.pipeline_parallel_schedule Interleaved1F1B --model.n_layers 4"
    )
    offloaded = "--training.enable_cpu_offload"
    cases = [
        HSDP,
        f"{TP} {GATHERED}",
        f"{CP} {MUON}",
        f"{PP} {TP}",
        interleaved,
        f"{offloaded} {GATHERED}",
    ]
    assert_bit_identical(tmp_path, 4, cases)


@pytest.mark.slow
@pytest.mark.parametrize(
    "common", ["", "--optimizer.name Muon", "--model.name qwen3 --model.head_dim 2"]
)
def test_uneven_and_three_dimensional_shards(tmp_path, common):
    """Three ranks divide no dimension, and one of them holds nothing of a QK-norm of two values."""
    common += " --training.global_batch_size 12"
    run(tmp_path / "whole", common, "--training.steps 5")
    for step, (ranks, layout) in enumerate(
        [(3, ""), (6, TP), (8, TP if "qwen" in common else f"{TP} {PP}"), (3, "")]
    ):
        fitted = "--training.local_batch_size 1" if ranks == 8 and "qwen" in common else ""
        run_ranks(ranks, chain, tmp_path / "run", common, [f"{layout} {fitted}"], step + 1)
    run(tmp_path / "run", common, "--training.steps 5")
    assert losses(tmp_path / "run") == pytest.approx(losses(tmp_path / "whole"), abs=1e-4)
