"""JSON Lines, arrays and indented objects.

Three parsers, each slower and more patient than the last, and each taking over where the last gives up: pyarrow for a
slice of plain text columns, msgspec for a record, and `json` for what only Python writes.
"""

import json
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import pairwise
from typing import Any, TypedDict

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.json

from raypack.core.chunk import RecordColumn, Wanted
from raypack.core.memory import pooled
from raypack.core.ragged import offsets_of
from raypack.read.formats.archives import Damaged
from raypack.read.formats.columns import LIST_HINT, Parsed, splits, strings
from raypack.read.formats.encoding import Utf8Stream
from raypack.read.formats.slices import RecordBounds, TextBlock, scan_of, slices
from raypack.read.formats.text_base import LineBasedFormat, TextFragment, numbered
from raypack.read.formats.text_records import unreadable

ABSENT: Any = object()

_ARROW_LINE_BYTES = 999_000  # pyarrow 27 fails on longer lines, whatever its options

_STRING = rb'"(?:[^"\\\n]++|\\.)*+"'
_TO_BRACKET = re.compile(rb'(?:[^"\[\]{}]++|' + _STRING + rb")*+")
_SCALAR = re.compile(_STRING + rb'|[^\s"\[\]{},]++')
_OPEN_STRING = re.compile(rb'"(?:[^"\\\n]++|\\.)*+\\?\Z')
_GAP = re.compile(rb"[\s,]*+")
_SURROGATE = re.compile("[\ud800-\udfff]")
_KINDS = {bool: "a boolean", int: "a number", float: "a number", list: "a list", dict: "an object", str: "a string"}


class JsonFormat(LineBasedFormat):
    """JSON objects: in arrays, on their own, or one a line."""

    lines_expected = False

    def has_a_record_a_line(self, head: bytes) -> bool:
        return is_json_lines(head, self.lines_expected)

    def other_layout(self, stream: Utf8Stream, step: int) -> Iterator[TextFragment]:
        return numbered(
            slices(stream.blocks, ValueScanner(), step, by_line=False), stream, "line {line}, record {number}"
        )

    def parse(self, fragment: TextFragment, wanted: Wanted) -> Parsed:
        return parse_json(fragment.content.texts[0], wanted)

    def parse_run(self, fragments: list[TextFragment], wanted: Wanted) -> Iterable[Parsed]:
        """pyarrow starts a thread for each call."""
        texts = [fragment.content.texts[0] for fragment in fragments]
        if not (columns := _text_columns(texts, wanted)):
            return super().parse_run(fragments, wanted)
        spans = pairwise(offsets_of(list(map(len, texts))).tolist())
        return [Parsed({name: column[start:stop] for name, column in columns.items()}) for start, stop in spans]

    def columns_in(self, fragment: TextFragment) -> Iterator[str]:
        return keys_in(fragment.content.texts[0])


class JsonLinesFormat(JsonFormat):
    """JSON objects, taken to be one on each line where the file's start could mean either."""

    lines_expected = True


def is_json_lines(head: bytes, expected: bool) -> bool:
    r"""Whether a file holds a value a line. What is `expected` decides only where its start could be either.

    >>> is_json_lines(b'{"a": 1}\n{"a": 2}', False), is_json_lines(b'[{"a": 1}]', True)
    (True, False)
    """
    first, newline, rest = head.lstrip().partition(b"\n")
    first = first.rstrip()
    if first.startswith(b"["):
        opens_array = re.match(rb"\s*\[\s*(\{|\]\s*\Z)", head) and (first == b"[" or not rest.startswith(b"{"))
        return expected and not (opens_array or first.endswith(b"},"))
    if first == b"{":
        return False
    return expected or not newline or first.endswith(b"}") or rest.startswith(b"{")


