"""How wide compact rows become once they are padded."""

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from raypack.field import Field, Shape
from raypack.ragged import Int64Array, Ragged


def padded(lengths: npt.ArrayLike, multiple: int, limit: npt.ArrayLike) -> Int64Array:
    """Lengths rounded up to a multiple, and never beyond the limit. Even an empty row has a cell.

    >>> padded([0, 8, 9, 17], 8, 20).tolist()
    [8, 8, 16, 20]
    """
    return np.minimum(-(-np.maximum(lengths, 1) // multiple) * multiple, limit).astype(np.int64)


def row_widths(shape: Shape, field: Field, table: pa.Table) -> Int64Array:
    """Each row's padded width in one field. A bucketed table must hold whole batches."""
    if table.num_rows == 0:
        return np.zeros(0, dtype=np.int64)
    if shape.pad_to == "longest":
        widths = _longest_of_batch(shape, table, _filled(field, table))
    elif shape.bucketed and shape.mode == "pack":
        # An example is in the narrowest bucket that holds all its fields, so the fullest row names the bucket.
        filled = np.max([_filled(other, table) for other in shape.fields], axis=0)
        buckets = np.searchsorted(shape.bucket_widths, _longest_of_batch(shape, table, filled))
        widths = np.array(shape.bucket_widths)[buckets]
    else:
        return np.full(table.num_rows, field.length, dtype=np.int64)
    return padded(widths, shape.pad_multiple, field.length)


def _filled(field: Field, table: pa.Table) -> Int64Array:
    return Ragged.from_arrow(table[field.column("seq_lengths")]).sums()


def _longest_of_batch(shape: Shape, table: pa.Table, filled: Int64Array) -> Int64Array:
    if not shape.bucketed:
        return np.full(len(filled), filled.max())
    starts = np.append(0, np.flatnonzero(np.diff(table["batch_id"].to_numpy())) + 1)
    return np.repeat(np.maximum.reduceat(filled, starts), np.diff(starts, append=len(filled)))
