"""`algorithm: auto` for one field: ever costlier packers, until one comes close enough to the lower bound."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from itertools import repeat
from math import gcd

from raypack.packing.best_fit import best_fit
from raypack.packing.histogram import Histogram, Patterns, UnplacedExamples, count_rows
from raypack.packing.lp.cutting_stock import cutting_stock

BITS_PER_STEP = 4096
MAX_CAPACITY = 2**24
MAX_HISTORY_BITS = 2**30


# Budgets are counted in steps and never in seconds, so that a slow machine gives the same rows.
FILL_STEPS, FILL_STEPS_PER_EXAMPLE = 10**6, 15
PROGRAMME_STEPS, PROGRAMME_STEPS_PER_EXAMPLE = 5 * 10**9, 4000
CLOSE_ENOUGH = 2000  # the programme is not worth solving for less than one row in this many
THRIFTY_CLOSE_ENOUGH = 1000  # nor, on a pre-training chunk, is any search


def fewest_rows(
    histogram: Histogram, capacity: int, max_segments: int, bound: int, thrifty: bool
) -> tuple[Patterns, int]:
    """A packing with no more rows than best fit's, and a lower bound that is at least the one given."""
    best = best_fit(histogram, capacity, max_segments)
    enough = bound + bound // THRIFTY_CLOSE_ENOUGH if thrifty else bound
    if count_rows(best) <= enough:
        return best, bound

    examples = sum(histogram.values())
    # Dividing out a common factor keeps lengths such as multiples of 64 exact in a long row.
    unit = gcd(*histogram)
    units = {size // unit: count for size, count in histogram.items() if size}
    room = capacity // unit

    def fewer(patterns: Patterns) -> Patterns:
        patterns = [(tuple(size * unit for size in pattern), repeats) for pattern, repeats in patterns]
        return min(best, _with_empties(patterns, histogram.get(0, 0), max_segments), key=count_rows)

    def budget(steps: int, per_example: int) -> int:
        return min(steps, per_example * examples) if thrifty else steps

    if any(len(pattern) == max_segments for pattern, _ in best):
        best = fewer(both_ends(units, room, max_segments))
    if count_rows(best) > enough:
        best = fewer(exact_fill(units, room, max_segments, budget(FILL_STEPS, FILL_STEPS_PER_EXAMPLE)))
    if count_rows(best) > max(enough, bound + bound // CLOSE_ENOUGH):
        steps = budget(PROGRAMME_STEPS, PROGRAMME_STEPS_PER_EXAMPLE)
        patterns, tighter = cutting_stock(units, room, max_segments, steps, enough)
        best, bound = fewer(patterns) if patterns else best, max(bound, tighter)
    return best, bound


def _with_empties(patterns: Patterns, empties: int, max_segments: int) -> Patterns:
    """Adds examples of length 0 wherever a row may take more segments, and then in rows of their own."""
    filled = []
    for pattern, repeats in [*patterns, ((), empties)]:
        while repeats and empties and len(pattern) < max_segments:
            copies = min(max_segments - len(pattern), empties)
            rows = min(repeats, empties // copies)
            filled.append((pattern + (0,) * copies, rows))
            repeats, empties = repeats - rows, empties - rows * copies
        if pattern and repeats:
            filled.append((pattern, repeats))
    return filled


def both_ends(histogram: Histogram, capacity: int, max_segments: int) -> Patterns:
    """Each row takes the longest example and as many of the shortest as it may, then trades those for longer ones.

    This suits a tight `max_segments`, where short examples left to the end would fill rows with few tokens.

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
