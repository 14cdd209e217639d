"""How many tokens carry a loss, counted without building the labels."""

import numpy as np
import pyarrow as pa

from raypack.core.field import Field
from raypack.core.lists import Lists
from raypack.core.ragged import Int64Array, Ragged


def trained_tokens(field: Field, table: pa.Table) -> Int64Array:
    """For each compact row, how many of its tensor `labels` are not -100."""
    if not field.labelled or table.num_rows == 0:
        return np.zeros(table.num_rows, dtype=np.int64)
    rows = Lists(table)
    return Ragged(field.objective.label_counts(field, rows), rows[field.column("seq_lengths")].offsets).sums()
