"""Gilmore and Gomory's linear programme: the fewest rows, if each pattern could be used a fraction of a time."""

import numpy as np
import numpy.typing as npt

from raypack.core.ragged import Int64Array

FloatArray = npt.NDArray[np.float64]

# Prices are whole multiples of 1/PRICE_UNIT of a row, which makes the lower bound exact arithmetic.
PRICE_UNIT = 2**28
# The solver's own prices swing wildly. Blending them with the best so far needs several times fewer rounds.
BLENDS = (0.9, 0.6, 0.0)
MAX_PIVOTS = 20_000
DUAL_SIMPLEX, PRIMAL_SIMPLEX = 1, 4


class Programme:
    """Keeps its patterns and basis between solves. A step is about the work of one knapsack cell."""

    def __init__(self, sizes: Int64Array, capacity: int, max_segments: int, steps: int) -> None:
        # Imported late: most chunks meet their lower bound without it.
        import highspy

        self.sizes, self.capacity, self.max_segments, self.steps = sizes, capacity, max_segments, steps
        self.patterns: list[Int64Array] = []  # copies of each size
        self.lower_bound = 0  # for the demand last solved
        self._anchors = [sizes / capacity, np.full(len(sizes), 1 / max_segments)]  # no row is worth over 1 at these
        self._highs = highspy.Highs()
        for option, value in (("output_flag", False), ("presolve", "off"), ("simplex_iteration_limit", MAX_PIVOTS)):
            self._highs.setOptionValue(option, value)
        for _ in sizes:
            self._highs.addRow(0, np.inf, 0, np.zeros(0, dtype=np.int32), np.zeros(0))
        # A place for one size can hold the next shorter, for free. Saying so keeps the prices in order.
        identity = np.eye(len(sizes), dtype=np.int64)
        self._add_columns(identity[:-1] - identity[1:], cost=0)
        self._add_patterns(identity * np.minimum(capacity // sizes, max_segments))

    def solve(self, demand: Int64Array, slack: float) -> FloatArray:
        """How often to use each pattern, to within `slack` rows. Spends at most about half of the steps left."""
        for index, count in enumerate(demand.tolist()):
            self._highs.changeRowBounds(index, count, np.inf)
        self._highs.setOptionValue("simplex_strategy", DUAL_SIMPLEX)
        self.lower_bound, reserve = 0, self.steps // 2
        while True:
            self._highs.run()
            info, solution = self._highs.getInfo(), self._highs.getSolution()
            self.steps -= (info.simplex_iteration_count + 10) * (100 * len(self.sizes) + 5 * len(self.patterns))
            uses = np.maximum(solution.col_value[len(self.sizes) - 1 :], 0)
            if self.steps <= reserve or uses.sum() - (self._anchor(demand) * demand).sum() < slack:
                return uses
            patterns = self._better_patterns(np.clip(solution.row_dual, 0, 1), demand)
            if not len(patterns):
                return uses
            self._add_patterns(patterns)
            self._highs.setOptionValue("simplex_strategy", PRIMAL_SIMPLEX)

    def _anchor(self, demand: Int64Array) -> FloatArray:
        return max(self._anchors, key=lambda prices: (prices * demand).sum())

    def _better_patterns(self, duals: FloatArray, demand: Int64Array) -> Int64Array:
        def whole(prices: FloatArray) -> Int64Array:
            return np.rint(prices * PRICE_UNIT).astype(np.int64) * (demand > 0)

        for blend in BLENDS:
            prices = whole(blend * self._anchor(demand) + (1 - blend) * duals)
            patterns, values, cells = valuable_rows(self.sizes, prices, self.capacity, self.max_segments)
            self.steps -= cells
            # Farley's bound: no row is worth more than the best, and together they must be worth the whole demand.
            best = max(int(values.max()), 1)
            self.lower_bound = max(self.lower_bound, -(-int(prices @ demand) // best))
            self._anchors.append(prices / best)
            self._anchors = [self._anchor(demand)]
            better = patterns[(patterns @ whole(duals) > PRICE_UNIT * (1 + 1e-6)) & (demand > 0)]
            if len(better):
                break
        return np.array(list({pattern.tobytes(): pattern for pattern in better}.values()))

    def _add_patterns(self, patterns: Int64Array) -> None:
        self._add_columns(patterns, cost=1)
        self.patterns.extend(patterns)

    def _add_columns(self, columns: Int64Array, cost: float) -> None:
        count, (column, row) = len(columns), np.nonzero(columns)
        starts = np.searchsorted(column, np.arange(count)).astype(np.int32)
        entries = (len(row), starts, row.astype(np.int32), columns[column, row].astype(np.float64))
        self._highs.addCols(count, np.full(count, float(cost)), np.zeros(count), np.full(count, np.inf), *entries)


def valuable_rows(
    sizes: Int64Array, prices: Int64Array, capacity: int, max_segments: int
) -> tuple[Int64Array, Int64Array, int]:
    """Finds the most valuable row that holds each of the ascending sizes.

    Returns those rows as copies of each size, their values, and the table cells that it took to find them.

    >>> rows, values, _ = valuable_rows(np.array([2, 5]), np.array([1, 4]), 9, max_segments=9)
    >>> rows.tolist(), values.tolist()
    ([[2, 1], [2, 1]], [6, 6])
    """
    capped = int(max_segments < capacity // sizes[0])
    # best[j, c] is the most that c tokens are worth in j segments. Without a cap there is only j = 0.
    best = np.zeros((max_segments if capped else 1, capacity + 1), dtype=np.int64)
    last = np.full(best.shape, -1, dtype=np.int16)
    layers, cells = len(best), 0
    for index, (size, price) in enumerate(zip(sizes.tolist(), prices.tolist(), strict=True)):
        if capped >= layers or best[capped, size] >= price:
            continue
        copies = 1
        while copies * size <= capacity and copies * capped < layers:
            down, right = copies * capped, copies * size
            offer = best[: layers - down, :-right] + copies * price
            better = offer > best[down:, right:]
            np.copyto(best[down:, right:], offer, where=better)
            np.copyto(last[down:, right:], index, where=better)
            cells += offer.size
            copies *= 2

    rows = np.eye(len(sizes), dtype=np.int64)
    growing, rooms, layer = np.arange(len(sizes)), capacity - sizes, layers - 1
    while len(growing):
        added = last[layer, rooms]
        growing, rooms, added = growing[added >= 0], rooms[added >= 0], added[added >= 0]
        rows[growing, added] += 1
        rooms, layer = rooms - sizes[added], layer - capped
    return rows, rows @ prices, cells
