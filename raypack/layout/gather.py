"""Copies segments into compact rows, once."""

from typing import Any

import numpy as np
import pyarrow as pa

from raypack.core.columns import IGNORE, columns_of
from raypack.core.field import Shape
from raypack.core.ragged import Int64Array, as_arrow, list_array, offsets_of
from raypack.errors import ConfigError
from raypack.layout.arrange import Arrangement

WORK_BITS, CHUNK_BITS, BATCH_BITS = 24, 18, 21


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
        entries |= {own.name: pieces.per_token[field.name, own.name].values.view(own.dtype) for own in field.per_token}
        own = {"input_ids": tokens.values, "seq_lengths": tokens.lengths, **field.objective.entries(field, tokens)}
        if field.masked:
            own["labels"] = np.where(pieces.trained[field.name].values, tokens.values, np.int32(IGNORE))
        if field.too_long == "split" or concatenated:
            own["example_offsets"] = arrangement.segments.offsets[order]
        entries |= {field.column(name): values for name, values in own.items()}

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
