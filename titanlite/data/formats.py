"""Lists the file formats that a dataset may have, by their extensions. A new format is added here.

A format of rows needs a function that gives one column's values, as those of records.py do, and a
line in ROW_READERS. A format of packed token ids needs a function that reads its header, as those
of token_files.py do, and a line in HEADER_READERS. Listing, splits, decompression, URLs and the
cache then work for it.
"""

import bz2
import contextlib
import gzip
import io
import lzma
import re
import sys
import zipfile
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from titanlite.data import records, token_files
from titanlite.data.files import File
from titanlite.errors import ConfigError, RunError, either

ROW_READERS: dict[str, Callable[..., Any]] = {
    ".txt": records.read_txt,
    ".jsonl": records.read_json,
    ".json": records.read_json,
    ".csv": records.read_csv,
    ".parquet": records.read_parquet,
    ".arrow": records.read_arrow,
}
HEADER_READERS = {".npy": token_files.read_npy, ".bin": token_files.read_bin}
INDEX_EXTENSIONS = {".bin": ".idx", ".npy": ".csv.gz"}  # of Megatron's index, and of Dolma's
OTHER_SPELLINGS = {
    ".ndjson": ".jsonl",
    ".tsv": ".csv",
    ".pq": ".parquet",
    ".parq": ".parquet",
    ".feather": ".arrow",
}


def _unzstd(raw: Any) -> Any:
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd
    # Large dumps are made with `zstd --long=31`, which a decoder refuses by default.
    return zstd.open(raw, options={zstd.DecompressionParameter.window_log_max: 31})


def _unlz4(raw: Any) -> Any:
    import pyarrow

    return io.BufferedReader(pyarrow.CompressedInputStream(raw, "lz4"))


def _unzip(raw: Any) -> Any:
    archive = zipfile.ZipFile(raw)
    members = [name for name in archive.namelist() if not name.startswith("__MACOSX/")]
    if len(members) != 1:
        raise ConfigError(f"the archive holds {len(members)} files, and not one. Unpack it.")
    return archive.open(members[0])


DECOMPRESSORS: dict[str, Callable[[Any], Any]] = {
    ".gz": gzip.open,
    ".gzip": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _unzstd,
    ".zstd": _unzstd,
    ".lz4": _unlz4,
    ".zip": _unzip,
}
KNOWN_FORMATS = (
    f"Rows are read from {either(ROW_READERS)}, plain or as {either(DECOMPRESSORS)}, and token "
    f"files from {either(HEADER_READERS)}."
)


def _extensions(name: str) -> tuple[str, str]:
    """Return the extension that tells the format, and the one that tells the compression."""
    # A URL may go on with a hidden query, or with the archive that it lies in.
    name = re.sub(r"(://.*?)(\?\*\*\*|::.*)$", r"\1", name.lower())
    compression = next(filter(name.endswith, DECOMPRESSORS), "")
    extension = "." + name.removesuffix(compression).rpartition(".")[2] if "." in name else ""
    return OTHER_SPELLINGS.get(extension, extension), compression


def kind_of(name: str) -> str | None:
    """Return the key of a file's format in the tables above, or None if it has none."""
    extension, compression = _extensions(name)
    known = extension in ROW_READERS or (extension in HEADER_READERS and not compression)
    return extension if known else None


def kind(file: File) -> str:
    return file.kind or kind_of(file.name) or ""


def is_compressed(file: File) -> bool:
    # pandas suggests the name x.parquet.gzip for a plain Parquet file with compressed pages.
    return bool(_extensions(file.name)[1]) and not (
        kind(file) == ".parquet" and file.read(0, 4) == b"PAR1"
    )


@contextlib.contextmanager
def opened(file: File) -> Iterator[Any]:
    """Give a file's decompressed bytes. A fault in parsing them becomes an error that names it."""
    try:
        with file.open() as raw:
            stream = DECOMPRESSORS[_extensions(file.name)[1]](raw) if is_compressed(file) else raw
            if kind(file) in (".parquet", ".arrow") and stream is not raw:
                stream = io.BufferedReader(io.BytesIO(stream.read()))  # they are read from the end
            yield stream
    except RunError:
        raise
    except UnicodeError as error:
        raise ConfigError(
            f"{file.name} is not UTF-8 text ({error}). Convert it, for example with "
            "`iconv -f ITS_ENCODING -t UTF-8`."
        ) from None
    except ConfigError as error:
        raise type(error)(f"{file.name}: {error}") from None
    except MemoryError:
        raise RunError(f"Reading {file.name} needs more memory than there is. Split it.") from None
    except Exception as error:  # every decompressor and parser has classes of its own
        raise ConfigError(
            f"{file.name} cannot be read ({error}). Repair the file, or leave it out."
        ) from None


def _values(
    stream: Any, file: File, column: str, start: int = 0, part: int = 0, parts: int = 1
) -> Iterator[tuple[int, object]]:
    read = ROW_READERS[kind(file)]
    if read is records.read_parquet:  # the only one that can leave out rows without reading them
        return read(stream, column, start, part, parts)
    return islice(enumerate(read(stream, column), 1), start * parts + part, None, parts)


def first_value(file: File, column: str) -> object:
    """Return the first value in a column that is not null, which tells text from token ids."""
    with opened(file) as stream:
        return next((each for _, each in _values(stream, file, column) if each is not None), None)


def read_rows(
    file: File, column: str, start: int = 0, part: int = 0, parts: int = 1
) -> Iterator[str | None]:
    """Yield the text of each row, or None where it is blank.

    Only the rows of one of `parts` even shares are given, less the first `start` of them.
    """
    with opened(file) as stream:
        for row, value in _values(stream, file, column, start, part, parts):
            yield None if value is None else _document(value, column, row)


def _document(value: object, column: str, row: int) -> str | None:
    if not isinstance(value, str):
        hint = " Token ids on the Hub are read from a URL: hf://datasets/OWNER/NAME."
        raise ConfigError(
            f'row {row} has {value!r:.60} in "{column}", which is not text. Set text_column to a '
            f"column of strings.{hint if isinstance(value, list) else ''}"
        )
    if len(value) > records.MAX_DOCUMENT_CHARS:
        raise ConfigError(
            f"document {row} is over the limit of {records.MAX_DOCUMENT_CHARS:,} characters. "
            "Split it."
        )
    try:
        if not value.isascii():
            value.encode()
    except UnicodeEncodeError:
        raise ConfigError(
            f"row {row} has half of a \\u surrogate pair. Repair or remove it."
        ) from None
    return value if value and not value.isspace() else None
