import fsspec
import pytest
from s3_server import s3  # noqa: F401

from titanlite import storage
from titanlite.errors import ConfigError, RunError
from titanlite.redaction import redact


def test_urls_are_told_from_paths():
    assert all(map(storage.is_url, ["s3://b/k", "memory://x", "simplecache::gs://b", "S3://b"]))
    assert not any(map(storage.is_url, ["runs/a", "/tmp/s3://b", "c:/x", "allenai/c4", "s3:b"]))


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("at https://me:p@ss@host/a@b.", "at https://***@host/a@b."),
        ("https://token@host", "https://***@host"),
        ("'zip::ftp://me:pw@host/x' failed", "'zip::ftp://***@host/x' failed"),
        ("(https://host/a.bin?Signature=x&b=1).", "(https://host/a.bin?***)."),
        ("abfs://container@account/x", None),
        ("s3://bucket/part-??.bin", None),
        ("hf://datasets/a/b@main/x", None),
    ],
)
def test_credentials_are_hidden(text, shown):
    assert redact(text) == (shown or text) == redact(redact(text))


def test_a_missing_package_names_its_extra(monkeypatch):
    def missing(url):
        raise ImportError("Install gcsfs")

    with pytest.raises(ConfigError, match=r"s4://\*\*\*@b cannot be opened.*not known"):
        storage.open_url("s4://me:pw@b")
    monkeypatch.setattr(fsspec, "url_to_fs", missing)
    with pytest.raises(ConfigError, match=r"titanlite\[gcs\]"):
        storage.open_url("gs://bucket/tokens")


def test_only_faults_that_may_pass_are_retried(s3, log):  # noqa: F811
    filesystem, path = storage.open_url(f"{s3.url}/file")

    def read():
        s3.requests.clear()
        return storage.retrying(
            lambda: filesystem.cat_file(path, start=1, end=3), "Reading it", retries=2
        )

    with pytest.raises(FileNotFoundError):
        read()
    filesystem.pipe_file(path, b"abcd")
    s3.fail(2)
    assert read() == b"bc"
    assert "Retry 2 of 2" in log.text
    s3.fail(3, status=503)
    with pytest.raises(RunError, match="Reading it failed after 2 retries"):
        read()
    s3.fail(3, status=403)
    with pytest.raises(RunError, match="Reading it was refused"):
        read()
    assert len(s3.requests) == 1
