"""The interface of an input file format. `config/formats.py` has the table of those that exist."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from pkgutil import resolve_name
from typing import Any, Generic, NamedTuple, TypeVar

from raypack.config.formats import ALIGNED, FORMATS
from raypack.config.schema import SourceConfig
from raypack.core.chunk import RecordColumn, Wanted
from raypack.core.ragged import Int64Array
from raypack.errors import InputError
from raypack.read.find.search import MatchedFile, Search
from raypack.read.formats.columns import Parsed
from raypack.read.inputs import FileSet, InputFile, InputSource
from raypack.read.reader import FileReader

Content = TypeVar("Content")


class Fragment(NamedTuple, Generic[Content]):
    """Consecutive records of a file that are found and numbered, but not yet parsed. It must pickle."""

    places: Int64Array  # the low 40 bits of each record's example id; they rise, and no chunk size changes them
    content: Content  # whatever the format's `parse` needs
    nbytes: int  # of the content
    wording: str | None  # a template for `in_words`; for a part of a file it may be None, and `locate` is asked
    lines: Int64Array | None = None  # on which each record starts, if the wording needs that
    has_fault: bool = False  # it stands for damage, which may hide any number of records
    done: float = 0.0  # the share of the file, or of the part that was asked for, that is read after it
    number: int = 0  # of its file set within the source; this and the next are filled in by the caller
    file_set: FileSet = ()

    @property
    def size(self) -> int:
        """What it adds to a chunk. A record costs memory even if it is empty."""
        return max(self.nbytes, 8 * len(self.places))


class ReadRequest(NamedTuple):
    """What a format is asked to read."""

    file_set: FileSet
    source: InputSource
    step: int  # the bytes that a fragment should roughly have
    part: range | None = None  # bytes or row groups, as `cut_points` offered; None for the whole file
    names: Sequence[str] | None = None  # the columns that will be parsed, if the others may be skipped


class RowGroupSize(NamedTuple):
    """A stretch of a file that can be read alone."""

    rows: int
    bytes: int  # uncompressed, but still encoded


CutPoints = bool | list[RowGroupSize]  # whether a file can be cut at any byte; or its row groups


class FileFormat(Generic[Content]):
    """How one kind of file becomes records. A subclass has no state, and needs `fragments`, `parse` and `hash`."""

    untyped = False  # every value is written as text, so "12" may be a number
    self_contained = False  # it has its own encoding or compression, so only reading tells how many chunks it gives
    compressible = True  # it can be read from inside a .gz or the like
    divisible = True  # a large file can give several chunks
    cuttable = False  # `cut_points` is worth asking, since workers may be able to read parts of a file
    part_unit = "bytes"  # what such a part is a range of
    wording: str | None = None  # a template for `in_words`, where a place can be told without reading the file

    def variant(self, source: SourceConfig) -> str | None:
        """The name of the format that takes over under these settings, if there is one."""
        return None

    def find(self, path: str, search: Search) -> Iterable[tuple[MatchedFile, str | None]]:
        """The files that one of a job's paths means under this format, each with its part in its file set."""
        return ((found, None) for found in sorted(search.expand(path)))

    def cut_points(self, reader: FileReader, source: InputSource) -> CutPoints:
        """The places at which a file that is too large for a chunk can be cut. A file without any is streamed."""
        return False

    def fragments(self, reader: FileReader, request: ReadRequest) -> Iterator[Fragment[Content]]:
        """The records in order. Of a range of bytes, those that start in it."""
        raise NotImplementedError

    def parse(self, fragment: Fragment[Content], wanted: Wanted) -> Parsed:
        """A fragment's columns. A record that cannot be parsed is a fault in the result, not an exception."""
        raise NotImplementedError

    def parse_run(self, fragments: list[Fragment[Content]], wanted: Wanted) -> Iterable[Parsed]:
        """`parse` for neighbouring fragments. A format whose parser has a cost for each call can take them at once."""
        return (self.parse(fragment, wanted) for fragment in fragments)

    def hash(self, hasher: Any, fragment: Fragment[Content], columns: list[RecordColumn] | None) -> None:
        """Feeds a fragment to a checksum that datasets store. `columns` are those that matter, or None for all."""
        raise NotImplementedError

    def columns_in(self, fragment: Fragment[Content]) -> Iterable[str]:
        """Names to suggest, for a format whose `parse` reports columns as `lacking`."""
        return ()

    def locate(self, file_set: FileSet, source: InputSource, places: list[int]) -> list[str]:
        """Each place in words that a user can follow, such as "line 12"."""
        return [in_words(self.wording or "record {number}", place, place + 1) for place in places]

    def line_count(self, reader: FileReader, source: InputSource) -> int | None:
        """The file's lines, blank ones included, if each of the others is one record."""
        return None


def in_words(wording: str, place: int, line: int) -> str:
    """A record's place for a message. The template may name `place`, `number` (which counts from 1) and `line`.

    >>> in_words("line {line}, record {number}", 0, 7)
    'line 7, record 1'
    """
    return wording.format(place=place, number=place + 1, line=line)


def format_named(name: str) -> FileFormat[Any]:
    if name not in FORMATS:
        raise InputError(f"This release of raypack cannot read the format {name!r}.")
    return _instance(FORMATS[name].reader)


def format_of(file: InputFile) -> FileFormat[Any]:
    return format_named(ALIGNED if file.is_aligned else file.format)


@cache
def _instance(reader: str) -> FileFormat[Any]:
    return resolve_name(reader)()
