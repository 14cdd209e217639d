"""The most valuable rows under given prices: the pricing step of the cutting-stock programme."""

import numpy as np

from raypack.core.ragged import Int64Array


def valuable_rows(
    sizes: Int64Array, prices: Int64Array, capacity: int, max_segments: int
) -> tuple[Int64Array, Int64Array, int]:
    """For each of the ascending sizes, the most valuable row that holds it.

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
