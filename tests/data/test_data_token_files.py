"""Other trainers' token files are read in place, give one run for the same ids, or are refused."""

import gzip
import io
import itertools
import json
import os
import resource
import struct
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
from data_helpers import corpus, jsonl, mixture, packed, run, tokens_of, write
from harness import tiny

from titanlite.config.shapes import IGNORE
from titanlite.data import id_rows, progress, shards, sources, token_files, tokens
from titanlite.errors import ConfigError, RunError

FIXTURES = Path(__file__).parent / "other_trainers"
DOCUMENTS = [[(7 * d + 3 * i) % 300 for i in range(5 + d * 11 % 23)] for d in range(12)]
IDS = np.concatenate(DOCUMENTS)


def llmc(ids, magic=20240520, version=1, dtype="<u2"):
    return struct.pack("<3i1012x", magic, version, len(ids)) + np.array(ids, dtype).tobytes()


def saved(path, array):
    np.save(path, array)
    return path


def copied(folder, stem):
    for path in FIXTURES.glob(f"{stem}.*"):
        write(folder / path.name, path.read_bytes())
    return folder


def table(save, name, rows=DOCUMENTS, kind=None, **columns):
    def make(folder):
        save(pa.table({"input_ids": pa.array(rows, kind), **columns}), str(folder / name))
        return folder

    return make


def arrow_stream(content, path):
    with pa.ipc.new_stream(path, content.schema) as writer:
        writer.write_table(content, max_chunksize=2)


def parquet(content, path):
    pq.write_table(content, path, row_group_size=5)


def two_shards(folder):
    write(folder / "a_000.bin", llmc(IDS[:77]))
    return write(folder / "a_001.bin", llmc(IDS[77:])).parent


UINT16, UINT32 = "--data.token_dtype uint16", "--data.token_dtype uint32"
PADDED = [[*each, *[0] * (30 - len(each))] for each in DOCUMENTS]
MASKS = [[int(i < len(each)) for i in range(30)] for each in DOCUMENTS]
LINES = jsonl(DOCUMENTS, "input_ids")
# Each makes a dataset in a folder. Then come the flags that it needs.
PLAIN = {
    "npy": (lambda at: saved(at / "a.npy", IDS.astype(">i8")), ""),
    "nanogpt": (lambda at: write(at / "train.bin", IDS.astype("<u2").tobytes()), UINT16),
    "olmo": (lambda at: write(at / "part-0.npy", IDS.astype("<u4").tobytes()), UINT32),
    "llmc-1": (two_shards, ""),
    "llmc-7": (lambda at: write(at / "a.bin", llmc(IDS, 20240801, 7, "<u4")), ""),
    "one-row": (lambda at: saved(at / "a.npy", IDS.reshape(1, -1)), ""),
}
WITH_ENDS = {
    "megatron": (lambda at: copied(at, "megatron_uint16"), ""),
    "megatron-prefix": (lambda at: copied(at, "megatron_sentences") / "megatron_sentences", ""),
    "megatron-idx": (lambda at: copied(at, "megatron_uint16") / "megatron_uint16.idx", ""),
    "megatron-glob": (lambda at: copied(at, "megatron_sentences") / "*.bin", ""),
    "dolma": (lambda at: copied(at, "dolma"), UINT32),
    "parquet": (table(parquet, "a.parquet", [None, [], *DOCUMENTS]), ""),
    "padded": (table(parquet, "a.parquet", PADDED, pa.list_(pa.int32(), 30), attention_mask=MASKS), ""),
    "beside-text": (table(parquet, "a.parquet", text=["a"] * 12), "--data.text_column input_ids"),
    "arrow": (table(arrow_stream, "a.arrow", kind=pa.large_list(pa.uint16())), ""),
    "dictionary": (table(arrow_stream, "a.arrow", lang=pa.array("ab" * 6).dictionary_encode()), ""),
    "feather": (table(lambda t, at: pa.feather.write_feather(t, at, chunksize=3), "a.feather"), ""),
    "jsonl": (lambda at: write(at / "a.jsonl", b"\xef\xbb\xbf" + LINES.replace(b"\n", b"\r\n\n")), ""),
    "jsonl.gz": (lambda at: write(at / "a.jsonl.gz", gzip.compress(LINES)), ""),
    "json": (lambda at: write(at / "a.json", json.dumps([{"input_ids": d} for d in DOCUMENTS], indent=1)), ""),
}  # fmt: skip
FORMATS = PLAIN | WITH_ENDS


