"""Jinja's sandbox, with limits on time and size.

The watchdog stops whatever grows step by step. What makes a huge string in one step is refused here, beforehand.
"""

import contextlib
import functools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import BuiltinMethodType
from typing import Any

from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from raypack.core.chunk import Records
from raypack.errors import ConfigError
from raypack.tokenize.watchdog import LimitExceeded, watch, watching

MOST_SECONDS = 5
MOST_CHARACTERS = 1 << 28

_LOOP_NUMBERS = {"first", "last", "index", "index0", "length"}
_DICT_ATTRIBUTES = frozenset(dir(dict))
# These can neither reach another object nor make a string much longer.
_STRING_METHODS = {"startswith", "endswith", "strip", "lstrip", "rstrip", "split", "rsplit", "lower", "upper", "find"}
_WIDENING = {"center", "ljust", "rjust", "zfill", "expandtabs", "indent", "batch", "tojson"}
_GROWING = _WIDENING | {"replace", "join", "format"}
_WIDTH = re.compile(r"[:%][-+ #<>^.]*(\d{9,18})")


@contextlib.contextmanager
def within_limits(field: str, records: Records | None = None) -> Iterator[None]:
    """Around any number of chats. This ends the job even under `on_bad_record: skip`, since time varies by machine."""
    try:
        with watching(MOST_SECONDS):
            yield
    except LimitExceeded as limit:
        words = f"fields.{field}: the chat template passes the limit of {limit} for one chat."
        if records is None or limit.record is None:
            raise ConfigError(f"{words} Look for a loop or a string in it that keeps growing.") from None
        (place,) = records.origin.locate([int(records.ids[limit.record])])
        raise ConfigError(
            f"{place}: {words} If the chat has hundreds of turns that each need an example, cut it into shorter ones "
            f"with input.map, or keep it as one with fields.{field}.turns: together. Otherwise look for a loop or a "
            "string in the template that keeps growing."
        ) from None


@contextlib.contextmanager
def one_chat(record: int) -> Iterator[None]:
    """All the renders inside share one limit."""
    outer = watch.call
    try:
        watch.call = outer or object()
        yield
    except LimitExceeded as limit:
        limit.record = record
        raise
    finally:
        watch.call = outer


def _allow(size: int) -> None:
    if size > MOST_CHARACTERS:
        raise LimitExceeded(f"{MOST_CHARACTERS:,} characters")


def _size(name: str, values: Sequence[Any]) -> int:
    """Roughly what a string's method or a filter will make of its subject and arguments."""
    texts = [value for value in values if isinstance(value, str)]
    if name in _WIDENING:
        return max((value for value in values if isinstance(value, int)), default=0)
    if name == "replace":
        return texts[0].count(texts[1]) * len(texts[2]) if len(texts) > 2 else 0
    if name == "format":
        return sum(map(int, _WIDTH.findall(texts[0]))) if texts else 0
    items = next((value for value in values if isinstance(value, list | tuple)), ())
    return sum(len(item) for item in items if isinstance(item, str)) + len(items) * min(map(len, texts), default=0)


def sized(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    @functools.wraps(function)  # which keeps Jinja's marks on a filter
    def checked(*values: Any, **named: Any) -> Any:
        _allow(_size(name, [*values, *named.values()]))
        return function(*values, **named)

    return checked


def _joined(parts: Iterable[str]) -> str:
    parts = list(parts)
    _allow(sum(map(len, parts)))
    return "".join(parts)


class Sandbox(ImmutableSandboxedEnvironment):
    """Jinja's immutable sandbox, which also refuses to build huge strings."""

    intercepted_binops = frozenset(["*", "**", "%"])
    concat = staticmethod(_joined)

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.filters |= {name: sized(self.filters[name], name) for name in _GROWING & self.filters.keys()}

    def getattr(self, obj: Any, attribute: str) -> Any:
        # Templates ask for these at every message, and the sandbox's own checks took half of the time.
        kind = type(obj)
        if kind is dict and attribute not in _DICT_ATTRIBUTES:  # as in message.role
            return obj[attribute] if attribute in obj else self.undefined(None, obj, attribute)
        if (kind is LoopContext and attribute in _LOOP_NUMBERS) or (kind is str and attribute in _STRING_METHODS):
            return getattr(obj, attribute)
        if kind is Namespace and attribute[0] != "_":
            with_values = object.__getattribute__(obj, "__dict__").get("_Namespace__attrs", ())
            if attribute in with_values and not callable(value := with_values[attribute]):
                return value
        found = super().getattr(obj, attribute)
        if attribute in _GROWING and isinstance(obj, str):
            return functools.partial(sized(lambda _, *values, **named: found(*values, **named), attribute), obj)
        return found

    def call(self, context: Context, function: Any, /, *values: Any, **named: Any) -> Any:
        if (
            type(function) is BuiltinMethodType
            and type(function.__self__) is str
            and function.__name__ in _STRING_METHODS
        ):
            named.pop("_loop_vars", None)
            named.pop("_block_vars", None)
            return function(*values, **named)
        return super().call(context, function, *values, **named)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "*":
            for items, count in (left, right), (right, left):
                if isinstance(items, str | list | tuple) and isinstance(count, int):
                    _allow(len(items) * count * (1 if isinstance(items, str) else 8))
        elif operator == "%" and isinstance(left, str):
            _allow(_size("format", [left]))
        return super().call_binop(context, operator, left, right)
