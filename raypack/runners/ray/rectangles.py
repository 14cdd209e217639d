"""Rows in the shapes that Ray's `iter_torch_batches` can turn into tensors."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import pyarrow as pa
from ray.data.extensions import ArrowVariableShapedTensorArray

from raypack.core.columns import columns_of
from raypack.core.field import Shape
from raypack.core.ragged import Ragged, list_array, positions
from raypack.core.units import unit_offsets

SLICE_ROWS = 256


def for_ray(table: pa.Table, shape: Shape, most_segments: int | None) -> Iterator[pa.Table]:
    """Compact rows (no `most_segments`) stay ragged. Tensors get their per-segment columns filled out."""
    if most_segments is not None:
        originals = [field.column(column.name) for field in shape.fields for column in field.objective.originals(field)]
        table = table.drop_columns(originals)
        sizes = {
            per_token.name: per_token.size for field in shape.fields for per_token in field.per_token if per_token.size
        }
        for name, size in sizes.items():  # vectors are stored flat
            flat = Ragged.from_arrow(table[name])
            vectors = list_array(pa.FixedSizeListArray.from_arrays(flat.values, size), flat.offsets // size)
            if not shape.bucketed and shape.pad_to == "length" and len(table):
                vectors = _nested(flat.values.reshape(len(table), -1, size))
            table = table.set_column(table.column_names.index(name), name, vectors)
    if shape.bucketed:
        yield _batches(table, shape, ragged=most_segments is None)
    elif most_segments is None or shape.mode == "pad":
        yield table
    else:
        by_segment = [
            column.name for column in columns_of(shape, "compact", table.column_names) if column.per == "segment"
        ]
        # Ray stacks rows of different chunks, so the width has to be the most that any row could have.
        for start in range(0, len(table), SLICE_ROWS):
            rows = table.slice(start, SLICE_ROWS).combine_chunks()
            for name in by_segment:
                if (filled := _rectangle(rows[name].chunk(0), name, most_segments)) is not None:
                    rows = rows.set_column(rows.column_names.index(name), name, _nested(filled))
            yield rows


def _batches(table: pa.Table, shape: Shape, ragged: bool) -> pa.Table:
    edges = unit_offsets(table)
    columns = {}
    for name in table.column_names:
        column = table[name].combine_chunks()
        if name == "batch_id":
            columns[name] = column.take(edges[:-1])
            continue
        parts = [] if ragged else [_rectangle(column[start:stop], name) for start, stop in pairwise(edges.tolist())]
        arrays = [part for part in parts if part is not None]
        if len(arrays) == len(edges) - 1:
            columns[name] = ArrowVariableShapedTensorArray.from_numpy(arrays)
        else:
            columns[name] = pa.ListArray.from_arrays(pa.array(edges, pa.int32()), column)
    return pa.table(columns)


def _rectangle(column: pa.Array, name: str, width: int | None = None) -> np.ndarray | None:
    """Numbers as one array, with short rows filled out. None for what is not numbers."""
    if pa.types.is_fixed_size_list(column.type):
        inner = _rectangle(column.flatten(), name)
        return None if inner is None else inner.reshape(len(column), column.type.list_size, *inner.shape[1:])
    if pa.types.is_list(column.type):
        inner = _rectangle(column.flatten(), name)
        if inner is None:
            return None
        lengths = Ragged(inner, column.offsets.to_numpy().astype(np.int64)).lengths
        width = width or int(lengths.max(initial=0))
        if (lengths == width).all():
            return inner.reshape(len(column), width, *inner.shape[1:])
        filled = np.full((len(column), width, *inner.shape[1:]), -1 if name == "example_ids" else 0, inner.dtype)
        filled[np.repeat(np.arange(len(column)), lengths), positions(lengths)] = inner
        return filled
    numeric = pa.types.is_integer(column.type) or pa.types.is_floating(column.type) or pa.types.is_boolean(column.type)
    return column.to_numpy(zero_copy_only=False) if numeric and not column.null_count else None


def _nested(values: np.ndarray) -> pa.Array:
    if values.ndim > 2:
        from ray.data.extensions import ArrowTensorArray

        return ArrowTensorArray.from_numpy(values)
    return Ragged(values.reshape(-1), np.arange(len(values) + 1) * values.shape[1]).to_arrow()
