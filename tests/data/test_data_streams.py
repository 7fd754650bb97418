"""Hub datasets, through the real clients, from a server on loopback."""

import collections
import contextlib
import gzip
import io
import itertools
import re
import shutil
import socket
import sys
import threading

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from chats import as_jsonl, by_hand, chats, unpack, with_template
from data_helpers import (
    all_tokens,
    corpus,
    documents,
    held_out_rows,
    jsonl,
    mixture,
    packed,
    rows_of,
    run,
    unpacked,
    write,
)
from harness import TINY, metrics, titanlite
from hub_server import Hub

from titanlite import storage
from titanlite.data import files as data_files
from titanlite.data import stream
from titanlite.errors import ConfigError, RunError

CARD = b"""---
configs:
- config_name: en
  data_files: [{split: train, path: en/c4-train.*}, {split: validation, path: en/c4-validation.*}]
- config_name: de
  data_files: [{split: train, path: de/c4-train.*}]
---
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    import datasets
    from huggingface_hub import constants

    def only_loopback(host, *rest, resolve=socket.getaddrinfo, **options):
        assert host == "127.0.0.1"
        return resolve(host, *rest, **options)

    with Hub() as hub, pytest.MonkeyPatch.context() as patch:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        patch.setattr(socket, "getaddrinfo", only_loopback)
        # What the HF_* variables would set, had the clients not been imported yet.
        patch.setattr(constants, "ENDPOINT", hub.url)
        patch.setattr(
            constants,
            "HUGGINGFACE_CO_URL_TEMPLATE",
            hub.url + "/{repo_id}/resolve/{revision}/{filename}",
        )
        patch.setattr(constants, "HF_HUB_CACHE", str(tmp_path_factory.mktemp("hub")))
        patch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        patch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        patch.setattr(datasets.config, "HF_ENDPOINT", hub.url)
        patch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path_factory.mktemp("datasets"))
        patch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
        patch.setattr(storage, "FIRST_WAIT_SECONDS", 0)
        patch.setattr(stream, "BLOCK_ROWS", 4)
        yield hub
        hub.shutdown()


@pytest.fixture
def hub(server):
    server.faults, server.served = iter(()), []
    return server


def parquet(texts):
    out = io.BytesIO()
    pq.write_table(pa.table({"text": texts}), out, row_group_size=10, compression="none")
    return out.getvalue()


FORMATS = {
    "json.gz": lambda texts: gzip.compress(jsonl(texts), mtime=0),
    "jsonl.zst": lambda texts: pa.compress(jsonl(texts), "zstd", asbytes=True),
    "parquet": parquet,
}


def publish(hub, texts, files, kind="json.gz", repo=None):
    content = {f"data/train-{i}.{kind}": FORMATS[kind](texts[i::files]) for i in range(files)}
    return hub.publish(repo or f"example/{kind.replace('.', '-')}-{files}-{len(texts)}", content)


def read(batches, lanes):
    """The documents of each lane, which fills adjacent rows of every batch."""
    runs = np.split(batches, lanes, axis=1)
    assert all(
        np.array_equal(each.reshape(-1, 33)[1:, 0], each.reshape(-1, 33)[:-1, -1]) for each in runs
    )
    return [unpacked(each[..., :-1].ravel()) for each in runs]


def test_conversations_are_downloaded_once_and_mix_with_a_stream(hub, tmp_path):
    conversations, out = chats(12), io.BytesIO()
    pq.write_table(pa.table({"messages": conversations[:7]}), out)
    files = {"data/train-0.parquet": out.getvalue()}
    tables = hub.publish("example/tables", files)
    lines = hub.publish("example/lines", {"train.jsonl": as_jsonl(conversations[7:]).encode()})
    sources = ({"path": each} for each in (tables, lines, publish(hub, documents(40), 2)))
    job = (*with_template(), "--training.seq_len 64", *mixture(tmp_path, *sources))
    corpus(*job)
    hub.served.clear()
    data, rows = corpus(*job), []
    for rank in range(2):
        loader = data.train_loader(global_batch_size=6, dp_rank=rank, dp_size=2)
        with contextlib.closing(loader):
            rows += [row for _ in range(4) for row in zip(*next(loader), strict=True)]
    assert all(name.endswith(".json.gz") for name, _ in hub.served)
    own = [row for row in rows if 256 not in row[0]]
    found = {str(each) for each in unpack([zip(*own, strict=True)])}
    assert len(own) == 16 and found == {str(by_hand(each)) for each in conversations}


def test_subsets_splits_revisions_and_the_c4_presets(hub):
    def files(version):
        names = ("en/c4-train", "en/c4-validation", "de/c4-train")
        return {"README.md": CARD} | {
            f"{n}.00000.json.gz": FORMATS["json.gz"]([f"{n} {version} " * 4]) for n in names
        }

    def first(flags):
        return read(run(corpus(flags), 1)[0], 1)[0][0].split()[:2]

    hub.publish("allenai/c4", files("new"))
    hub.publish("allenai/c4", files("old"), branch="v1")
    assert first("--training.dataset c4") == ["en/c4-train", "new"]
    assert first("--training.dataset c4_validation") == ["en/c4-validation", "new"]
    assert first("--training.dataset allenai/c4 --data.subset de --data.revision v1") == [
        "de/c4-train",
        "old",
    ]
    rows = held_out_rows(
        corpus("--training.dataset c4 --validation.enable --validation.seq_len 84")
    )
    assert rows == [packed(["en/c4-validation new " * 4])]
    for flags, message in [
        ("c4 --data.split test", 'no split "test". It has: train, validation'),
        ("c4 --data.subset fr", "'en', 'de'"),
        ("c4 --data.revision v9", "Revision Not Found"),
        ("c4 --data.text_column body", r'c4-train.*The columns are \["text"\]'),
        ("c4 --training.seq_len 512", "has 65 tokens to train on"),
        (
            "example/absent",
            '"example/absent" is not a local path, and the Hugging Face Hub did not supply it',
        ),
    ]:
        with pytest.raises(ConfigError, match=message):
            corpus("--training.dataset", flags)


@pytest.mark.parametrize(("files", "kind"), [(1, "parquet"), (3, "jsonl.zst"), (6, "json.gz")])
def test_an_epoch_has_each_document_once_and_the_next_a_new_order(hub, files, kind):
    texts = [f"{i:015}" for i in range(96)]  # 16 tokens each, so 6 steps are an epoch
    batches, _ = run(
        corpus("--data.lanes 4 --training.dataset", publish(hub, texts, files, kind)), 12
    )
    epochs = [list(itertools.chain(*read(each, 4))) for each in (batches[:6], batches[6:])]
    assert sorted(epochs[0]) == sorted(epochs[1]) == texts and texts != epochs[0] != epochs[1]


@pytest.mark.parametrize(("files", "kind", "mixed"), [(5, "json.gz", False), (1, "parquet", True)])
def test_batches_are_the_same_in_any_layout_stopped_or_not(hub, tmp_path, files, kind, mixed):
    texts = [text if i % 7 else "" for i, text in enumerate(documents(100, longest=90))]
    sources = [{"path": publish(hub, texts, files, kind)}]
    sources += [{"path": str(write(tmp_path / "a.txt", "local " * 99))}] * mixed
    flags = *mixture(tmp_path, *sources), "--data.lanes 3"
    expected, end = run(corpus(*flags, "--data.prefetch 0"), 24, batch=12)
    for stop, before, after, depth in [(1, 2, 3, 1), (9, 6, 1, 8), (17, 1, 4, 0)]:
        data = corpus(*flags, f"--data.prefetch {depth}")
        head, state = run(data, stop, before, batch=12)
        tail, state = run(data, 24 - stop, after, batch=12, state=state)
        assert np.array_equal(np.concatenate([head, tail]), expected) and state == end
    assert (expected == ord("l")).any(axis=2).mean() == mixed / 2


def test_a_rank_downloads_only_the_files_of_its_lanes(hub):
    data = corpus("--data.prefetch 0 --training.dataset", publish(hub, documents(400), 8))
    loader = data.train_loader(global_batch_size=8, dp_rank=1, dp_size=4)
    hub.served.clear()
    next(loader)
    assert len(hub.served) == 2
    with pytest.raises(ConfigError, match="lacks lanes"):
        run(data, 1, state=loader.state_dict())


def test_a_batch_is_not_filled_with_copies_of_few_documents(hub):
    books = {f"train/{name}.txt": " ".join(documents(99, name)).encode() for name in "abc"}
    batches, state = run(corpus("--training.dataset", hub.publish("example/books", books)), 4)
    assert (
        state["sources"][0]["lanes"] == 2 and len(np.unique(batches.reshape(32, 33), axis=0)) == 32
    )


@pytest.mark.parametrize("kind", FORMATS)
def test_a_failing_connection_loses_and_repeats_nothing(hub, monkeypatch, log, kind):
    monkeypatch.setattr(data_files, "REMOTE_READ_BYTES", 256)
    repo = publish(hub, documents(200), 2, kind)
    flags = "--data.lanes 2 --data.prefetch 0 --data.retries 2 --training.dataset", repo
    expected, _ = run(corpus(*flags), 20)
    hub.faults = itertools.cycle(["cut", "drop", None, 503, None, 429, "cut", None])
    assert np.array_equal(run(corpus(*flags), 20)[0], expected)
    assert "Retry 2 of 2" in log.text


@pytest.mark.parametrize("kind", FORMATS)
def test_retries_are_bounded_and_the_position_outlives_them(hub, kind):
    flags = (
        "--data.lanes 1 --data.retries 3 --training.dataset",
        publish(hub, documents(200), 2, kind),
    )
    expected, _ = run(corpus(*flags), 30)
    loader = corpus(*flags, "--data.prefetch 0").train_loader(
        global_batch_size=8, dp_rank=0, dp_size=1
    )
    given = [rows_of(next(loader))]
    hub.faults, hub.served = itertools.repeat("cut"), []
    with pytest.raises(RunError, match=r"train-\d.* after data.retries = 3 retries"):
        while True:
            given.append(rows_of(next(loader)))
    assert len(hub.served) == 4
    hub.faults = iter(())
    rest, _ = run(corpus(*flags), 30 - len(given), state=loader.state_dict())
    assert np.array_equal([*given, *rest], expected)


def test_closing_ends_a_wait_to_retry(hub, monkeypatch):
    loader = corpus("--training.dataset", publish(hub, documents(20), 1)).train_loader(
        global_batch_size=1, dp_rank=0, dp_size=1
    )
    monkeypatch.setattr(storage, "FIRST_WAIT_SECONDS", 999)
    failed = threading.Event()
    hub.faults = itertools.chain([None], (failed.set() or 503 for _ in itertools.count()))
    while not failed.wait(0.05):
        if (
            loader.state_dict()["samples"] < 12
        ):  # of 15 in the epoch: the thread is left to meet the fault alone
            next(loader)
    loader.close()
    assert "titanlite-prefetch" not in [thread.name for thread in threading.enumerate()]


def test_new_files_under_a_checkpoint_are_reported_and_a_new_card_is_not(hub):
    flags, files = "--training.dataset example/changing", {"train.jsonl": jsonl(documents(99))}
    hub.publish("example/changing", files)
    expected, state = run(corpus(flags), 2)[0], run(corpus(flags), 1)[1]
    with pytest.raises(ConfigError, match="global batch of 12 is no multiple of the 8 lanes"):
        run(corpus(flags), 1, batch=12, state=state)
    hub.publish("example/changing", files | {"README.md": b"Now with a card."})
    assert np.array_equal(run(corpus(flags), 1, state=state)[0], expected[1:])
    hub.publish("example/changing", {"train.jsonl": jsonl(documents(99, "e"))})
    with pytest.raises(ConfigError, match="the data in example/changing changed"):
        run(corpus(flags), 1, state=state)


def test_a_fraction_of_a_stream_is_held_out_and_downloaded_once(hub):
    texts = documents(200)
    flags = (
        "--data.lanes 1 --validation.enable --validation.fraction 0.2 --training.dataset",
        publish(hub, texts, 2),
    )
    data = corpus(*flags, "--data.prefetch 0")
    hub.served.clear()
    assert held_out_rows(data) == held_out_rows(data, ranks=3) and not hub.served
    rows = np.concatenate(list(map(rows_of, data.held_out.batches(dp_rank=0, dp_size=1))))
    held = unpacked([rows[0, 0], *rows[:, 1:][rows[:, 1:] >= 0]])
    trained = read(run(data, 20)[0], 1)[0][: 200 - len(held)]
    assert 25 < len(held) < 55 and collections.Counter(held + trained) == collections.Counter(texts)
    assert held_out_rows(corpus(*flags, "--validation.samples 3"), ranks=2) == sorted(
        rows[:3].tolist()
    )


@pytest.mark.slow
def test_a_run_on_a_failing_stream_resumes_on_two_ranks_with_the_same_losses(hub, tmp_path):
    flags = (
        TINY,
        "--training.global_batch_size 8 --checkpoint.enable --checkpoint.interval 2 --data.lanes 4",
    )
    flags += (
        "--training.dataset",
        publish(hub, documents(200), 3, "parquet"),
        "--job.dump_folder",
        tmp_path / "run",
    )
    env = {
        "HF_ENDPOINT": hub.url,
        "HF_HOME": str(tmp_path / "hf"),
        "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    }
    env |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1", "NGPU": "2"}
    titanlite("train", *flags, env=env)
    expected = metrics(tmp_path / "run")
    shutil.rmtree(tmp_path / "run" / "checkpoint" / "step-4")
    hub.faults = iter(["cut", None, "drop", None, 503])
    done = titanlite(*flags, program=(sys.executable, "-m", "titanlite.cli.launch"), env=env)
    assert (
        re.findall(r"step: +(\d+) +loss", done.stdout) == ["3", "4"]
        and next(hub.faults, "used") == "used"
    )
    assert metrics(tmp_path / "run") == pytest.approx(expected, rel=1e-5)


def test_token_files_on_the_hub_are_read_from_a_url(hub):
    ids = np.arange(1, 300, dtype="<u2")
    repo = hub.publish("example/ids", {"train.bin": ids.tobytes(), "val.bin": ids[:9].tobytes()})
    with pytest.raises(ConfigError):
        corpus("--training.dataset", repo)
    data = corpus("--data.token_dtype uint16 --training.dataset", f"hf://datasets/{repo}")
    assert all_tokens(data) == ids.tolist()
