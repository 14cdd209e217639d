"""Each unit's number of trained examples, for shards whose index does not have it."""

from dataclasses import replace

import numpy as np

from raypack.core.columns import StoredForm, columns_of
from raypack.core.compact import as_compact
from raypack.core.field import Shape
from raypack.core.ragged import Int64Array, Ragged
from raypack.core.trained import trained_examples
from raypack.store.reader import ShardReader


def count_examples(reader: ShardReader, shape: Shape, form: StoredForm, unit_offsets: Int64Array | None) -> Int64Array:
    """It reads only the small columns where it can: a stored example with a loss mask always has a trained token."""
    if form == "tensors" or any(field.role == "tags" for field in shape.fields):
        table = as_compact(reader.read(), shape)
    else:
        small = [own.name for own in columns_of(shape, form, reader.schema.names) if own.field and own.per == "segment"]
        table = reader.read(columns=small)
        shape = replace(shape, fields=tuple(replace(field, masked=False) for field in shape.fields))
    counts = trained_examples(shape, table)
    return counts if unit_offsets is None else Ragged(counts, np.asarray(unit_offsets, np.int64)).sums()
