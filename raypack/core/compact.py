"""Stored tensors back to compact rows, by lengths alone and without torch."""

from collections.abc import Collection

import numpy as np
import pyarrow as pa

from raypack.core.field import Shape
from raypack.core.ragged import Ragged
from raypack.errors import DatasetError

_DERIVED = ("segment_ids", "position_ids", "attention_mask", "shift_labels")
_TOKENS = ("input_ids", "labels", "noised_input_ids")
# Stored tensors hold an objective's draw under the usual names, and what it was drawn from under these.
_ORIGINALS = {"original_ids": "input_ids", "original_lengths": "seq_lengths"}


def length_columns(shape: Shape) -> dict[str, str]:
    """The columns that are read with an entry for each token, and the `seq_lengths` of each."""
    return {
        field.column(name): field.column("seq_lengths")
        for field in shape.fields
        for name in (*_TOKENS, *(["original_ids"] if field.objective else []))
    }


def _originals(shape: Shape, names: Collection[str]) -> dict[str, str]:
    fields = [field for field in shape.fields if field.objective]
    pairs = [(field.column(stored), field.column(usual)) for field in fields for stored, usual in _ORIGINALS.items()]
    return {stored: usual for stored, usual in pairs if stored in names}


def derived_columns(shape: Shape, names: Collection[str]) -> set[str]:
    """In a table with those columns: the stored tensors that follow from the others."""
    derived = {field.column("labels") for field in shape.fields if not field.masked}
    derived |= {field.column("token_type_ids") for field in shape.fields if field.pair}
    derived |= {f"decoder_{name}" for name in _DERIVED if shape.fields[0].spans}
    derived |= {field.column(name) for field in shape.fields for name in _DERIVED}
    return derived | set(_originals(shape, names).values())


def compact_schema(stored: pa.Schema, shape: Shape) -> pa.Schema:
    derived, usual = derived_columns(shape, stored.names), _originals(shape, stored.names)
    return pa.schema([own.with_name(usual.get(own.name, own.name)) for own in stored if own.name not in derived])


def as_compact(table: pa.Table, shape: Shape) -> pa.Table:
    """Stored rows of either form, without padding."""
    return compact(table, shape) if shape.fields[0].column("position_ids") in table.column_names else table


def compact(tensors: pa.Table, shape: Shape) -> pa.Table:
    """The rows without padding or the columns that follow from the others. Compact rows come back as they are.

    `labels` stays for masked fields, and so does `noised_input_ids`, the stored draw of dropout.
    """
    names = tensors.column_names
    derived, usual = derived_columns(shape, names), _originals(shape, names)
    columns = {usual.get(name, name): tensors[name] for name in names if name not in derived}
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
