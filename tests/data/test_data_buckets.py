"""A dataset at a URL gives the run of its local copy, through s3fs and a server on loopback."""

import base64
import http.server
import json
import re
import shutil
import threading
import zipfile
from pathlib import Path

import numpy as np
import pytest
from data_helpers import all_tokens, corpus, documents, held_out_rows, jsonl, packed, run, write
from harness import TINY, metrics, titanlite
from s3_server import SECRET, s3  # noqa: F401

from titanlite import storage
from titanlite.data import prefetch, tokens
from titanlite.errors import ConfigError, RunError

HERE = Path(__file__).parent
IDS = np.random.default_rng(0).integers(1, 300, 200_000).astype("<u2")
RAW = "--data.token_dtype uint16 --training.dataset"


@pytest.fixture
def bucket(s3, monkeypatch):  # noqa: F811
    monkeypatch.setattr(tokens, "_SAMPLE_RUN_TOKENS", 8)  # as if the files were large
    return s3


def batches(*flags, steps=2):
    loader = corpus(*flags).train_loader(global_batch_size=4, dp_rank=0, dp_size=1)
    found = np.array([next(loader) for _ in range(steps)])
    loader.close()
    return found


def test_each_kind_of_dataset_gives_the_batches_of_its_local_copy(bucket, tmp_path):
    write(tmp_path / "text" / "train-0.jsonl", jsonl(documents(30)))
    write(tmp_path / "text" / "test-0.jsonl", jsonl(["held out"]))
    write(tmp_path / "rows" / "a.jsonl", jsonl(IDS[:200].reshape(-1, 10).tolist(), "input_ids"))
    for source, name in [
        (HERE / "other_trainers", "other"),
        (HERE / "format_1" / "tokens", "ours"),
    ]:
        for path in source.iterdir():
            write(tmp_path / name / path.name, path.read_bytes())
    bucket.filesystem.put(f"{tmp_path}/", f"{bucket.url}/", recursive=True)
    bucket.filesystem.pipe_file(f"{bucket.url}/text/", b"")  # how a console makes a folder
    flags = (
        "--model.document_masking --training.seq_len 8 --data.token_dtype uint32 --training.dataset"
    )
    for path in (
        "text/",
        "rows",
        "ours",
        "other/megatron_uint16",
        "o*/*ces.bin",
        "other/dolma.npy",
    ):
        assert np.array_equal(
            batches(flags, f"{bucket.url}/{path}"), batches(flags, tmp_path / path)
        )
    for url in (f"{bucket.url}/absent", f"{bucket.url}/absent/*.bin", "s3://no-such-bucket/a"):
        with pytest.raises(ConfigError, match="matches no file"):
            corpus("--training.dataset", url)


def test_a_run_moves_between_a_disk_and_a_bucket_and_reads_only_ranges(bucket, tmp_path):
    flags = "--validation.enable --validation.fraction 0.001", RAW
    local = corpus(*flags, write(tmp_path / "a.bin", IDS.tobytes()))
    expected, state = run(local, 4)[0], run(local, 2)[1]
    bucket.filesystem.pipe_file(f"{bucket.url}/a.bin", IDS.tobytes())
    remote = corpus(*flags, bucket.url)
    assert np.array_equal(run(remote, 2, ranks=2, state=state)[0], expected[2:])
    assert held_out_rows(remote, ranks=2) == held_out_rows(local)
    reads = [
        each for each in bucket.requests if each.method == "GET" and each.path.endswith(".bin")
    ]
    ranges = [map(int, re.findall(r"\d+", each.range)) for each in reads]
    assert sum(high - low + 1 for low, high in ranges) < IDS.nbytes / 4
    assert SECRET not in json.dumps(run(remote, 1)[1])


def test_reads_run_side_by_side_and_ahead_of_the_step(bucket):
    bucket.filesystem.pipe_file(f"{bucket.url}/a.bin", IDS.tobytes())
    data, together = corpus(RAW, bucket.url), threading.Barrier(4)

    def wait_for_others(request):
        together.wait(20)  # four steps of one row each must be on their way at once
        bucket.before = lambda request: None

    bucket.before = lambda request: first_four.pop()(request) if first_four else None
    first_four = [wait_for_others] * 4
    run(data, 1, batch=1)
    assert not together.broken


def test_failing_requests_lose_nothing_and_their_retries_are_bounded(bucket, log, monkeypatch):
    bucket.filesystem.pipe_file(f"{bucket.url}/a.bin", IDS.tobytes())
    bucket.fail(2)
    data = corpus("--data.retries 2", RAW, bucket.url)
    expected, failed = run(data, 2)[0], set()
    bucket.before = lambda request: None if request in failed else failed.add(request) or 503
    assert np.array_equal(run(data, 2)[0], expected) and "Retry 1 of 2" in log.text
    bucket.fail(10**6)
    with pytest.raises(RunError, match=r"a\.bin failed after data\.retries = 2 retries"):
        run(data, 1)
    monkeypatch.setattr(storage, "FIRST_WAIT_SECONDS", 999)
    asked = threading.Event()
    bucket.before = lambda request: asked.set() or 500
    loader = data.train_loader(global_batch_size=1, dp_rank=0, dp_size=1)
    waiting = prefetch.Prefetcher(loader._read_steps(loader.state_dict()), 1)
    assert asked.wait(20)
    waiting.close()
    assert not [
        each
        for each in threading.enumerate()
        if each.name.startswith(("titanlite-read", "titanlite-pre"))
    ]


