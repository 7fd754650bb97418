"""Local files of every format give the text that was written, or an error that says what to mend."""

import bz2
import csv
import gzip
import io
import json
import lzma
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from data_helpers import corpus, documents, jsonl, packed, tokens_of, write

from titanlite.data import formats, records
from titanlite.data.files import local_file
from titanlite.errors import ConfigError

# What readers that infer types, or split lines by Unicode's rules, get wrong.
TEXTS = [
    "2024-01-01",
    "007",
    "1.50",
    "NA",
    "null",
    "true",
    ' a, "b";\tc ',
    "x\n\ny",
    "é 日本 🙂\u2028\x0c\\n",
    "[1]",
]
COMPRESS = {
    "": bytes,
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".lz4": lambda content: pa.compress(content, "lz4", asbytes=True),
    ".zst": lambda content: pa.compress(content, "zstd", asbytes=True),
}


def as_csv(texts, **dialect):
    out = io.StringIO()
    csv.writer(out, **{"lineterminator": "\n"} | dialect).writerows(
        [("id", "text"), *enumerate(texts)]
    )
    return out.getvalue().encode()


def as_table(texts, save):
    out = io.BytesIO()
    save(pa.table({"id": range(len(texts)), "text": texts}), out)
    return out.getvalue()


def arrow(new):
    def save(table, out):
        with new(out, table.schema) as writer:
            writer.write_table(table, max_chunksize=3)

    return lambda texts: as_table(texts, save)


FORMATS = {
    "lines.jsonl": jsonl,
    "lines.json": jsonl,
    "array.json": lambda texts: json.dumps(
        [{"text": text} for text in texts], ensure_ascii=False
    ).encode(),
    "indented.json": lambda texts: json.dumps(
        [{"id": [1], "text": text} for text in texts], indent=2
    ).encode(),
    "strings.json": lambda texts: json.dumps(texts).encode(),
    "from_jq.jsonl": lambda texts: "\n".join(
        json.dumps({"text": text}, indent=2) for text in texts
    ).encode(),
    "commas.csv": as_csv,
    "semicolons.csv": lambda texts: as_csv(texts, delimiter=";"),
    "tabs.csv": lambda texts: as_csv(texts, delimiter="\t"),
    "a.parquet": lambda texts: as_table(
        texts, lambda table, out: pq.write_table(table, out, row_group_size=4)
    ),
    "stream.arrow": arrow(pa.ipc.new_stream),
    "feather.arrow": arrow(pa.ipc.new_file),
}


def rows(path, **share):
    return list(formats.read_rows(local_file(str(path)), "text", **share))


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_and_compression_gives_the_exact_text(tmp_path, name):
    for suffix, compress in COMPRESS.items():
        assert rows(write(tmp_path / (name + suffix), compress(FORMATS[name](TEXTS)))) == TEXTS
    assert tokens_of(write(tmp_path / "upper" / name.upper(), FORMATS[name](TEXTS))) == packed(
        TEXTS
    )


@pytest.mark.parametrize("name", FORMATS)
def test_blank_and_null_rows_are_skipped_and_counted(tmp_path, name):
    path = write(tmp_path / name, FORMATS[name](["a", "", None, " \n", "b"]))
    assert tokens_of(path) == packed("ab")
    assert corpus("--training.seq_len 1 --training.dataset", path).table()[1].split()[2:] == [
        "2",
        "3",
        "4",
    ]


@pytest.mark.parametrize("name", FORMATS)
def test_shares_of_a_file_are_even_and_can_be_entered_anywhere(tmp_path, name):
    path = write(tmp_path / name, FORMATS[name](documents(23)))
    shares = [rows(path, part=part, parts=4) for part in range(4)]
    assert sorted(text for share in shares for text in share) == sorted(documents(23))
    assert {len(share) for share in shares} == {5, 6}
    assert all(rows(path, start=start, part=2, parts=4) == shares[2][start:] for start in range(8))


@pytest.mark.parametrize(
    "name", [name for name in FORMATS if not name.endswith((".parquet", ".arrow"))]
)
def test_a_bom_crlf_and_letter_case_give_the_clean_files_text(tmp_path, name):
    saved = b"\xef\xbb\xbf" + FORMATS[name](TEXTS).replace(b"\n", b"\r\n").replace(b"text", b"Text")
    assert rows(write(tmp_path / name, saved)) == TEXTS