class ValueScanner:
    """Finds the items of arrays, and objects that stand alone, by their brackets."""

    def __init__(self) -> None:
        self._in_array = False

    def __call__(self, text: bytes, final: bool) -> RecordBounds:
        starts: list[int] = []
        ends: list[int] = []
        position = _after(_GAP, text, 0)
        while position < len(text):
            if text[position] == b"[]"[self._in_array]:
                self._in_array, end = not self._in_array, position + 1
            else:
                try:
                    end = _value_end(text, position, final)
                except Damaged:
                    if not position:  # else what precedes it goes out first, and the next call starts on its line
                        raise
                    break
                if end < 0:
                    break
                starts.append(position)
                ends.append(end)
            position = _after(_GAP, text, end)
        if final and not text and self._in_array:
            raise Damaged("the JSON array is not closed")
        return scan_of(text, starts, ends, position)


def _after(pattern: re.Pattern[bytes], text: bytes, position: int) -> int:
    match = pattern.match(text, position)
    return match.end() if match else position


def _value_end(text: bytes, start: int, final: bool) -> int:
    """Where the value ends, or -1 if that takes more text."""
    position, depth = start, 0
    if text[start] in b"[{":
        while position < len(text) and text[position] != ord('"'):
            depth += 1 if text[position] in b"[{" else -1
            if not depth:
                return position + 1
            position = _after(_TO_BRACKET, text, position + 1)
    else:
        position = _after(_SCALAR, text, start)
        if position > start and (final or position < len(text)):
            return position
    if position < len(text) and not _OPEN_STRING.match(text, position):
        raise Damaged("not valid JSON: its quotes or brackets do not pair up")
    if final:
        raise Damaged("not valid JSON: the file ends inside this record")
    return -1


def parse_json(text: TextBlock, wanted: Wanted) -> Parsed:
    if columns := _text_columns([text], wanted):
        return Parsed(columns)
    parsed, whole = Parsed(faults=unreadable(text)), "record" in wanted.values()
    return columns_of(_objects(text, None if whole else tuple(wanted), parsed.faults), wanted, parsed)


def columns_of(records: list[dict[str, Any]], wanted: Wanted, parsed: Parsed) -> Parsed:
    good = len(records) - len(parsed.faults)
    keys = set().union(*records) if "optional" in wanted.values() else set()
    for name, how in wanted.items():
        if how == "optional" and name not in keys and "." not in name:  # as most of those that are only watched are
            parsed.columns[name] = [None] * len(records)
            continue
        if how == "record":
            values: list[Any] = list(records)
        elif "." in name:
            values = [pick(record, name) for record in records]
        else:
            values = [record.get(name, ABSENT) for record in records]
        absent = [index for index, value in enumerate(values) if value is ABSENT]
        for index in absent:
            values[index] = None
            if how not in ("optional", "tested"):
                parsed.faults.setdefault(index, f"the record has no {name!r}")
        if how != "optional" and good and len(absent) == len(values):
            parsed.lacking.add(name)
        parsed.columns[name] = strings(_encoded(values, name, parsed.faults)) if how == "text" else values
    return parsed


def _text_columns(texts: list[TextBlock], wanted: Wanted) -> dict[str, RecordColumn] | None:
    """The columns, without a Python object for any record, if every line is an object with a string for each."""
    if not all(how == "text" and "." not in name for name, how in wanted.items()):
        return None
    if not all(map(_has_an_object_a_line, texts)):
        return None
    parts = [text.data for text in texts]
    data = parts[0] if len(parts) == 1 else np.concatenate(parts, out=pooled(sum(map(len, parts)), np.uint8))
    schema = pa.schema([(name, pa.large_string()) for name in wanted])
    try:
        table = pyarrow.json.read_json(
            pa.BufferReader(pa.py_buffer(data)),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1),
            pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="ignore"),
        )
        table.validate(full=True)  # it turns a lone surrogate into invalid UTF-8
    except pa.ArrowException:
        return None
    if len(table) != sum(map(len, texts)) or any(
        column.null_count or column.num_chunks != 1 for column in table.columns
    ):
        return None
    return {name: table[name].chunk(0) for name in wanted}


