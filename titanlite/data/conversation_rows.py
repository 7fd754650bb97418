"""Reads conversations out of a file of rows, each with the columns that go with it, such as tools.

formats.py reads one column, which is all that text needs. Nothing here checks a conversation's
messages: chat.py does that as it renders them.
"""

import contextlib
import functools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple

from titanlite.data import formats, records
from titanlite.data.chat import COLUMNS, EXTRA_COLUMNS
from titanlite.data.files import File

USUAL = ""  # as a column's name: whichever of COLUMNS a row has

_Numbered = Iterator[tuple[int | None, Any]]  # each record, after its line if the format has lines


class Row(NamedTuple):
    file: str
    number: int  # from 1, with the blank rows
    line: int | None
    fields: dict[str, Any] | None  # "messages" and any of EXTRA_COLUMNS, or None if it is blank
    unread: list[str]  # the keys of a JSON record that has something else in place of the column

    @property
    def place(self) -> str:
        line = "" if self.line in (None, self.number) else f" (line {self.line})"
        return f"{self.file}, row {self.number}{line}"


def read_conversations(file: File, column: str, *, search: bool = False) -> Iterator[Row]:
    """Yield every row of a file. One that has rows and lacks the column is refused.

    A JSON file is refused after its first 10,000 records, unless `search` is set.
    """
    columns = COLUMNS if column == USUAL else (column,)
    read = {".parquet": _parquet, ".arrow": _arrow, ".csv": _csv}.get(formats.kind(file), _json)
    with formats.opened(file) as stream:
        found = _json(stream, columns, search) if read is _json else read(stream, columns)
        for number, (line, record) in enumerate(found, 1):
            fields = _fields(record, columns)
            is_other = fields is None and read is _json and isinstance(record, dict)
            lacks = is_other and not _keys(tuple(record), columns)[0]
            yield Row(file.name, number, line, fields, list(record) if lacks else [])


def first_value(file: File, column: str, rows: int | None = None, *, search: bool = False) -> Any:
    """Return the first value in a column that is not blank, if there is one in so many rows."""
    found = read_conversations(file, column, search=search)
    with contextlib.closing(found):  # type: ignore[type-var]
        return next((row.fields["messages"] for row in islice(found, rows) if row.fields), None)


def is_conversation(value: Any, column: str) -> bool:
    """Tell whether a value is a list of messages. In a usual column, that may be JSON text."""
    if isinstance(value, str) and (column == USUAL or records.spellings(column, COLUMNS)):
        # It is not parsed here: a broken one is to be refused, and not taken for plain text.
        return bool(re.match(r"""\s*\[\s*\{\s*["']""", value))
    return isinstance(value, list) and isinstance(value[0] if value else None, dict)


def _fields(record: Any, columns: tuple[str, ...]) -> dict[str, Any] | None:
    if not isinstance(record, dict):
        return None if _is_blank(record) else {"messages": record}
    usual, extras = _keys(tuple(record), columns)
    if (messages := next((record[k] for k in usual if not _is_blank(record[k])), None)) is None:
        return None
    if isinstance(messages, dict) and _are_columns(messages.values()):
        # `datasets` stores a Sequence of messages as one list of roles and one of contents.
        turns = zip(*messages.values(), strict=True)
        messages = [dict(zip(messages, turn, strict=True)) for turn in turns]
    fields = {name: record[key] for name, key in extras.items() if record[key] is not None}
    return fields | {"messages": messages}


@functools.lru_cache(64)  # nearly every record of a file has the same keys
def _keys(keys: tuple[str, ...], columns: tuple[str, ...]) -> tuple[list[str], dict[str, str]]:
    """Return the keys that stand for the columns, and the key of each of EXTRA_COLUMNS."""

    def among(names: tuple[str, ...]) -> dict[str, str]:
        return {n: records.choose(n, list(keys)) for n in names if records.spellings(n, keys)}

    return list(among(columns).values()), among(EXTRA_COLUMNS)


def _is_blank(value: Any) -> bool:
    return value is None or value == [] or (isinstance(value, str) and not value.strip())


def _are_columns(values: Iterable[Any]) -> bool:
    lengths = {len(each) if isinstance(each, list) else None for each in values}
    return len(lengths) == 1 and None not in lengths


