"""`input.where`: conditions on a record's columns, in pyarrow's spelling of filters."""

import operator
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import UTC, date, datetime
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from raypack.config.schema import Condition
from raypack.core.chunk import RecordColumn
from raypack.core.ragged import BoolArray
from raypack.errors import ConfigError

_ISO_DAY = re.compile(r"\d{4}-\d\d-\d\d")
_YEAR_OR_MONTH = re.compile(r"(\d{4})(?:-(0[1-9]|1[0-2]))?")
_MONTHS = "january february march april may june july august september october november december sept"
_MONTH = "|".join(f"{name[:3]}(?:{name[3:]})?" for name in _MONTHS.split())
_SPELLED = re.compile(
    rf"\s*(\d{{4}}([-/.])\d\d?\2\d\d?|\d\d?([-/])\d\d?\3\d\d|\d\d?\.\d\d?\.\d{{4}}|.*\b({_MONTH})\b.*\b\d{{4}}\b)",
    re.IGNORECASE,
)


_ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_NARROW_FLOATS = {pa.float16(): np.float16, pa.float32(): np.float32}
_INTEGER = re.compile(r"\s*[-+]?\d+\s*", re.ASCII)
_NUMBER = re.compile(r"\s*[-+]?((\d+(\.\d*)?|\.\d+)(e[-+]?\d+)?|inf(inity)?|nan)\s*", re.ASCII | re.IGNORECASE)
_TRUTHS = {"true": True, "false": False}
_DATE_ADVICE = "Write the condition's date as 2024-01-31"
_FORMAT_ADVICE = 'Set input.date_format to say how such dates are written, such as "%m/%d/%Y" or "%d/%m/%Y"'


class Incomparable(Exception):
    """The error for a value that a condition cannot compare.

    A value is of another kind than the one that a condition names. Its message is advice, if there is any.
    """


def tested_values(column: RecordColumn) -> list[Any]:
    """Python values, but narrow floats as NumPy's, so that they can be compared in their own type."""
    if isinstance(column, list):
        return column
    if narrow := _NARROW_FLOATS.get(column.type):
        return [None if value is None else narrow(value) for value in column.to_pylist()]
    return column.to_pylist()


def spelled(value: Any) -> str:
    """The start of a tested value, for a message."""
    return (str(value) if isinstance(value, np.floating | date | Decimal) else repr(value))[:50]


def failing(
    where: Sequence[Condition],
    columns: Mapping[str, RecordColumn],
    untyped: BoolArray,
    faults: dict[int, str],
    date_format: str | None = None,
) -> dict[int, str]:
    """The column of the first condition that each record fails. A record that cannot be compared goes into `faults`.

    `untyped` marks the records of formats that write every value as text. A record that is unreadable holds nulls, so
    it stays a fault; any other fault is forgiven where the record fails a condition.
    """
    failed: dict[int, str] = {}
    for condition in where:
        name, comparison = condition[0], Comparison(condition, date_format)
        for index, (value, is_text) in enumerate(zip(columns[name], untyped.tolist(), strict=True)):
            try:
                if index in failed or comparison.holds(value, is_text):
                    continue
                if value is not None or index not in faults:
                    failed[index] = name
            except Incomparable as advice:
                words = f"input.where cannot compare {name!r}, which is {spelled(value)}, with {comparison.example!r}"
                faults.setdefault(index, f"{words}. {advice}" if advice.args else words)
    for index in failed:
        faults.pop(index, None)
    return failed


