"""Fills every row by cutting examples where it ends."""

import numpy as np

from raypack.core.ragged import Int64Array, offsets_of, positions


def concat(lengths: Int64Array, capacity: int, max_segments: int | None) -> tuple[Int64Array, Int64Array, Int64Array]:
    """For each piece, in input order: its example, its start in that example, and its row.

    >>> [part.tolist() for part in concat(np.array([3, 6, 1]), 4, None)]
    [[0, 1, 1, 1, 2], [0, 0, 1, 5, 0], [0, 0, 1, 2, 2]]
    """
    starts = offsets_of(lengths)[:-1] if max_segments is None else _capped_starts(lengths, capacity, max_segments)
    first = starts // capacity
    pieces = np.maximum((starts + lengths - 1) // capacity - first + 1, 1)
    examples = np.repeat(np.arange(len(lengths)), pieces)
    rows = first[examples] + positions(pieces)
    return examples, np.maximum(rows * capacity - starts[examples], 0), rows


def _capped_starts(lengths: Int64Array, capacity: int, max_segments: int) -> Int64Array:
    """Each example's first cell, counted through all rows, when a row also ends at its last allowed segment."""
    starts = []
    cell = segments = 0
    for length in lengths.tolist():
        if segments == max_segments:
            cell, segments = (cell // capacity + 1) * capacity, 0
        starts.append(cell)
        ends_row = cell % capacity + length >= capacity
        cell += length
        segments = int(cell % capacity > 0) if ends_row else segments + 1
    return np.array(starts, dtype=np.int64)
