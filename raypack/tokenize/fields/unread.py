"""Finds the records that have a value in a column which often matters, and which the job does not read."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from raypack.core.chunk import RecordColumn, Records


def unread_columns(records: Records, remedies: Mapping[str, str]) -> dict[int, list[tuple[str, str]]]:
    """By record: each such column's name, with the words of its warning."""
    unread: dict[int, list[tuple[str, str]]] = {}
    for column, remedy in remedies.items():
        entry = column, f"the column {column!r} is not read. {remedy}"
        for index in _filled(records.watched.get(column, [])):
            unread.setdefault(index, []).append(entry)
    return unread


def _filled(column: RecordColumn) -> list[int]:
    if isinstance(column, pa.ListArray | pa.LargeListArray):  # images would be slow to make Python objects of
        return np.flatnonzero(column.value_lengths().fill_null(0).to_numpy()).tolist()
    values: list[Any] = column if isinstance(column, list) else column.to_pylist()
    return [index for index, value in enumerate(values) if value and not _is_blank(value)] if any(values) else []


def _is_blank(value: Any) -> bool:
    return isinstance(value, str) and value.strip() in ("", "[]", "{}", "null")