@pytest.fixture
def dataset(tmp_path, monkeypatch):
    """Gives the flags for the ids in a format. Small blocks make every file have several."""
    monkeypatch.setattr(id_rows, "_JSON_BLOCK_TOKENS", 20)
    monkeypatch.setattr(token_files, "_CHUNK_ROWS", 5)

    def make(name):
        (folder := tmp_path / name).mkdir()
        path, flags = FORMATS[name][0](folder), FORMATS[name][1]
        cache = "--data.cache_folder", tmp_path / "cache"
        return *cache, f"--training.seq_len 7 {flags} --training.dataset", path

    return make


@pytest.mark.parametrize("name", FORMATS)
def test_the_same_ids_give_the_same_shuffled_run_with_no_copy(tmp_path, dataset, name):
    reference = saved(tmp_path / "reference.npy", IDS.astype("u2"))
    expected, _ = run(corpus("--training.seq_len 7 --training.dataset", reference), 4)
    windows = [IDS[7 * i : 7 * i + 8].tolist() for i in range(30)]
    first_epoch = expected.reshape(32, 8)[:30].tolist()
    assert sorted(first_epoch) == sorted(windows) and first_epoch != windows
    assert np.array_equal(run(corpus(*dataset(name)), 4)[0], expected)
    assert not [path for path in (tmp_path / "cache").rglob("*") if path.suffix in (".npy", ".ids")]


def masked(data, rows):
    loader = data.train_loader(global_batch_size=rows, dp_rank=0, dp_size=1)
    batch = next(loader)
    loader.close()
    return batch


def by_hand(documents, rows, seq_len):
    """Give the positions and labels of the first rows, token by token."""
    flat = [(i, each, i == len(ids) - 1) for ids in documents for i, each in enumerate(ids)]
    positions = [min(flat[at][0], at % seq_len) for at in range(rows * seq_len)]
    return positions, [IGNORE if flat[at][2] else flat[at + 1][1] for at in range(rows * seq_len)]


@pytest.mark.parametrize("name", WITH_ENDS)
def test_documents_end_where_the_index_or_the_rows_say(dataset, name):
    data = corpus("--model.document_masking --data.no-shuffle", *dataset(name))
    batch = masked(data, 30)
    assert (batch.positions.ravel().tolist(), batch.labels.ravel().tolist()) == by_hand(
        DOCUMENTS, 30, 7
    )
    assert data.table()[1].split()[2:4] == ["12", "2" if name == "parquet" else "0"]


def test_validation_and_a_held_out_fraction_get_the_ends_too(dataset):
    flags = "--model.document_masking --validation.enable --validation.fraction 0.5"
    held_out = corpus(flags, *dataset("megatron")).held_out
    labels = np.concatenate([each.labels for each in held_out.batches(dp_rank=0, dp_size=1)])
    assert labels.ravel()[:105].tolist() == by_hand(DOCUMENTS, 30, 7)[1][105:]


def test_the_rows_of_an_array_are_documents_which_a_separator_divides(tmp_path):
    path = saved(tmp_path / "a.npy", np.arange(1, 25).reshape(4, 6))
    flags = "--model.document_masking --data.no-shuffle --training.seq_len 10 --training.dataset"
    assert masked(corpus(flags, path), 2).positions.tolist() == [
        [0, 1, 2, 3, 4, 5, 0, 1, 2, 3],
        [0, 1, 0, 1, 2, 3, 4, 5, 0, 1],
    ]
    positions = masked(corpus(flags, path, "--data.separator_id 2"), 1).positions
    assert positions.tolist() == [[0, 1, 0, 1, 2, 3, 0, 1, 2, 3]]


