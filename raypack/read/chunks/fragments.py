"""Files of any format as one stream of fragments."""

from collections.abc import Iterator, Sequence
from typing import Any

from raypack.read.chunks.plan import FileSpan
from raypack.read.formats.base import Fragment, ReadRequest, format_of
from raypack.read.inputs import InputSource
from raypack.read.reader import opened


def fragments_of(
    extent: FileSpan, source: InputSource, step: int, names: Sequence[str] | None = None
) -> Iterator[Fragment[Any]]:
    """Fragments of about `step` bytes. A format may skip the columns that cannot hold any of `names`."""
    readers = opened([file_set[0] for file_set in extent.file_sets])
    for number, (reader, file_set) in enumerate(zip(readers, extent.file_sets, strict=True), extent.number):
        request = ReadRequest(file_set, source, step, extent.part, names)
        for fragment in format_of(reader.file).fragments(reader, request):
            yield fragment._replace(number=number, file_set=file_set)
