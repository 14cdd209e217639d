"""Fields of `kind: tokens`, whose records hold ids already."""

from typing import Any

import numpy as np
import pyarrow as pa

from raypack.core.chunk import Column
from raypack.core.field import IGNORE
from raypack.core.ragged import Ragged
from raypack.tokenize.fields.text import Problems, as_list, excerpt

_SEPARATORS = str.maketrans("[],", "   ")
_TOO_BIG = 2**31


def read_ids(column: Column, name: str, tags: bool, problems: Problems) -> Ragged:
    """The ids as int32, with none for a null or a bad record."""
    if _is_integer_lists(column):
        ids = Ragged.from_arrow(column)
    else:
        lists = []
        for index, value in enumerate(as_list(column)):
            if (parsed := _parse(value)) is None:
                problems.setdefault(index, f"field {name} needs a list of token ids, but got {excerpt(value)}")
            lists.append(parsed or [])
        ids = Ragged.from_lists(lists, np.int64)
    wrong = (ids.values < 0) | (ids.values >= _TOO_BIG)
    places = np.flatnonzero(wrong & (ids.values != IGNORE) if tags else wrong)
    owners, first = np.unique(np.searchsorted(ids.offsets, places, side="right") - 1, return_index=True)
    for index, value in zip(owners.tolist(), ids.values[places[first]].tolist(), strict=True):
        hint = f"; only role: tags may hold {IGNORE}" if value == IGNORE else ""
        problems.setdefault(index, f"field {name} holds {value}, which is not a token id{hint}")
    return Ragged(ids.values.astype(np.int32, copy=False), ids.offsets)


def _is_integer_lists(column: Column) -> bool:
    if not isinstance(column, pa.ListArray | pa.LargeListArray) or not pa.types.is_integer(column.type.value_type):
        return False
    return column.null_count == 0 and column.flatten().null_count == 0


def _parse(value: Any) -> list[int] | None:
    """
    >>> _parse("5 6"), _parse("[5, -100]"), _parse([5, 6.5]), _parse(None)
    ([5, 6], [5, -100], None, [])
    """
    if value is None:
        return []
    if isinstance(value, str):
        try:
            value = list(map(int, value.translate(_SEPARATORS).split())) if value.count("[") < 2 else None
        except ValueError:
            return None
    if not isinstance(value, list) or not set(map(type, value)) <= {int}:
        return None
    return value if not value or -(2**63) <= min(value) <= max(value) < 2**63 else None
