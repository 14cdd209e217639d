"""Rounds the linear programme to whole rows, a share at a time, solving again for what is left."""

from collections import Counter

import numpy as np

from raypack.core.ragged import Int64Array
from raypack.packing.best_fit import best_fit
from raypack.packing.histogram import Histogram, Patterns, UnplacedExamples, count_rows
from raypack.packing.lp.programme import FloatArray, Programme

MAX_CLASSES = 520
MAX_CELLS = 2**21  # classes times grid
MAX_CAPPED_CELLS = 2**25  # and times max_segments
# Highly divisible, so that a length of just under half or a third of a row is not rounded to over it.
GRIDS = (27720, 10080, 5040, 2520, 1680, 1260, 1080, 840, 720, 600, 480, 360, 240, 120, 60)
MIN_STEPS_PER_CLASS_PAIR = 400  # with fewer, the first solve would end far from the optimum
SHARE = 0.3


def cutting_stock(
    histogram: Histogram, capacity: int, max_segments: int, steps: int, enough: int
) -> tuple[Patterns | None, int]:
    """A packing, unless `steps` are too few to try, and a lower bound. Stops early at `enough` rows.

    >>> cutting_stock({4: 2, 3: 4}, 10, max_segments=10, steps=10**6, enough=2)
    ([((4, 3, 3), 2)], 2)
    """
    stock = UnplacedExamples(histogram)
    grid, classes, slots = _coarsen(np.array(stock.sizes), capacity, max_segments)
    if steps < MIN_STEPS_PER_CLASS_PAIR * len(classes) ** 2:
        return None, 0
    programme = Programme(classes, grid, max_segments, steps)
    exact = grid == capacity
    fixed: Patterns = []
    best, bound = None, 0
    while stock.sizes:
        demand = np.zeros(len(slots), dtype=np.int64)
        np.add.at(demand, np.searchsorted(slots, stock.sizes), [stock.counts[size] for size in stock.sizes])
        uses = programme.solve(demand, slack=0.05 if exact else max(0.05, enough / 20_000))
        if exact and not fixed:
            bound = programme.lower_bound
        rows = []
        for index, repeats in enumerate(_whole_uses(uses, exact).tolist()):
            if repeats:
                rows += _cut(stock, np.repeat(slots, programme.patterns[index]).tolist(), repeats, capacity)
        fixed += rows
        plan = fixed + best_fit(stock.counts, capacity, max_segments)
        if best is None or count_rows(plan) < count_rows(best):
            best = plan
        if not rows or count_rows(best) <= max(enough, bound):
            break
    return best, bound


def _coarsen(sizes: Int64Array, capacity: int, max_segments: int) -> tuple[int, Int64Array, Int64Array]:
    """The finest affordable grid for a row, the sizes rounded up to its cells, and the longest size in each class."""
    for grid in (capacity, *(grid for grid in GRIDS if grid < capacity)):
        classes = np.unique(-(-sizes * grid // capacity))
        layers = max_segments if max_segments < grid // classes[0] else 1
        cells = len(classes) * grid
        if len(classes) <= MAX_CLASSES and cells <= MAX_CELLS and cells * layers <= MAX_CAPPED_CELLS:
            break
    return grid, classes, sizes[np.searchsorted(sizes, classes * capacity // grid, side="right") - 1]


def _whole_uses(uses: FloatArray, exact: bool) -> Int64Array:
    whole = np.floor(uses + 1e-6).astype(np.int64)
    if exact and whole.any():
        return whole
    # Rounded-up sizes leave room, which `_cut` spends on longer examples. Only a later solve can profit from
    # that, so most rows wait for one.
    whole = np.floor(uses * SHARE).astype(np.int64)
    missing = max(int(uses.sum() * SHARE) - int(whole.sum()), int(not whole.any()))
    whole[np.argsort(whole / SHARE - uses, kind="stable")[:missing]] += 1
    return whole


def _cut(stock: UnplacedExamples, slots: list[int], repeats: int, capacity: int) -> Patterns:
    """Takes up to `repeats` rows from the stock, with the longest example that each slot and the spare room allow."""
    patterns = []
    while repeats:
        row: Counter[int] = Counter()
        spare = capacity - sum(slots)
        for slot in reversed(slots):
            size = stock.longest(slot + spare, row)
            if size is not None:
                row[size] += 1
            spare += slot - (size or 0)
        if not row:
            break
        patterns.append(stock.take(row, repeats))
        repeats -= patterns[-1][1]
    return patterns
