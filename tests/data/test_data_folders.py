"""A folder gives the rows that `datasets` or pandas would read, and all that is left out is named."""

import errno
import glob
import json
import os
import random

import numpy as np
import pandas as pd
import pytest
from data_helpers import (
    all_tokens,
    corpus,
    held_out_rows,
    jsonl,
    mixture,
    packed,
    tokens_of,
    unpacked,
    write,
)

from titanlite.data.listing import Listing
from titanlite.errors import ConfigError


@pytest.fixture(scope="module")
def datasets():
    import datasets

    datasets.disable_progress_bars()
    return datasets


def folder_of(root, *names):
    """Each file holds one document, which is its name."""
    for name in names:
        write(root / name, name if name.endswith(".txt") else jsonl([name]))
    return root


def texts_of(*arguments):
    return unpacked(tokens_of(*arguments))


CARD = """---
configs:
- config_name: en
  default: true
  data_files:
  - {split: train, path: [en/a*.jsonl, en/b.jsonl]}
  - {split: holdout, path: en/c.jsonl}
- config_name: de
  data_dir: de
- config_name: fr
  data_files: "fr/**"
---
"""
LAYOUTS = [
    "data/train-00000-of-00002.jsonl data/train-00001-of-00002.jsonl data/my_own-00000-of-00001.jsonl test.jsonl",
    "train/a.jsonl train/test.jsonl x/my-dev/b.jsonl eval_2/c.jsonl d.jsonl",
    "wiki.train.jsonl x/training_1.jsonl val2.jsonl 1test.jsonl latest.jsonl trainer.jsonl Test.jsonl",
    "a.jsonl contest/b.jsonl __pycache__/c.jsonl .git/d.jsonl",
    "README.md en/a1.jsonl en/a2.jsonl en/b.jsonl en/c.jsonl de/train.jsonl de/test.jsonl fr/x/test.jsonl",
]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_split_has_the_files_that_datasets_gives_it(tmp_path, datasets, layout):
    root = folder_of(tmp_path / "d", *layout.split())
    subsets = [None]
    if "README.md" in layout:
        write(root / "README.md", CARD)
        subsets += ["de", "fr"]
    for subset in subsets:
        builder = datasets.load_dataset_builder(str(root), subset, cache_dir=tmp_path / "cache")
        for split, paths in builder.config.data_files.items():
            flags = f"--data.subset={subset or ''} --data.split={'' if split == 'train' else split}"
            assert texts_of(root, flags) == sorted({os.path.relpath(each, root) for each in paths})


def test_a_saved_dataset_dict_is_trained_on_without_its_other_splits(tmp_path, datasets):
    texts = {"train": ["a" * 40, "b"], "test": ["c"], "val": ["dd"], "extra": ["e"]}
    splits = {name: datasets.Dataset.from_dict({"text": each}) for name, each in texts.items()}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "d")
    data = corpus(
        "--validation.enable --validation.split validation --training.dataset", tmp_path / "d"
    )
    assert all_tokens(data) == packed(texts["train"]) and held_out_rows(data)[0][:4] == [
        100,
        100,
        256,
        -1,
    ]
    assert "the test split (test/data-00000-of-00001.arrow); the val split" in data.table()[2]
    assert texts_of(tmp_path / "d", "--data.split extra") == ["e"]
    flags = mixture(tmp_path, {"path": str(tmp_path / "d"), "split": "test"})
    assert all_tokens(corpus(*flags, "--training.seq_len 1")) == packed("c")
    with pytest.raises(ConfigError, match=r'split "tset".*data.split.*train, test, val or extra'):
        texts_of(tmp_path / "d", "--data.split tset")


def test_a_dataset_saved_twice_is_read_as_saved_last(tmp_path, datasets, log):
    datasets.Dataset.from_dict({"text": ["old"] * 3}).save_to_disk(tmp_path, num_shards=3)
    datasets.Dataset.from_dict({"text": ["a", "b"]}).save_to_disk(tmp_path, num_shards=2)
    assert texts_of(tmp_path) == datasets.load_from_disk(tmp_path)["text"] == ["a", "b"]
    assert "data-00002-of-00003.arrow" in log.text
    (tmp_path / "data-00001-of-00002.arrow").unlink()
    with pytest.raises(ConfigError, match=r"data-00001-of-00002\.arrow is missing"):
        texts_of(tmp_path)


