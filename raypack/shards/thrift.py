"""Thrift's compact protocol, in which Parquet writes its page headers and its footer.

A struct is a dict from field numbers to values. An `int` is an i64, and the narrower integers have types of their own.
"""

import io
import struct
from typing import Any

Struct = dict[int, Any]


class I8(int):
    """An integer that Thrift stores as a byte."""


class I16(int):
    """An integer of Thrift's type i16."""


class I32(int):
    """An integer of Thrift's type i32, which is also that of enums."""


_TRUE, _FALSE = 1, 2  # a boolean field's type is its value
_CODES: dict[type, int] = {bool: _TRUE, I8: 3, I16: 4, I32: 5, int: 6, float: 7, bytes: 8, list: 9, dict: 12}
_TYPES = {code: kind for kind, code in _CODES.items()} | {_FALSE: bool}


def varint(number: int) -> bytes:
    """Seven bits a byte, lowest first.

    >>> varint(300).hex()
    'ac02'
    """
    places = range(0, max(number.bit_length(), 1), 7)
    return bytes(number >> place & 127 | 128 * (place != places[-1]) for place in places)


def encode(value: Any) -> bytes:
    """A struct, or any value within one.

    >>> decode(encode({1: I32(-3), 2: [{20: True}, {1: b"name"}]}))
    {1: -3, 2: [{20: True}, {1: b'name'}]}
    """
    if isinstance(value, dict):
        parts, last = [], 0
        for number, item in sorted(value.items()):
            code = _FALSE if item is False else _CODES[type(item)]
            parts.append(bytes([number - last << 4 | code]) if number - last < 16 else bytes([code]) + encode(number))
            parts.append(b"" if isinstance(item, bool) else encode(item))
            last = number
        return b"".join(parts) + b"\0"
    if isinstance(value, list):
        head = bytes([min(len(value), 15) << 4 | _CODES[type(value[0]) if value else dict]])
        return head + (varint(len(value)) if len(value) >= 15 else b"") + b"".join(map(encode, value))
    if isinstance(value, bytes):
        return varint(len(value)) + value
    if isinstance(value, bool):
        return bytes([_TRUE if value else _FALSE])
    if isinstance(value, I8 | float):
        return struct.pack("<d" if isinstance(value, float) else "b", value)
    return varint(value << 1 ^ value >> 63)


def decode(data: bytes) -> Struct:
    """The struct at the start of the data."""
    return _value(io.BytesIO(data), dict)


def _value(stream: io.BytesIO, kind: type) -> Any:
    if kind is dict:
        fields, number = {}, 0
        while head := stream.read(1)[0]:
            number, field_type = number + (head >> 4) if head >> 4 else _value(stream, int), _TYPES[head & 15]
            fields[number] = head & 15 == _TRUE if field_type is bool else _value(stream, field_type)
        return fields
    if kind is list:
        count, code = divmod(stream.read(1)[0], 16)
        return [_value(stream, _TYPES[code]) for _ in range(count if count < 15 else _read_varint(stream))]
    if kind is bytes:
        return stream.read(_read_varint(stream))
    if kind is bool:
        return stream.read(1)[0] == _TRUE
    if kind in (I8, float):
        return kind(*struct.unpack("<d", stream.read(8)) if kind is float else struct.unpack("b", stream.read(1)))
    number = _read_varint(stream)
    return kind(number >> 1 ^ -(number & 1))


def _read_varint(stream: io.BytesIO) -> int:
    number = place = 0
    while (byte := stream.read(1)[0]) > 127:
        number, place = number | (byte & 127) << place, place + 7
    return number | byte << place
