"""The input divided into work items, as a function of the input and the config alone."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import NamedTuple

from raypack import files, randomness
from raypack.config.schema import Config
from raypack.read.encoding import open_text
from raypack.read.inputs import LINE_FORMATS, Group, InputFile, Inputs, Source
from raypack.read.json_records import is_json_lines
from raypack.read.limits import MIB
from raypack.read.stored import THREADS, Stored
from raypack.read.tables import RowGroup, row_groups

MOST_FILES = 2000  # in one run: each costs a request, and a name that every later stage carries
_LEAST_MIB, _MOST_MIB = 8, 64
_LEAST_ROW_BYTES = 16  # a Parquet row stored in fewer points into a dictionary, and its true size is unknown


class Pass(NamedTuple):
    """One pass over a source: what all its work items share."""

    source: Source
    repeat: int
    first_slot: int
    share: float  # of the records that it takes
    sample_key: int
    skip_bad: bool
    rename: dict[str, str]
    chunk_bytes: int


class Span(NamedTuple):
    """Consecutive groups read whole, or a part of one file."""

    number: int  # of the first group, within its source
    groups: Sequence[Group]
    stored_bytes: int
    streamed: bool
    part: range | None = None  # bytes, or Parquet row groups


class Work(NamedTuple):
    """What one `cut` call reads."""

    index: int  # type: ignore[assignment]
    reading: Pass
    span: Span

    @property
    def source(self) -> str:
        return self.reading.source.name

    @property
    def repeat(self) -> int:
        return self.reading.repeat

    @property
    def stored_bytes(self) -> int:
        return self.span.stored_bytes

    @property
    def streamed(self) -> bool:
        """Whether its chunks are found only by reading. If not, it is one chunk and `cut` does no I/O."""
        return self.span.streamed

    def describe(self) -> str:
        groups, part = self.span.groups, self.span.part
        words = " + ".join(file.name for file in groups[0])
        if len(groups) > 1:
            words += f" to {groups[-1][0].name} ({len(groups):,} files)"
        if part:
            unit = "row groups" if groups[0][0].format == "parquet" else "bytes"
            words += f", {unit} {part.start:,} to {part.stop - 1:,}"
        return words + (f", pass {self.repeat + 1}" if self.repeat else "")


def chunk_bytes(config: Config, inputs: Inputs) -> int:
    """`chunk_mb`, or a size that grows with the cube root of input size times row length: 20 MiB for 1 GB at 2,048."""
    if config.chunk_mb != "auto":
        return max(round(config.chunk_mb * MIB), 1)
    length = max(field.length or config.layout.length for field in config.fields.values() if field.kind != "value")
    volume = inputs.estimated_bytes * length
    return MIB * next((size for size in range(_LEAST_MIB, _MOST_MIB) if size**3 * 256_000_000 >= volume), _MOST_MIB)


def most_bytes(chunk_bytes: int) -> int:
    """How large a chunk may grow to save a small one beside it."""
    return chunk_bytes * 4 // 3


Layout = bool | list[RowGroup]  # whether a text file can be cut at any byte; or a Parquet file's row groups


def look_into(file: InputFile, encoding: str) -> Layout:
    with Stored(file) as stored:
        if file.format == "parquet":
            return row_groups(stored)
        stored.wanted_end = 0
        text = open_text(stored, encoding)
        return text.offset is not None and (file.format == "lines" or is_json_lines(text.head, file.format))


def plan_work(
    config: Config, inputs: Inputs, chunk_bytes: int, look: Callable[[InputFile, str], Layout] = look_into
) -> list[Work]:
    """Work items in input order. Only files that are too large for a chunk are opened, by `look`."""
    work: list[Work] = []
    slot = 0
    for source in inputs.sources:
        settings, groups = config.sources[source.name], inputs.groups[source.name]
        spans = list(_spans(groups, _layouts(groups, source.encoding, chunk_bytes, look), chunk_bytes))
        key = randomness.key("repeat", config.seed, source.name)
        skip_bad = settings.on_bad_record == "skip"
        for repeat in range(source.passes):
            share = min(source.repeat - repeat, 1.0)
            reading = Pass(source, repeat, slot, share, key, skip_bad, settings.rename, chunk_bytes)
            work += [Work(index, reading, span) for index, span in enumerate(spans, len(work))]
            slot += len(groups)
    return work


def _layouts(
    groups: list[Group], encoding: str, chunk_bytes: int, look: Callable[[InputFile, str], Layout]
) -> dict[int, Layout]:
    most = most_bytes(chunk_bytes)
    large = {
        number: file
        for number, (file, *_) in enumerate(groups)
        if file.estimated_bytes > most
        and not (file.compression or file.column)
        and file.format in (*LINE_FORMATS, "parquet")
    }
    if all(files.is_local(file.location) for file in large.values()):
        return {number: look(file, encoding) for number, file in large.items()}
    with ThreadPoolExecutor(THREADS) as pool:
        return dict(zip(large, pool.map(lambda file: look(file, encoding), large.values()), strict=True))


def _spans(groups: list[Group], layouts: dict[int, Layout], chunk_bytes: int) -> Iterator[Span]:
    most = most_bytes(chunk_bytes)
    sizes = [sum(file.estimated_bytes for file in group) for group in groups]
    for run in _runs(sizes, chunk_bytes):
        members = groups[run.start : run.stop]
        layout = layouts.get(run.start)
        if layout is True:
            yield from _byte_ranges(run.start, members[0], chunk_bytes)
        elif layout:
            yield from _row_group_runs(run.start, members[0], layout, chunk_bytes)
        else:
            stored = [file for group in members for file in group]
            # What a packed file expands to is unknown until it is read.
            packed = any(file.compression or file.column or file.format in ("parquet", "arrow") for file in stored)
            streamed = packed or (sizes[run.start] > most and stored[0].format != "documents")
            yield Span(run.start, members, sum(file.size for file in stored), streamed)


def _runs(sizes: Sequence[int], chunk_bytes: int) -> Iterator[range]:
    """Neighbours that fill about one chunk. One that is too large stands alone.

    >>> list(_runs([4, 4, 4, 4, 30, 1], 10))
    [range(0, 3), range(3, 4), range(4, 5), range(5, 6)]
    """
    most = most_bytes(chunk_bytes)
    start = total = 0
    for index, size in enumerate(sizes):
        if index > start and (total >= chunk_bytes or total + size > most or index - start == MOST_FILES):
            yield range(start, index)
            start, total = index, 0
        total += size
    if sizes:
        yield range(start, len(sizes))


def _byte_ranges(number: int, group: Group, chunk_bytes: int) -> Iterator[Span]:
    size = group[0].size
    count = max((size + chunk_bytes // 2) // chunk_bytes, 2)
    for start, end in pairwise(size * index // count for index in range(count + 1)):
        yield Span(number, (group,), end - start, False, range(start, end))


def _row_group_runs(number: int, group: Group, layout: list[RowGroup], chunk_bytes: int) -> Iterator[Span]:
    sizes = [max(row_group.bytes, 1) for row_group in layout]
    total, done = sum(sizes), 0
    for run in _runs(sizes, chunk_bytes):
        size = sum(sizes[run.start : run.stop])
        known = all(layout[index].bytes >= _LEAST_ROW_BYTES * layout[index].rows for index in run)
        stored_bytes = group[0].size * (done + size) // total - group[0].size * done // total
        yield Span(number, (group,), stored_bytes, size > most_bytes(chunk_bytes) or not known, run)
        done += size
