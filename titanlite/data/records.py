"""The text in one file, row by row, exactly as written.

The loaders of `datasets` cannot give that, even when told that the column holds strings: "2024-01-01" in JSON comes
back with a time of day, and a CSV row with a stray comma loses its first words. These readers infer nothing.
"""

import bz2
import csv
import gzip
import io
import json
import lzma
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice, repeat
from typing import IO, Any

from titanlite.errors import ConfigError, RunError, did_you_mean

MAX_DOCUMENT_CHARS = 2**30
JSON_CHUNK_CHARS = 1 << 18
TEXT_KINDS = (".txt", ".jsonl", ".json", ".csv", ".parquet", ".arrow")
_BETWEEN_RECORDS = re.compile(r"[\s,\ufeff]*")  # files joined with cat keep their BOMs


def _unzstd(raw: IO[bytes]) -> IO[bytes]:
    import pyarrow  # unlike the zstandard package, it reports a file that was cut short

    return io.BufferedReader(pyarrow.CompressedInputStream(raw, "zstd"))


DECOMPRESSORS: dict[str, Any] = {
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
    return (
        ".npy" if name.lower().endswith(".npy") else next(filter(stem.endswith, TEXT_KINDS), None)
    )


def _compression(name: str) -> str:
    return next(filter(name.lower().endswith, DECOMPRESSORS), "")


def read_rows(
    file: File, column: str, start: int = 0, part: int = 0, parts: int = 1
) -> Iterator[str | None]:
    """The text of each row, or None where it is blank: of one of `parts` even shares, less its first `start` rows."""
    try:
        with file.open() as raw:
            stream = DECOMPRESSORS.get(_compression(file.name), lambda same: same)(raw)
            if file.kind in (".parquet", ".arrow") and stream is not raw:
                stream = io.BufferedReader(io.BytesIO(stream.read()))  # they are read from the end
            if file.kind == ".parquet":
                rows = _parquet(stream, column, start, part, parts)
            else:
                read = {".arrow": _arrow, ".txt": _txt, ".csv": _csv}.get(file.kind, _json)
                source = stream if read is _arrow else _utf8(stream)
                rows = islice(enumerate(read(source, column), 1), start * parts + part, None, parts)
            for number, value in rows:
                yield _document(value, column, number)
    except RunError:
        raise
    except UnicodeError as error:
        raise ConfigError(
            f"{file.name} is not UTF-8 text ({error}). Convert it, for example with `iconv -f ITS_ENCODING -t UTF-8`."
        ) from None
    except ConfigError as error:
        raise ConfigError(f"{file.name}: {error}") from None
    except Exception as error:  # every decompressor and parser has classes of its own
        raise ConfigError(
            f"{file.name} cannot be read ({error}). Repair the file, or leave it out."
        ) from None


def _utf8(stream: Any) -> IO[str]:
    if b"\0" in stream.peek(16)[:16]:  # which would pass for UTF-8
        raise UnicodeError("it starts with NUL bytes, as UTF-16 and binary files do")
    return io.TextIOWrapper(stream, encoding="utf-8-sig")


def _document(value: object, column: str, row: int) -> str | None:
    if value is None:
        return None
    if not isinstance(value, str):
        raise ConfigError(
            f'row {row} has {value!r:.60} in "{column}", which is not text. Set text_column to a column of strings.'
        )
    if len(value) > MAX_DOCUMENT_CHARS:
        raise ConfigError(
            f"document {row} is over the limit of {MAX_DOCUMENT_CHARS:,} characters. Split it."
        )
    return value if value and not value.isspace() else None


def _spellings(column: str, names: list[str]) -> list[str]:
    exact = [name for name in names if name == column]
    return exact or [name for name in names if name.strip().lower() == column.strip().lower()]


def _choose(column: str, names: list[str]) -> str:
    found = _spellings(column, names)
    if len(found) != 1:
        raise ConfigError(
            f'there is {"more than one" if found else "no"} column "{column}". The columns are '
            f"{json.dumps(names[:50], ensure_ascii=False)}.{'' if found else did_you_mean(column, names)} "
            "Set data.text_column, or this source's text_column, to a name that stands there once."
        )
    return found[0]


def _txt(text: Any, column: str) -> Iterable[object]:
    return [text.read(MAX_DOCUMENT_CHARS + 1)]


def _csv(text: Any, column: str) -> Iterable[object]:
    csv.field_size_limit(MAX_DOCUMENT_CHARS)
    above, first = next(
        ((n, line) for n, line in enumerate(text, 1) if line.strip(",;\t \n")), (0, None)
    )
    if first is None:
        return
    headers = {mark: next(csv.reader([first], delimiter=mark)) for mark in ",;\t"}
    delimiter = max(
        headers, key=lambda mark: (len(_spellings(column, headers[mark])), len(headers[mark]))
    )
    header = headers[delimiter]
    index, spaced = (
        header.index(_choose(column, header)),
        {name[:1] for name in header[1:]} == {" "},
    )
    reader = csv.reader(text, delimiter=delimiter, skipinitialspace=spaced, strict=True)
    try:
        for row in reader:
            if any(map(str.strip, row)) and (len(row) <= index or any(row[len(header) :])):
                raise csv.Error(f"{len(row)} fields under a header of {len(header)}")
            yield row[index] if index < len(row) else None
    except csv.Error as error:
        raise ConfigError(
            f"line {above + reader.line_num} is not valid CSV ({error}). Put text that has a delimiter, a quote "
            "or a line break in quotes, and double the quotes in it."
        ) from None


def _json(text: Any, column: str) -> Iterable[object]:
    """Writers often omit a null field, so a record without the column is blank, provided that some record has it."""
    seen: dict[str, None] = {}
    for row, value in enumerate(_json_records(text), 1):
        if isinstance(value, dict):
            if column not in seen:
                seen |= dict.fromkeys(value)
            if column in value:
                value = value[column]
            elif _spellings(column, list(value)):
                value = value[_choose(column, list(value))]
            else:
                value = None
        if isinstance(value, str) and not value.isascii():
            try:
                value.encode()
            except UnicodeEncodeError:
                raise ConfigError(
                    f"row {row} has half of a \\u surrogate pair. Repair or remove it."
                ) from None
        if row == 10_000 and seen:
            _choose(column, list(seen))
        yield value
    if seen:
        _choose(column, list(seen))


def _json_records(text: IO[str]) -> Iterator[object]:
    """Values one after another or in one array, under either extension, with None for each empty line between them."""
    buffer, decode = "\n" + text.read(JSON_CHUNK_CHARS), json.JSONDecoder().raw_decode
    at, lines = array.end() if (array := re.match(r"\s*\[", buffer)) else 0, 0
    while True:
        start = _BETWEEN_RECORDS.match(buffer, at).end()  # type: ignore[union-attr]
        blanks = repeat(None, 0 if array else buffer.count("\n", at, start) - 1)
        try:
            record, at = decode(buffer, start)
        except json.JSONDecodeError as error:
            where = f"the record at line {lines + buffer.count(chr(10), 0, start)}"
            if len(buffer) - start > MAX_DOCUMENT_CHARS:
                raise ConfigError(
                    f"{where} is over the limit of {MAX_DOCUMENT_CHARS:,} characters. Split it."
                ) from None
            # No JSON token spans lines, so only a fault in the last line can be the end of the chunk.
            if "\n" not in buffer[error.pos :].rstrip() and (
                more := text.read(JSON_CHUNK_CHARS + len(buffer) - at)
            ):
                buffer, at, lines = buffer[at:] + more, 0, lines + buffer.count("\n", 0, at)
                continue
            if buffer[start:].rstrip() != ("]" if array else ""):
                raise ConfigError(
                    f"{where} is not valid JSON ({error.msg}). Repair or remove it."
                ) from None
            yield from blanks
            return
        yield from blanks
        yield record


def _parquet(
    stream: IO[bytes], column: str, start: int, part: int, parts: int
) -> Iterator[tuple[int, object]]:
    """A share is a run of rows, so that only its own row groups are read."""
    from pyarrow.parquet import ParquetFile

    # Arrow's own threads must not touch a Python file: they can hang or abort the process at exit.
    table = ParquetFile(stream, pre_buffer=False, buffer_size=1 << 20)
    column, size, end = _choose(column, table.schema_arrow.names), table.metadata.num_rows, 0
    low, high = start + size * part // parts, size * (part + 1) // parts
    for group in range(table.num_row_groups):
        first, end = end, end + table.metadata.row_group(group).num_rows
        if max(low, first) < min(high, end):
            batches = table.iter_batches(
                256, row_groups=[group], columns=[column], use_threads=False
            )
            values = (value for batch in batches for value in batch.column(0).to_pylist())
            yield from islice(enumerate(values, first + 1), max(0, low - first), high - first)


def _arrow(stream: Any, column: str) -> Iterable[object]:
    from pyarrow import ipc

    indexed = stream.peek(6).startswith(
        b"ARROW1"
    )  # Feather; `datasets` writes the other, streaming format
    reader = (ipc.open_file if indexed else ipc.open_stream)(
        stream, options=ipc.IpcReadOptions(use_threads=False)
    )
    batches = map(reader.get_batch, range(reader.num_record_batches)) if indexed else reader
    column = _choose(column, reader.schema.names)
    return (value for batch in batches for value in batch.column(column).to_pylist())
