"""A chunk of a written dataset's shards, as records that are tokenized already."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from raypack.core.checksums import digest
from raypack.core.chunk import Records
from raypack.core.compact import as_compact
from raypack.core.field import IGNORE, Field, Shape
from raypack.core.ragged import Ragged, offsets_of
from raypack.job.inherit import SourceShards
from raypack.read import Chunk, Selection
from raypack.read.chunks.plan import FileSpan
from raypack.read.formats.columns import Parsed, missing_column
from raypack.read.limits import PLACE_BITS
from raypack.read.selection import Candidates
from raypack.shards.reader import ShardReader
from raypack.store.examples import StoredExamples
from raypack.tokenize.examples import CUTS, TRAINED


def read_shards(chunk: Chunk, shards: SourceShards, shape: Shape, selection: Selection, by: Sequence[str]) -> Records:
    """`by` names what dedup and the validation split go by."""
    origin, reading, stored_fields = chunk.origin, chunk.reading, {field.name: field for field in shards.shape.fields}
    assert isinstance(chunk.content, FileSpan) and reading.source.inherited
    entries = [shards.entries[file.location] for (file,) in chunk.content.file_sets]
    tables = [as_compact(ShardReader(shards.folder, entry).read(), shards.shape) for entry in entries]
    examples = StoredExamples(pa.concat_tables(tables), shards.shape)
    origin.tokenized, origin.inherited = True, (reading.source.inherited, reading.first_slot)
    origin.checksum = digest([entry.rows_checksum or entry.checksum for entry in entries])

    columns = {name: examples.values(shards.names[name]) for name in shape.values}
    for field in shape.fields:
        stored = stored_fields[shards.names[field.name]]
        ids = examples.cells(stored)
        columns[field.name] = ids.to_arrow()
        if field.masked:
            trained = examples.cells(stored, "labels").values != IGNORE if stored.masked else np.ones_like(ids.values)
            columns[field.name + TRAINED] = Ragged(trained.astype(np.int32), ids.offsets).to_arrow()
        columns |= {per_token.name: examples.per_token(stored, per_token) for per_token in field.per_token}
        if field.pair:
            columns[field.column("pair_offsets")] = pa.array(examples.by_segment(stored.column("pair_offsets")).values)
        if stored.objective.rewrites_text:
            columns[CUTS] = _infilled_pieces(examples, ids, stored).to_arrow()
    for name in [name for name in by if name not in columns]:
        if name not in shards.shape.values:
            raise missing_column(
                f"by can name only the fields of a dataset, and {shards.folder}", name, shards.shape.values
            )
        columns[name] = examples.values(name)
    where_only = Selection(dict.fromkeys(columns, "any"), where=selection.where, date_format=selection.date_format)
    for name, *_ in selection.where:
        if name not in shards.shape.values:
            raise missing_column(
                f"input.where can test only value fields of a dataset, and {shards.folder}", name, shards.shape.values
            )
        columns[name] = examples.values(name)
    moved = examples.ids + ((reading.first_slot - reading.source.first_slot) << PLACE_BITS)
    return where_only.records(
        Candidates(origin, moved, Parsed(columns), reading.sample(moved), np.zeros(len(moved), bool))
    )


def _infilled_pieces(examples: StoredExamples, ids: Ragged, field: Field) -> Ragged:
    """The transformed examples keep their pieces."""
    firsts = ids.values.take(ids.offsets[:-1] + len(field.start_marker), mode="clip")
    lengths, transformed = examples.by_segment(field.column("seq_lengths")), firsts == field.objective.reserved_ids[0]
    starts = offsets_of(lengths.values)[:-1] - ids.offsets[:-1].repeat(lengths.lengths)
    return Ragged(starts[transformed.repeat(lengths.lengths)], offsets_of(lengths.lengths * transformed))
