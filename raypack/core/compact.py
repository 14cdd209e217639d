"""Turns stored tensors back into compact rows, by lengths alone and without torch."""

import numpy as np
import pyarrow as pa

from raypack.core.columns import StoredForm, columns_of
from raypack.core.field import Shape
from raypack.core.ragged import Ragged, offsets_of, stretches_of
from raypack.errors import DatasetError


def form_of(names: list[str], shape: Shape) -> StoredForm:
    """The form, compact or tensors, of stored rows that have these columns."""
    return "tensors" if shape.fields[0].column("position_ids") in names else "compact"


def as_compact(table: pa.Table, shape: Shape) -> pa.Table:
    """Stored rows of either form, without padding."""
    return compact(table, shape) if form_of(table.column_names, shape) == "tensors" else table


def compact(tensors: pa.Table, shape: Shape) -> pa.Table:
    """Stored tensors without their padding, and without the columns that follow from the others.

    `labels` stays for masked fields, and so does `noised_input_ids`, the stored draw of dropout.
    """
    names = tensors.column_names
    declared = sorted(columns_of(shape, "tensors", names), key=lambda column: names.index(column.name))
    kept = {column.original_of or column.name: column for column in declared if not column.derived}
    columns = {name: tensors[column.name] for name, column in kept.items()}
    unpadded = {field.column(column.name) for field in shape.fields for column in field.objective.originals(field)}
    for name, column in kept.items():
        if column.field and column.per == "token":
            lengths = Ragged.from_arrow(columns[column.field.column("seq_lengths")])
            room = lengths.values if column.name in unpadded else column.field.room(lengths.values)
            size, padded = column.size or 1, Ragged.from_arrow(columns[name])
            sizes, spans = lengths.values.astype(np.int64) * size, offsets_of(room.astype(np.int64) * size)
            spare = padded.lengths - np.diff(spans[lengths.offsets])
            if (spare < 0).any():
                raise DatasetError(f"A row of {name} is shorter than seq_lengths says. Write the dataset again.")
            shifts = padded.offsets[:-1] + spare * (shape.pad_side == "left") - spans[lengths.offsets[:-1]]
            starts = spans[:-1] + shifts.repeat(lengths.lengths)
            values = stretches_of(padded.values, starts, starts + sizes)
            columns[name] = Ragged(values, offsets_of(sizes)[lengths.offsets]).to_arrow()
    return pa.table(columns)
