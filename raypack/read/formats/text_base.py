"""What the text formats share: fragments made of slices, their checksum, and finding a record's line."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from raypack.core.chunk import RecordColumn
from raypack.core.ragged import Int64Array
from raypack.errors import RaypackError
from raypack.read.formats import ranges
from raypack.read.formats.base import FileFormat, Fragment, ReadRequest, in_words
from raypack.read.formats.encoding import Utf8Stream, open_text
from raypack.read.formats.slices import TextBlock, scan_lines, slices
from raypack.read.inputs import FileSet, InputFile, InputSource
from raypack.read.limits import MIB
from raypack.read.reader import FileReader

BY_LINE = "line {line}"


class TextContent(NamedTuple):
    """The content of a text format's fragment."""

    texts: tuple[TextBlock, ...]  # one for each file of the set
    dialect: Any = None  # what a format has learnt from the file's start; its `header` enters the checksum


TextFragment = Fragment[TextContent]


def text_fragment(places: Int64Array, content: TextContent, wording: str | None, done: float = 0.0) -> TextFragment:
    size, has_fault = sum(len(text.data) for text in content.texts), any(text.fault for text in content.texts)
    return Fragment(places, content, size, wording, content.texts[0].lines, has_fault, done)


def numbered(
    found: Iterable[TextBlock], stream: Utf8Stream, wording: str, dialect: Any = None
) -> Iterator[TextFragment]:
    """Fragments whose places count the records from the file's start."""
    count = 0
    for text in found:
        places, done = np.arange(count, count + len(text)), stream.progress.share_before(text.end)
        yield text_fragment(places, TextContent((text,), dialect), wording, done)
        count += len(text)


class TextFormat(FileFormat[TextContent]):
    """A format of text in any encoding, which may be compressed."""

    def hash(self, hasher: Any, fragment: TextFragment, columns: list[RecordColumn] | None) -> None:
        """Hashes a fragment's bytes, which is cheapest."""
        texts, dialect = fragment.content
        hasher.update(ascii(dialect and dialect.header).encode())
        for text in texts:
            hasher.update(text.data)

    def locate(self, file_set: FileSet, source: InputSource, places: list[int]) -> list[str]:
        if self.wording:
            return super().locate(file_set, source, places)
        words: dict[int, str] = {}
        with suppress(RaypackError):
            words.update(self._found(file_set, source, places))
        return [words.get(place) or self._roughly(file_set[0], place) for place in places]

    def _found(self, file_set: FileSet, source: InputSource, places: list[int]) -> Iterator[tuple[int, str]]:
        """Places with their words, one by one, so that those before a damaged stretch are kept."""
        with FileReader(file_set[0]) as reader:
            for fragment in self.fragments(reader, ReadRequest(file_set, source, MIB)):
                assert fragment.wording and fragment.lines is not None
                here = np.isin(fragment.places, places)
                for place, line in zip(fragment.places[here].tolist(), fragment.lines[here].tolist(), strict=True):
                    yield place, in_words(fragment.wording, place, line)
                if max(places) in fragment.places:
                    return

    def _roughly(self, file: InputFile, place: int) -> str:
        return f"record {place + 1}"


class LineBasedFormat(TextFormat):
    """A format with a record on each line, so that a plain UTF-8 file can be cut at any byte."""

    cuttable = True
    open = staticmethod(open_text)

    def has_a_record_a_line(self, head: bytes) -> bool:
        """Whether a file that starts so is laid out in lines. If not, `other_layout` reads it."""
        return True

    def other_layout(self, stream: Utf8Stream, step: int) -> Iterator[TextFragment]:
        raise NotImplementedError

    def cut_points(self, reader: FileReader, source: InputSource) -> bool:
        reader.wanted_end = 0
        stream = self.open(reader, source.encoding)
        return stream.offset is not None and self.has_a_record_a_line(stream.head)

    def line_count(self, reader: FileReader, source: InputSource) -> int | None:
        stream, count, last = self.open(reader, source.encoding), 0, b"\n"
        if not self.has_a_record_a_line(stream.head):
            return None
        for block in filter(None, stream.blocks):
            count, last = count + block.count(b"\n"), block[-1:]
        return count + (last != b"\n")

    def fragments(self, reader: FileReader, request: ReadRequest) -> Iterator[TextFragment]:
        if request.part:
            for text, places in ranges.range_slices(reader, request.part.start, request.part.stop):
                yield text_fragment(places, TextContent((text,)), None)
            return
        stream = self.open(reader, request.source.encoding)
        if not self.has_a_record_a_line(stream.head):
            yield from self.other_layout(stream, request.step)
        elif stream.offset is None:
            yield from numbered(slices(stream.blocks, scan_lines, request.step), stream, BY_LINE)
        else:
            for text, places in ranges.with_block_places(
                slices(stream.blocks, scan_lines, request.step, stream.offset)
            ):
                yield text_fragment(places, TextContent((text,)), BY_LINE, stream.progress.share_before(text.end))

    def _found(self, file_set: FileSet, source: InputSource, places: list[int]) -> Iterator[tuple[int, str]]:
        with FileReader(file_set[0]) as reader:
            if self.cut_points(reader, source):
                return iter(ranges.counted_lines(reader, set(places)).items())
        return super()._found(file_set, source, places)

    def _roughly(self, file: InputFile, place: int) -> str:
        block, record = divmod(place, ranges.BLOCK)
        if not block or file.compression:
            return super()._roughly(file, place)
        return f"near byte {block * ranges.BLOCK}" + (f", {record} records on" if record else "")
