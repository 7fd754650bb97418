"""Takes one column out of a file of rows, exactly as it was written.

pyarrow and the standard library do the parsing. The loaders of `datasets` and pyarrow's own CSV and
JSON readers are not used, because they infer types: "2024-01-01" comes back with a time of day.

Each `read_*` function takes a binary stream and a column's name, and gives a value for each row, or
None for a blank one. Saved positions in a stream count rows, the blank ones included.
"""

import csv
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import islice, repeat
from typing import Any

from titanlite.errors import ConfigError, did_you_mean

MAX_DOCUMENT_CHARS = 2**30
_BETWEEN_RECORDS = re.compile(r"[\s,\ufeff]*")  # files that were joined with cat keep their BOMs


class MissingColumn(ConfigError):
    """Reports that a file has no column of the name that was asked for."""


def spellings(column: str, names: Iterable[str]) -> list[str]:
    """Return the names that equal `column`, or else those that differ only in case and spaces."""
    names = list(names)
    exact = [name for name in names if name == column]
    return exact or [name for name in names if name.strip().lower() == column.strip().lower()]


def choose(column: str, names: list[str]) -> str:
    """Return the one name that `column` stands for."""
    found = spellings(column, names)
    if len(found) == 1:
        return found[0]
    raise (ConfigError if found else MissingColumn)(
        f'there is {"more than one" if found else "no"} column "{column}". The columns are '
        f"{json.dumps(names[:50], ensure_ascii=False)}."
        f"{'' if found else did_you_mean(column, names)} Set data.text_column, or this source's "
        "text_column, to a name that stands there once."
    )


def _refuse_binary(stream: Any) -> None:
    if b"\0" in stream.peek(16)[:16]:  # which would pass for UTF-8
        raise UnicodeError("it starts with NUL bytes, as UTF-16 and binary files do")


def _as_text(stream: Any) -> io.TextIOWrapper:
    _refuse_binary(stream)
    return io.TextIOWrapper(stream, encoding="utf-8-sig")


def read_txt(stream: Any, column: str) -> Iterable[object]:
    text = _as_text(stream)
    parts: list[str] = []
    # In parts, since one call for the whole limit would reserve that much memory.
    while len(parts) << 20 <= MAX_DOCUMENT_CHARS and (part := text.read(1 << 20)):
        parts.append(part)
    return ["".join(parts)]


def read_csv(stream: Any, column: str) -> Iterable[object]:
    return (row[at] if at < len(row) else None for _, at, _, row in csv_rows(stream, column))


def csv_rows(
    stream: Any, column: str, choose: Callable[[str, list[str]], str] = choose
) -> Iterator[tuple[list[str], int, int, list[str]]]:
    """Yield the header and the column's place in it, with each row's first line and fields."""
    csv.field_size_limit(MAX_DOCUMENT_CHARS)
    text = _as_text(stream)
    filled = ((number, line) for number, line in enumerate(text, 1) if line.strip(",;\t \n"))
    header_line, first = next(filled, (0, None))
    if first is None:
        return
    # The delimiter is the one under which the header has the column, or else the most columns.
    headers = {mark: next(csv.reader([first], delimiter=mark)) for mark in ",;\t"}
    delimiter, header = max(
        headers.items(), key=lambda each: (len(spellings(column, each[1])), len(each[1]))
    )
    index = header.index(choose(column, header))
    spaced = {name[:1] for name in header[1:]} == {" "}
    reader = csv.reader(text, delimiter=delimiter, skipinitialspace=spaced, strict=True)
    lines_read = 0
    try:
        for row in reader:
            if any(map(str.strip, row)) and (len(row) <= index or any(row[len(header) :])):
                raise csv.Error(f"{len(row)} fields under a header of {len(header)}")
            yield header, index, header_line + lines_read + 1, row
            lines_read = reader.line_num
    except csv.Error as error:
        raise ConfigError(
            f"the row at line {header_line + lines_read + 1} is not valid CSV ({error}). Put text "
            "that has a delimiter, a quote or a line break in quotes, and double the quotes in it."
        ) from None


def read_json(stream: Any, column: str) -> Iterable[object]:
    """Give None for a record without the column, as writers omit nulls, if some record has it."""
    records = (record for _, record in json_records(stream))
    names: dict[str, None] = {}
    for row, record in enumerate(records, 1):
        value = field(record, column)
        if isinstance(record, dict) and column not in names:
            names |= dict.fromkeys(record)
        if row == 10_000 and names:  # a wrong name is refused without reading a huge file through
            choose(column, list(names))
        cells = list(value.values()) if isinstance(value, dict) else value
        is_column = row == 1 and isinstance(cells, list) and str in map(type, cells)
        if is_column and isinstance(record, dict) and all(rest is None for rest in records):
            yield from cells  # one object of whole columns, as DataFrame.to_json writes
        else:
            yield value
    if names:
        choose(column, list(names))