def _present(columns: tuple[str, ...], names: list[str]) -> list[str]:
    """Return the names that are to be read. At least one of `columns` must be among them."""
    if not any(records.spellings(column, names) for column in columns):
        raise records.MissingColumn(
            f'there is no column "{columns[0]}", which holds this source\'s conversations. The '
            f"columns are {json.dumps(names[:50], ensure_ascii=False)}. List files of another kind "
            "as a source of their own, under [[data.sources]]."
        )
    wanted = (each for each in (*columns, *EXTRA_COLUMNS) if records.spellings(each, names))
    return list(dict.fromkeys(records.choose(each, names) for each in wanted))


def _parquet(stream: Any, columns: tuple[str, ...]) -> _Numbered:
    table = records.open_parquet(stream)
    wanted = _present(columns, table.schema_arrow.names)
    for group in range(table.num_row_groups):
        for batch in table.iter_batches(256, [group], wanted, use_threads=False):
            yield from _records(batch)


def _arrow(stream: Any, columns: tuple[str, ...]) -> _Numbered:
    reader, count = records.open_arrow(stream)
    wanted = _present(columns, reader.schema.names)
    for batch in reader if count is None else map(reader.get_batch, range(count)):
        for start in range(0, len(batch), 256):
            yield from _records(batch.select(wanted).slice(start, 256))


def _records(batch: Any) -> _Numbered:
    import pyarrow

    restore = _restorer(pyarrow.struct(batch.schema))
    return ((None, restore(record)) for record in batch.to_pylist())


def _restorer(kind: Any, name: str = "") -> Callable[[Any], Any]:
    """Return a function that makes a value of an Arrow type what it was before it was stored.

    Arrow gives every object the fields of all the others, as nulls. Where their types differ too,
    `datasets` stores the values as JSON text.
    """
    from pyarrow import types

    if getattr(kind, "extension_name", None) == "arrow.json":
        return _json_content if name in ("content", "value") else json.loads
    if types.is_struct(kind):
        fields = {field.name: _restorer(field.type, field.name) for field in kind}
        return lambda value: {k: fields[k](each) for k, each in value.items() if each is not None}
    if types.is_map(kind):
        item = _restorer(kind.item_type)
        return lambda pairs: {k: each and item(each) for k, each in pairs}
    if hasattr(kind, "value_field"):  # a list, of any of Arrow's kinds
        item = _restorer(kind.value_type, name)
        return lambda items: [each and item(each) for each in items]
    return lambda value: value


def _json_content(text: str) -> Any:
    """Decode a message's content. `datasets` adds no quotes to a text that is JSON, such as 42."""
    value = json.loads(text)
    is_parts = isinstance(value, list) and all(isinstance(x, dict) and "type" in x for x in value)
    return value if isinstance(value, str) or (is_parts and value) else text


def _csv(stream: Any, columns: tuple[str, ...]) -> _Numbered:
    rows = records.csv_rows(stream, columns[0], lambda _, names: _present(columns, names)[0])
    for header, _, line, row in rows:
        yield line, {name: each for name, each in zip(header, row, strict=False) if each}


def _json(stream: Any, columns: tuple[str, ...], search: bool = False) -> _Numbered:
    names: dict[str, None] = {}
    for row, (line, _, record) in enumerate(records.json_lines(stream), 1):
        if isinstance(record, dict):
            names |= dict.fromkeys(record) if len(names) < 1000 else {}
        # As for text, a huge file is not read through to be refused.
        if row == 10_000 and names and not search:
            _present(columns, list(names))
        if row == 1 and _is_table(record, columns):
            yield from ((None, each) for each in _table_rows(record, columns))
        else:
            yield line, record
    if names:
        _present(columns, list(names))


def _is_table(record: Any, columns: tuple[str, ...]) -> bool:
    """Tell one object of whole columns, as DataFrame.to_json writes, from one conversation."""
    values = [records.field(record, each) for each in columns] if isinstance(record, dict) else []
    cells = (cell for value in values for cell in _cells(value).values())
    return any(isinstance(cell, list) and cell and isinstance(cell[0], dict) for cell in cells)


def _table_rows(table: dict[str, Any], columns: tuple[str, ...]) -> Iterator[dict[str, Any]]:
    cells = {name: _cells(table[name]) for name in _present(columns, list(table))}
    for key in next(iter(cells.values())):
        yield {name: each.get(key) for name, each in cells.items()}


def _cells(column: Any) -> Mapping[Any, Any]:
    if isinstance(column, list):
        return dict(enumerate(column))
    return column if isinstance(column, dict) else {}
