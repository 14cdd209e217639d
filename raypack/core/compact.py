"""Stored tensors back to compact rows, by lengths alone and without torch."""

import numpy as np
import pyarrow as pa

from raypack.core.field import Shape
from raypack.core.ragged import Ragged
from raypack.errors import DatasetError

_DERIVED = ("segment_ids", "position_ids", "attention_mask", "shift_labels")
_TOKENS = ("input_ids", "labels", "noised_input_ids")


def length_columns(shape: Shape) -> dict[str, str]:
    """The columns that compact rows may have with an entry for each token, and the `seq_lengths` of each."""
    return {field.column(name): field.column("seq_lengths") for field in shape.fields for name in _TOKENS}


def derived_columns(shape: Shape) -> set[str]:
    """The stored tensors that follow from the other columns."""
    labels = {field.column("labels") for field in shape.fields if not field.masked}
    return labels | {field.column(name) for field in shape.fields for name in _DERIVED}


def as_compact(table: pa.Table, shape: Shape) -> pa.Table:
    """Stored rows of either form, without padding."""
    return compact(table, shape) if shape.fields[0].column("position_ids") in table.column_names else table


def compact(tensors: pa.Table, shape: Shape) -> pa.Table:
    """The rows without padding or the columns that follow from the others. Compact rows come back as they are.

    `labels` stays for masked fields, and so does `noised_input_ids`, the stored draw of dropout.
    """
    derived = derived_columns(shape)
    columns = {name: tensors[name] for name in tensors.column_names if name not in derived}
    for field in shape.fields:
        used = Ragged.from_arrow(columns[field.column("seq_lengths")]).sums()
        for name in map(field.column, _TOKENS):
            if name not in columns:
                continue
            padded = Ragged.from_arrow(columns[name])
            if (padded.lengths < used).any():
                raise DatasetError(f"A row of {name} is shorter than seq_lengths says. Write the dataset again.")
            # Cut each row in two at the edge of its padding, and take the half that holds the tokens.
            left = shape.pad_side == "left"
            offsets = np.repeat(padded.offsets, 2)[:-1]
            offsets[1::2] = padded.offsets[1:] - used if left else padded.offsets[:-1] + used
            columns[name] = Ragged(padded.values, offsets).take(2 * np.arange(len(used)) + left).to_arrow()
    return pa.table(columns)