def _has_an_object_a_line(text: TextBlock) -> bool:
    """A line that is closed by braces holds at least one whole object, so equal counts then mean exactly one each."""
    if unreadable(text) or np.any(text.ends - text.starts >= _ARROW_LINE_BYTES) or np.any(np.diff(text.lines) == 0):
        return False
    return bool(((text.data[text.starts] == ord("{")) & (text.data[text.ends - 1] == ord("}"))).all())


def pick(record: dict[str, Any], name: str) -> Any:
    """A key's value, where a key with a dot in it wins over a nested one.

    >>> pick({"a": {"b": 1}}, "a.b"), pick({"a": {"b": 1}, "a.b": 2}, "a.b"), pick({"a": None}, "a.b")
    (1, 2, None)
    """
    for key, rest in _splits(name):
        value = record.get(key, ABSENT)
        if rest and value is not None:
            value = pick(value, rest) if isinstance(value, dict) else ABSENT
        if value is not ABSENT:
            return value
    return ABSENT


_splits = lru_cache(maxsize=256)(splits)


def keys_in(text: TextBlock) -> Iterator[str]:
    """The keys of a slice's first records, with one level of nested ones."""
    for record in text.part(0, 100).records():
        for key, value in _leniently(record)[0].items():
            yield key
            if isinstance(value, dict):
                yield from (f"{key}.{inner}" for inner in value)


def _encoded(values: list[Any], name: str, faults: dict[int, str]) -> list[Any]:
    try:
        return list(map(str.encode, values))
    except (TypeError, UnicodeEncodeError):
        values = [_without_surrogates(value) if isinstance(value, str) else value for value in values]
        for index, value in enumerate(values):
            if value is not None and not isinstance(value, str):
                hint = LIST_HINT if isinstance(value, list) else ""
                faults.setdefault(index, f"{name!r} is {_KINDS.get(type(value), type(value).__name__)}, not text{hint}")
        return [value.encode() if isinstance(value, str) else None for value in values]


@lru_cache(maxsize=16)
def _decoder(names: tuple[str, ...] | None) -> msgspec.json.Decoder[Any]:
    if names is None:
        return msgspec.json.Decoder(dict)
    keys = {key: Any for name in names for key, _ in splits(name)}
    return msgspec.json.Decoder(TypedDict("Record", keys, total=False))  # type: ignore[operator]


def _objects(text: TextBlock, names: tuple[str, ...] | None, faults: dict[int, str]) -> list[dict[str, Any]]:
    decode = _decoder(names).decode
    objects = []
    for index, record in enumerate(text.records()):
        try:
            objects.append({} if index in faults else decode(record))
        except (msgspec.DecodeError, RecursionError, ValueError):
            value, fault = _leniently(record)
            objects.append(value)
            if fault:
                faults[index] = fault
    return objects


def _leniently(record: memoryview) -> tuple[dict[str, Any], str | None]:
    """What Python's `json` writes and msgspec refuses: NaN, Infinity and lone surrogates. Or else the fault."""
    try:
        line = str(record, "utf-8").removeprefix("\ufeff")  # files joined by `cat` keep their marks
        value = json.loads(line)
        if not isinstance(value, dict):
            return {}, f"the record is {_KINDS.get(type(value), 'null')}, not a JSON object"
        return _without_surrogates(value) if "\\ud" in line or "\\uD" in line else value, None
    except json.JSONDecodeError as error:
        where = f"its line {error.lineno}, column {error.colno}" if error.lineno > 1 else f"column {error.colno}"
        return {}, f"not valid JSON: {error.msg.removesuffix(' at')} at {where}"
    except RecursionError:
        return {}, "the JSON is nested too deeply"
    except ValueError as error:
        return {}, f"not valid JSON: {str(error).partition(':')[0]}"


def _without_surrogates(value: Any) -> Any:
    if isinstance(value, str):
        return _SURROGATE.sub("\ufffd", value)
    if isinstance(value, list):
        return list(map(_without_surrogates, value))
    if isinstance(value, dict):
        return dict(zip(map(_without_surrogates, value), map(_without_surrogates, value.values()), strict=True))
    return value
