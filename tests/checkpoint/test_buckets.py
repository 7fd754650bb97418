"""Checkpoints in a bucket, through s3fs and an S3 server on loopback."""

# ruff: noqa: F811

import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from harness import metrics, token_file
from runs import flags, run
from s3_server import SECRET, s3  # noqa: F401
from safetensors.torch import load

from titanlite.checkpoint import shards
from titanlite.checkpoint.folder import open_folder
from titanlite.checkpoint.location import locate
from titanlite.checkpoint.store import MANIFEST, PARTIAL, find_checkpoint, numbered
from titanlite.cli import evaluate, export, generate
from titanlite.errors import ConfigError, RunError
from titanlite.huggingface.pretrained import open_pretrained
from titanlite.parallel.spawn import run_ranks


@pytest.fixture
def url(s3):
    return f"{s3.url}/runs/a[1]"  # brackets would be a glob to much of fsspec


def names(url):
    return sorted(set(locate(url).entries()) - {".titanlite-lock"})


def upload(source, url):
    for file in locate(source).files():
        (locate(url) / file).write((source / file).read_bytes())


def tensors(place):
    saved = find_checkpoint(place)
    described = saved.metadata.state_dict_metadata
    found = {
        name: torch.empty(each.size, dtype=each.properties.dtype)
        for name, each in described.items()
    }
    saved.load(found)
    return found


def assert_same(place, reference):
    torch.testing.assert_close(tensors(place), tensors(reference), rtol=0, atol=0)


def test_a_new_host_with_an_empty_disk_goes_on_bit_for_bit(
    url, out, finished, unbroken, monkeypatch
):
    monkeypatch.setattr(shards, "SMALLEST_SHARD", 500_000)
    bucket = "--checkpoint.interval 3 --checkpoint.keep_latest_k 1 --checkpoint.folder", url
    run(out, *bucket, "--training.steps 3 --checkpoint.async_mode async")
    assert sum(name.endswith(".distcp") for name in locate(f"{url}/step-3").files()) == 3
    assert not (out / "checkpoint").exists()
    shutil.rmtree(out)
    exports = "--checkpoint.last_save_in_hf --checkpoint.last_save_model_only"
    weights = run(out, *bucket, exports).engine.weights()
    assert [metrics(out)[step] for step in (4, 5, 6)] == unbroken[3:]
    assert names(url) == ["hf-6", "step-6", "weights-6"]
    assert_same(url, finished)
    exported = load(locate(f"{url}/hf-6/model.safetensors").read())
    assert torch.equal(exported["model.embed_tokens.weight"], weights["embedding.weight"])


@pytest.mark.slow
def test_a_warm_start_reads_weights_and_tokenizer_from_a_bucket(url, out, tmp_path, monkeypatch):
    from test_resume import write_tokenizer

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    tokenizer = write_tokenizer(tmp_path / "tokenizer", "a")
    first = run(
        tmp_path / "first",
        "--training.steps 1 --model.tokenizer_path",
        tokenizer,
        "--checkpoint.folder",
        url,
    )
    shutil.rmtree(tokenizer)
    second = run(out, "--training.steps 1 --optimizer.lr 0 --checkpoint.initial_load_path", url)
    torch.testing.assert_close(second.engine.weights(), first.engine.weights(), rtol=0, atol=0)
    assert open_pretrained(f"{url}/step-1/").tokenizer().encode("a") == [2]


@pytest.mark.slow
def test_the_commands_read_a_bucket_as_they_read_a_folder(url, finished, tmp_path, capsys):
    upload(finished / "checkpoint/step-6", f"{url}/step-6")
    results = []
    for number, place in enumerate([str(finished), url]):
        generate.main([place, "--prompt", "a", "--max-new-tokens", "4"])
        evaluate.main(
            [place, "--validation.dataset", str(token_file(tmp_path)), "--validation.samples", "2"]
        )
        export.main([place, str(hf := tmp_path / f"hf-{number}")])
        results.append((capsys.readouterr().out, (hf / "model.safetensors").read_bytes()))
    assert "loss" in results[0][0] and results[0] == results[1]


