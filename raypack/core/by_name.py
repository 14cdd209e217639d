"""Rebuilds an object from stored JSON, by the names that this release knows."""

from collections.abc import Callable, Mapping
from functools import cache
from inspect import signature
from typing import Any, TypeVar

T = TypeVar("T")


def by_name(kind: Callable[..., T], stored: Mapping[str, Any], **given: Any) -> T:
    """A dataclass or named tuple. Keys that a later release added are ignored, and lists become tuples.

    >>> from fractions import Fraction
    >>> by_name(Fraction, {"numerator": 3, "added_later": 1}, denominator=4)
    Fraction(3, 4)
    """
    known = {name: value for name, value in stored.items() if name in _names(kind)}
    return kind(**{name: tuple(value) if isinstance(value, list) else value for name, value in known.items()} | given)


@cache
def _names(kind: Any) -> set[str]:
    return set(signature(kind).parameters)
