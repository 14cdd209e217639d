"""One field's packing problem as counts of lengths, and its answer as patterns that repeat."""

from bisect import bisect_left, bisect_right
from collections import Counter
from itertools import chain

import numpy as np

from raypack.core import randomness
from raypack.core.ragged import Int64Array, positions

Histogram = dict[int, int]  # how many examples have each length; every count is positive
Patterns = list[tuple[tuple[int, ...], int]]  # the lengths in a row, and how many rows are like it


class UnplacedExamples:
    """The examples that have no row yet."""

    def __init__(self, histogram: Histogram) -> None:
        self.counts = dict(histogram)
        self.sizes = sorted(histogram)

    def longest(self, room: int, taken: Counter[int]) -> int | None:
        """The greatest length within `room` that is left once `taken` is set aside."""
        for index in range(bisect_right(self.sizes, room) - 1, -1, -1):
            size = self.sizes[index]
            if self.counts[size] > taken.get(size, 0):
                return size
        return None

    def take(self, row: Counter[int], most: int | None = None) -> tuple[tuple[int, ...], int]:
        """Removes as many such rows as the stock allows, up to `most`."""
        repeats = min(self.counts[size] // copies for size, copies in row.items())
        repeats = min(repeats, most or repeats)
        for size, copies in row.items():
            self.counts[size] -= repeats * copies
            if not self.counts[size]:
                del self.counts[size], self.sizes[bisect_left(self.sizes, size)]
        return tuple(row.elements()), repeats


def count_rows(patterns: Patterns) -> int:
    return sum(repeats for _, repeats in patterns)


def deal(lengths: Int64Array, patterns: Patterns, key: int) -> Int64Array:
    """Each example's row, where the key decides which of equal length goes where.

    >>> deal(np.array([1, 4, 3]), [((4,), 1), ((3, 1), 1)], key=0).tolist()
    [1, 0, 1]
    """
    sizes = np.fromiter(chain.from_iterable(pattern for pattern, _ in patterns), dtype=np.int64)
    repeats = np.array([repeats for _, repeats in patterns], dtype=np.int64)
    owners = np.repeat(np.arange(len(patterns)), [len(pattern) for pattern, _ in patterns])
    owners = owners[np.argsort(sizes, kind="stable")]
    slots = np.repeat((np.cumsum(repeats) - repeats)[owners], repeats[owners]) + positions(repeats[owners])

    shuffled = randomness.permutation(key, len(lengths))
    # NumPy sorts 16-bit integers by radix, several times faster than wider ones.
    narrow = lengths.astype(np.min_scalar_type(sizes.max()))
    rows = np.empty(len(lengths), dtype=np.int64)
    rows[shuffled[np.argsort(narrow[shuffled], kind="stable")]] = slots
    return rows
