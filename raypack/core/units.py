"""Measures and selects units. A *unit* is what the Loader deals out whole: a row or, when bucketed, a batch."""

from itertools import pairwise

import numpy as np
import pyarrow as pa

from raypack.core.field import Shape
from raypack.core.ragged import Int64Array, Ragged, is_number, offsets_of, positions
from raypack.core.trained import trained_examples, trained_tokens
from raypack.core.widths import batch_edges

# The columns of a table of measures. TRAINED is the first of one for each field.
ROWS, TOKENS, COST, EXAMPLES, TRAINED = range(5)


def unit_offsets(table: pa.Table) -> Int64Array:
    """The row at which each unit starts, and the number of rows."""
    if "batch_id" not in table.column_names or not len(table):
        return np.arange(len(table) + 1)
    return batch_edges(table)


def measure_units(compact: pa.Table, shape: Shape) -> Int64Array:
    """`[units, measures]`: each unit's rows, tokens, attention cost, trained examples and trained tokens by field."""
    offsets = unit_offsets(compact)
    trained = [Ragged(trained_tokens(field, compact), offsets).sums() for field in shape.fields]
    examples = Ragged(trained_examples(shape, compact), offsets).sums()
    return np.stack([np.diff(offsets), *tokens_and_cost(compact, shape, offsets), examples, *trained], axis=1)


def tokens_and_cost(table: pa.Table, shape: Shape, offsets: Int64Array) -> tuple[Int64Array, Int64Array]:
    """Each unit's tokens and attention cost, from `seq_lengths` alone.

    The cost is the sum of its segments' squared lengths.
    """
    tokens, cost = np.zeros((2, len(offsets) - 1), np.int64)
    for field in shape.fields:
        rows = Ragged.from_arrow(table[field.column("seq_lengths")])
        lengths, edges = rows.values.astype(np.int64), rows.offsets[offsets]
        tokens += Ragged(lengths, edges).sums()
        cost += Ragged(lengths**2, edges).sums()
    return tokens, cost


def unit_rows(offsets: Int64Array, units: Int64Array) -> Ragged:
    """The row numbers of each chosen unit.

    >>> unit_rows(np.array([0, 2, 5]), np.array([1, 0])).tolist()
    [[2, 3, 4], [0, 1]]
    """
    if offsets[-1] == len(offsets) - 1:  # every unit is one row
        return Ragged(units, np.arange(len(units) + 1))
    starts = offsets[units].astype(np.int64)
    sizes = offsets[units + 1] - starts
    return Ragged(starts.repeat(sizes) + positions(sizes), offsets_of(sizes))


def take_rows(table: pa.Table, rows: Int64Array) -> pa.Table:
    """Selects rows without the index for every token that `table.take` would build."""
    columns = [
        Ragged.from_arrow(column).take(rows).to_arrow().cast(column.type) if _is_flat(column) else column.take(rows)
        for column in table.columns
    ]
    return pa.Table.from_arrays(columns, schema=table.schema)


def _is_flat(column: pa.ChunkedArray) -> bool:
    """Whether it has lists of numbers, and no null."""
    numbers = pa.types.is_list(column.type) and is_number(column.type.value_type)
    return numbers and not any(chunk.null_count or chunk.values.null_count for chunk in column.chunks)


def take_units(table: pa.Table, offsets: Int64Array, units: Int64Array) -> pa.Table:
    """The rows of the chosen units, in that order."""
    return take_rows(table, unit_rows(offsets, units).values)


def in_order(parts: list[pa.Table], places: list[Int64Array], sizes: Int64Array) -> pa.Table:
    """Joins tables whose units belong at the given places. `sizes` has the rows of the unit at each place."""
    if len(parts) == 1 and np.array_equal(places[0], np.arange(len(sizes))):
        return parts[0]
    joined = np.concatenate(places)
    return take_units(pa.concat_tables(parts), offsets_of(sizes[joined]), np.argsort(joined))


def groups_of(keys: Int64Array) -> list[tuple[int, Int64Array]]:
    """Each distinct key in rising order, with the places that hold it.

    >>> [(key, places.tolist()) for key, places in groups_of(np.array([7, 2, 7]))]
    [(2, [1]), (7, [0, 2])]
    """
    order = np.argsort(keys, kind="stable")
    distinct, starts = np.unique(keys[order], return_index=True)
    return [
        (key, order[start:stop])
        for key, (start, stop) in zip(distinct.tolist(), pairwise([*starts.tolist(), len(keys)]), strict=True)
    ]