def test_each_source_of_a_mixture_has_its_own_ends(tmp_path):
    paths = (
        saved(tmp_path / "a.npy", [1, 256, 7] * 9),
        write(tmp_path / "a.jsonl", jsonl(["\7\7b"] * 9)),
    )
    flags = *mixture(tmp_path, *({"path": str(each)} for each in paths)), "--model.document_masking"
    with pytest.raises(ConfigError, match=r"a\.npy has no index.*data\.separator_id"):
        corpus(*flags, "--training.seq_len 6")
    data = corpus(*flags, "--training.seq_len 6 --data.no-shuffle --data.separator_id 7")
    assert masked(data, 2).positions.tolist() == [[0, 1, 2, 0, 1, 2], [0, 1, 2, 3, 0, 1]]


def test_rows_that_are_slow_to_enter_are_unpacked_once_and_say_so(dataset, monkeypatch, log):
    monkeypatch.setitem(id_rows.MOST_DECODED, ".jsonl", 50)
    in_place = corpus("--model.document_masking", *dataset("jsonl"))
    assert "unpacked" not in log.text
    copy = corpus("--model.document_masking", *dataset("jsonl.gz"))
    assert "1 of the 1 files" in log.text
    expected = masked(in_place, 40)
    monkeypatch.delattr(id_rows, "read_blocks")
    assert all(map(np.array_equal, masked(copy, 40), expected))


def test_a_run_goes_on_when_its_ids_are_converted_but_not_when_they_change(
    tmp_path, dataset, monkeypatch
):
    monkeypatch.setattr(tokens, "_SAMPLE_RUN_TOKENS", 2)  # as for a file that is only sampled
    before = dataset("npy")
    expected, state = run(corpus(*before), 4)[0], run(corpus(*before), 2)[1]
    for name in ("llmc-1", "parquet"):
        assert np.array_equal(run(corpus(*dataset(name)), 2, state=state)[0], expected[2:])
    np.save(before[-1], np.where(np.arange(len(IDS)) == 5, 1, IDS).astype(">i8"))
    with pytest.raises(ConfigError, match=r"the data in .*a\.npy changed"):
        run(corpus(*before), 1, state=state)


def test_text_and_its_ids_give_the_same_run(tmp_path):
    texts = [f"document {number}" for number in range(40)]
    paths = (
        write(tmp_path / "a.jsonl", jsonl(texts)),
        write(tmp_path / "a.bin", llmc(packed(texts))),
    )
    assert np.array_equal(*(run(corpus("--training.dataset", path), 3)[0] for path in paths))


def test_a_format_1_position_in_token_files_resumes_to_the_same_batches(tmp_path):
    """Version 0.1.0 wrote the position and the batches, for files of these ids."""
    np.save(tmp_path / "0.npy", IDS[:100].astype("<i8"))
    np.save(tmp_path / "1.npy", IDS[100:].astype("<u4"))
    data = corpus("--training.seq_len 4 --validation.fraction 0.1 --training.dataset", tmp_path)
    old = json.loads((FIXTURES.parent / "format_1" / "token_files_position.json").read_text())
    head, state = run(data, 1, batch=4, state=old["state"])
    tail, _ = run(data, 2, batch=4, state=state)
    assert np.concatenate([head, tail]).tolist() == old["next_batches"]


def test_token_files_of_any_integer_type_are_joined_in_order(tmp_path):
    for i, dtype in enumerate(["u1", ">u2", "i2", "u4", "i8", "u8"]):
        np.save(tmp_path / f"{i}.npy", np.arange(10 * i, 10 * i + 10).astype(dtype))
    np.save(tmp_path / "3_empty.npy", np.array([], "u2"))
    assert tokens_of(tmp_path) == list(range(60))


