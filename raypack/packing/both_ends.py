"""Packing for a tight `max_segments`, where short examples left to the end would fill rows with few tokens."""

from collections import Counter

from raypack.packing.histogram import Histogram, Patterns, UnplacedExamples


def both_ends(histogram: Histogram, capacity: int, max_segments: int) -> Patterns:
    """Each row takes the longest example and as many of the shortest as it may, then trades those for longer ones.

    >>> both_ends({8: 2, 2: 2, 1: 4}, 10, max_segments=3)
    [((8, 1, 1), 2), ((2, 2), 1)]
    """
    stock = UnplacedExamples(histogram)
    patterns = []
    while stock.sizes:
        row = Counter([stock.sizes[-1]])
        room = capacity - stock.sizes[-1]
        shortest: list[int] = []
        for size in stock.sizes:
            if size > room or len(shortest) == max_segments - 1:
                break
            copies = min(stock.counts[size] - row[size], room // size, max_segments - 1 - len(shortest))
            shortest += [size] * copies
            room -= size * copies
        for size in reversed(shortest):
            longer = stock.longest(room + size, row)
            if longer is not None:
                row[longer] += 1
            room += size - (longer or 0)
        patterns.append(stock.take(row))
    return patterns
