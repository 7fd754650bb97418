"""Whole commands, through the launcher and real inductor."""

import math
import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from harness import ROOT, TINY, metrics, titanlite

PATH = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
CHAT = ROOT / "docs/conversations.md"
STUDY = ROOT / "docs/study.md"
TP = "--training.tensor_parallel_degree 2 --training.compile"
ASYNC = "--experimental.enable_async_tensor_parallel"
VALIDATION = "--validation.enable --validation.freq 2 --validation.samples 7"


def run_train(folder, *flags, ranks=2, **env):
    program, env = [ROOT / "run_train.sh"], PATH | {"NGPU": str(ranks)} | env
    done = titanlite(*flags, "--job.dump_folder", folder, program=program, env=env)
    noise = [line for line in done.stdout.splitlines() if not re.match(r"\d\d:\d\d:\d\d ", line)]
    assert (noise, done.stderr) == ([], "")
    return done.stdout


def test_two_ranks_give_one_processs_losses_with_a_clean_log(tmp_path):
    flags = f"{TINY} --training.global_batch_size 4 --validation.generate_samples 1 {VALIDATION}"
    assert "Sample 1" in run_train(tmp_path / "two", flags)
    titanlite("train", flags, "--job.dump_folder", tmp_path / "one")
    for key, count in (("loss", 4), ("val_loss", 2)):
        assert len(metrics(tmp_path / "two", key)) == count
        assert metrics(tmp_path / "two", key) == pytest.approx(
            metrics(tmp_path / "one", key), rel=1e-5
        )


@pytest.mark.slow
def test_the_default_run_learns(tmp_path):
    assert "Sample 1" in run_train(tmp_path, ranks=1)
    assert metrics(tmp_path)[1] - metrics(tmp_path)[100] > 2
    assert not (tmp_path / "checkpoint").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        TP,
        f"--float8.enable_float8_linear {TP}",
        f"--float8.enable_float8_linear {TP} --float8.recipe_name all_axiswise",
        "--float8.enable_float8_linear --float8.enable_fsdp_float8_all_gather "
        "--training.fsdp_reshard_after_forward never "
        "--float8.precompute_float8_dynamic_scale_for_fsdp --float8.force_recompute_fp8_weight_in_bwd",
        f"{TP} {ASYNC} --float8.recipe_name rowwise --activation_checkpoint.mode full",
        f"{TP} {ASYNC} --float8.enable --training.batch_size 1",
    ],
)
def test_commands_that_torchtitans_users_type(flags, tmp_path):
    short = "--training.steps 4 --training.global_batch_size 8 --metrics.log_freq 1 --validation.generate_samples 0"
    log = run_train(tmp_path / "run", short, flags)
    assert ("Async TP: fused" in log) == (ASYNC in flags)
    titanlite("train", short, "--job.dump_folder", tmp_path / "plain")
    assert metrics(tmp_path / "run") == pytest.approx(
        metrics(tmp_path / "plain"), rel=0.02 if "float8" in flags else 1e-4
    )


@pytest.mark.slow
def test_a_second_launch_on_a_warm_compile_cache(tmp_path):
    for name in ("cold", "warm"):
        log = run_train(
            tmp_path / name, TINY, TP, ASYNC, TORCHINDUCTOR_CACHE_DIR=str(tmp_path / "cache")
        )
        assert "fused 8 matmuls per block" in log
    titanlite("train", TINY, "--job.dump_folder", tmp_path / "plain")
    assert (
        metrics(tmp_path / "warm")
        == metrics(tmp_path / "cold")
        == pytest.approx(metrics(tmp_path / "plain"), rel=1e-5)
    )


@pytest.mark.slow
def test_rowwise_under_tensor_parallelism_tracks_the_unquantized_loss(tmp_path):
    job = (
        f"{TINY} --training.steps 200 --training.local_batch_size 8 --lr_scheduler.warmup_steps 20"
    )
    job += " --training.mixed_precision_param bfloat16 --activation_checkpoint.mode selective"
    job += " --activation_checkpoint.selective_ac_option op"
    run_train(tmp_path / "float8", job, TP, "--float8.recipe_name rowwise")
    titanlite("train", job, "--job.dump_folder", tmp_path / "plain")
    ours, plain = (list(metrics(tmp_path / name).values()) for name in ("float8", "plain"))
    assert len(ours) == 200 and all(map(math.isfinite, ours))
    assert sum(ours[-50:]) == pytest.approx(sum(plain[-50:]), rel=0.01)