class Comparison:
    """One condition, with its values sorted by kind: numbers, booleans, dates and text.

    >>> Comparison(("day", "<=", "2024-01-31"), None).holds("2024-01-31T10:00:00Z", is_text=False)
    True
    >>> Comparison(("score", "in", (0.7, 3)), None).holds(np.float32(0.7), is_text=False)
    True
    """

    def __init__(self, condition: Condition, date_format: str | None) -> None:
        name, self._sign, given = condition
        options = given if isinstance(given, tuple) else (given,)
        self._order, self._date_format = _ORDERS.get(self._sign), date_format
        self._affirms, self._has_null = self._sign in ("=", "==", "in"), None in options
        self.example: Any = next((option for option in options if option is not None), None)
        self._truths = {option for option in options if isinstance(option, bool)}
        self._texts = {option for option in options if isinstance(option, str)}
        self._numbers: dict[type, set[Any]] = {float: {option for option in options if type(option) in (int, float)}}
        self._moments = {moment for text in self._texts if (moment := moment_of(text, date_format))}
        self._names_a_day = any(len(moment.parts) > 2 for moment in self._moments)
        self._ambiguous = any(looks_like_a_date(text) and not moment_of(text, date_format) for text in self._texts)
        self._precisions = {len(moment.parts) for moment in self._moments}
        self._options = self._numbers[float] | self._texts
        self._direct: set[type] = {int, float} if self._numbers[float] else set()  # they need no conversion
        if self._texts and not (self._moments or self._ambiguous or self._order):
            self._direct.add(str)
        if self._order and self._ambiguous:
            raise ConfigError(
                f"input.where: {name} is compared with {self.example!r}, which could mean several dates. Write it as "
                f"2024-01-31. {_FORMAT_ADVICE}."
            )

    @property
    def is_plain(self) -> bool:
        """Whether no date, no rounding and no empty cell has a bearing on it."""
        floats = any(isinstance(number, float) for number in self._numbers[float])
        return not (
            floats or self._moments or self._ambiguous or (self._texts and (not self._affirms or self._has_null))
        )

    def holds(self, value: Any, is_text: bool) -> bool:
        if type(value) in self._direct and not is_text and value == value:
            return self._order(value, self.example) if self._order else (value in self._options) == self._affirms
        if is_text and isinstance(value, str) and value not in self._texts:
            value = self._cell(value)
        if value is None or value != value:  # null or NaN
            return self._has_null if self._affirms else self._sign == "not in" and not self._has_null
        if self._order:
            return bool(self._order(*self._in_order(value)))
        return (self.example is not None and self._is_among(value)) == self._affirms

    def _cell(self, text: str) -> Any:
        """What a format with types would have held."""
        if not (word := text.strip().lower()):
            return None
        if self._truths and word in _TRUTHS:
            return _TRUTHS[word]
        return _number(text) if (self._truths or self._numbers[float]) and _NUMBER.fullmatch(text) else text

    def _is_among(self, value: Any) -> bool:
        if self._moments and (instant := instant_of(value, self._date_format)):
            return any(Moment.of(instant, precision) in self._moments for precision in self._precisions)
        if isinstance(value, str) and self._texts:
            if self._names_a_day and value not in self._texts and looks_like_a_date(value):
                raise Incomparable(_FORMAT_ADVICE)
            if self._ambiguous and instant_of(value, None):
                raise Incomparable(_DATE_ADVICE)
            return value in self._texts
        if (numbers := self._numbers_like(value)) is not None:
            return value in numbers
        if self._truths and isinstance(value, int | float) and value in (0, 1):
            return bool(value) in self._truths
        raise self._incomparable(value)

    def _in_order(self, value: Any) -> tuple[Any, Any]:
        """The value and the condition's own, in a type in which their order is meant."""
        if self._moments and (instant := instant_of(value, self._date_format)):
            (moment,) = self._moments
            return Moment.of(instant, len(moment.parts)), moment
        if isinstance(value, str) and self._texts:
            if _NUMBER.fullmatch(self.example):  # as text, "10" would come before "9"
                if _NUMBER.fullmatch(value):
                    return _number(value), _number(self.example)
            elif not self._moments:
                if self.example[:1].isdigit() and instant_of(value, None):
                    raise Incomparable(_DATE_ADVICE)
                return value, self.example
        elif (numbers := self._numbers_like(value)) is not None:
            return value, next(iter(numbers))
        elif self._truths and isinstance(value, int | float) and value in (0, 1):
            return value, self.example
        raise self._incomparable(value)

    def _numbers_like(self, value: Any) -> set[Any] | None:
        """The condition's numbers in the value's type, or None unless both are numbers."""
        kind, given = type(value), self._numbers[float]
        if not given or kind in (int, float):
            return given or None
        if kind not in (Decimal, np.float16, np.float32):
            return None
        if kind not in self._numbers:
            with np.errstate(over="ignore"):
                self._numbers[kind] = {kind(str(number)) for number in given}
        return self._numbers[kind]

    def _incomparable(self, value: Any) -> Incomparable:
        if self._moments and type(value) in (str, int):
            return Incomparable(_FORMAT_ADVICE)
        return Incomparable(_DATE_ADVICE) if isinstance(value, date) else Incomparable()


def _number(text: str) -> int | float:
    return int(text) if len(text) < 100 and _INTEGER.fullmatch(text) else float(text)


class Moment(NamedTuple):
    """A date that a condition names. Values are compared only to its precision, so a day holds all its hours."""

    parts: tuple[int, ...]  # the year, then the month, and so on to the microsecond

    @classmethod
    def of(cls, value: datetime, precision: int | None = None) -> "Moment":
        """`precision` is the number of parts."""
        return cls((*value.timetuple()[:6], value.microsecond)[:precision])


def moment_of(text: str, date_format: str | None) -> Moment | None:
    """
    >>> moment_of("2024-02", None).parts, moment_of("1/2/2024", "%d/%m/%Y").parts, moment_of("1/2/2024", None)
    ((2024, 2), (2024, 2, 1), None)
    """
    if match := _YEAR_OR_MONTH.fullmatch(text):
        return Moment(tuple(int(part) for part in match.groups() if part))
    if instant := instant_of(text, None):
        return Moment.of(instant, 3 if _ISO_DAY.fullmatch(text) else None)
    if date_format and (instant := instant_of(text, date_format)):
        return Moment.of(instant, None if re.search("%[HIXc]", date_format) else 3)
    return None


def instant_of(value: Any, date_format: str | None) -> datetime | None:
    """A date, a timestamp, or text that is in ISO 8601 or in the given format. None for anything else."""
    if isinstance(value, datetime):
        return value.astimezone(UTC) if value.tzinfo else value
    if isinstance(value, date):
        return datetime(value.year, value.month, value.day)
    if date_format and type(value) in (str, int):
        with suppress(ValueError, OverflowError):
            return instant_of(datetime.strptime(str(value).strip(), date_format), None)
    if isinstance(value, str) and _ISO_DAY.match(text := value.strip()):
        with suppress(ValueError, OverflowError):
            return instant_of(datetime.fromisoformat(text.removesuffix(" UTC")), None)
    return None


def looks_like_a_date(text: str) -> bool:
    """
    >>> [looks_like_a_date(text) for text in ("1/2/2024", "31.01.2024", "Jan 5, 2024", "1.2.10", "en")]
    [True, True, True, False, False]
    """
    return bool(_SPELLED.match(text[:60]))
