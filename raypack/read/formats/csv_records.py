"""CSV and TSV, where every value is a string.

The `csv` module and pyarrow both end a line at a bare CR and let one stray quote swallow the lines after it, and
neither says where a record starts.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import islice
from typing import NamedTuple

import numpy as np

from raypack.core.chunk import OTHERS, Wanted
from raypack.errors import InputError
from raypack.read import limits
from raypack.read.formats.base import ReadRequest
from raypack.read.formats.columns import Parsed, missing_column, strings
from raypack.read.formats.encoding import open_lines
from raypack.read.formats.slices import RecordBounds, TextBlock, scan_lines, scan_of, slices
from raypack.read.formats.text_base import BY_LINE, TextFormat, TextFragment, numbered
from raypack.read.formats.text_records import unreadable
from raypack.read.inputs import InputSource
from raypack.read.reader import FileReader

HEADER_WITHIN_ROWS = 50

_DELIMITERS = (b",", b";", b"\t", b"|")
_NO_DELIMITER = b"\xff"  # for a single column: UTF-8 has no such byte
_INSIDE_QUOTES = rb'(?:[^"]++|"")*+'


class CsvFormat(TextFormat):
    """Rows of delimited values below a header."""

    untyped = True
    tabs_expected = False

    def fragments(self, reader: FileReader, request: ReadRequest) -> Iterator[TextFragment]:
        stream = open_lines(reader, request.source.encoding)
        dialect = find_dialect(reader.file.name, stream.head, self.tabs_expected, request.source)
        rows = _below_header(slices(stream.blocks, dialect.scan, request.step), dialect.header_line)
        return numbered(rows, stream, BY_LINE, dialect)

    def parse(self, fragment: TextFragment, wanted: Wanted) -> Parsed:
        return parse_csv(fragment.content.texts[0], fragment.content.dialect, wanted, fragment.file_set[0].name)


class TsvFormat(CsvFormat):
    """Rows of delimited values, for which a tab is tried first."""

    tabs_expected = True


def _below_header(found: Iterable[TextBlock], header_line: int) -> Iterator[TextBlock]:
    """The header's slice stays even if that empties it, so that its columns are checked."""
    for text in found:
        above = 0 if text.fault else int(np.searchsorted(text.lines, header_line, side="right"))
        yield text.part(above, len(text)) if above else text


class _Patterns(NamedTuple):
    """The regular expressions that split the rows of one CSV dialect."""

    record: re.Pattern[bytes]  # with its line end
    unfinished: re.Pattern[bytes]  # a record that is cut off
    value: re.Pattern[bytes]  # with the delimiter before it


@lru_cache
def _patterns(delimiter: bytes, bare_quotes: bool) -> _Patterns:
    mark = re.escape(delimiter)
    quoted = b' *+"' + _INSIDE_QUOTES + b'" *+(?=' + mark + rb"|\r?\n|\r?\Z)"
    plain = (b"" if bare_quotes else b'(?! *+")') + b"[^" + mark + rb"\n]*+"
    value = b"(?>" + quoted + b"|" + plain + b")"
    before = b"(?:" + value + mark + b")*+"
    return _Patterns(
        re.compile(before + value + rb"\r?(?:\n|\Z)"),
        re.compile(before + b' *+"' + _INSIDE_QUOTES + rb"\Z"),
        re.compile(mark + b"(?:(" + quoted + b")|(" + plain + b"))"),
    )


