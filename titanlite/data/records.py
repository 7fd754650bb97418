"""The text in one file, row by row, exactly as written.

The loaders of `datasets` infer types, so that a document such as "007", "NA" or "2024-01-01" does not come back as it
was. These readers infer nothing, and can name the line of a fault.
"""

import bz2
import csv
import gzip
import io
import itertools
import json
import lzma
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import IO, Any

from titanlite.errors import ConfigError, RunError, did_you_mean

MAX_DOCUMENT_CHARS = 2**30
TEXT_KINDS = (".txt", ".jsonl", ".json", ".csv", ".parquet", ".arrow")


def _unzstd(raw: IO[bytes]) -> IO[bytes]:
    import pyarrow  # unlike the zstandard package, it reports a file that was cut short

    return io.BufferedReader(pyarrow.CompressedInputStream(raw, "zstd"))


DECOMPRESSORS: dict[str, Callable[[IO[bytes]], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _unzstd,
    ".zstd": _unzstd,
}


@dataclass(frozen=True)
class File:
    name: str
    size: int
    kind: str
    open: Callable[[], IO[bytes]]
    content_id: str = ""
    """Only a remote file has one."""


def kind_of(name: str) -> str | None:
    """The extension that tells the format, if it is one that can be read."""
    stem = name.lower().removesuffix(_compression(name))
    return ".npy" if name.lower().endswith(".npy") else next(filter(stem.endswith, TEXT_KINDS), None)


def _compression(name: str) -> str:
    return next(filter(name.lower().endswith, DECOMPRESSORS), "")


def read_rows(
    file: File, column: str, start: int = 0, on_progress: Callable[[int], None] | None = None
) -> Iterator[str | None]:
    """Each row's text from row `start` on, or None where it is blank. `on_progress` hears how many bytes are read."""
    try:
        with file.open() as raw:
            stream = DECOMPRESSORS.get(_compression(file.name), lambda same: same)(raw)
            if file.kind == ".parquet":
                rows = _parquet(stream, column, start)
            elif file.kind == ".arrow":
                rows = itertools.islice(_arrow(stream, column), start, None)
            else:
                text = io.TextIOWrapper(stream, encoding="utf-8-sig")
                rows = itertools.islice({".txt": _txt, ".csv": _csv}.get(file.kind, _json)(text, column), start, None)
            for count, (place, value) in enumerate(rows):
                if on_progress and count % 256 == 255 and not raw.closed:
                    on_progress(raw.tell())
                yield _document(value, column, place)
    except RunError:
        raise
    except UnicodeDecodeError as error:
        raise ConfigError(
            f"{file.name} is not UTF-8 text: it has the byte 0x{error.object[error.start]:02x} where UTF-8 cannot. "
            "Save it as UTF-8, for example with `iconv -f ITS_ENCODING -t UTF-8`."
        ) from None
    except ConfigError as error:
        raise ConfigError(f"{file.name}: {error}") from None
    except Exception as error:  # every decompressor and parser has classes of its own
        raise ConfigError(f"{file.name} cannot be read ({error}). Repair the file, or leave it out.") from None


def _document(value: object, column: str, place: int) -> str | None:
    if value is None:
        return None
    if not isinstance(value, str):
        raise ConfigError(
            f'row {place} has {value!r:.60} in "{column}", which is not text. Set text_column to a column of strings.'
        )
    if len(value) > MAX_DOCUMENT_CHARS:
        raise ConfigError(f"document {place} is over the limit of {MAX_DOCUMENT_CHARS:,} characters. Split it.")
    return value if value and not value.isspace() else None


def _require(column: str, columns: Iterable[str]) -> None:
    names = list(columns)
    if column not in names:
        raise ConfigError(
            f'there is no column "{column}". The columns are {json.dumps(names[:50], ensure_ascii=False)}.'
            f"{did_you_mean(column, names)} Set data.text_column, or this source's text_column, to one of them."
        )


Rows = Iterator[tuple[int, object]]


def _txt(text: IO[str], column: str) -> Rows:
    content = text.read(MAX_DOCUMENT_CHARS + 1)
    if "\0" in content[:100]:
        raise ConfigError("it begins with NUL bytes, so it is UTF-16 or binary, not UTF-8 text. Save it as UTF-8.")
    yield 1, content


def _csv(text: IO[str], column: str) -> Rows:
    csv.field_size_limit(MAX_DOCUMENT_CHARS)
    skipped, first = next(((n, line) for n, line in enumerate(text) if line.strip(",;\t \n")), (0, None))
    if first is None:
        return
    headers = {mark: [name.strip() for name in next(csv.reader([first], delimiter=mark))] for mark in ",;\t"}
    delimiter = max(headers, key=lambda mark: (column in headers[mark], len(headers[mark])))
    header = headers[delimiter]
    _require(column, header)
    if header.count(column) > 1:
        raise ConfigError(f'more than one column is named "{column}". Rename the others.')
    reader, index = csv.reader(text, delimiter=delimiter, strict=True), header.index(column)
    try:
        for row in reader:
            if any(map(str.strip, row)) and (len(row) <= index or any(row[len(header) :])):
                raise csv.Error(f"{len(row)} fields under a header of {len(header)}")
            yield skipped + 1 + reader.line_num, row[index] if index < len(row) else None
    except csv.Error as error:
        raise ConfigError(
            f"line {skipped + 1 + reader.line_num} is not valid CSV ({error}). Put text that has a delimiter, a quote "
            "or a line break in quotes, and double the quotes in it."
        ) from None


def _json(text: IO[str], column: str) -> Rows:
    """Writers often omit a null field, so a record without the column is blank, provided that some record has it."""
    seen: dict[str, None] = {}
    for place, record in _json_records(text):
        if isinstance(record, dict) and column not in seen:
            seen |= dict.fromkeys(record)
            if place > 10_000:
                _require(column, seen)
        value = record.get(column) if isinstance(record, dict) else record
        if isinstance(value, str) and not value.isascii():
            try:
                value.encode()
            except UnicodeEncodeError:
                raise ConfigError(f"row {place} has half of a \\u surrogate pair. Repair or remove it.") from None
        yield place, value
    if seen:
        _require(column, seen)


def _json_records(text: IO[str]) -> Rows:
    """One record a line, or else one value over the whole file: either is found under either extension."""
    started = False
    for number, line in enumerate(text, 1):
        try:
            if line.isspace():
                yield number, None
                continue
            if not started and (line.lstrip().startswith("[") or line.strip() == "{"):
                whole = json.loads(line + text.read())
                yield from enumerate(whole if isinstance(whole, list) else [whole], 1)
                return
            started = True
            yield number, json.loads(line.rstrip("\n").lstrip("\ufeff"))  # files joined with cat keep their BOMs
        except json.JSONDecodeError as error:
            raise ConfigError(
                f"line {number + error.lineno - 1} is not valid JSON ({error.msg}, column {error.colno}). "
                "Repair or remove it."
            ) from None


def _parquet(stream: IO[bytes], column: str, start: int) -> Rows:
    from pyarrow.parquet import ParquetFile

    # Arrow's own threads must not touch a Python file: they can hang or abort the process at exit.
    table = ParquetFile(stream, pre_buffer=False, buffer_size=1 << 20)
    _require(column, table.schema_arrow.names)
    end = 0
    for group in range(table.num_row_groups):
        first, end = end, end + table.metadata.row_group(group).num_rows
        if end > start:
            batches = table.iter_batches(256, row_groups=[group], columns=[column], use_threads=False)
            values = (value for batch in batches for value in batch.column(0).to_pylist())
            yield from itertools.islice(enumerate(values, first + 1), max(0, start - first), None)


def _arrow(stream: Any, column: str) -> Rows:
    from pyarrow import ipc

    if stream.peek(6).startswith(b"ARROW1"):
        stream.read(8)  # after this mark, the file format begins with the stream format
    reader = ipc.open_stream(stream, options=ipc.IpcReadOptions(use_threads=False))
    _require(column, reader.schema.names)
    yield from enumerate((value for batch in reader for value in batch.column(column).to_pylist()), 1)
