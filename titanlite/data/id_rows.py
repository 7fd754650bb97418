"""Reads token ids from a column of lists, such as `input_ids`, in Parquet, Arrow or JSON.

Such a file cannot be entered at any token, but only at a row group, a record batch or a line. One
pass notes those entry points. A sample is then read by decoding from the entry point before it.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from titanlite.data import formats, records
from titanlite.data.files import File
from titanlite.errors import ConfigError

MASK = "attention_mask"
# The formats that can hold lists. A file's ids are copied into the cache if, on average, reading a
# sample in place would mean decoding more of them than this.
MOST_DECODED = {".parquet": 1 << 21, ".arrow": 1 << 21, ".json": 1 << 15, ".jsonl": 1 << 15}
_JSON_BLOCK_TOKENS = 1 << 12


class Block(NamedTuple):
    """Holds some adjacent rows."""

    entry: int | None  # what to pass to `read_blocks` to begin with this block, if that can be done
    ids: np.ndarray
    lengths: np.ndarray  # of each row


def read_blocks(file: File, column: str, entry: int = 0) -> Iterator[Block]:
    """Yield the rows from an entry point on, less any padding that an attention mask marks."""
    read = {".parquet": _parquet, ".arrow": _arrow}.get(formats.kind(file), _json)
    can_enter = not formats.is_compressed(file)
    with formats.opened(file) as stream:
        for at, rows, masks in read(stream, column, entry):
            yield Block(at if can_enter else None, *_unpadded(rows, masks, column))


def read_ids(file: File, column: str, entry: int, skip: int, count: int) -> np.ndarray:
    """Return `count` ids, which begin `skip` ids after an entry point."""
    parts = []
    with contextlib.closing(read_blocks(file, column, entry)) as blocks:  # type: ignore[type-var]
        for block in blocks:
            parts.append(block.ids[skip : skip + count])
            skip, count = max(0, skip - len(block.ids)), count - len(parts[-1])
            if not count:
                break
    return np.concatenate(parts)


def _unpadded(rows: Any, masks: Any, column: str) -> tuple[np.ndarray, np.ndarray]:
    ids, lengths = _flat(rows, column)
    if masks is None:
        return ids, lengths
    kept, mask_lengths = _flat(masks, MASK)
    if not np.array_equal(lengths, mask_lengths):
        raise ConfigError(f'a row has lists of different lengths in "{column}" and "{MASK}".')
    if kept.all():
        return ids, lengths
    row_of_each_id = np.repeat(np.arange(len(lengths)), lengths)
    return ids[kept != 0], np.bincount(row_of_each_id[kept != 0], minlength=len(lengths))


def _flat(rows: Any, column: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the integers in an Arrow array of lists, and the length of each list."""
    from pyarrow import compute, types

    if rows.null_count == len(rows):
        return np.empty(0, np.int64), np.zeros(len(rows), np.int64)
    if hasattr(rows, "flatten") and not types.is_struct(rows.type):
        values = rows.flatten()
        whole = types.is_integer(values.type) or (column == MASK and types.is_boolean(values.type))
        if not values.null_count and (whole or not len(values)):
            lengths = compute.list_value_length(rows).fill_null(0).to_numpy()
            return values.to_numpy(zero_copy_only=False) if whole else lengths[:0], lengths
    raise ConfigError(f'"{column}" must hold lists of integers without nulls, and has {rows.type}.')


def _columns(batch: Any, column: str) -> tuple[Any, Any]:
    names = batch.schema.names
    return batch.column(records.choose(column, names)), batch[MASK] if MASK in names else None


def _parquet(stream: Any, column: str, entry: int) -> Iterator[tuple[int | None, Any, Any]]:
    table = records.open_parquet(stream)
    names = table.schema_arrow.names
    wanted = [records.choose(column, names), *[MASK] * (MASK in names)]
    for group in range(entry, table.num_row_groups):
        for number, batch in enumerate(table.iter_batches(64, [group], wanted, use_threads=False)):
            yield None if number else group, *_columns(batch, column)


def _arrow(stream: Any, column: str, entry: int) -> Iterator[tuple[int | None, Any, Any]]:
    reader, count = records.open_arrow(stream)
    if count is not None:
        for number in range(entry, count):
            yield number, *_columns(reader.get_batch(number), column)
        return
    # A batch with a dictionary depends on messages that came before it.
    can_enter = "dictionary<" not in str(reader.schema.types)
    at = stream.seek(entry) if entry else stream.tell()
    for batch in reader:
        yield at if can_enter else None, *_columns(batch, column)
        at = stream.tell()


def _json(stream: Any, column: str, entry: int) -> Iterator[tuple[int | None, Any, Any]]:
    import pyarrow

    def block() -> tuple[int | None, Any, Any]:
        try:
            return start, pyarrow.array(rows), pyarrow.array(masks) if any(masks) else None
        except (pyarrow.ArrowException, OverflowError) as error:
            raise ConfigError(f'"{column}" must hold lists of integers ({error}).') from None

    if entry:
        stream.seek(entry)
    start: int | None = entry
    rows: list[Any] = []
    masks: list[Any] = []
    names: dict[str, None] = {}
    size = 0
    for offset, record in records.json_records(stream):
        if record is None:
            continue
        if size >= _JSON_BLOCK_TOKENS:
            yield block()
            start, rows, masks, size = None if offset is None else entry + offset, [], [], 0
        is_object = isinstance(record, dict)
        names |= dict.fromkeys(record if is_object else ())
        rows.append(records.field(record, column))
        masks.append(record.get(MASK) if is_object else None)
        size += 1 + (len(rows[-1]) if isinstance(rows[-1], list) else 0)
    if names and not entry:
        records.choose(column, list(names))
    yield block()
