"""Class names to ids, for a value field or for tags."""

import ast
import contextlib
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from raypack.core.chunk import RecordColumn
from raypack.tokenize.fields.findings import Problems
from raypack.tokenize.fields.text import as_list, excerpt

NAMES_SHOWN = 8


def class_name(value: Any) -> str | None:
    """A value's class name, whichever format it was saved in. It is None for a value that names no class.

    >>> [class_name(value) for value in (" pos", 1, 1.0, "1.0", True, "True", "", float("nan"), [1])]
    ['pos', '1', '1', '1', 'true', 'true', None, None, None]
    """
    if not isinstance(value, str | int | float) or value != value:
        return None
    name = str(value).strip()
    name = name.removesuffix(".0") if name.removeprefix("-").removesuffix(".0").isdecimal() else name
    return name.lower() if name.lower() in ("true", "false") else name or None


def in_order(names: Iterable[str]) -> tuple[str, ...]:
    """
    >>> in_order(["10", "b", "9", "a", "-1"])
    ('-1', '9', '10', 'a', 'b')
    """
    return tuple(sorted(names, key=lambda name: (0, int(name), name) if _is_integer(name) else (1, 0, name)))


def _is_integer(name: str) -> bool:
    return name.removeprefix("-").isdecimal() and len(name) < 20


def unknown_class(name: str, value: Any, classes: Sequence[str]) -> str:
    known = ", ".join(classes[:NAMES_SHOWN]) + (", ..." if len(classes) > NAMES_SHOWN else "")
    return f"field {name} holds {excerpt(value)}, which is not one of its classes ({known})"


def holds_lists(column: RecordColumn) -> bool:
    """Whether records have any number of classes, and not just one."""
    return any(isinstance(as_classes(value), list) for value in as_list(column))


def as_classes(value: Any) -> Any:
    """A cell that spells a list, as JSON or as Python prints it, is that list."""
    if isinstance(value, str) and value.startswith("[") and value.endswith("]"):
        with contextlib.suppress(ValueError, SyntaxError, RecursionError, MemoryError):
            return ast.literal_eval(value)
    return value


def class_values(
    column: RecordColumn, name: str, classes: Sequence[str], kind: pa.DataType, problems: Problems
) -> pa.Array:
    """Each record's class id or, if `kind` is a list type, a vector with 1 for each of its classes."""
    numbers: dict[str | None, int] = {known: number for number, known in enumerate(classes)}
    values = as_list(column)
    if kind != pa.int64():
        vectors = np.zeros((len(values), len(classes)), np.float32)
        for index, value in enumerate(map(as_classes, values)):
            record_classes = value if isinstance(value, list) else [value]
            for item in record_classes:
                if (number := numbers.get(class_name(item))) is None:
                    problems.setdefault(index, unknown_class(name, item, classes))
                else:
                    vectors[index, number] = 1
        return pa.FixedSizeListArray.from_arrays(pa.array(vectors.ravel()), len(classes))
    ids = [numbers.get(class_name(value)) for value in values]
    for index in (index for index, record_ids in enumerate(ids) if record_ids is None):
        problems.setdefault(index, unknown_class(name, values[index], classes))
    return pa.array(ids, pa.int64())