def test_a_kill_before_any_request_leaves_only_whole_checkpoints(
    s3, url, out, finished, monkeypatch
):
    """The bucket's content before each request is what a kill would leave. The run goes back, saves and prunes."""
    from moto.s3.models import s3_backends

    upload(finished / "checkpoint/step-2", f"{url}/step-2")
    upload(finished / "checkpoint/step-4", f"{url}/step-4")
    backend = next(iter(next(iter(s3_backends.values())).values()))
    keys, contents, one_at_a_time = backend.buckets[s3.url[5:]].keys, [], threading.Lock()
    answer = s3._moto

    def recorded(environ, start_response):
        with one_at_a_time:
            response = answer(environ, start_response)
            if environ["REQUEST_METHOD"] in ("PUT", "DELETE"):
                contents.append({name: keys[name].value for name in list(keys.keys())})
        return response

    s3._moto = recorded
    back = "--checkpoint.load_step 2 --checkpoint.keep_latest_k 1 --training.steps 4 --checkpoint.folder"
    run(out, back, url)
    states = []
    for number, content in enumerate(contents):
        folder = locate(f"memory://{out.parent.name}/{number}")
        for name, value in content.items():
            (folder / name.removeprefix("runs/a[1]/")).write(value)
        steps = [find_checkpoint(path).step for _, path in numbered(folder)]
        open_folder(folder, "0").take_over()  # as the next launch does
        aside = [
            name
            for name in folder.entries()
            if name.startswith("superseded") and (folder / name).files()
        ]
        kept = [find_checkpoint(folder / name).step for name in aside]
        assert sorted(
            set(names(folder)) - {n for n in names(folder) if n.startswith("superseded")}
        ) == [f"step-{step}" for step in sorted(steps)]
        if [(steps, kept)] != states[-1:]:
            states.append((steps, kept))
        folder.delete()
    assert states == [([4, 2], []), ([4, 2], [4]), ([2], [4]), ([4, 2], [4]), ([4], [4])]
    assert len(contents) > 25
    assert_same(url, finished / "checkpoint/step-4")


def test_failing_requests_are_repeated(s3, url, out, finished, log):
    seen = set()

    def fail_each_once(request):
        if request not in seen:
            seen.add(request)
            return 500

    upload(finished / "checkpoint/step-4", f"{url}/step-4")
    s3.before = fail_each_once
    run(out, "--checkpoint.keep_latest_k 1 --checkpoint.folder", url)
    s3.before = lambda request: None
    assert {"GET", "PUT", "DELETE"} <= {
        each.method for each in seen
    } and "Passing over" not in log.text
    assert names(url) == ["step-6"]
    assert_same(url, finished)


def test_a_failed_part_of_a_large_upload_leaves_nothing_behind(s3, url):
    def write(file):
        for byte in b"abc":
            file.write(bytes([byte]) * (3 << 20))

    s3.filesystem.default_block_size = 5 << 20
    s3.fail(1, lambda request: "partNumber=1" in request.query)
    (locate(url) / "shard").fill(write)
    assert (locate(url) / "shard").read((6 << 20) - 1, 2) == b"bc"
    assert locate(url).sizes(["shard"]) == {"shard": 9 << 20}
    assert s3.filesystem.list_multipart_uploads(s3.url[5:]) == []


def test_an_outage_is_not_taken_for_damage_and_loses_nothing(s3, url, out, finished):
    upload(finished / "checkpoint/step-2", f"{url}/step-2")
    upload(finished / "checkpoint/step-4", f"{url}/step-4")
    bucket = "--checkpoint.keep_latest_k 1 --checkpoint.folder", url
    s3.fail(10**6, lambda request: request.path.endswith("step-4/state.json"))
    with pytest.raises(RunError, match=r"state\.json failed after 8 retries"):
        run(out, *bucket)
    s3.fail(10**6, lambda request: request.method == "PUT" and request.path.endswith(MANIFEST))
    with pytest.raises(RunError, match=r"step-6 could not be saved: Writing .* failed after 8"):
        run(out, *bucket)
    assert names(url) == ["step-2", "step-4"]


@pytest.mark.slow
def test_damage_is_passed_over_and_kept_and_the_users_files_stay(url, out, finished, log):
    upload(finished / "checkpoint", url)
    (locate(url) / "step-6" / MANIFEST).delete()
    (locate(url) / "step-2/notes.txt").write(b"mine")
    run(out, "--checkpoint.keep_latest_k 1 --checkpoint.folder", url)
    assert "Passing over the checkpoint" in log.text and names(url)[:2] == ["step-2", "step-6"]
    assert "step-6/state.json" in (locate(url) / names(url)[2]).files()


def test_a_flag_that_a_backup_kept_does_not_hide_a_whole_checkpoint(copy, log):
    (copy / f"checkpoint/{PARTIAL}step-6").touch()
    (copy / f"checkpoint/{PARTIAL}step-8").touch()
    (copy / "checkpoint/step-8").mkdir()
    (copy / "checkpoint/step-8/__0_0.distcp").touch()
    run(copy)
    assert "after step 6" in log.text and names(copy / "checkpoint") == [
        "step-2",
        "step-4",
        "step-6",
    ]


