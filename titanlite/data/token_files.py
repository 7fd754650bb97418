"""Finds where the ids lie in the token files that other trainers write, so that none is converted.

The layouts are taken from these sources:
- NumPy's .npy: numpy.lib.format.
- llm.c: write_datafile in dev/data/data_common.py. A header of 256 int32 values comes first.
- Megatron: megatron/core/datasets/indexed_dataset.py. The .bin holds only ids, and the .idx their
  type, each sequence's length and byte offset, and the sequence that each document starts with.
- nanoGPT (prepare.py) and OLMo: nothing but ids. OLMo's files end in .npy all the same, and Dolma's
  tokenizer (dolma/tokenizer/memmap_writer.py) lists their documents in a .csv.gz beside them.
"""

import csv
import gzip
import io
import itertools
import struct
import zlib
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from titanlite.data.files import File
from titanlite.errors import ConfigError

HEAD_BYTES = 64 << 10
_LLMC_TYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}  # by magic number and version
_LLMC_HEADER_BYTES = 1024
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")  # magic, version, type, sequences, documents + 1
_MEGATRON_TYPES = {1: "|u1", 2: "|i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_CHUNK_ROWS = 1 << 18


@dataclass(frozen=True)
class Header:
    """Says where a file's ids are, and what marks the ends of its documents."""

    dtype: str
    offset: int
    tokens: int
    documents: int | None = None
    row_length: int = 0
    """The width of a 2-D array, whose rows are documents."""
    index: str = ""
    """The kind of index that lists the documents: "megatron", "dolma" or none."""
    blank: int = 0
    """The rows that hold no id."""


def read_npy(file: File, head: bytes, token_dtype: str | None) -> Header:
    """Read NumPy's header, if any. Every header reader gets the file's first HEAD_BYTES."""
    if not head.startswith(np.lib.format.MAGIC_PREFIX):
        return _headerless(file, head, token_dtype, "dolma" if file.index else "")
    stream, npy = io.BytesIO(head), np.lib.format
    try:
        is_first_version = npy.read_magic(stream) == (1, 0)
        read = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        shape, by_columns, dtype = read(stream)
    except Exception as error:  # the header is Python source, which has many ways to be wrong
        raise ConfigError(f"{file.name} has a damaged .npy header ({error}).") from None
    if len(shape) not in (1, 2) or dtype.kind not in "iu":
        raise ConfigError(
            f"{file.name} holds {dtype} values in the shape {shape}. A token file is a 1-D or 2-D "
            "array of integers: save ids.reshape(-1).astype('uint32')."
        )
    if by_columns and len(shape) == 2 and min(shape) > 1:
        raise ConfigError(
            f"{file.name} is stored column by column, so its rows cannot be read in place. Save "
            "numpy.ascontiguousarray(ids)."
        )
    rows, width = shape if len(shape) == 2 else (None, 0)
    tokens = shape[0] if rows is None else rows * width
    return _of_right_size(file, Header(dtype.str, stream.tell(), tokens, rows, width), "header")


def read_bin(file: File, head: bytes, token_dtype: str | None) -> Header:
    """Read Megatron's index or llm.c's header, if the file has either."""
    if file.index:
        return _megatron(file, file.index)
    magic, version, tokens = struct.unpack_from("<3i", head.ljust(12, b"\0"))
    if all(magic != known for known, _ in _LLMC_TYPES):
        return _headerless(file, head, token_dtype, "")
    if (magic, version) not in _LLMC_TYPES:
        raise ConfigError(
            f"{file.name} has llm.c's magic number {magic} with the unknown version {version}."
        )
    header = Header(_LLMC_TYPES[magic, version], _LLMC_HEADER_BYTES, tokens)
    return _of_right_size(file, header, "header")


def _of_right_size(file: File, header: Header, told_by: str) -> Header:
    dtype = np.dtype(header.dtype)
    size = header.offset + header.tokens * dtype.itemsize
    if size != file.size:
        raise ConfigError(
            f"{file.name} is {'cut short' if file.size < size else 'too long'}: its {told_by} "
            f"gives {header.tokens:,} {dtype.name} ids, which make {size:,} bytes, and it has "
            f"{file.size:,}. Copy or write it again."
        )
    return header


def _headerless(file: File, head: bytes, token_dtype: str | None, index: str) -> Header:
    if not head:
        raise ConfigError(f"{file.name} is empty. Write it again, or leave it out.")
    if token_dtype is None:
        raise ConfigError(
            f"{file.name} has no header, nor an .idx file beside it, to give the type of its ids. "
            "Set data.token_dtype: nanoGPT writes uint16, and OLMo uint16 or, with more than "
            "65,536 ids, uint32."
        )
    dtype, setting = np.dtype(token_dtype).newbyteorder("<"), f'data.token_dtype = "{token_dtype}"'
    if file.size % dtype.itemsize:
        raise ConfigError(
            f"{file.name} has {file.size:,} bytes, which is no whole number of ids under "
            f"{setting}. Either the file is cut short, or its ids are of another type."
        )
    if problem := _misread(np.frombuffer(head, dtype)):
        raise ConfigError(f"Under {setting}, {problem}. Set the type that {file.name} has.")
    return Header(dtype.str, 0, file.size // dtype.itemsize, index=index)


def _misread(ids: np.ndarray) -> str | None:
    """Tell whether ids look as they would if they had been written in a type of another width."""
    if ids.min() < 0 or int(ids.max()) >= 2**24:  # no vocabulary is that large
        return f"there are ids from {ids.min()} to {ids.max()}, as if they were of a narrower type"
    if len(ids) < 32:
        return None
    # The halves of wider ids fit any vocabulary, but the upper half is 0 or nearly so.
    lower, upper = int(ids[::2].max()), int(ids[1::2].max())
    if upper == 0 < lower or (ids.itemsize == 2 and upper < 16 and lower >= 256):
        return f"every second id is at most {upper}, as if the ids were of a wider type"
    return None


def _megatron_counts(index: File) -> tuple[str, int, int]:
    """Return the ids' type, and the lengths of the index's lists of sequences and of documents."""
    head = index.read(0, _MEGATRON_HEADER.size).ljust(_MEGATRON_HEADER.size, b"\0")
    magic, version, code, sequences, starts = _MEGATRON_HEADER.unpack(head)
    if (magic, version) != (b"MMIDIDX\0\0", 1) or code not in _MEGATRON_TYPES:
        raise ConfigError(
            f"{index.name} is not an index of integer ids in Megatron's mmap format, version 1. "
            "Write it with Megatron's tools/preprocess_data.py."
        )
    if index.size < _MEGATRON_HEADER.size + 12 * sequences + 8 * starts:
        raise ConfigError(f"{index.name} is cut short. Copy or write it again.")
    return _MEGATRON_TYPES[code], sequences, starts


def _megatron(file: File, index: File) -> Header:
    dtype, sequences, starts = _megatron_counts(index)
    tokens = 0
    if sequences:
        (length,) = struct.unpack("<i", index.read(_MEGATRON_HEADER.size + 4 * (sequences - 1), 4))
        (offset,) = struct.unpack("<q", index.read(_MEGATRON_HEADER.size + 12 * sequences - 8, 8))
        tokens = offset // np.dtype(dtype).itemsize + length
    header = Header(dtype, 0, tokens, max(starts - 1, 0), index="megatron")
    return _of_right_size(file, header, "index")


def document_ends(file: File, header: Header) -> Iterator[np.ndarray]:
    """Yield, in rising order, how many tokens lie before the end of each document in the index."""
    assert file.index is not None
    read, last = _megatron_ends if header.index == "megatron" else _dolma_ends, 0
    try:
        for ends in read(file.index):
            if (np.diff(ends, prepend=last) < 0).any():
                raise ValueError("its documents are out of order")
            last = int(ends[-1])
            yield ends
    except (ValueError, IndexError, EOFError, gzip.BadGzipFile, zlib.error, csv.Error) as error:
        raise ConfigError(f"{file.index.name} is not an index of {file.name} ({error}).") from None
    if last != header.tokens:
        raise ConfigError(
            f"{file.index.name} lists {last:,} tokens, and {file.name} has {header.tokens:,} as "
            f"{np.dtype(header.dtype).name}. One of them is cut short, or data.token_dtype is "
            "wrong."
        )


def _megatron_ends(index: File) -> Iterator[np.ndarray]:
    """Add up the sequences' lengths. A document ends where the next one's first sequence begins."""
    _, sequences, starts = _megatron_counts(index)
    lengths_at, starts_at = _MEGATRON_HEADER.size, _MEGATRON_HEADER.size + 12 * sequences
    done = tokens = 0  # the sequences that have been added up, and their sum
    for first in range(0, starts, _CHUNK_ROWS):
        count = min(_CHUNK_ROWS, starts - first)
        numbers = np.frombuffer(index.read(starts_at + 8 * first, 8 * count), "<i8") - done
        if numbers.min() < 0 or numbers[-1] > sequences - done:
            raise ValueError("its documents are out of order")
        lengths = np.frombuffer(index.read(lengths_at + 4 * done, 4 * int(numbers[-1])), "<i4")
        totals = np.concatenate([[tokens], lengths]).cumsum(dtype=np.int64)
        yield totals[numbers]
        done, tokens = done + len(lengths), int(totals[-1])
    if done < sequences:  # the writer did not end its last document
        rest = np.frombuffer(index.read(lengths_at + 4 * done, 4 * (sequences - done)), "<i4")
        yield np.array([tokens + rest.sum(dtype=np.int64)])


def _dolma_ends(index: File) -> Iterator[np.ndarray]:
    """Read the second of the columns start, end, id, source and line. There is no header."""
    with gzip.open(index.open(), "rt", encoding="utf-8", newline="") as text:
        ends = (int(row[1]) for row in csv.reader(text) if row)
        while chunk := list(itertools.islice(ends, _CHUNK_ROWS)):
            yield np.array(chunk, np.int64)
