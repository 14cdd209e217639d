"""How many tokens carry a loss, counted without building the labels."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from raypack.core.field import IGNORE, Field
from raypack.core.ragged import Int64Array, Ragged, offsets_of


def trained_tokens(field: Field, table: pa.Table) -> Int64Array:
    """For each compact row, how many of its tensor `labels` are not -100."""
    if not field.labelled or table.num_rows == 0:
        return np.zeros(table.num_rows, dtype=np.int64)
    if field.objective:
        return Ragged.from_arrow(table[field.column("label_counts")]).sums()
    rows = Ragged.from_arrow(table[field.column("seq_lengths")])
    lengths = rows.values.astype(np.int64)
    name = field.column("example_offsets")
    offsets = Ragged.from_arrow(table[name]).values if name in table.column_names else 0
    untrained = np.broadcast_to(field.untrained_head(offsets), lengths.shape)
    if field.masked or field.role == "tags":
        labels = Ragged.from_arrow(table[field.column("labels" if field.masked else "input_ids")]).values
        counts = count_after(Ragged(labels != IGNORE, offsets_of(lengths)), untrained)
    else:
        counts = np.maximum(lengths - untrained, 0)
    return Ragged(counts, rows.offsets).sums()


def label_counts(field: Field, segments: Ragged) -> Int64Array:
    """For each segment of a field with an objective: its labels, which are as many in every draw."""
    assert field.objective
    if field.spans:
        return replace(field, role="decoder").cells(segments.lengths)
    return field.objective.chosen(ordinary_tokens(field, segments))


def ordinary_tokens(field: Field, segments: Ragged) -> Int64Array:
    """How many tokens of each segment an objective may choose from."""
    if field.spans:
        return segments.lengths - field.markers
    return segments.lengths - Ragged(np.isin(segments.values, field.special_ids), segments.offsets).sums()


def count_after(flags: Ragged, skipped: Int64Array) -> Int64Array:
    """Each sequence's true flags, leaving out its first few.

    >>> count_after(Ragged.from_lists([[1, 1, 0], [], [1, 1]], bool), np.array([1, 1, 0])).tolist()
    [1, 0, 2]
    """
    counts = flags.sums()
    skipped = np.minimum(skipped, flags.lengths)
    for place in range(skipped.max(initial=0)):
        counts[skipped > place] -= flags.values[flags.offsets[:-1][skipped > place] + place]
    return counts
