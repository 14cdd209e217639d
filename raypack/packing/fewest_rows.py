"""`algorithm: auto` for one field: ever costlier packers, until one comes close enough to the lower bound."""

from math import gcd

from raypack.packing.best_fit import best_fit
from raypack.packing.both_ends import both_ends
from raypack.packing.exact_fill import exact_fill
from raypack.packing.histogram import Histogram, Patterns, count_rows
from raypack.packing.lp.cutting_stock import cutting_stock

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