def test_a_csv_file_may_have_a_space_after_each_delimiter(tmp_path):
    assert rows(write(tmp_path / "a.csv", 'id, text\n1, a\n2, " b, c"\n')) == ["a", " b, c"]


def test_a_txt_file_is_one_document(tmp_path):
    assert tokens_of(write(tmp_path / "a.txt", "\ufeffone\r\n\r\ntwo\r\n")) == packed(
        ["one\n\ntwo\n"]
    )


def test_json_lines_may_be_empty_lack_the_field_or_carry_a_bom(tmp_path):
    content = '\n{"id": 1}\n{"text": "a", "m": 1}\n \n\ufeff{"text": "b", "m": "mixed"}\n\n'
    assert rows(write(tmp_path / "a.jsonl", content)) == [None, None, "a", None, "b", None]
    assert rows(write(tmp_path / "a.jsonl", jsonl(["a", float("nan")]))) == ["a", None]


def test_json_records_may_be_spread_over_lines_in_any_way(tmp_path):
    rng = random.Random(0)
    for _ in range(40):
        texts = rng.choices([*TEXTS, None], k=12)
        parts = [
            json.dumps({"m": {}, "text": text}, indent=rng.choice([None, 1])) for text in texts
        ]
        joined = "".join(part + rng.choice(["", " ", "\n", ",\n"]) for part in parts)
        for content in (joined, f"[{joined}]"):
            assert rows(write(tmp_path / "a.json", content)) == texts
    with pytest.raises(ConfigError, match="line 13 is not valid"):
        rows(write(tmp_path / "a.jsonl", jsonl(texts) + b'{"text": "cut\n' + jsonl(texts)))


def test_a_zstd_file_may_have_a_long_window_and_several_frames(tmp_path):
    content = jsonl(TEXTS)
    # One stored block under a header that asks for 2**31 bytes, as `zstd --long=31` writes to a pipe.
    frame = b"\x28\xb5\x2f\xfd\x00\xa8" + (len(content) << 3 | 1).to_bytes(3, "little") + content
    assert rows(write(tmp_path / "a.jsonl.zst", frame * 2)) == TEXTS * 2


BROKEN = [
    (
        "a.jsonl",
        '{"content": "a", "url": "b"}\n',
        'no column "text". The columns are ["content", "url"]',
    ),
    ("a.csv", "id;texts\n1;a\n", 'The columns are ["id", "texts"]. Did you mean texts?'),
    ("a.csv", "text,text\na,b\n", 'more than one column "text"'),
    (
        "a.parquet",
        as_table(["a"], lambda t, out: pq.write_table(t.rename_columns(["a", "b"]), out)),
        '["a", "b"]',
    ),
    (
        "a.jsonl",
        '{"text": "a"}\n{"text":\n{"text": "b"}\n{"text": "c"}\n',
        "line 2 is not valid JSON",
    ),
    ("a.jsonl", '{"text": "a"}\n{"text": "b', "line 2 is not valid JSON"),
    ("a.json", '[{"text": "a"},\n{"text": "b"}', "line 2 is not valid JSON"),
    ("a.json", '["a"]\n["b"]\n', "line 2 is not valid JSON"),
    ("a.jsonl", '{"text": "a"}\n\n{"text": 5}\n', 'row 3 has 5 in "text", which is not text'),
    ("a.jsonl", '{"text": "\\ud83d"}\n', "row 1 has half of a \\u surrogate pair"),
    (
        "a.csv",
        "id,text\n1,a\n2,b, and c\n",
        "line 3 is not valid CSV (3 fields under a header of 2)",
    ),
    ("a.csv", 'id,text\n1,"never closed\n2,b\n3,c\n', "line 2 is not valid CSV"),
    ("a.json", '{"text": ' + "[" * 100_000, "cannot be read"),
    (
        "a.txt",
        "café".encode("cp1252") + b" au lait",
        "not UTF-8 text ('utf-8' codec can't decode byte 0xe9",
    ),
    ("a.csv", "text\nabc\n".encode("utf-16"), "UTF-16"),
    ("a.jsonl", '{"text": "a"}\n'.encode("utf-16-le"), "UTF-16"),
    ("a.parquet", "not parquet", "cannot be read"),
    ("a.arrow", FORMATS["stream.arrow"](TEXTS)[:-30], "cannot be read"),
    *(
        (f"a.jsonl{end}", pack(jsonl(TEXTS))[:-9], "cannot be read")
        for end, pack in COMPRESS.items()
        if end
    ),
    ("a.txt", "", "has no text"),
    ("a.csv", "id,text\n", "has no text"),
    ("a.json", "[]", "has no text"),
    (
        "a.txt",
        "short",
        "has 6 tokens to train on, and one sample of training.seq_len = 32 takes 33",
    ),
    ("a.pdf", "x", "has no file to read"),
]


