"""`titanlite plan` refuses what training on the same GPUs refuses, in the same words."""

import json

import pytest
import torch
from flags import OLD_TORCH
from harness import TINY, tiny, words

from titanlite.build import assemble, build_parts, policy_for
from titanlite.cli import plan
from titanlite.errors import ConfigError
from titanlite.parallel.layout import resolve_layout
from titanlite.parallel.world import World
from titanlite.run.resume import StartingPoint
from titanlite.shims.distributed import forget_meshes
from titanlite.shims.fake import fake_group

TP, CP, PP, EP = (
    f"--parallelism.{each}_parallel_degree" for each in ("tensor", "context", "pipeline", "expert")
)
MIXTURE = "--model.n_experts 12 --model.experts_per_token 2 --model.expert_dim 48"
ZERO_BUBBLE = (
    f"{PP} 2 --model.n_layers 4 --activation_checkpoint.mode none "
    "--parallelism.pipeline_parallel_schedule ZBVZeroBubble"
)
ASYNC_FLOAT8 = f"{TP} 2 --compile.enable --parallelism.enable_async_tensor_parallel --float8.enable"
ADAFACTOR = "--optimizer.name torch.optim:Adafactor"
EXPORTS = "--checkpoint.enable --checkpoint.last_save_in_hf"
GPUS = {"h100-80gb": (9, 0), "a100-80gb": (8, 0), "b200": (10, 0), "l40s": (8, 9)}
needs_2_13 = pytest.mark.skipif(OLD_TORCH, reason="an older torch is refused first")


@pytest.fixture
def refusal(monkeypatch, tmp_path):
    """Return what both say against a job, or "" if both accept it."""

    def train(size, flags):
        start = StartingPoint(tiny(flags, "--job.dump_folder", tmp_path))
        config, shape = start.config, start.shape
        layout = resolve_layout(config, shape, size)
        policy = policy_for(config, shape, layout, torch.device("cuda"))
        with fake_group(0, size):
            world = World(layout, torch.device("cpu"), meshed=size > 1)
            assemble(config, policy, world, build_parts(config, policy, world))

    def problems(function, *arguments):
        try:
            function(*arguments)
        except ConfigError as error:
            return list(error.problems)
        return []

    def compare(size, flags, gpu="h100-80gb"):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: GPUS[gpu])
        planned = problems(plan.main, words(TINY, flags, f"--world-size {size} --device {gpu}"))
        assert planned == problems(train, size, flags)
        return " ".join(planned)

    yield compare
    forget_meshes()


@pytest.mark.parametrize(
    ("size", "flags", "reason"),
    [
        (6, f"{TP} 4", "needs a multiple of 4 ranks"),
        (6, "--training.global_batch_size 7", "cannot be shared"),
        (2, f"{PP} 2 --training.local_batch_size 1", "needs at least 2"),
        (4, f"{CP} 4 --training.seq_len 33", "needs a multiple of 4"),
        (2, f"{ZERO_BUBBLE} --compile.enable", "a compiled block cannot"),
        (1, "--model.document_masking", "only compile builds"),
        (1, "--model.block lab:LabBlock", "sliding window"),
        (1, "--model.attention_backend flash --training.mixed_precision_param float32", "kernel"),
        (1, "--model.block lab:Missing", "Missing"),
        (2, f"{TP} 2 --model.block lab:UndeclaredBlock", "has no plan for"),
        (1, "--compile.enable --compile.backend inducter", "is not a backend"),
        (1, "--float8.enable --float8.filter_fqns nonesuch", "matches no layer"),
        (3, "--float8.enable --float8.enable_fsdp_float8_all_gather", "float8"),
        (1, """--optimizer.groups '[{match = "nonesuch"}]'""", "matches no parameter"),
        (1, """--optimizer.groups '[{match = "*", frozen = true}]'""", "Every parameter"),
        (1, "--optimizer.name torch.nn:Linear", "is not a torch.optim.Optimizer"),
        (2, ADAFACTOR, "Adafactor"),
        (2, f"{EP} 2", "this model is dense"),
        (8, f"{MIXTURE} {EP} 8", "does not divide the model's 12 experts"),
        (4, f"{MIXTURE} {EP} 4 {PP} 2", "2 ranks of a pipeline stage"),
        (1, f"{MIXTURE} --model.n_experts 1024", "at most 1,023 experts"),
        (1, f"{MIXTURE} --model.expert_dim 20", "not a multiple of 8"),
        (1, f"{MIXTURE} --float8.enable --float8.filter_fqns attention", "would convert no layer"),
        pytest.param(
            2,
            f"{MIXTURE} {EP} 2 {ADAFACTOR} --parallelism.data_parallel_replicate_degree 2",
            "Ada",
            marks=needs_2_13,
        ),
        (1, f"{MIXTURE} {EXPORTS}", "cannot be exported"),
    ],
)
def test_both_refuse(refusal, size, flags, reason):
    assert reason in refusal(size, flags)


@pytest.mark.parametrize(
    ("size", "flags"),
    [
        (1, ADAFACTOR),
        (1, "--compile.backend inducter"),
        (1, "--model.block lab:LabBlock --compile.enable --compile.backend aot_eager"),
        (8, f"{TP} 2 {CP} 2 --optimizer.name Muon"),
        pytest.param(2, f"{ZERO_BUBBLE} --float8.enable", marks=needs_2_13),
        pytest.param(
            24,
            f"{MIXTURE} {EP} 6 {TP} 2 --model.dense_layers 0 --optimizer.name Muon --float8.enable",
            marks=needs_2_13,
        ),
        (1, f"{MIXTURE} --model.name qwen3 {EXPORTS}"),
    ],
)
def test_both_accept(refusal, size, flags):
    assert refusal(size, flags) == ""


@pytest.mark.parametrize("gpu", GPUS)
def test_float8_experts_need_hopper_unless_they_are_emulated(refusal, gpu):
    flags = f"{MIXTURE} --float8.enable --float8.experts"
    assert ("capability 9.0" in refusal(1, flags, gpu)) == (gpu in ("b200", "l40s"))
    assert refusal(1, f"{flags} --float8.emulate", gpu) == ""


def test_the_gpu_and_torchs_version_count(refusal, monkeypatch):
    assert "has to emulate" in refusal(2, ASYNC_FLOAT8, "a100-80gb")
    monkeypatch.setattr("titanlite.parallel.policy.torch_release", lambda: (2, 12))
    assert "needs torch 2.13 or newer, and this is 2.12" in refusal(2, ZERO_BUBBLE)
    assert "expert_parallel_degree = 2 needs torch 2.13" in refusal(2, f"{MIXTURE} {EP} 2")
    monkeypatch.setattr("titanlite.parallel.policy.torch_release", lambda: (2, 13))
    assert refusal(2, ZERO_BUBBLE) == ""


def test_the_search_offers_only_layouts_that_the_optimizer_allows(refusal, capsys):
    plan.main(words(TINY, ADAFACTOR, "--world-size 2 --search --json"))
    candidates = json.loads(capsys.readouterr().out)["candidates"]
    assert len(candidates) == 5
    for each in candidates:
        assert refusal(2, f"{ADAFACTOR} {' '.join(each['flags'])}") == ""