@pytest.mark.slow
def test_of_two_jobs_the_earlier_stops_and_spoils_nothing(s3, url, out, tmp_path, finished):
    """The second job runs from start to end while the first is uploading step 4."""
    waiting, done = threading.Event(), threading.Event()
    bucket = "--training.steps 4 --checkpoint.folder", url

    def hold(request):
        if request.method == "PUT" and "step-4/__0" in request.path and not waiting.is_set():
            waiting.set()
            done.wait(120)

    def second_job(trainer, step):
        if step == 5:
            assert waiting.wait(120)
            try:
                with pytest.raises(
                    ConfigError, match="holds another model"
                ):  # this one takes nothing over
                    run(tmp_path / "mistake", *bucket, "--model.n_layers 1")
                assert (
                    trainer.saver._folder.launch
                    in (locate(url) / ".titanlite-lock").read().decode()
                )
                run(tmp_path / "second", *bucket)
            finally:
                done.set()

    s3.before = hold
    with pytest.raises(ConfigError, match="has been taken over by another job"):
        run(
            out, *bucket, "--training.steps 6 --checkpoint.async_mode async", before_step=second_job
        )
    assert names(url) == ["step-2", "step-4"] and len(locate(f"{url}/step-4").files()) == len(
        locate(f"{url}/step-2").files()
    )
    assert_same(url, finished / "checkpoint/step-4")


def test_an_unusable_bucket_is_refused_before_the_first_step(s3, url, out):
    with pytest.raises(
        ConfigError, match=r'checkpoint.folder = "s3://absent/run" cannot be written'
    ):
        run(out, "--checkpoint.folder s3://absent/run")
    assert "absent" not in s3.filesystem.ls("")
    with pytest.raises(ConfigError, match="names no bucket"):
        run(out, "--checkpoint.folder s3:///run")
    with pytest.raises(ConfigError, match="cannot be opened"):
        run(out, "--checkpoint.folder s4://bucket/run")
    s3.fail(10**6, lambda request: request.method == "PUT", status=403)
    with pytest.raises(
        RunError, match=r"checkpoint.folder = .* cannot be written.* Check your credentials"
    ):
        run(out, "--checkpoint.folder", url)
    assert not (out / "metrics.jsonl").exists()


def test_credentials_reach_no_log_and_no_checkpoint(out, tmp_path, finished, log):
    """fsspec's memory file system has real folders, as SFTP has, and takes anything for a name."""
    root = f"memory://user:{SECRET}@{tmp_path.name}"
    upload(finished / "checkpoint/step-2", f"{root}/base")
    command = (
        "--checkpoint.keep_latest_k 1 --checkpoint.initial_load_path",
        f"{root}/base",
        "--checkpoint.folder",
        f"{root}/run",
    )
    run(out, *command, "--training.steps 2")
    run(out, *command, "--training.steps 4")
    assert names(f"{root}/run") == ["step-4"] and "Settings have changed" not in log.text
    written = [
        folder / name for folder in (locate(f"{root}/run"), locate(out)) for name in folder.files()
    ]
    assert len(written) > 5 and not any(SECRET.encode() in each.read() for each in written)
    assert "memory://***@" in log.text and SECRET not in log.text
    locate(root).delete()


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["step-2/__0", "step-4/__0", f"step-4/{MANIFEST}"])
def test_a_real_kill_during_an_upload(s3, url, out, finished, victim):
    bucket = "--checkpoint.keep_latest_k 1 --checkpoint.async_mode async --checkpoint.folder", url

    def kill(request):
        if request.method == "PUT" and victim in request.path:
            job.kill()
            return 500

    s3.before = kill
    job = subprocess.Popen(
        [sys.executable, "-m", "titanlite", "train", *flags(out, *bucket)],
        cwd=Path(__file__).parents[2],
    )
    assert job.wait(300) == -9 and names(url)[0].startswith(PARTIAL)
    s3.before = lambda request: None
    shutil.rmtree(out)
    run(out, *bucket)
    assert names(url) == ["step-6"]
    assert_same(url, finished)


def on_two_hosts(root, url, environment):

    import torch.distributed as dist

    os.environ.update(environment)
    data = "--training.dataset", root / "tokens.npy"
    for steps, layout in (
        (3, ""),
        (5, "--parallelism.tensor_parallel_degree 2 --checkpoint.async_mode async"),
    ):
        run(
            root / f"disk-{dist.get_rank()}-{steps}",
            *data,
            layout,
            f"--training.steps {steps} --checkpoint.folder",
            url,
        )


@pytest.mark.slow
def test_ranks_that_share_no_disk_save_and_resume_in_another_layout(url, out, unbroken):

    token_file(out.parent)
    environment = {
        key: value
        for key, value in os.environ.items()
        if key.startswith("AWS_") or key.lower() == "no_proxy"
    }
    run_ranks(2, on_two_hosts, out.parent, url, environment)
    run(out, "--checkpoint.folder", url)
    assert metrics(out)[6] == pytest.approx(unbroken[5], abs=1e-5)
