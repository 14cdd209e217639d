"""Groups a bucket's rows into batches that need little padding."""

import numpy as np

from raypack.core.ragged import Int64Array

BANDS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)


def form_batches(widths: Int64Array, max_tokens: int | None, batch_size: int | None) -> tuple[Int64Array, Int64Array]:
    """An order for rows of `[rows, fields]` widths, and where in it each batch starts.

    Sorting by one field and then the next leaves the second ragged. Sorting by bands of the first trades a
    little padding there for much less in the second. The best band depends on the data, so each is tried.

    >>> [part.tolist() for part in form_batches(np.array([[5], [2], [4], [2], [2]]), 10, None)]
    [[1, 3, 4, 2, 0], [0, 3]]
    """
    spread = np.ptp(widths, axis=0)
    varied = widths[:, np.argsort(spread, kind="stable")]
    bands = [band for band in BANDS if band <= spread.max()] if np.count_nonzero(spread) > 1 else [1]
    plans = []
    for band in bands:
        order = _winding_order(varied, band)
        starts = np.arange(0, len(order), batch_size) if max_tokens is None else _fill(widths[order], max_tokens)
        cells = np.maximum.reduceat(widths[order], starts).sum(axis=1) @ np.diff(starts, append=len(order))
        plans.append((int(cells), order, starts))
    return min(plans, key=lambda plan: plan[0])[1:]


def _winding_order(widths: Int64Array, band: int) -> Int64Array:
    """Sorted by each field's band and then by the last field, turning back at each band so that neighbours match."""
    keys = []
    turns = np.zeros(len(widths), dtype=np.int64)
    for column in (*((widths[:, :-1] - 1) // band).T, widths[:, -1]):
        keys.append(np.where(turns % 2, -column, column))
        turns += np.unique(column, return_inverse=True)[1]
    return np.lexsort(keys[::-1])


def _fill(widths: Int64Array, max_tokens: int) -> Int64Array:
    # The budget holds in each field, so only a row's widest field matters.
    widest = widths.max(axis=1)
    starts, start = [], 0
    while start < len(widest):
        starts.append(start)
        reach = np.maximum.accumulate(widest[start : start + max_tokens // widest[start]])
        start += int(np.count_nonzero(reach * np.arange(1, len(reach) + 1) <= max_tokens))
    return np.array(starts, dtype=np.int64)
