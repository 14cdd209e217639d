"""Hashes of settings and of Arrow data that stay the same from release to release."""

import json
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from raypack.core.ragged import as_arrow, as_numpy


def digest(value: Any) -> str:
    """The hash of a JSON value."""
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True).encode())


def hashed_settings(values: Mapping[str, Any], defaults: Mapping[str, Any], first: Collection[str]) -> dict[str, Any]:
    """What a fingerprint covers: a fixed set of keys, and any other key that is not at its default.

    >>> hashed_settings({"seed": 0, "later": 0, "set": 1}, {"seed": 0, "later": 0, "set": 0}, first=["seed"])
    {'seed': 0, 'set': 1}
    """
    return {
        key: value for key, value in values.items() if key in first or key not in defaults or value != defaults[key]
    }


def hash_array(hasher: Any, array: pa.Array) -> None:
    """Feeds an array's values to a hasher, so that the result does not depend on how Arrow holds them in memory."""
    hasher.update(len(array).to_bytes(8, "little"))
    if array.null_count:
        hasher.update(array.is_valid().to_numpy(zero_copy_only=False).view(np.uint8))
        array = array.drop_null()
    kind = array.type
    if not len(array):
        return
    if pa.types.is_integer(kind) or pa.types.is_floating(kind):
        hasher.update(array.buffers()[1].slice(array.offset * kind.byte_width, len(array) * kind.byte_width))
    elif pa.types.is_list(kind):  # as the next case, without importing Arrow's compute functions
        offsets = as_numpy(array.offsets).astype(np.int64)
        hash_array(hasher, as_arrow(np.diff(offsets)))
        hash_array(hasher, array.values[offsets[0] : offsets[-1]])
    elif pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        hash_array(hasher, array.value_lengths().cast(pa.int64()))
        hash_array(hasher, array.flatten())
    elif kind in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary()):
        array = array.cast(pa.large_binary())
        offsets = np.frombuffer(array.buffers()[1], np.int64, len(array) + 1, 8 * array.offset)
        hasher.update(np.diff(offsets))
        hasher.update(array.buffers()[2][int(offsets[0]) : int(offsets[-1])])
    elif pa.types.is_struct(kind):
        for child in array.flatten():
            hash_array(hasher, child)
    else:
        hasher.update(json.dumps(array.to_pylist(), default=str).encode())


def table_checksum(table: pa.Table) -> str:
    """A checksum of a table's column names and values."""
    hasher = xxhash.xxh3_128(json.dumps(table.column_names).encode())
    for column in table.columns:
        hash_array(hasher, column.chunk(0) if column.num_chunks == 1 else column.combine_chunks())
    return f"xxh3_128:{hasher.hexdigest()}"
