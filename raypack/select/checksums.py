"""A chunk's checksum, which is of its input and, after a `+`, of what a map made of that."""

from collections.abc import Mapping
from typing import Any, Literal

import msgspec
import xxhash

from raypack.core.checksums import hash_array
from raypack.core.chunk import RecordColumn
from raypack.core.ragged import Int64Array

Difference = Literal["inputs", "map"]


def with_results(checksum: str, places: Int64Array, columns: Mapping[str, RecordColumn]) -> str:
    """The input's checksum, with that of a map's records."""
    hasher = xxhash.xxh3_64(places.tobytes())
    for name in sorted(columns):
        if isinstance(column := columns[name], list):
            hasher.update(_packed(column))
        else:
            hash_array(hasher, column)
    return f"{checksum}+{hasher.hexdigest()}"


def of_input(checksum: str) -> str:
    return checksum.partition("+")[0]


def has_results(checksum: str) -> bool:
    return "+" in checksum


def difference(earlier: str | None, now: str | None) -> Difference | None:
    """What has changed between two readings of a chunk. A map's results are compared where both have them.

    >>> difference("a+b", "c+b"), difference("a+b", "a+c"), difference("a+b", "a")
    ('inputs', 'map', None)
    """
    if earlier is None or now is None or of_input(earlier) != of_input(now):
        return "inputs"
    return "map" if has_results(earlier) and has_results(now) and earlier != now else None


def _packed(values: list[Any]) -> bytes:
    try:
        return msgspec.msgpack.encode(values, enc_hook=_plain)
    except (OverflowError, ValueError):  # an integer past 64 bits, or a lone surrogate
        return ascii(msgspec.to_builtins(values, enc_hook=_plain)).encode()


def _plain(value: Any) -> Any:
    """NumPy's values as lists, since the text of a long array leaves out its middle."""
    if isinstance(value, Mapping):
        return dict(value)
    return value.tolist() if hasattr(value, "tolist") else str(value)
