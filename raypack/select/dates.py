"""Dates and times in `input.where`, as instants in UTC. One without a time zone is taken to be in UTC."""

import re
from contextlib import suppress
from datetime import UTC, date, datetime
from typing import Any, NamedTuple

_ISO_DAY = re.compile(r"\d{4}-\d\d-\d\d")
_YEAR_OR_MONTH = re.compile(r"(\d{4})(?:-(0[1-9]|1[0-2]))?")
_MONTHS = "january february march april may june july august september october november december sept"
_MONTH = "|".join(f"{name[:3]}(?:{name[3:]})?" for name in _MONTHS.split())
_SPELLED = re.compile(
    rf"\s*(\d{{4}}([-/.])\d\d?\2\d\d?|\d\d?([-/])\d\d?\3\d\d|\d\d?\.\d\d?\.\d{{4}}|.*\b({_MONTH})\b.*\b\d{{4}}\b)",
    re.IGNORECASE,
)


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
