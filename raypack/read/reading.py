"""Reads a chunk's records: parses, samples and counts them."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from raypack.config.schema import SourceConfig
from raypack.core.account import Counts
from raypack.core.chunk import Origin, RecordColumn, Records, Wanted
from raypack.core.ragged import Int64Array
from raypack.errors import FindingError
from raypack.read.chunks.cutting import Chunk
from raypack.read.chunks.fragments import fragments_of
from raypack.read.chunks.places import LineMap
from raypack.read.chunks.plan import FileSpan
from raypack.read.fan_out import HALF
from raypack.read.formats.base import Fragment, format_of
from raypack.read.formats.columns import Parsed, joined, missing_column
from raypack.read.formats.tables import parse_table
from raypack.read.inputs import InputSource, path_of
from raypack.read.limits import MIB, PLACE_BITS
from raypack.read.selection import Candidates, Selection

LARGE_INPUT_RECORDS = 1000
RUN_BYTES = 3 * MIB  # parsed at a time
SEARCH_BYTES = 64 * MIB  # how far into a JSON file a key is sought before it counts as a wrong name


def read(chunk: Chunk, selection: Selection) -> Records:
    """The chunk's good records. It adds to `chunk.origin`, so a chunk is read once."""
    origin, reading, asked = chunk.origin, chunk.reading, selection.asked
    fragments: Iterable[Fragment[Any]]
    if isinstance(chunk.content, FileSpan):
        fragments = fragments_of(chunk.content, reading.source, MIB, None if selection.mapper else list(asked))
    else:
        fragments = chunk.content

    parts: dict[str, list[RecordColumn]] = {name: [] for name in asked}
    id_parts, line_parts, untyped = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)], [np.zeros(0, bool)]
    whole, hashed = Parsed(), selection.hashed
    damage: list[int] = []
    known: set[tuple[int, str]] = set()
    count, hasher = 0, xxhash.xxh3_64(bytes([origin.last]))
    for fragment, parsed in _parsed(fragments, asked):
        slot = reading.first_slot + fragment.number
        format = format_of(fragment.file_set[0])
        of_file = xxhash.xxh3_64()
        both = _TwoHashers(hasher, of_file)
        both.update(np.ascontiguousarray(fragment.places).data)
        format.hash(both, fragment, None if selection.mapper else [parsed.columns[name] for name in hashed])
        origin.file_checksums[fragment.number] = origin.file_checksums.get(fragment.number, 0) + of_file.intdigest()
        untyped.append(np.full(len(fragment.places), format.untyped))
        if not count:
            origin.untyped = format.untyped
        origin.can_fan_out &= fragment.file_set[0].size < HALF
        origin.semicolons |= parsed.semicolons
        for name in asked:
            if name in parsed.lacking and (slot, name) not in known:
                _require_key(reading.source, name, fragment)
            if name in parsed.lacking or len(parsed.faults) < len(fragment.places):
                known.add((slot, name))
            if len(fragment.places):
                parts[name].append(parsed.columns[name])
        whole.faults |= {count + index: reason for index, reason in parsed.faults.items()}
        whole.culprits |= {count + index: file for index, file in parsed.culprits.items()}
        id_parts.append(fragment.places | slot << PLACE_BITS)
        line_parts.append(fragment.places if fragment.lines is None else fragment.lines)
        if fragment.wording is None:
            origin.cut_from = fragment.file_set, reading.source
        elif slot not in origin.slots:
            origin.slots[slot] = path_of(fragment.file_set), fragment.wording
        if fragment.has_fault:
            damage += range(count, count + len(fragment.places))
        count += len(fragment.places)
        if fragment.has_fault and not origin.skip_bad:
            break

    ids = np.concatenate(id_parts)
    if not origin.cut_from:
        origin.line_map = LineMap.of(ids, np.concatenate(line_parts))
    chosen = reading.sample(ids)
    origin.checksum = hasher.hexdigest()
    chosen[damage] = True  # damage may hide many records, so no sample passes it by
    unjoined = {name: parts[name] for name in selection.tested}
    whole.columns = {name: joined(parts.pop(name), how == "text") for name, how in asked.items()}
    return selection.records(Candidates(origin, ids, whole, chosen, np.concatenate(untyped), unjoined))


class _TwoHashers(NamedTuple):
    """Feeds a chunk's checksum and a file's. An append checks an old file alone, since its neighbours may be gone."""

    first: Any
    second: Any

    def update(self, data: Any) -> None:
        self.first.update(data)
        self.second.update(data)


def _parsed(fragments: Iterable[Fragment[Any]], wanted: Wanted) -> Iterator[tuple[Fragment[Any], Parsed]]:
    """Each fragment with its columns. Nothing is read ahead of damage, at which the job may stop."""
    for _, of_one_file in groupby(fragments, lambda fragment: fragment.number):
        while run := list(_next_run(of_one_file)):
            yield from zip(run, format_of(run[0].file_set[0]).parse_run(run, wanted), strict=True)


def _next_run(fragments: Iterator[Fragment[Any]]) -> Iterator[Fragment[Any]]:
    size = 0
    for fragment in fragments:
        yield fragment
        if (size := size + fragment.size) >= RUN_BYTES or fragment.has_fault:
            return


def records_from_table(table: pa.Table, selection: Selection, origin: Origin, ids: Int64Array) -> Records:
    """A table of a user's own Dataset, under the same rules as a Parquet file."""
    parsed, every = parse_table(table, selection.asked, "The dataset"), np.ones(len(table), bool)
    return selection.records(Candidates(origin, np.asarray(ids), parsed, every, np.zeros(len(table), bool)))


def check_bad_share(counts: Counts, source: SourceConfig, name: str = "input") -> None:
    """Fail if more than `max_bad_share` of a large source's records were skipped."""
    seen = counts.records_read + counts.records_repeated + counts.records_added - counts.records_dropped["sampled_out"]
    bad = counts.records_dropped["bad_record"]
    if counts.records_read >= LARGE_INPUT_RECORDS and bad and bad / seen > source.max_bad_share:
        raise FindingError(
            f"{name}: {bad:,} of {seen:,} records ({bad / seen:.2%}) are bad, over the limit of "
            f"{source.max_bad_share * 100:g}%.\nMend the input, or raise input.max_bad_share."
        )


def _require_key(source: InputSource, name: str, lacking: Fragment[Any]) -> None:
    """Tell records that lack a key from a wrong name, by the file's start, which no chunk size changes."""
    file, searched = lacking.file_set[0], 0
    for fragment in fragments_of(FileSpan(0, [lacking.file_set], file.size, True), source, MIB):
        if len(format_of(file).parse(fragment, {name: "any"}).faults) < len(fragment.places):
            return
        searched += fragment.size
        if searched > SEARCH_BYTES:
            break
    raise missing_column(file.name, name, format_of(file).columns_in(lacking))
