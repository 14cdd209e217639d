"""Fills one row at a time, to the last token where it can, by a subset sum over the lengths that are left."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from itertools import repeat

from raypack.packing.best_fit import best_fit
from raypack.packing.histogram import Histogram, Patterns, UnplacedExamples

BITS_PER_STEP = 4096
MAX_CAPACITY = 2**24
MAX_HISTORY_BITS = 2**30


def exact_fill(histogram: Histogram, capacity: int, max_segments: int, steps: int) -> Patterns:
    """Each row takes the longest example and the longest others that fill it. Best fit takes over after `steps`.

    Best fit needs three rows for these:

    >>> exact_fill({4: 2, 3: 4}, 10, max_segments=10, steps=100)
    [((4, 3, 3), 2)]
    """
    stock = UnplacedExamples(histogram)
    patterns = []
    while stock.sizes and steps > 0 and capacity <= MAX_CAPACITY:
        first = stock.sizes[-1]
        room = capacity - first
        if stock.counts.get(room, 0) > (room == first):
            others, tried = [room], 0
        else:
            others, tried = _fullest(_longest_first(stock, first, room), room)
        steps -= (1 + tried) * (1 + room // BITS_PER_STEP)
        patterns.append(stock.take(Counter([first, *others][:max_segments])))
    return patterns + best_fit(stock.counts, capacity, max_segments)


def _longest_first(stock: UnplacedExamples, first: int, room: int) -> Iterator[int]:
    for index in range(bisect_right(stock.sizes, room) - 1, -1, -1):
        size = stock.sizes[index]
        yield from repeat(size, min(stock.counts[size] - (size == first), room // size))


def _fullest(sizes: Iterator[int], room: int) -> tuple[list[int], int]:
    """The sizes, from as early as possible, with the greatest sum within `room`; and how many were tried."""
    # Bit t of `sums` says that some of the sizes tried add up to t.
    sums, within = 1, (2 << room) - 1
    history = []
    for size in sizes:
        history.append((size, sums))
        sums |= (sums << size) & within
        if sums.bit_length() > room or len(history) * room > MAX_HISTORY_BITS:
            break
    chosen, total = [], sums.bit_length() - 1
    for size, before in reversed(history):
        if total == 0:
            break
        if total >= size and not (before >> total) & 1:
            chosen.append(size)
            total -= size
    return chosen[::-1], len(history)