def test_token_files_have_splits_too(tmp_path):
    write(tmp_path / "train.bin", np.arange(1, 41, dtype="<u2").tobytes())
    write(tmp_path / "val.bin", np.arange(50, 55, dtype="<u2").tobytes())
    write(tmp_path / "input.txt", "as nanoGPT's prepare.py leaves it")
    flags = "--data.token_dtype uint16 --validation.enable --validation.dataset", tmp_path
    data = corpus(*flags, "--training.dataset", tmp_path)
    assert all_tokens(data) == list(range(1, 41)) and held_out_rows(data)[0][:6] == [
        *range(50, 55),
        -1,
    ]
    assert "val.bin" in data.table()[2] and "input.txt" in data.table()[2]


@pytest.mark.parametrize(
    ("names", "path", "read", "said"),
    [
        ("a.jsonl b.jsonl test.jsonl", "", "a.jsonl b.jsonl", ""),
        ("test-1.jsonl test-2.jsonl", "", "test-1.jsonl test-2.jsonl", 'only a split "test"'),
        (
            "test.jsonl train.jsonl",
            "**",
            "test.jsonl train.jsonl",
            "test.jsonl, whose name suggests",
        ),
        ("Test.jsonl Train.jsonl", "", "Test.jsonl Train.jsonl", "Test.jsonl, whose name suggests"),
        ("a.txt b.txt train-ride.txt", "", "a.txt b.txt train-ride.txt", ""),
    ],
)
def test_names_that_only_look_like_splits(tmp_path, log, names, path, read, said):
    assert texts_of(folder_of(tmp_path, *names.split()) / path) == read.split()
    assert said in log.text and bool(said) == bool(log.text)


def test_an_ambiguous_choice_is_refused(tmp_path):
    root = folder_of(tmp_path / "a", "train.jsonl", "test.jsonl")
    with pytest.raises(ConfigError, match=r"Set validation\.split to one that has files"):
        tokens_of(root, "--validation.enable --validation.dataset", root)
    root = folder_of(tmp_path / "b", "de/a.jsonl")
    write(root / "README.md", CARD.replace("default: true", ""))
    assert texts_of(root) == ["de/a.jsonl"]  # the only subset that was downloaded
    with pytest.raises(ConfigError, match=r"are de or fr\. Set data\.subset"):
        texts_of(folder_of(root, "fr/a.jsonl"))
    write(root / "README.md", "---\nconfigs: [\n---\n")
    with pytest.raises(ConfigError, match=r"README\.md does not describe a dataset"):
        texts_of(root)


FRAME = pd.DataFrame({"text": ["007", "a, b", 'c\n"d"'], "lang": ["de", "en", "en"]})


def spark(folder):
    FRAME.to_parquet(write(folder / "part-0.snappy.parquet", ""))
    FRAME[:0].to_parquet(folder / "part-1.snappy.parquet")
    FRAME.to_parquet(write(folder / "_temporary" / "0" / "part-0.parquet", ""))
    for name in ("_SUCCESS", "_delta_log/0.json", ".part-0.crc", "LICENSE.txt", "__MACOSX/a.txt"):
        write(folder / name, "{}")
    write(folder / "stats.json", '{"rows": 3}')


WRITERS = {
    "partitions": lambda at: FRAME.to_parquet(at / "a.parquet", partition_cols=["lang"]),
    "spark": spark,
    "hive": lambda at: FRAME.to_parquet(at / "000000_0"),
    "parquet.gzip": lambda at: FRAME.to_parquet(at / "a.parquet.gzip", compression="gzip"),
    "categories": lambda at: FRAME.astype("category").to_feather(at / "a.feather"),
    "csv.zip": lambda at: FRAME.to_csv(at / "a.csv.zip"),
    "tsv": lambda at: FRAME.to_csv(at / "a.tsv", sep="\t"),
    "ndjson": lambda at: FRAME.to_json(at / "a.ndjson", orient="records", lines=True),
    "json columns": lambda at: FRAME.to_json(at / "a.json"),
    "json lists": lambda at: write(at / "a.json", json.dumps(FRAME.to_dict("list"), indent=2)),
    "config.json": lambda at: (FRAME.to_json(at / "a.json"), write(at / "config.json", '{"a": 1}')),
    "weights": lambda at: (FRAME.to_csv(at / "a.csv"), write(at / "pytorch_model.bin", "x" * 999)),
}


@pytest.mark.parametrize("name", WRITERS)
def test_what_pandas_and_spark_write_gives_the_frames_rows(tmp_path, name):
    WRITERS[name](tmp_path)
    assert texts_of(tmp_path) == FRAME["text"].tolist()