@pytest.mark.parametrize(("name", "content", "message"), BROKEN, ids=[name for name, *_ in BROKEN])
def test_a_bad_file_is_named_with_its_fault(tmp_path, name, content, message):
    with pytest.raises(ConfigError) as caught:
        corpus("--training.dataset", write(tmp_path / name, content))
    assert str(tmp_path / name) in str(caught.value) and message in str(caught.value)


@pytest.mark.parametrize("name", ["a.txt", "lines.jsonl", "array.json", "commas.csv", "a.parquet"])
def test_a_document_over_the_limit_is_refused(tmp_path, monkeypatch, name):
    monkeypatch.setattr(records, "MAX_DOCUMENT_CHARS", 1000)
    save = FORMATS.get(name, lambda texts: texts[0])
    assert rows(write(tmp_path / name, save(["a" * 980]))) == ["a" * 980]
    with pytest.raises(ConfigError, match=r"limit.*1,?000"):
        rows(write(tmp_path / name, save(["a" * 5000])))


def test_a_folder_of_mixed_formats_is_read_whole_and_the_rest_is_named(tmp_path, log):
    folder = tmp_path / "data [1]"
    write(folder / "a.txt", "a")
    write(folder / "b" / "b.jsonl.gz", gzip.compress(jsonl("b")))
    write(folder / "c.csv", as_csv("c"))
    write(folder / "d.parquet", FORMATS["a.parquet"](["d"]))
    for name in ("notes.md", ".hidden.txt", "state.json", "cache-0123456789abcdef.arrow"):
        write(folder / name, "not data")
    assert tokens_of(folder) == packed("abcd")
    assert all(
        name in log.text for name in ("notes.md", "state.json", "cache-0123456789abcdef.arrow")
    )
    assert tokens_of(tmp_path / "*" / "**" / "[bc].*") == packed("bc")


def test_a_folder_saved_by_datasets(tmp_path):
    import datasets

    datasets.Dataset.from_dict({"body": TEXTS}).save_to_disk(tmp_path / "saved", num_shards=2)
    assert tokens_of(tmp_path / "saved", "--data.text_column body") == packed(TEXTS)


def test_c4_presets_read_a_local_path(tmp_path):
    write(tmp_path / "test" / "data.json", jsonl(TEXTS))
    flags = "--training.seq_len 1 --training.dataset_path"
    assert tokens_of("c4_test", flags, tmp_path / "test") == packed(TEXTS)
    for name in ("en/c4-train", "en/c4-validation", "realnewslike/c4-train"):
        write(tmp_path / "c4" / f"{name}.00000-of-00001.json.gz", gzip.compress(jsonl([name])))
    assert tokens_of("c4", flags, tmp_path / "c4") == packed(["en/c4-train"])
    assert tokens_of("c4_validation", flags, tmp_path / "c4") == packed(["en/c4-validation"])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--training.dataset smaple", "Did you mean sample?"),
        ("--training.dataset data/trian.txt", "Did you mean data/train.txt?"),
        ("--training.dataset c4_test", "Give its place in training.dataset_path"),
        ("--training.dataset data/train.txt --training.dataset_path data", "both give a place"),
        (
            "--training.dataset data --data.split test",
            "Set data.split to one that has files (train)",
        ),
        ("--training.dataset data --data.revision v1", "has no revision"),
        ("--training.dataset data --data.subset en", 'no subset "en"'),
        ("--training.dataset ~nobody-at-all/a", "matches no file"),
        (f"--training.dataset ./{'a' * 5000}", "matches no file"),
    ],
)
def test_a_wrong_name_is_explained(tmp_path, monkeypatch, flags, message):
    monkeypatch.chdir(write(tmp_path / "data" / "train.txt", "a").parents[1])
    with pytest.raises(ConfigError) as caught:
        corpus(flags)
    assert message in str(caught.value)
