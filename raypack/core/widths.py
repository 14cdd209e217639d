"""How wide compact rows become once they are padded."""

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from raypack.core.field import Field, Shape
from raypack.core.lists import RowArrays
from raypack.core.ragged import Int64Array, Ragged, as_numpy


def padded(lengths: npt.ArrayLike, multiple: int, limit: npt.ArrayLike) -> Int64Array:
    """Lengths rounded up to a multiple, and never beyond the limit. Even an empty row has a cell.

    >>> padded([0, 8, 9, 17], 8, 20).tolist()
    [8, 8, 16, 20]
    """
    return np.minimum(-(-np.maximum(lengths, 1) // multiple) * multiple, limit).astype(np.int64)


def batch_edges(table: pa.Table) -> Int64Array:
    """The row at which each bucketed batch starts, and the number of rows."""
    changes = np.flatnonzero(np.diff(as_numpy(table["batch_id"].combine_chunks()))) + 1
    return np.concatenate([[0], changes, [len(table)]])


def cell_lengths(field: Field, table: pa.Table) -> Ragged:
    """The number of cells that each segment of each compact row takes."""
    return RowArrays(table).cells(field)


def row_widths(shape: Shape, field: Field, table: pa.Table) -> Int64Array:
    """Each row's padded width in one field. A bucketed table must hold whole batches."""
    edges = batch_edges(table) if shape.bucketed else np.array([0, len(table)])
    return batch_widths(shape, field, table, edges).repeat(np.diff(edges))


def batch_widths(shape: Shape, field: Field, table: pa.Table, edges: Int64Array) -> Int64Array:
    """The padded width in one field of each batch, where `edges` cut all the table's rows into batches."""
    if shape.pad_to == "length" and not shape.bucketed:
        return np.full(len(edges) - 1, field.length)
    if shape.pad_to == "longest":
        widths = _fullest(field, table, edges)
    elif shape.mode == "pack":
        # An example is in the narrowest bucket that holds all its fields, so the fullest row names the bucket.
        fullest = np.max([_fullest(other, table, edges) for other in shape.sequences], axis=0)
        widths = np.array(shape.bucket_widths)[np.searchsorted(shape.bucket_widths, fullest)]
    else:
        widths = np.full(len(edges) - 1, field.length)
    # A batch of filler has two cells, so that a model that shifts its labels is left with one.
    return padded(np.where(np.diff(edges), widths, 2), shape.pad_multiple, field.length)


def _fullest(field: Field, table: pa.Table, edges: Int64Array) -> Int64Array:
    return Ragged(RowArrays(table).room(field), edges).maxima()
