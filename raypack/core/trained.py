"""How many tokens carry a loss, counted without building the labels."""

import numpy as np
import pyarrow as pa

from raypack.core.field import Field, Shape
from raypack.core.lists import RowArrays
from raypack.core.ragged import Int64Array, Ragged


def trained_tokens(field: Field, table: pa.Table) -> Int64Array:
    """Counts the `labels` that will not be -100 in each compact row."""
    if not field.labelled or table.num_rows == 0:
        return np.zeros(table.num_rows, dtype=np.int64)
    rows = RowArrays(table)
    return Ragged(field.objective.label_counts(field, rows), rows[field.column("seq_lengths")].offsets).sums()


def trained_examples(shape: Shape, table: pa.Table) -> Int64Array:
    """Counts the segments with a trained token in each compact row. Where no field has labels, every segment counts."""
    rows = RowArrays(table)
    segments = rows[shape.fields[0].column("seq_lengths")]
    counts = [field.objective.label_counts(field, rows) for field in shape.fields if field.labelled and len(table)]
    return Ragged(np.any(counts, axis=0), segments.offsets).sums() if counts else segments.lengths