def field(record: Any, column: str) -> Any:
    """Return a JSON record's value in a column. A bare value is its own only column."""
    if not isinstance(record, dict):
        return record
    if column in record:
        return record[column]
    return record[choose(column, list(record))] if spellings(column, record) else None


def json_records(stream: Any) -> Iterator[tuple[int | None, Any]]:
    """Yield the values that stand one after another or in one array, and None for an empty line.

    Each comes with the offset from which a new reader would get it first, if there is one.
    """
    return ((offset, record) for _, offset, record in json_lines(stream))


def json_lines(stream: Any) -> Iterator[tuple[int, int | None, Any]]:
    """Yield what `json_records` does, after the line on which each value begins."""
    _refuse_binary(stream)
    # Python writes a DataFrame's missing value as NaN.
    decode = json.JSONDecoder(parse_constant=lambda _: None).raw_decode
    text, offset = "", 0  # what is not parsed yet, and the bytes that were read
    line, counted = 1, 0  # the line of one place in that text
    breaks, array = 1, ""  # the line breaks since the last value, and the array's last bracket
    started = False

    def invalid(reason: str) -> ConfigError:
        return ConfigError(
            f"the record at line {line} is not valid JSON ({reason}). Repair or remove it."
        )

    # One line at a time, or as much again if a record goes on, so that no text is parsed often.
    while lines := b"".join(stream.readlines(len(text) + 1)):
        entry = None if text else offset
        text, offset, at = text + lines.decode(), offset + len(lines), 0
        while True:
            start = _BETWEEN_RECORDS.match(text, at).end()  # type: ignore[union-attr]
            breaks += text.count("\n", at, start)
            line, counted = line + text.count("\n", counted, start), start
            if start == len(text):
                break
            if array == "]":
                raise invalid("it follows the end of the array")
            if (text[start] == "[" and not started) or (text[start] == "]" and array):
                array, started, at = text[start], True, start + 1
                continue
            try:
                record, at = decode(text, start)
            except json.JSONDecodeError as error:
                if text[error.pos :].strip():
                    raise invalid(error.msg) from None
                break
            yield from repeat((line, None, None), 0 if array else breaks - 1)
            yield line, (entry if isinstance(record, dict) and not array else None), record
            entry, breaks, started = None, 0, True
        text, counted = text[start:], 0
    if text or array == "[":
        raise invalid("the file ends too early")
    yield from repeat((line, None, None), 0 if array else breaks - 1)


def open_parquet(stream: Any) -> Any:
    from pyarrow.parquet import ParquetFile

    # Arrow's own threads must not touch a Python file: they can hang or abort the process at exit.
    return ParquetFile(stream, pre_buffer=False, buffer_size=1 << 20)


def read_parquet(
    stream: Any, column: str, start: int = 0, part: int = 0, parts: int = 1
) -> Iterator[tuple[int, object]]:
    """Give numbered values from one of `parts` runs of rows, and read only its row groups."""
    table = open_parquet(stream)
    column, size, end = choose(column, table.schema_arrow.names), table.metadata.num_rows, 0
    low, high = start + size * part // parts, size * (part + 1) // parts
    for group in range(table.num_row_groups):
        first, end = end, end + table.metadata.row_group(group).num_rows
        if max(low, first) < min(high, end):
            batches = table.iter_batches(256, [group], [column], use_threads=False)
            values = (value for batch in batches for value in batch.column(0).to_pylist())
            yield from islice(enumerate(values, first + 1), max(0, low - first), high - first)


def open_arrow(stream: Any) -> tuple[Any, int | None]:
    """Return a reader of record batches, and their number if the file has a footer that lists them.

    Feather files have the footer. `datasets` writes the other, streaming format.
    """
    from pyarrow import ipc

    options = ipc.IpcReadOptions(use_threads=False)
    if not stream.peek(6).startswith(b"ARROW1"):
        return ipc.open_stream(stream, options=options), None
    reader = ipc.open_file(stream, options=options)
    return reader, reader.num_record_batches


def read_arrow(stream: Any, column: str) -> Iterable[object]:
    reader, count = open_arrow(stream)
    column = choose(column, reader.schema.names)
    batches = reader if count is None else map(reader.get_batch, range(count))
    return (value for batch in batches for value in batch.column(column).to_pylist())