def test_a_file_of_rows_without_the_column_is_no_mere_note(tmp_path):
    spark(tmp_path)
    write(tmp_path / "more.jsonl", jsonl(["a"], "content"))
    with pytest.raises(ConfigError, match=r'more\.jsonl: there is no column "text"'):
        texts_of(tmp_path)


@pytest.mark.parametrize(
    "links",
    [{"latest": "v2"}, {"self": ".", "v2/up": ".."}, {"out": ".."}, {"b.txt": "v2/a.txt"}],
)
@pytest.mark.parametrize("pattern", ["", "**/*.txt"])
def test_a_file_is_read_once_however_links_lead_to_it(tmp_path, log, links, pattern):
    root = folder_of(tmp_path / "d", "v2/a.txt")
    folder_of(tmp_path, "outside.txt")
    for name, target in links.items():
        os.symlink(target, root / name)
    assert texts_of(root / pattern) == ["v2/a.txt"]
    assert all(f"{root}/{name}" in log.text for name in links)


def test_links_to_other_data_are_followed_and_hard_links_count_once(tmp_path, log):
    root, other = folder_of(tmp_path / "d", "a.txt"), folder_of(tmp_path / "e", "b.txt")
    os.symlink(other, root / "more")
    os.link(root / "a.txt", root / "c.txt")
    assert texts_of(root) == ["a.txt", "b.txt"] and "c.txt" in log.text
    os.symlink("gone.txt", root / "d.txt")
    with pytest.raises(ConfigError, match=r"d\.txt cannot be read \(it is a broken link"):
        texts_of(root)


@pytest.mark.parametrize("pattern", ["", "*/*.txt"])
def test_a_folder_that_cannot_be_read_is_refused(tmp_path, monkeypatch, pattern):
    def scandir(path, real=os.scandir):  # permissions do not bind root, who may run the tests
        if str(path).endswith(("theirs", "lost+found")):
            raise PermissionError(errno.EACCES, "Permission denied")
        return real(path)

    root = folder_of(tmp_path, "mine/a.txt", "theirs/b.txt", "lost+found/c.txt")
    monkeypatch.setattr(os, "scandir", scandir)
    with pytest.raises(ConfigError, match=r"theirs cannot be read \(Permission denied"):
        texts_of(root / pattern)
    assert texts_of(root / "[lm]*") == ["mine/a.txt"]


def test_a_pipe_is_refused_and_an_odd_name_is_read(tmp_path):
    write(tmp_path / os.fsdecode(b"caf\xe9 [1]*\n.txt"), "a")
    assert texts_of(tmp_path) == ["a"]
    os.mkfifo(tmp_path / "pipe.txt")
    with pytest.raises(ConfigError, match="not a regular file"):
        texts_of(tmp_path)


def test_our_own_output_is_never_data(tmp_path, log):
    root = folder_of(
        tmp_path, "a.txt", "run/metrics.jsonl", "earlier/metrics.jsonl", "tokens/0.txt"
    )
    write(root / "earlier" / ".titanlite-lock", "")
    write(root / "tokens" / "titanlite_tokens.json", "{}")
    flags = "--job.dump_folder", root / "run", "--data.cache_folder", root / "cache"
    assert texts_of(root, *flags) == texts_of(root, *flags) == ["a.txt"]
    assert all(f"{root}/{name}" in log.text for name in ("run", "earlier", "tokens", "cache"))
    with pytest.raises(ConfigError, match="also the folder that this job writes to"):
        texts_of(root, "--job.dump_folder", root)


def test_a_glob_matches_what_pythons_does(tmp_path, monkeypatch):
    rng, words = random.Random(0), ["a", "ab", "b.c", ".h"]
    for _ in range(60):
        write(
            tmp_path.joinpath(*rng.choices(words, k=rng.randrange(4)), f"{rng.choice(words)}.txt"),
            "",
        )
    monkeypatch.chdir(tmp_path)
    for _ in range(150):
        parts = rng.choices(
            ["*", "**", "a", "a*", "?b*", "[ab].*", ".*", "*.txt"], k=rng.randint(1, 3)
        )
        pattern = (
            rng.choice(["", "./", f"{tmp_path}/"]) + "/".join(parts) + rng.choice(["", "", "/"])
        )
        found = glob.glob(os.path.join(".", pattern), recursive=True)
        found += [each for top in found for each in glob.glob(f"{top}/**", recursive=True)]
        listing = Listing(pattern)
        expected = {os.path.normpath(each) for each in found if os.path.isfile(each)}
        assert list(map(listing.show, listing.names)) == sorted(expected), pattern