@pytest.mark.slow
def test_an_installed_wheel_trains_outside_the_checkout(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path, ROOT], check=True
    )
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    options = {"env": {"PYTHONPATH": str(tmp_path / "site")}, "cwd": tmp_path}
    assert 'flavor = "8B"' in titanlite("config --job.config_file llama3_8b", **options).stdout
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
    ]
    done = titanlite(
        "--nproc-per-node 2 -m titanlite train --training.steps 2", program=torchrun, **options
    )
    assert "shard 2" in done.stdout and list(metrics(tmp_path / "outputs")) == [1, 2]


def run_page(page, tmp_path):
    """Run a page's `sh` blocks in order, from a stand-in for the repository's root."""
    for each in ROOT.iterdir():
        if each.name != "outputs":
            (tmp_path / each.name).symlink_to(each)
    script = "\n".join(re.findall(r"^```sh\n(.*?)^```", (ROOT / page).read_text(), re.S | re.M))
    script = script.replace("./scripts/test.sh", ":")  # which is running
    return titanlite(program=["bash", "-euo", "pipefail", "-c", script], env=PATH, cwd=tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [
        str(it.relative_to(ROOT))
        for it in PAGES
        if "```sh" in it.read_text() and it not in (STUDY, CHAT)
    ],
)
def test_the_commands_in_the_docs(page, tmp_path):
    run_page(page, tmp_path)


@pytest.mark.slow
def test_the_study_prints_what_its_tutorial_shows(tmp_path):
    """Another release of Python has other sources, so the losses may differ a little."""

    def losses(text):
        lines = re.findall(r"^  val_loss\S*((?: +[\d.]+)+)$", text, re.M)
        return [list(map(float, each.split())) for each in lines]

    printed, shown = losses(run_page(STUDY, tmp_path).stdout), losses(STUDY.read_text())
    assert len(shown) == 6
    for real, stated in zip(printed, shown, strict=True):
        assert real == pytest.approx(stated, rel=0.03)
    (slow, chosen, fast), (python, cpp) = printed[0], printed[-2:]
    assert chosen < min(slow, fast) and python[0] < python[1] and cpp[1] < cpp[0]
    assert (tmp_path / "outputs/study/study.png").exists()


@pytest.mark.slow
def test_a_base_model_gives_the_answers_that_the_tutorial_teaches(tmp_path):
    printed = run_page(CHAT, tmp_path).stdout
    shown = re.findall(r"^```\n\n```text\n(.*?)^```", CHAT.read_text(), re.S | re.M)
    assert len(shown) == 3 and all(each in printed for each in shown), printed
    assert metrics(tmp_path / "outputs/lighthouse")[40] < 0.01


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_the_python_example_in_the_docs(ranks, tmp_path):
    (code,) = re.findall(
        r"^```python\n(.*?)^```", (ROOT / "docs/running.md").read_text(), re.S | re.M
    )
    (tmp_path / "sweep.py").write_text(code)
    torchrun = "-m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node=2"
    titanlite(torchrun if ranks > 1 else "", "sweep.py", program=[sys.executable], cwd=tmp_path)
    slow, fast = (metrics(tmp_path / f"outputs/lr-{lr}") for lr in (1e-3, 3e-3))
    assert slow[1] == fast[1] and slow[10] != fast[10]


def test_links_in_the_docs_lead_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            file = page.parent / (target or page.name)
            assert file.exists(), (page, target)
            if anchor:
                headings = re.findall(r"^#+ (.*)", file.read_text(), re.M)
                assert anchor in [
                    re.sub(r"[^\w\- ]", "", each).lower().replace(" ", "-") for each in headings
                ], page
