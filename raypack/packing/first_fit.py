"""First fit: each example, in input order, joins the oldest row that has room in every field."""

import numpy as np
import numpy.typing as npt

from raypack.core.compiled import compiled
from raypack.core.ragged import Int64Array
from raypack.errors import RaypackError


def first_fit(
    lengths: npt.ArrayLike, capacities: npt.ArrayLike, window: int | None = None, max_segments: int | None = None
) -> Int64Array:
    """A row for each of `[n, k]` lengths, numbered in opening order.

    With `window`, only that many of the most recently opened rows are tried, full ones included.

    >>> first_fit([[3], [3], [3], [1]], [4]).tolist()
    [0, 1, 2, 0]
    >>> first_fit([[3], [3], [3], [1]], [4], window=2).tolist()
    [0, 1, 2, 1]
    """
    needs = np.array(lengths, dtype=np.int64, order="C")
    room = np.array(capacities, dtype=np.int64, ndmin=1)
    if len(needs) == 0:
        return np.zeros(0, dtype=np.int64)
    if needs.ndim != 2 or room.shape != needs.shape[1:] or len(room) == 0:
        raise RaypackError(f"expected [n, k] lengths and k capacities, got shapes {needs.shape} and {room.shape}")
    if (window is not None and window < 1) or (max_segments is not None and max_segments < 1):
        raise RaypackError("window and max_segments must be at least 1")
    rows = np.empty(len(needs), dtype=np.int64)
    placed = compiled(_place)(needs, room, int(window or len(needs)), int(max_segments or len(needs)), rows)
    if placed < len(needs):
        raise RaypackError(f"example {placed} has lengths {needs[placed].tolist()}, outside 0 to {room.tolist()}")
    return rows


def _place(needs: Int64Array, capacities: Int64Array, window: int, max_segments: int, rows: Int64Array) -> int:
    """Fills `rows` and returns how many examples were placed: all, or those before one that can fit no row."""
    count, fields = needs.shape
    leaves = 1
    while leaves < count:
        leaves *= 2
    # A binary tree over the rows holds the most room below each node, in each field; -1 where no row is open.
    # With several fields, a last column holds the most room in a row's fullest field. Without it, rows that
    # are full in one field and rows that are full in another would together look roomy.
    columns = fields + (fields > 1)
    tree = np.full((2 * leaves, columns), -1, dtype=np.int64)
    segments = np.zeros(count, dtype=np.int64)
    need = np.empty(columns, dtype=np.int64)
    opened = 0
    for example in range(count):
        least = needs[example, 0]
        for field in range(fields):
            need[field] = needs[example, field]
            least = min(least, need[field])
            if not 0 <= need[field] <= capacities[field]:
                return example
        need[columns - 1] = least

        node = leaves + opened - window if opened > window else 1
        while node:
            fits = True
            for column in range(columns):
                fits &= tree[node, column] >= need[column]
            if fits and node >= leaves:
                break
            if fits:
                node *= 2
            else:
                while node & 1:
                    node //= 2
                node += node > 0
        if node == 0:
            node = leaves + opened
            opened += 1
            for field in range(fields):
                tree[node, field] = capacities[field]

        row = node - leaves
        rows[example] = row
        segments[row] += 1
        least = tree[node, 0]
        for field in range(fields):
            tree[node, field] = tree[node, field] - need[field] if segments[row] < max_segments else -1
            least = min(least, tree[node, field])
        tree[node, columns - 1] = least
        changed = True
        while changed and node > 1:
            node //= 2
            changed = False
            for column in range(columns):
                most = max(tree[2 * node, column], tree[2 * node + 1, column])
                changed |= most != tree[node, column]
                tree[node, column] = most
    return count
