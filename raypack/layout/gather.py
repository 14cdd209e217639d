"""Copies segments into compact rows, once."""

import numpy as np
import pyarrow as pa

from raypack.core.field import IGNORE, Shape
from raypack.core.ragged import Int64Array, Ragged, offsets_of
from raypack.core.trained import label_counts
from raypack.errors import ConfigError
from raypack.layout.arrange import Arrangement

WORK_BITS, CHUNK_BITS, BATCH_BITS = 24, 18, 21


def gather(arrangement: Arrangement, shape: Shape, concatenated: bool) -> pa.Table:
    """`concatenated` rows may end in the middle of any example, whatever its `too_long` policy."""
    order = np.argsort(arrangement.rows, kind="stable")
    rows = offsets_of(np.bincount(arrangement.rows))
    pieces = arrangement.segments.pieces.take(order)
    columns = {}
    for field in shape.fields:
        tokens = pieces.tokens[field.name]
        cells = tokens.offsets[rows]
        columns[field.column("input_ids")] = Ragged(tokens.values, cells).to_arrow()
        if field.masked:
            labels = np.where(pieces.trained[field.name].values, tokens.values, np.int32(IGNORE))
            columns[field.column("labels")] = Ragged(labels, cells).to_arrow()
        columns[field.column("seq_lengths")] = Ragged(tokens.lengths.astype(np.int32), rows).to_arrow()
        if field.too_long == "split" or concatenated:
            columns[field.column("example_offsets")] = Ragged(arrangement.segments.offsets[order], rows).to_arrow()
        if field.objective:
            columns[field.column("label_counts")] = Ragged(
                label_counts(field, tokens).astype(np.int32), rows
            ).to_arrow()
        if field.pair:
            name = field.column("pair_offsets")
            columns[name] = Ragged(pieces.values[name].to_numpy(), rows).to_arrow()
    columns["example_ids"] = Ragged(pieces.ids, rows).to_arrow()
    if arrangement.batches is not None:
        columns["batch_id"] = pa.array(batch_ids(pieces.origin.key, arrangement.batches))
    for name in shape.values:
        values = pieces.values[name]
        columns[name] = values if shape.mode == "pad" else pa.ListArray.from_arrays(pa.array(rows, pa.int32()), values)
    return pa.table(columns)


def batch_ids(key: tuple[int, int], batches: Int64Array) -> Int64Array:
    """Ids that no other chunk has, and that rise with the chunk's key and then with the batch."""
    work, chunk = key
    if work >> WORK_BITS or chunk >> CHUNK_BITS:
        raise ConfigError("chunk_mb: the input has too many chunks to number their batches. Raise it.")
    if batches.max(initial=0) >> BATCH_BITS:
        raise ConfigError(f"chunk_mb: a chunk has over {1 << BATCH_BITS:,} batches. Lower it, or use larger batches.")
    return batches + ((work << CHUNK_BITS | chunk) << BATCH_BITS)