def test_ids_need_no_tokenizer_and_text_does(dataset):
    path = str(dataset("beside-text")[-1])
    assert not sources.are_token_ids([path], tiny()) and not sources.are_token_ids(["c4"], tiny())
    assert sources.are_token_ids([path], tiny("--data.text_column input_ids"))
    assert sources.are_token_ids(
        [path], tiny("--validation.text_column input_ids --validation.dataset", Path(path))
    )


def test_a_header_outranks_token_dtype_and_says_so(dataset, log):
    corpus(*dataset("llmc-7"), UINT16)
    assert "is read as uint32, as its header or index says" in log.text


def test_few_distinct_ids_are_not_taken_for_a_wrong_type(tmp_path):
    ids = np.random.default_rng(0).integers(4, size=500).astype("<u2")
    assert tokens_of(write(tmp_path / "dna.bin", ids.tobytes()), UINT16) == ids.tolist()


def npy_bytes(array):
    np.save(out := io.BytesIO(), array)
    return out.getvalue()


def fixture(name):
    return (FIXTURES / name).read_bytes()


BIN, IDX = fixture("megatron_uint16.bin"), fixture("megatron_uint16.idx")
WIDE = (IDS * 500).astype("<u4").tobytes()  # as from a vocabulary of 150,000
REFUSED = [
    ({"a.bin": BIN}, "", "Set data.token_dtype"),
    ({"a.npy": BIN}, "", "Set data.token_dtype"),
    ({"a.bin": b""}, UINT16, "is empty"),
    ({"a.bin": BIN[:-1]}, UINT16, "cut short, or its ids are of another type"),
    ({"a.bin": (IDS[1:] * 100).astype("<u2").tobytes()}, UINT32, "as if they were of a narrower type"),
    ({"a.bin": IDS[IDS < 99].astype("<u2").tobytes()[:120]}, UINT32, "check data.token_dtype"),
    ({"a.bin": fixture("dolma.npy")}, UINT16, "every second id is at most 0"),
    ({"a.bin": WIDE}, UINT16, "every second id is at most 1"),
    ({"a.bin": IDS.astype("<i8").tobytes()}, "--data.token_dtype int32", "of a wider type"),
    ({"a.bin": llmc(IDS)[:-2]}, "", "is cut short: its header gives 211 uint16 ids"),
    ({"a.bin": llmc(IDS)[:100]}, UINT16, "is cut short"),
    ({"a.bin": llmc(IDS) * 2}, "", "is too long"),
    ({"a.bin": llmc(IDS, version=2)}, "", "unknown version 2"),
    ({"a.bin": BIN[:-2], "a.idx": IDX}, "", "is cut short: its index gives 211"),
    ({"a.bin": BIN, "a.idx": IDX[:-8]}, "", "a.idx is cut short"),
    ({"a.bin": BIN, "a.idx": b"TNTIDX\0\0" + IDX[8:]}, "", "Megatron's mmap format"),
    ({"a.bin": BIN, "a.idx": IDX[:-16] + bytes(8) + IDX[-8:]}, "", "out of order"),
    ({"a.idx": IDX, "b.bin": llmc(IDS)}, "", "a.bin beside it"),
    ({"a.npy": fixture("dolma.npy")[:-4], "a.csv.gz": fixture("dolma.csv.gz")}, UINT32, "lists 211 tokens"),
    ({"a.npy": fixture("dolma.npy"), "a.csv.gz": fixture("dolma.csv.gz")[:-9]}, UINT32, "not an index"),
    ({"a.npy": npy_bytes([1] * 99 + [320])}, "", "token id 320, and the model's ids run from 0 to 319"),
    ({"a.npy": npy_bytes([-100] + [1] * 99)}, "", "holds the token id -100"),
    ({"a.npy": npy_bytes(np.ones((2, 3, 99), int))}, "", "int64 values in the shape (2, 3, 99)"),
    ({"a.npy": npy_bytes(np.ones((99, 2), int).T)}, "", "ascontiguousarray"),
    ({"a.npy": npy_bytes([1.0] * 99)}, "", "float64 values"),
    ({"a.npy": npy_bytes([1] * 32)}, "", "has 32 tokens to train on"),
    ({"a.npy": npy_bytes(IDS)[:500]}, "", "is cut short"),
    ({"a.npy": npy_bytes(IDS)[:50]}, "", "damaged .npy header"),
    ({"a.npy": npy_bytes(IDS) * 2}, "", "is too long"),
    ({"a.npy": npy_bytes(IDS), "b.txt": b"text"}, "", "both token files and text"),
    ({"a.jsonl": LINES[:-9]}, "", "line 12 is not valid JSON"),
    ({"a.jsonl": LINES + jsonl([[1.5]], "input_ids")}, "", "must hold lists of integers"),
    ({"a.jsonl": LINES + jsonl([[1, None]], "input_ids")}, "", "without nulls"),
    ({"a.jsonl": LINES + jsonl([[10**30]], "input_ids")}, "", "must hold lists of integers"),
    ({"a.jsonl": LINES + jsonl([[-100]], "input_ids")}, "", "holds the token id -100"),
    ({"a.jsonl": LINES, "b.jsonl": jsonl(["text"])}, "", 'no column "input_ids"'),
    ({"a.jsonl": LINES}, "--data.text_column body", 'no column "body"'),
]  # fmt: skip


