"""The two layout stages: examples to bucketed segments, and those to compact rows."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from raypack.config.schema import Config
from raypack.core.chunk import Examples, Origin, RowTable
from raypack.core.columns import columns_of
from raypack.core.field import IGNORE, Shape
from raypack.core.memory import pooled
from raypack.core.ragged import Int64Array, as_arrow, list_array, offsets_of
from raypack.core.trained import trained_tokens
from raypack.core.widths import cell_lengths, row_widths
from raypack.errors import ConfigError
from raypack.layout.arrange import Arrangement, arrange
from raypack.layout.fit import fit
from raypack.layout.segments import Segments

WORK_BITS, CHUNK_BITS, BATCH_BITS = 24, 18, 21


@dataclass
class Bucketed:
    """A chunk's segments, each with its bucket."""

    segments: Segments
    buckets: Int64Array  # each segment's index into `Shape.bucket_widths`; 0 where there are none

    @property
    def origin(self) -> Origin:
        return self.segments.pieces.origin


def bucket(examples: Examples, shape: Shape, config: Config) -> Bucketed:
    """Applies `too_long`, then puts each segment in the narrowest bucket that holds all its fields."""
    segments = fit(examples, shape, config)
    return Bucketed(segments, np.searchsorted(shape.bucket_widths[:-1], segments.lengths(shape).max(axis=1)))


def lay_out(bucketed: Bucketed, shape: Shape, config: Config) -> RowTable:
    """Pads or packs, forms batches, shuffles, and completes the chunk's account."""
    arrangement = arrange(bucketed.segments, bucketed.buckets, shape, config)
    table = gather(arrangement, shape, config.layout.concatenates)

    counts, segments = bucketed.origin.counts, arrangement.segments
    counts.segments += len(segments)
    counts.records_split += int(np.count_nonzero((segments.offsets[:-1] == 0) & (segments.offsets[1:] > 0)))
    counts.rows += table.num_rows
    counts.rows_lower_bound += arrangement.lower_bound
    if arrangement.batches is not None:
        counts.batches += int(arrangement.batches.max(initial=-1)) + 1
    for field in shape.fields:
        tokens, written = counts.of(field.name), len(segments.pieces.tokens[field.name].values)
        tokens.tokens_written += written
        tokens.tokens_trained += int(trained_tokens(field, table).sum())
    for field in shape.sequences:
        padding = row_widths(shape, field, table).sum() - cell_lengths(field, table).values.sum()
        counts.of(field.name).tokens_padding += int(padding)
    return RowTable(bucketed.origin, table)


def gather(arrangement: Arrangement, shape: Shape, concatenated: bool) -> pa.Table:
    """`concatenated` rows may end in the middle of any example, whatever its `too_long` policy."""
    order = np.argsort(arrangement.rows, kind="stable")
    rows = offsets_of(np.bincount(arrangement.rows))
    pieces = arrangement.segments.pieces.take(order)
    entries: dict[str, Any] = {"example_ids": pieces.ids, **pieces.values}
    if arrangement.batches is not None:
        entries["batch_id"] = batch_ids(pieces.origin.key, arrangement.batches)
    for field in shape.fields:
        tokens = pieces.tokens[field.name]
        entries |= {
            per_token.name: pieces.per_token[field.name, per_token.name].values.view(per_token.dtype)
            for per_token in field.per_token
        }
        entries_by_name = {
            "input_ids": tokens.values,
            "seq_lengths": tokens.lengths,
            **field.objective.entries(field, tokens),
        }
        if field.masked:
            entries_by_name["labels"] = labels = pooled(len(tokens.values), np.int32)
            labels[:] = IGNORE
            np.copyto(labels, tokens.values, where=pieces.trained[field.name].values)
        if field.too_long == "split" or concatenated:
            entries_by_name["example_offsets"] = arrangement.segments.offsets[order]
        entries |= {field.column(name): values for name, values in entries_by_name.items()}

    columns = {}
    for column in columns_of(shape, "compact", entries):
        values = entries[column.name]
        if isinstance(values, np.ndarray):
            values = as_arrow(values.astype(column.numpy_dtype, copy=False))
        edges = pieces.tokens[column.field.name].offsets[rows] if column.field and column.per == "token" else rows
        columns[column.name] = values if column.per == "row" else list_array(values, edges * (column.size or 1))
    return pa.table(columns)


def batch_ids(key: tuple[int, int], batches: Int64Array) -> Int64Array:
    """Ids that no other chunk has, and that rise with the chunk's key and then with the batch."""
    work, chunk = key
    if work >> WORK_BITS or chunk >> CHUNK_BITS:
        raise ConfigError("chunk_mb: the input has too many chunks to number their batches. Raise it.")
    if batches.max(initial=0) >> BATCH_BITS:
        raise ConfigError(f"chunk_mb: a chunk has over {1 << BATCH_BITS:,} batches. Lower it, or use larger batches.")
    return batches + ((work << CHUNK_BITS | chunk) << BATCH_BITS)
