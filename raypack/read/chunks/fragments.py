"""A file of any format as a stream of fragments: records that are found and numbered, but not yet parsed."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from raypack.core.ragged import Int64Array
from raypack.read.chunks.plan import Extent
from raypack.read.chunks.ranges import range_slices, with_block_places
from raypack.read.formats.aligned import aligned_slices
from raypack.read.formats.csv_records import Dialect, find_dialect
from raypack.read.formats.encoding import open_text
from raypack.read.formats.json_records import ValueScanner, is_json_lines
from raypack.read.formats.slices import Slice, scan_lines, slices
from raypack.read.formats.tables import TableSlice, arrow_batches, parquet_batches
from raypack.read.formats.text_records import DocumentScanner, SeparatedScanner
from raypack.read.inputs import FileSet, InputSource
from raypack.read.reader import FileReader, opened

# How a record's place is put into words. `block`: its line is not known until someone counts from the file's start.
PlaceKind = Literal["line", "block", "item", "row", "document"]


class Fragment(NamedTuple):
    number: int  # of its file set, within the source
    file_set: FileSet
    places: Int64Array
    unit: PlaceKind
    texts: tuple[Slice, ...] = ()  # one for each file of the set
    table: TableSlice | None = None
    dialect: Dialect | None = None
    done: float = 0.0  # the share of its file set, or of the chosen part, that is read after it

    @property
    def has_fault(self) -> bool:
        return bool(self.table and self.table.fault) or any(text.fault for text in self.texts)

    @property
    def size(self) -> int:
        """What it adds to a chunk. A record costs memory even if it is empty."""
        typed = self.table.data.nbytes if self.table and self.table.data is not None else 0
        return max(typed + sum(len(text.data) for text in self.texts), 8 * len(self.places))


def fragments_of(
    extent: Extent, source: InputSource, step: int, names: Sequence[str] | None = None
) -> Iterator[Fragment]:
    """Fragments of about `step` bytes. Parquet columns that cannot hold any of `names` are not read."""
    if extent.file_sets[0][0].column:
        for number, file_set in enumerate(extent.file_sets, extent.number):
            for texts, done in aligned_slices(file_set, source.encoding, step):
                yield Fragment(number, file_set, texts[0].lines - 1, "line", texts, done=done)
        return
    for number, reader in enumerate(opened([file_set[0] for file_set in extent.file_sets]), extent.number):
        file = reader.file
        if file.format in ("parquet", "arrow"):
            if file.size == 0:
                continue
            is_arrow = file.format == "arrow"
            for table in arrow_batches(reader, step) if is_arrow else parquet_batches(reader, step, extent.part, names):
                yield Fragment(
                    number,
                    (file,),
                    np.arange(table.first, table.first + table.rows),
                    "row",
                    table=table,
                    done=table.done,
                )
        elif extent.part:
            for text, places in range_slices(reader, extent.part.start, extent.part.stop):
                yield Fragment(number, (file,), places, "block", (text,))
        else:
            yield from _text_fragments(number, reader, source, step)


def _text_fragments(number: int, reader: FileReader, source: InputSource, step: int) -> Iterator[Fragment]:
    file = reader.file
    head, blocks, offset, progress = open_text(reader, source.encoding)
    unit: PlaceKind = "line"
    dialect = None
    if file.format == "documents":
        unit, found = "document", _counted(slices(blocks, DocumentScanner(), step, by_line=False))
    elif file.format == "separated":
        found = _counted(slices(blocks, SeparatedScanner(source.separator or ""), step, by_line=False))
    elif file.format in ("csv", "tsv"):
        dialect = find_dialect(file.name, head, file.format, source)
        found = _counted(_below_header(slices(blocks, dialect.scan, step), dialect.header_line))
    elif file.format == "lines" or is_json_lines(head, file.format):
        lines = slices(blocks, scan_lines, step, offset or 0)
        found = _counted(lines) if offset is None else with_block_places(lines)
    else:
        unit, found = "item", _counted(slices(blocks, ValueScanner(), step, by_line=False))
    for text, places in found:
        yield Fragment(number, (file,), places, unit, (text,), dialect=dialect, done=progress.share_before(text.end))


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
