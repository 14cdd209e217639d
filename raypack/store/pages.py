"""Parquet data pages of integers, found and decoded without Arrow, which cannot read less than a row group.

These are the pages that `encode_shard` makes: version 2, BYTE_STREAM_SPLIT, LZ4.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from raypack.core.compiled import compiled
from raypack.core.ragged import Int64Array, Ragged, offsets_of

# From parquet.thrift: the fields of PageHeader and of DataPageHeaderV2, and the page's type and encoding.
_TYPE, _COMPRESSED_SIZE, _DATA_PAGE_V2 = 1, 3, 8
_ROWS, _ENCODING, _DEFINITION_BYTES, _REPETITION_BYTES, _IS_COMPRESSED = 3, 4, 5, 6, 7
_EXPECTED = 3, 9  # DATA_PAGE_V2, BYTE_STREAM_SPLIT
# Thrift's compact protocol.
_TRUE, _FALSE, _INT32, _STRUCT = 1, 2, 5, 12

_LZ4 = pa.Codec("lz4_raw")


def find_pages(data: bytes, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
    """For each page of a column chunk: its rows, its bytes, and its `head`, which `page_values` takes.

    The head is twice the bytes before the values, plus one if those are compressed.
    """
    while start < stop:
        header, body = _struct(data, start)
        details = header[_DATA_PAGE_V2]
        if (header[_TYPE], details[_ENCODING]) != _EXPECTED:
            raise ValueError("not a page that encode_shard asks for")
        before_values = body - start + details[_DEFINITION_BYTES] + details[_REPETITION_BYTES]
        size = body - start + header[_COMPRESSED_SIZE]
        yield details[_ROWS], size, 2 * before_values + details.get(_IS_COMPRESSED, True)
        start += size


def page_values(
    data: memoryview, starts: Int64Array, stops: Int64Array, heads: Int64Array, sizes: Int64Array
) -> tuple[bytes | memoryview, Int64Array]:
    """The values of the pages at those places in `data`, which decode to `sizes` bytes; and where each page's begin.

    A page's values are byte planes: every value's lowest byte, then every second, and so on.
    """
    starts, compressed = starts + (heads >> 1), (heads & 1 > 0) & (sizes > 0)
    if not compressed.any():  # as with most small pages
        return data, starts
    pages = zip(starts.tolist(), stops.tolist(), sizes.tolist(), compressed.tolist(), strict=True)
    planes = [
        _LZ4.decompress(data[start:stop], size, True) if packed else data[start : start + size]
        for start, stop, size, packed in pages
    ]
    return b"".join(planes), offsets_of(sizes)[:-1]


def copy_rows(
    planes: bytes | memoryview, starts: Int64Array, strides: Int64Array, target: Ragged, places: Int64Array
) -> None:
    """Fills the rows at `places` of an integer target from byte planes.

    A row's lowest bytes begin at its entry in `starts`, and each next plane `strides` further on.

    >>> target = Ragged.from_lists([[0, 0]])
    >>> copy_rows(bytes([9, 5, 6, 0, 1, 0, 0, 0, 0, 0, 0, 0]), np.array([1]), np.array([3]), target, np.array([0]))
    >>> target.tolist()
    [[261, 6]]
    """
    ends = starts + (target.values.itemsize - 1) * strides + target.offsets[places + 1] - target.offsets[places]
    if ends.max(initial=0) > len(planes):  # the compiled loop checks no bounds
        raise ValueError("the pages hold fewer values than the index says")
    compiled(_interleave)(np.frombuffer(planes, np.uint8), starts, strides, target.values, target.offsets, places)


def _interleave(
    planes: npt.NDArray[np.uint8],
    starts: Int64Array,
    strides: Int64Array,
    values: npt.NDArray[Any],
    offsets: Int64Array,
    places: Int64Array,
) -> None:
    for row, place in enumerate(places):
        target, start, stride = values[offsets[place] : offsets[place + 1]], starts[row], strides[row]
        low, second = planes[start:], planes[start + stride :]
        third, high = planes[start + 2 * stride :], planes[start + 3 * stride :]
        for at in range(len(target)):
            target[at] = low[at] | second[at] << 8 | third[at] << 16 | high[at] << 24
        for plane in range(4, values.itemsize):
            for at in range(len(target)):
                target[at] |= np.int64(planes[start + plane * stride + at]) << 8 * plane


def _struct(data: bytes, at: int) -> tuple[dict[int, Any], int]:
    """A Thrift struct of integers, booleans and structs, by field number; and where it ends."""
    fields: dict[int, Any] = {}
    number = 0
    while tag := data[at]:
        number, kind, at = number + (tag >> 4), tag & 15, at + 1
        if kind == _INT32:  # seven bits a byte, lowest first, with the sign in the lowest bit
            bits = shift = 0
            while (byte := data[at]) > 127:
                bits, shift, at = bits | (byte & 127) << shift, shift + 7, at + 1
            bits, at = bits | byte << shift, at + 1
            fields[number] = bits >> 1 ^ -(bits & 1)
        elif kind == _STRUCT:
            fields[number], at = _struct(data, at)
        elif kind in (_TRUE, _FALSE):
            fields[number] = kind == _TRUE
        else:
            raise ValueError("not a page header that encode_shard asks for")
    return fields, at + 1