@pytest.mark.parametrize("store", ["s3", "memory"])
def test_an_object_that_is_rewritten_or_deleted_stops_the_run(request, tmp_path, store):
    root = request.getfixturevalue("bucket").url if store == "s3" else f"memory://{tmp_path.name}"
    filesystem, path = storage.open_url(f"{root}/a.bin")
    filesystem.pipe_file(path, IDS[:999].tobytes())
    data = corpus(RAW, root)
    _, state = run(data, 1)
    filesystem.pipe_file(path, IDS[1:1000].tobytes())
    with pytest.raises(RunError, match=f"{root}/a.bin changed while it was being read"):
        run(data, 1)
    with pytest.raises(ConfigError, match=r"the data in .* changed"):
        run(corpus(RAW, root), 1, state=state)
    filesystem.rm(path)
    with pytest.raises(RunError, match="no longer exists"):
        run(data, 1)


def test_other_kinds_of_url(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for name in ("train.jsonl", "test.jsonl"):
            archive.writestr(name, jsonl([name]))
    path = write(tmp_path / "a.txt", "train.jsonl")
    for url in (f"zip://::{tmp_path}/a.zip", f"zip://tr*::{tmp_path}/a.zip", f"file://{path}"):
        data = corpus("--training.seq_len 1 --training.dataset", url)
        assert all_tokens(data) == packed(["train.jsonl"])
        assert data.parts[0].selection.files[0].name in (
            f"zip://train.jsonl::{tmp_path}/a.zip",
            str(path),
        )


def test_a_bad_id_that_the_first_check_did_not_see_is_never_trained_on(bucket):
    ids = IDS.copy()
    ids[100_003] = 320
    bucket.filesystem.pipe_file(f"{bucket.url}/a.bin", ids.tobytes())
    data = corpus("--data.no-shuffle", RAW, bucket.url)
    state = run(data, 1)[1] | {"samples": 100_003 // 32 - 8}
    assert run(data, 1, state=state)[0].max() < 300
    with pytest.raises(RunError, match=r"a\.bin holds the token id 320"):
        run(data, 2, state=state)
    with pytest.raises(ConfigError, match=r"check data\.token_dtype|of a narrower type"):
        corpus("--data.token_dtype uint32 --training.dataset", bucket.url)


def test_a_password_or_a_signature_is_used_and_never_shown(tmp_path, log):
    content, password = IDS[:999].tobytes(), base64.b64encode(b"me:hunter2").decode()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            allowed = (
                self.headers.get("Authorization") == f"Basic {password}" and self.path == "/a.bin"
            )
            if not allowed and self.path != "/a.bin?sig=hunter2/x":
                return self.send_error(404)
            low, high = map(int, re.findall(r"\d+", self.headers.get("Range", "0-99999")))
            self.send_response(200)
            self.send_header("Content-Length", len(content[low : high + 1]))
            self.end_headers()
            self.wfile.write(content[low : high + 1] if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        host, cache = f"127.0.0.1:{server.server_port}", tmp_path / "cache"
        expected, _ = run(corpus(RAW, write(tmp_path / "a.bin", content)), 1)
        for url in (f"http://me:hunter2@{host}/a.bin", f"http://{host}/a.bin?sig=hunter2/x"):
            data = corpus("--data.cache_folder", cache, RAW, url)
            found, state = run(data, 1)
            with pytest.raises(ConfigError) as caught:
                corpus(RAW, url.replace("a.bin", "b.bin"))
            stored = [path.read_text() for path in cache.rglob("*.json")]
            assert np.array_equal(found, expected)
            assert "hunter2" not in str([state, data.table(), caught.value, log.text, stored])
        server.shutdown()


@pytest.mark.slow
def test_a_run_resumes_from_a_failing_bucket_with_the_losses_of_the_local_files(bucket, tmp_path):
    prefix = HERE / "other_trainers" / "megatron_sentences"
    for extension in (".bin", ".idx"):
        bucket.filesystem.put_file(f"{prefix}{extension}", f"{bucket.url}/train{extension}")
    flags = "train", TINY, "--model.document_masking --checkpoint.enable --checkpoint.interval 2"
    flags += "--job.dump_folder", tmp_path, "--training.dataset"
    titanlite(*flags, prefix)
    expected = metrics(tmp_path)
    shutil.rmtree(tmp_path / "checkpoint" / "step-4")
    bucket.fail(2, when=lambda request: bool(request.range))
    said = titanlite(*flags, bucket.url).stdout
    assert re.findall(r"step: +(\d+) +loss", said) == ["3", "4"] and "Retry 1 of 8" in said
    assert metrics(tmp_path) == expected
    written = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    assert not any(SECRET.encode() in each for each in [said.encode(), *written])
