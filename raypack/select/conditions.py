"""`input.where`: conditions on a record's columns, in pyarrow's spelling of filters."""

import json
import operator
from collections.abc import Callable, Mapping, Sequence
from datetime import date, datetime
from decimal import Decimal
from typing import Any

from raypack.config.schema import Condition
from raypack.core.chunk import Column
from raypack.core.ragged import BoolArray

_OPERATORS: dict[str, Callable[[Any, Any], bool]] = {"=": operator.eq, "==": operator.eq, "!=": operator.ne}
_OPERATORS |= {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_OPERATORS |= {"in": lambda value, given: value in given, "not in": lambda value, given: value not in given}
_NUMBERS = (int, float, Decimal)


def failing(
    where: Sequence[Condition], columns: Mapping[str, Column], untyped: BoolArray, faults: dict[int, str]
) -> dict[int, str]:
    """By record: the first condition that it fails. One that cannot be compared goes into `faults`.

    `untyped` marks the records of formats that write every value as text. A record that is unreadable holds nulls, so
    it stays a fault; any other fault is forgiven where the record fails a condition.
    """
    failed: dict[int, str] = {}
    for name, sign, given in where:
        column = columns[name]
        options = given if isinstance(given, tuple) else (given,)
        example = next((option for option in options if option is not None), None)
        test, wanted = _OPERATORS[sign], frozenset(given) if isinstance(given, tuple) else given
        kinds: set[type] = {type(option) for option in options if option is not None}
        kinds |= set(_NUMBERS) if kinds & {int, float} else set()
        for index, (value, is_text) in enumerate(
            zip(column if isinstance(column, list) else column.to_pylist(), untyped.tolist(), strict=True)
        ):
            if index in failed:
                continue
            try:
                own = value if type(value) in kinds or value is None else _like(value, example, is_text)
            except ValueError:
                faults.setdefault(
                    index, f"input.where cannot compare {name!r}, which is {value!r:.50}, with {example!r}"
                )
                continue
            if own is None or own != own:  # null or NaN
                holds = None in options if sign in ("=", "==", "in") else sign == "not in" and None not in options
            else:
                holds = test(own, wanted)
            if not holds and (own is not None or index not in faults):
                failed[index] = f"{name} is {value!r:.50}"
    for index in failed:
        faults.pop(index, None)
    return failed


def _like(value: Any, example: Any, is_text: bool) -> Any:
    """The value in the type of the one that it is compared with.

    >>> _like(" 03", 1, True), _like("", 1, True), _like("TRUE", False, True), _like(date(2024, 1, 2), "2024", False)
    (3, None, True, '2024-01-02')
    """
    if is_text and isinstance(value, str):
        text = value.strip().lower()
        if not text or example is None:
            return value if text else None
        if isinstance(example, bool):
            value = json.loads(text)
            value = bool(value) if value in (0, 1) else value
        else:
            return int(text) if text.lstrip("+-").isdecimal() else float(text)
    if isinstance(value, date) and isinstance(example, str):
        by_day = isinstance(value, datetime) and len(example) <= 10
        return str(value)[:10] if by_day else str(value).replace(" ", "T" if "T" in example else " ")
    if example is None or type(value) is type(example):
        return value
    raise ValueError
