"""The two layout stages: examples to bucketed segments, and those to compact rows."""

from dataclasses import dataclass

import numpy as np

from raypack.config.schema import Config
from raypack.core.chunk import Examples, Origin, RowTable
from raypack.core.field import Shape
from raypack.core.ragged import Int64Array
from raypack.core.trained import trained_tokens
from raypack.core.widths import cell_lengths, row_widths
from raypack.layout.arrange import arrange
from raypack.layout.fit import fit
from raypack.layout.gather import gather
from raypack.layout.segments import Segments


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
