"""A file of any format as a stream of pieces: records that are found and numbered, but not yet parsed."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from raypack.ragged import Int64Array
from raypack.read.aligned import aligned_slices
from raypack.read.csv_records import Dialect, find_dialect
from raypack.read.encoding import open_text
from raypack.read.inputs import Group, Source
from raypack.read.json_records import ValueScanner, is_json_lines
from raypack.read.plan import Span
from raypack.read.ranges import range_slices, with_block_places
from raypack.read.slices import Slice, scan_lines, slices
from raypack.read.stored import Stored, opened
from raypack.read.tables import Batch, arrow_batches, parquet_batches
from raypack.read.text_records import DocumentScanner

# How a record's place is put into words. `block`: its line is not known until someone counts from the file's start.
Unit = Literal["line", "block", "item", "row", "document"]


class Piece(NamedTuple):
    number: int  # of its group, within the source
    group: Group
    places: Int64Array
    unit: Unit
    texts: tuple[Slice, ...] = ()  # one for each file of the group
    batch: Batch | None = None
    dialect: Dialect | None = None

    @property
    def has_fault(self) -> bool:
        return bool(self.batch and self.batch.fault) or any(text.fault for text in self.texts)

    @property
    def size(self) -> int:
        """What it adds to a chunk. A record costs memory even if it is empty."""
        typed = self.batch.data.nbytes if self.batch and self.batch.data is not None else 0
        return max(typed + sum(len(text.data) for text in self.texts), 8 * len(self.places))


def pieces_of(span: Span, source: Source, step: int, names: Sequence[str] | None = None) -> Iterator[Piece]:
    """Pieces of about `step` bytes. Parquet columns that cannot hold any of `names` are not read."""
    if span.groups[0][0].column:
        for number, group in enumerate(span.groups, span.number):
            for texts in aligned_slices(group, source.encoding, step):
                yield Piece(number, group, texts[0].lines - 1, "line", texts)
        return
    for number, stored in enumerate(opened([group[0] for group in span.groups]), span.number):
        file = stored.file
        if file.format in ("parquet", "arrow"):
            if file.size == 0:
                continue
            is_arrow = file.format == "arrow"
            for batch in arrow_batches(stored, step) if is_arrow else parquet_batches(stored, step, span.part, names):
                yield Piece(number, (file,), np.arange(batch.first, batch.first + batch.rows), "row", batch=batch)
        elif span.part:
            for text, places in range_slices(stored, span.part.start, span.part.stop):
                yield Piece(number, (file,), places, "block", (text,))
        else:
            yield from _text_pieces(number, stored, source, step)


def _text_pieces(number: int, stored: Stored, source: Source, step: int) -> Iterator[Piece]:
    file = stored.file
    head, blocks, offset = open_text(stored, source.encoding)
    unit: Unit = "line"
    dialect = None
    if file.format == "documents":
        unit, found = "document", _counted(slices(blocks, DocumentScanner(), step, by_line=False))
    elif file.format in ("csv", "tsv"):
        dialect = find_dialect(file.name, head, file.format, source.columns)
        found = _counted(_below_header(slices(blocks, dialect.scan, step), dialect.header_line))
    elif file.format == "lines" or is_json_lines(head, file.format):
        lines = slices(blocks, scan_lines, step, offset or 0)
        found = _counted(lines) if offset is None else with_block_places(lines)
    else:
        unit, found = "item", _counted(slices(blocks, ValueScanner(), step, by_line=False))
    for text, places in found:
        yield Piece(number, (file,), places, unit, (text,), dialect=dialect)


def _below_header(found: Iterable[Slice], header_line: int) -> Iterator[Slice]:
    """The header's slice stays even if that empties it, so that its columns are checked."""
    for text in found:
        above = 0 if text.fault else int(np.searchsorted(text.lines, header_line, side="right"))
        yield text.part(above, len(text)) if above else text


def _counted(found: Iterable[Slice]) -> Iterator[tuple[Slice, Int64Array]]:
    done = 0
    for text in found:
        yield text, np.arange(done, done + len(text))
        done += len(text)