@dataclass(frozen=True)
class Dialect:
    """A CSV file's delimiter, quoting and header."""

    delimiter: bytes
    bare_quotes: bool  # TSV: a quote is text, unless it is plainly there to protect a value
    header: tuple[str, ...] = ()
    header_line: int = 0
    quotes_all: bool = False  # the header is quoted, so quotes around a value are never text
    padded: bool = False  # spaces follow every delimiter
    lookalike_line: int = 0  # the first line that spells a wanted column's name, but lies below records

    def scan(self, text: bytes, final: bool) -> RecordBounds:
        blank = b" \t\r" + self.delimiter.replace(_NO_DELIMITER, b"")
        if b'"' not in text:
            return scan_lines(text, final, blank)
        starts, ends, used = [], [], 0
        for start, used in self._rows(text, final):
            row = text[start:used].removesuffix(b"\n").removesuffix(b"\r")
            if row.strip(blank):
                starts.append(start)
                ends.append(start + len(row))
        return scan_of(text, starts, ends, used)

    def _rows(self, text: bytes, final: bool) -> Iterator[tuple[int, int]]:
        patterns = _patterns(self.delimiter, self.bare_quotes)
        stop = len(text) if final else text.rfind(b"\n") + 1
        start = 0
        while start < stop:
            end = text.find(b"\n", start) + 1 or stop
            if text.find(b'"', start, end) >= 0 and patterns.unfinished.match(text, start, end):
                if not final and patterns.unfinished.match(text, start, stop):
                    if len(text) - start <= limits.MAX_RECORD_BYTES or not self.bare_quotes:
                        return
                elif (match := patterns.record.match(text, start, stop)) and self._is_one_record(match[0]):
                    end = match.end()
            yield start, end
            start = end

    def _is_one_record(self, lines: bytes) -> bool:
        """Whether lines that quotes seem to join are one record, rather than records with stray quotes."""
        if not self.bare_quotes or not self.header:
            return True
        rows = [row for row in lines.split(b"\n") if row.strip()]
        whole = sum(row.count(self.delimiter) + 1 == len(self.header) for row in rows)
        if whole == len(rows) and not self.quotes_all:
            return False
        return len(self.values(lines.rstrip(b"\r\n")) or ()) == len(self.header)

    def values(self, row: bytes) -> list[bytes] | None:
        """A row's values, or None if its quotes do not pair up."""
        if b'"' not in row:
            values = row.split(self.delimiter)
            return [value.strip(b" ") for value in values] if self.padded else values
        patterns = _patterns(self.delimiter, self.bare_quotes)
        if not patterns.record.fullmatch(row):
            return None
        values = [
            self._unquoted(quoted) if quoted else plain.strip(b" ") if self.padded else plain
            for quoted, plain in patterns.value.findall(self.delimiter + row)
        ]
        if self.bare_quotes and len(values) < len(self.header) and b"\n" not in row:
            return row.split(self.delimiter)  # one value opens a quote and a later one closes it
        return values

    def _unquoted(self, quoted: bytes) -> bytes:
        inside = quoted.strip(b" ")[1:-1]
        needs_quotes = b'"' in inside or b"\n" in inside or b"\r" in inside or self.delimiter in inside
        if self.bare_quotes and self.header and not (self.quotes_all or needs_quotes):
            return quoted
        return inside.replace(b'""', b'"').replace(b"\r\n", b"\n")


def _key(name: str) -> str:
    return " ".join(name.split()).casefold()


def find_dialect(where: str, head: bytes, tabs: bool, source: InputSource) -> Dialect:
    """The delimiter and header under which most of the job's columns appear."""
    delimiters = (
        [source.delimiter.encode()]
        if source.delimiter
        else sorted(_DELIMITERS, key=lambda mark: tabs and mark != b"\t")
    )
    if source.header:
        return _without_header(head, delimiters, source.header, tabs)
    keys = set(map(_key, source.columns))
    best: tuple[tuple[int, ...], Dialect, list[bytes]] | None = None
    lookalike_line = 0
    for delimiter in delimiters:
        dialect = Dialect(delimiter, bare_quotes=delimiter == b"\t")
        scan, rows, table = _first_rows(dialect, head)
        for index, names in enumerate(table[:HEADER_WITHIN_ROWS]):
            matches = len(keys.intersection(map(_key, names)))
            usual = Counter(map(len, table[index + 1 :])).most_common(1)
            fits = not usual or usual[0][0] == len(names)
            if index and not matches:
                continue
            if index and not _is_below_titles(
                table, index, scan.lines[index] > scan.lines[index - 1] + 1, matches, fits
            ):
                lookalike_line = lookalike_line or int(scan.lines[index]) + 1
                continue
            score = (matches, fits and len(names) > 1, -index, len(names))
            if best is None or score > best[0]:
                found = replace(dialect, header=tuple(names), header_line=int(scan.lines[index]) + 1)
                best = score, found, rows[index:]
    if best is None:
        return Dialect(b",", bare_quotes=False)
    dialect, rows = replace(best[1], lookalike_line=lookalike_line), best[2]
    if b"\r" in rows[0].rstrip() and b"\n" not in rows[0]:  # open_lines passes a file that also has an LF somewhere
        raise InputError(f"{where}, line {dialect.header_line}: lines end in CR alone. Save the file with LF or CRLF.")
    quotes_all = rows[0].lstrip().startswith(b'"')
    if len(dialect.header) <= 1:
        return replace(dialect, delimiter=_NO_DELIMITER, bare_quotes=tabs, quotes_all=quotes_all)
    sample = [re.sub(b'"' + _INSIDE_QUOTES + b'"', b"", row) for row in rows[:20]]
    padded = all(value[:1] in b" " for row in sample for value in row.split(dialect.delimiter)[1:])
    return replace(dialect, quotes_all=quotes_all, padded=padded and dialect.delimiter + b" " in sample[0])


