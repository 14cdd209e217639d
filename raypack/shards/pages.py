"""A column of numbers as uncompressed Parquet pages, in which each row lies at a place that its offset gives."""

import zlib
from collections.abc import Iterator
from itertools import chain, pairwise
from typing import Any, NamedTuple

import numpy as np

from raypack.core.field import Column
from raypack.core.ragged import Int64Array, Ragged
from raypack.shards import thrift
from raypack.shards.bits import pack
from raypack.shards.footer import ColumnChunk
from raypack.shards.thrift import I32, Struct

PAGE_VALUES = 2**26  # and a row more. A page's size is a 32-bit number, and other readers load a page whole.

# Constants of Parquet's specification.
_PHYSICAL_TYPES = {"<i4": 1, "<i8": 2, "<f4": 4, "<f8": 5}
_PLAIN, _RLE, _RLE_DICTIONARY = 0, 3, 8
_DATA_PAGE, _DICTIONARY_PAGE = 0, 2
_UNCOMPRESSED = 0


class ColumnPlacement(NamedTuple):
    """The place of a column's values in a shard, and their width."""

    dtype: str
    bits: int
    low: int  # what a stored 0 stands for
    first_rows: list[int]  # of each page
    starts: list[int]  # the byte of each page's first value


def byte_ranges(first_bits: Int64Array, bit_counts: Int64Array) -> tuple[Int64Array, Int64Array]:
    """The first byte, and the byte after the last, that hold any bit of each row."""
    return first_bits >> 3, (first_bits + bit_counts + 7) >> 3


class EncodedColumn(NamedTuple):
    """A column chunk, and what the footer and the index say of it."""

    parts: list[Any]  # its bytes
    chunk: ColumnChunk
    placement: ColumnPlacement
    row_bytes: Iterator[memoryview]  # those that hold any bit of each row


def encode_column(column: Column, rows: Ragged, start: int) -> EncodedColumn:
    """Encodes a column as a chunk that begins at `start` in the file."""
    dtype, is_list = rows.values.dtype, column.per != "row"
    dictionary, bits = _dictionary(rows.values) if column.per == "token" else (None, 8 * dtype.itemsize)
    low, encoding = (0, _PLAIN) if dictionary is None else (int(dictionary[0]), _RLE_DICTIONARY)
    parts = []
    if dictionary is not None:
        parts = _page(
            _DICTIONARY_PAGE, {7: {1: I32(len(dictionary)), 2: I32(_PLAIN)}}, [dictionary.view(np.uint8).data]
        )
    dictionary_size, starts, row_bytes, count = _size(parts), [], [], 0

    first_rows = np.unique(rows.offsets[:-1] // PAGE_VALUES, return_index=True)[1].tolist()
    for page in (rows.slice(*edges) for edges in pairwise([*first_rows, len(rows)])):
        levels = _list_levels(page.lengths) if is_list else _runs(np.array([len(page)]), np.array([1]))
        if dictionary is None:
            values = np.ascontiguousarray(page.values).view(np.uint8).data
        else:
            values = pack(page.values, low, bits).data
            levels += bytes([bits]) + thrift.varint(len(values) // bits << 1 | 1)  # one bit-packed run
        entries = int(np.maximum(page.lengths, 1).sum())
        parts += _page(
            _DATA_PAGE, {5: {1: I32(entries), 2: I32(encoding), 3: I32(_RLE), 4: I32(_RLE)}}, [levels, values]
        )
        starts.append(start + _size(parts) - len(values))
        row_bytes.append(_row_bytes(values, bits, page))
        count += entries

    path = [column.name.encode(), *([b"list", b"element"] if is_list else [])]
    encodings, size = sorted({_PLAIN, _RLE, encoding}), _size(parts)
    kind = _PHYSICAL_TYPES[dtype.str]
    chunk = ColumnChunk(path, kind, encodings, _UNCOMPRESSED, count, start, size, size, dictionary_size)
    return EncodedColumn(parts, chunk, ColumnPlacement(dtype.str, bits, low, first_rows, starts), chain(*row_bytes))


def _row_bytes(values: memoryview, bits: int, page: Ragged) -> Iterator[memoryview]:
    starts, stops = byte_ranges(bits * page.offsets[:-1], bits * page.lengths)
    yield from map(values.__getitem__, map(slice, starts.tolist(), stops.tolist()))


def _dictionary(values: np.ndarray) -> tuple[np.ndarray | None, int]:
    """A dictionary of all integers from the lowest value or 0 to the highest, if that saves space; and a value's bits.

    An id is then its own index, so it takes only the bits of the vocabulary, and no reader of raypack's looks it up.
    """
    if values.dtype == np.int32:
        low, high = 0, int(values.view(np.uint32).max(initial=0))  # one pass, unless a value is negative
        if high >= 2**31:
            low, high = int(values.min()), int(values.max(initial=0))
        bits = (high - low).bit_length()
        bits = 8 if bits <= 8 else max(bits, 16)  # whole bytes are copied, where bits have to be shifted
        if 32 * (high - low + 1) + bits * len(values) < 32 * len(values):
            return np.arange(low, high + 1, dtype="<i4"), bits
    return None, 8 * values.itemsize


def _page(kind: int, details: Struct, body: list[Any]) -> list[Any]:
    crc = 0
    for part in body:
        crc = zlib.crc32(part, crc)
    size = I32(_size(body))
    return [thrift.encode({1: I32(kind), 2: size, 3: size, 4: I32((crc ^ 2**31) - 2**31)} | details), *body]


def _size(parts: list[Any]) -> int:
    return sum(map(len, parts))


def _list_levels(lengths: Int64Array) -> bytes:
    """Repetition levels, which are 0 at each row's start; then definition levels, 3 for a value and 1 for no value."""
    entries = np.maximum(lengths, 1)
    repetition = _runs(np.c_[np.ones_like(entries), entries - 1].ravel(), np.tile([0, 1], len(entries)))
    levels = np.where(lengths > 0, 3, 1)
    changes = np.flatnonzero(np.diff(levels, prepend=0))
    return repetition + _runs(np.add.reduceat(entries, changes), levels[changes])


def _runs(counts: Int64Array, levels: Int64Array) -> bytes:
    """Levels in run-length encoding, after its size. A run is twice its count as a varint, then its level.

    >>> _runs(np.array([1, 0, 200]), np.array([0, 1, 1])).hex(" ")
    '05 00 00 00 02 00 90 03 01'
    """
    heads, levels = counts[counts > 0, None] << 1, levels[counts > 0]
    rest = heads >> np.arange(0, int(heads.max()).bit_length(), 7)
    runs = np.c_[rest & 127 | (rest > 127) << 7, levels].astype(np.uint8)
    data = runs[np.c_[rest > 0, np.ones(len(levels), bool)]].tobytes()
    return len(data).to_bytes(4, "little") + data
