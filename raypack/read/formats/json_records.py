"""JSON Lines, arrays and indented objects.

msgspec parses every record whole. As a shortcut, pyarrow reads slices in which each line has a string for each wanted
key, which takes about half the time. Python's own `json` would take two to three times as long as msgspec.
"""

import math
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import pairwise
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.json

from raypack.core.chunk import OTHERS, RecordColumn, Wanted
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
_TO_CONSTANT = re.compile(rb'((?:[^"NI-]++|-(?!I)|' + _STRING + rb")*+)(NaN|-?Infinity|.*)", re.DOTALL)
_NAN = "0.0e-99999"  # stands for NaN in a line that has been made standard JSON
_CONSTANTS = {b"NaN": f" {_NAN} ".encode(), b"Infinity": b" 1e999 ", b"-Infinity": b" -1e999 "}
# An escaped backslash or a surrogate pair, which are kept; or a surrogate on its own.
_ESCAPE = re.compile(rb"(\\\\|\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2})|\\ud[89a-f][0-9a-f]{2}", re.IGNORECASE)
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
    """The index at which a JSON value ends, or -1 if that takes more text."""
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
    parsed = Parsed(faults=unreadable(text))
    return columns_of(_objects(text, parsed.faults), wanted, parsed)


def columns_of(records: list[dict[str, Any]], wanted: Wanted, parsed: Parsed) -> Parsed:
    good = len(records) - len(parsed.faults)
    keys = set().union(*records) if "optional" in wanted.values() else set()
    for name, how in wanted.items():
        if name == OTHERS and not keys <= wanted.keys():
            parsed.columns[name] = records  # the selection takes out the columns that are read
            continue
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
    first = text.part(0, 100)
    for record in _objects(first, unreadable(first)):
        for key, value in record.items():
            yield key
            if isinstance(value, dict):
                yield from (f"{key}.{inner}" for inner in value)


def _encoded(values: list[Any], name: str, faults: dict[int, str]) -> list[Any]:
    try:
        return list(map(str.encode, values))
    except (TypeError, UnicodeEncodeError):
        values = [_SURROGATE.sub("\ufffd", value) if isinstance(value, str) else value for value in values]
        for index, value in enumerate(values):
            if value is not None and not isinstance(value, str):
                hint = LIST_HINT if isinstance(value, list) else ""
                faults.setdefault(index, f"{name!r} is {_KINDS.get(type(value), type(value).__name__)}, not text{hint}")
        return [value.encode() if isinstance(value, str) else None for value in values]


# Not a TypedDict of the wanted keys, whose decoder drops keys that are not ASCII.
_decode = msgspec.json.Decoder().decode
_decode_standardized = msgspec.json.Decoder(float_hook=lambda text: math.nan if text == _NAN else float(text)).decode


def _objects(text: TextBlock, faults: dict[int, str]) -> list[dict[str, Any]]:
    """Each record as a dict. A bad record gives an empty one, and goes into `faults`."""
    objects = []
    for index, record in enumerate(text.records()):
        value: Any = {}
        try:
            try:
                value = value if index in faults else _decode(record)
            except msgspec.DecodeError:
                value = _decode_standardized(_standardized(bytes(record)))
        except RecursionError:
            faults[index] = "the JSON is nested too deeply"
        except (msgspec.DecodeError, ValueError) as error:
            reason = re.sub(r"\((byte \d+)\)", r"near its \1", str(error).removeprefix("JSON is malformed: "))
            faults[index] = f"not valid JSON: {reason[:1].lower()}{reason[1:]}"
            if re.search(rb"\}[ \t]*\r\s*\{", record):
                faults[index] = "the file's lines end in CR alone, so they are read as one. Save it with LF or CRLF"
        if type(value) is not dict:
            faults[index], value = f"the record is {_KINDS.get(type(value), 'null')}, not a JSON object", {}
        objects.append(value)
    return objects


def _standardized(record: bytes) -> bytes:
    r"""The record as standard JSON. Python writes NaN, Infinity and lone surrogates, which the standard lacks.

    >>> print(_standardized(rb'["NaN \ud83d",-Infinity]').decode())
    ["NaN \ufffd", -1e999 ]
    """
    record = record.removeprefix("\ufeff".encode())  # files joined by `cat` keep their byte-order marks
    record = _ESCAPE.sub(lambda match: match[1] or rb"\ufffd", record)
    return _TO_CONSTANT.sub(lambda match: match[1] + _CONSTANTS.get(match[2], match[2]), record)
