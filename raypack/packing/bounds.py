"""Numbers of rows that no packing can beat."""

import numpy as np

from raypack.core.ragged import Int64Array, offsets_of


def rows_lower_bound(lengths: Int64Array, capacities: Int64Array, max_segments: int | None) -> int:
    """The largest of the fields' bounds, for `[n, k]` lengths."""
    return max(
        histogram_bound(*np.unique(column, return_counts=True), capacity, max_segments)
        for column, capacity in zip(lengths.T, capacities.tolist(), strict=True)
    )


def histogram_bound(sizes: Int64Array, counts: Int64Array, capacity: int, max_segments: int | None) -> int:
    """A bound for `counts` examples of each of the ascending `sizes`.

    These 18 tokens would fill two rows of 10, but no two examples can share one:

    >>> histogram_bound(np.array([6]), np.array([3]), 10, None)
    3
    """
    if len(sizes) == 0:
        return 0
    examples, tokens = offsets_of(counts), offsets_of(sizes * counts)
    total = int(examples[-1])
    # Martello and Toth's L2: leave out what is shorter than some size, and whatever cannot share a row with
    # that size costs a whole row.
    small = np.append(0, sizes[2 * sizes <= capacity])
    low, high = np.searchsorted(sizes, small), np.searchsorted(sizes, capacity - small, side="right")
    by_tokens = total - examples[high] - (tokens[low] - tokens[high]) // capacity
    # Of the examples at least as long as some size, a row holds only so many.
    per_row = np.minimum(np.where(sizes > 0, capacity // np.maximum(sizes, 1), total), max_segments or total)
    by_count = -((examples[:-1] - total) // per_row)
    return int(max(by_tokens.max(), by_count.max()))