def _is_below_titles(table: list[list[str]], index: int, after_gap: bool, matches: int, fits: bool) -> bool:
    """Whether the rows above a row that spells `matches` of the wanted columns are titles, and not records.

    A title is narrower than a header, or mostly empty. The last may be as wide, since one row makes no table.
    `fits` says that most rows below are as wide as this one.
    """

    def filled(row: list[str]) -> int:
        return sum(bool(value.strip()) for value in row)

    names = table[index]
    *earlier, last = (len(row) >= filled(names) and 2 * filled(row) > filled(names) for row in table[:index])
    if any(earlier) or (last and not after_gap and matches == 1):
        return False
    # Several lines without a delimiter may be a single column, in which this row is a text with a comma.
    return index == 1 or matches > 1 or (fits and index + 1 < len(table))


def _first_rows(dialect: Dialect, head: bytes) -> tuple[RecordBounds, list[bytes], list[list[str]]]:
    scan = dialect.scan(head, True)
    rows = [head[start:end] for start, end in islice(zip(scan.starts, scan.ends, strict=True), 2 * HEADER_WITHIN_ROWS)]
    return scan, rows, [[value.decode(errors="replace") for value in dialect.values(row) or []] for row in rows]


def _without_header(head: bytes, delimiters: Sequence[bytes], header: tuple[str, ...], tabs: bool) -> Dialect:
    """The delimiter that gives most rows the named columns. A first row with their names is a header after all."""
    dialects = [Dialect(mark, mark == b"\t", header) for mark in delimiters]
    if len(header) == 1:
        dialects = [Dialect(_NO_DELIMITER, tabs, header)]
    dialect = max(dialects, key=lambda one: sum(len(row) == len(header) for row in _first_rows(one, head)[2]))
    scan, _, table = _first_rows(dialect, head)
    named = table and list(map(_key, table[0])) == list(map(_key, header))
    return replace(dialect, header_line=int(scan.lines[0]) + 1) if named else dialect


def parse_csv(text: TextBlock, dialect: Dialect, wanted: Wanted, where: str) -> Parsed:
    indices = {
        name: _index(name, how == "optional" or bool(text.fault), dialect, where)
        for name, how in wanted.items()
        if how != "record" and name != OTHERS
    }
    parsed = Parsed(faults=unreadable(text), semicolons=dialect.delimiter == b";")
    width = len(dialect.header)
    header = f"the header on line {dialect.header_line}" if dialect.header_line else "input.columns"
    named = max((index + 1 for index, name in enumerate(dialect.header) if name.strip()), default=0)
    data = text.data.tobytes()
    rows: list[Sequence[bytes | None]] = []
    for index, (start, end) in enumerate(zip(text.starts.tolist(), text.ends.tolist(), strict=True)):
        values = dialect.values(data[start:end])
        if values is None:
            parsed.faults.setdefault(index, 'a quoted value is not closed, or has a quote that is not doubled ("")')
        elif len(values) != width and (len(values) < named or any(map(bytes.strip, values[width:]))):
            fault = f"the row has {len(values)} values, but {header} has {width}"
            parsed.faults.setdefault(index, fault)
        rows.append([None] * width if values is None or index in parsed.faults else values)
    for name, column in indices.items():
        cells = [None] * len(rows) if column is None else [row[column] for row in rows]
        if wanted[name] == "text":
            parsed.columns[name] = strings(cells)
        else:
            parsed.columns[name] = [None if cell is None else cell.decode() for cell in cells]
    for name in wanted.keys() - indices.keys():
        header_names = [column.strip() for column in dialect.header]
        parsed.columns[name] = [
            {key: (cell or b"").decode() for key, cell in zip(header_names, row, strict=False) if key} for row in rows
        ]
    return parsed


def _index(name: str, optional: bool, dialect: Dialect, where: str) -> int | None:
    found = [index for index, column in enumerate(dialect.header) if column.strip() == name]
    found = found or [index for index, column in enumerate(dialect.header) if _key(column) == _key(name)]
    if len(found) > 1:
        raise InputError(f"{where}, line {dialect.header_line}: {len(found)} columns are called {name!r}. Rename one.")
    if not found and not optional:
        hint = " If that row is no header, name all the columns in input.columns."
        if dialect.lookalike_line > dialect.header_line:
            hint += (
                f" Line {dialect.lookalike_line} may be a header, but the rows above it look like records. If they are "
                "titles, delete them."
            )
        raise missing_column(where, name, dialect.header, hint)
    return found[0] if found else None
