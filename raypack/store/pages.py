"""The values of a token column, straight from its Parquet pages.

Arrow spends most of its time on such a column in working out, for every token, its row and whether it is null. A
reader that knows the rows' lengths needs neither. This reads only the pages that `encode_shard` makes, and gives up on
anything else, damage included: Arrow then reads the column, or says what is wrong with it.
"""

import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from raypack.core.compiled import compiled

# From parquet.thrift: the fields of PageHeader and of DataPageHeaderV2, and the page's type and encoding.
_TYPE, _UNCOMPRESSED_SIZE, _COMPRESSED_SIZE, _CRC, _DATA_PAGE_V2 = 1, 2, 3, 4, 8
_ENCODING, _DEFINITION_BYTES, _REPETITION_BYTES, _IS_COMPRESSED = 4, 5, 6, 7
_EXPECTED = 3, 9  # DATA_PAGE_V2, BYTE_STREAM_SPLIT
# Thrift's compact protocol.
_TRUE, _FALSE, _INT32, _STRUCT = 1, 2, 5, 12

_LZ4 = pa.Codec("lz4_raw")


def int32_values(chunk: bytes, count: int) -> npt.NDArray[np.int32] | None:
    """The values of an LZ4 column chunk, joined, or None unless they are `count` and all is as expected."""
    values, filled = np.empty(count, np.int32), 0
    try:
        for planes in _pages(memoryview(chunk), 4 * count):
            compiled(_interleave)(planes, values[filled : filled + planes.shape[1]])
            filled += planes.shape[1]
    except (LookupError, TypeError, ValueError, OSError):
        return None
    return values if filled == count else None


def _pages(data: memoryview, most_bytes: int) -> Iterator[npt.NDArray[np.uint8]]:
    """Each page as `[4, values]`: the values' lowest bytes, then their second, and so on."""
    while data:
        header, start = _struct(data, 0)
        stop, details = start + header[_COMPRESSED_SIZE], header[_DATA_PAGE_V2]
        levels = details[_DEFINITION_BYTES] + details[_REPETITION_BYTES]
        size = header[_UNCOMPRESSED_SIZE] - levels
        intact = zlib.crc32(data[start:stop]) == header[_CRC] % 2**32
        expected = (header[_TYPE], details[_ENCODING]) == _EXPECTED
        if not (intact and expected and stop > start and 0 <= size <= most_bytes):
            raise ValueError("not a page that encode_shard makes")
        body = data[start + levels : stop]
        if size and details.get(_IS_COMPRESSED, True):
            body = _LZ4.decompress(body, size)
        yield np.frombuffer(body, np.uint8).reshape(4, size // 4)
        data = data[stop:]


def _interleave(planes: npt.NDArray[np.uint8], values: npt.NDArray[np.int32]) -> None:
    if planes.shape[1] != len(values):
        raise ValueError("more values than expected")
    low, second, third, high = planes[0], planes[1], planes[2], planes[3]
    for at in range(len(values)):
        values[at] = low[at] | second[at] << 8 | third[at] << 16 | high[at] << 24


def _struct(data: memoryview, at: int) -> tuple[dict[int, Any], int]:
    """A Thrift struct of integers, booleans and structs, by field number; and where it ends."""
    fields: dict[int, Any] = {}
    number = 0
    while tag := data[at]:
        step, kind = divmod(tag, 16)
        number, at = number + step, at + 1
        if not step or kind not in (_TRUE, _FALSE, _INT32, _STRUCT):
            raise ValueError("not a page header that encode_shard makes")
        if kind == _STRUCT:
            fields[number], at = _struct(data, at)
        elif kind == _INT32:
            fields[number], at = _integer(data, at)
        else:
            fields[number] = kind == _TRUE
    return fields, at + 1


def _integer(data: memoryview, at: int) -> tuple[int, int]:
    """Seven bits a byte, lowest first, with the sign in the lowest bit."""
    bits = 0
    for index, byte in enumerate(data[at : at + 5]):
        bits |= (byte & 127) << 7 * index
        if byte < 128:
            return bits >> 1 ^ -(bits & 1), at + index + 1
    raise ValueError("not a 32-bit integer")
