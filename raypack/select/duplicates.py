"""Exact duplicates, by a 128-bit hash of what the fields read. The first in input order stays."""

import json
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa
from xxhash import xxh3_128_digest

from raypack.core.chunk import RecordColumn, without_nulls
from raypack.core.ragged import BoolArray, Ragged

Hashes = npt.NDArray[np.uint64]  # [records, 2]


def content_hashes(columns: Sequence[RecordColumn], values: Sequence[RecordColumn] = ()) -> Hashes:
    """Hashes each record's content, alike in any format.

    Records that differ only in `values` share the first half of their hash.
    """
    hashes = _joined(list(map(_digests, columns)))
    if not values:
        return hashes
    whole = _joined([map(bytes, hashes), *map(_digests, values)])
    return np.column_stack([hashes[:, 0], whole[:, 1]])


def _joined(columns: list[Iterable[bytes]]) -> Hashes:
    digests = (
        columns[0]
        if len(columns) == 1
        else (xxh3_128_digest(b"".join(record)) for record in zip(*columns, strict=True))
    )
    return np.frombuffer(b"".join(digests), "<u8").reshape(-1, 2)


def _digests(column: RecordColumn) -> Iterable[bytes]:
    if isinstance(column, list):
        return map(_digest, column)
    if not column.null_count and column.type == pa.large_string():
        _, offsets, data = column.buffers()
        edges = np.frombuffer(offsets, np.int64, len(column) + 1, 8 * column.offset).tolist()
        view = memoryview(data or b"")
        return (xxh3_128_digest(view[start:stop]) for start, stop in pairwise(edges))
    if not column.null_count and column.type == pa.list_(pa.int32()) and not column.flatten().null_count:
        lists = Ragged.from_arrow(column)
        return (_digest_of_ids(lists[index]) for index in range(len(lists)))
    return map(_digest, column.to_pylist())


def _digest(value: Any) -> bytes:
    if isinstance(value, str):
        return xxh3_128_digest(value.encode(errors="surrogatepass"))
    if isinstance(value, list) and all(type(item) is int and abs(item) < 2**63 for item in value):
        return _digest_of_ids(np.array(value, np.int64))
    return xxh3_128_digest(json.dumps(without_nulls(value), sort_keys=True, default=str).encode(), seed=1)


def _digest_of_ids(ids: npt.NDArray[Any]) -> bytes:
    return xxh3_128_digest(ids.astype("<i8").data, seed=2)


def copies(hashes: Hashes) -> tuple[BoolArray, BoolArray]:
    """Which records have the hash of an earlier one, and which share only its first half.

    >>> [own.tolist() for own in copies(np.array([[1, 2], [1, 3], [1, 2]], np.uint64))]
    [[False, False, True], [False, True, False]]
    """
    order = np.lexsort((hashes[:, 1], hashes[:, 0]))
    same = hashes[order[1:]] == hashes[order[:-1]]
    later, near = np.zeros((2, len(hashes)), bool)
    later[order[1:]] = same.all(axis=1)
    if (same[:, 0] & ~same[:, 1]).any():
        near[:] = ~later
        near[np.unique(hashes[:, 0], return_index=True)[1]] = False
    return later, near