@pytest.mark.parametrize(("files", "flags", "message"), REFUSED, ids=[each[2] for each in REFUSED])
def test_a_wrong_type_or_a_damaged_file_is_refused(tmp_path, files, flags, message):
    for name, content in files.items():
        write(tmp_path / "data" / name, content)
    with pytest.raises(ConfigError) as caught:
        corpus(flags, "--training.dataset", tmp_path / "data")
    assert str(tmp_path / "data") in str(caught.value) and message in str(caught.value)


@pytest.mark.parametrize("name", ["npy", "jsonl"])
@pytest.mark.parametrize("change", [lambda old: old[:200], lambda old: old[:-3] + b"\1" + old[-2:]])
def test_a_file_that_is_rewritten_stops_the_run(dataset, name, change):
    *flags, path = dataset(name)
    os.utime(path, (0, 0))  # a real rewrite comes later than the clock's next tick
    data = corpus(*flags, path)
    run(data, 1)
    write(path, change(path.read_bytes()))
    with pytest.raises(RunError, match=f"{path.name} changed while it was being read"):
        run(data, 1)


def test_a_change_of_permissions_does_not_stop_the_run(dataset):
    *flags, path = dataset("npy")
    data = corpus(*flags, path)
    expected, _ = run(data, 1)
    path.chmod(0o444)
    assert np.array_equal(run(data, 1)[0], expected)


def test_open_files_do_not_grow_with_the_sources(tmp_path):
    for source, shard in itertools.product(range(5), range(40)):
        write(tmp_path / f"{source}" / f"{shard}.bin", llmc([source] * 4))
    flags = mixture(tmp_path, *({"path": str(tmp_path / f"{source}")} for source in range(5)))
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 120, limits[1]))
    try:
        batches, _ = run(corpus(*flags, "--training.seq_len 4"), 1, batch=200)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert np.bincount(batches[0, :, 0]).tolist() == [40] * 5


def test_a_file_larger_than_memory_is_read_in_place(tmp_path, monkeypatch):
    path, count = tmp_path / "a.bin", 2**38  # a sparse file of 512 GiB
    with path.open("wb") as file:
        file.seek(2 * (count - 32))
        file.write(np.arange(33, dtype="<u2").tobytes())
    monkeypatch.setattr(shards, "range", lambda *_: (), raising=False)  # no pass over all of it
    data = corpus(UINT16, "--data.no-shuffle --training.dataset", path)
    state = run(data, 1)[1] | {"samples": count // 32 - 1}
    assert run(data, 1, state=state)[0][0, 0].tolist() == list(range(33))
    path.unlink()


def test_the_first_check_shows_its_progress(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    corpus("--training.dataset", saved(tmp_path / "a.npy", np.ones(1_000_000, "u2")))
    assert f"Checking {tmp_path}/a.npy: 3% of 2 MB" in capsys.readouterr().err
