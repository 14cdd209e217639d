"""Packs examples of several fields, where a row must have room in each."""

import numpy as np

from raypack.core import randomness
from raypack.core.compiled import compiled
from raypack.core.ragged import Int64Array
from raypack.packing.bounds import rows_lower_bound
from raypack.packing.first_fit import first_fit

# Best fit compares every example with every row. Alike blocks of about this many rows keep that linear.
BLOCK_ROWS = 4096
REACHES = (24, 384)  # short rows gain from a wide search, long rows from a deep one
STEPS_PER_ROW = 8000
SHARE_UNIT = 2**40  # shares of a row are integers, so that no machine rounds them differently


def pack_several(
    lengths: Int64Array, capacities: Int64Array, algorithm: str, max_segments: int, bound: int, key: int
) -> Int64Array:
    shares = SHARE_UNIT // capacities
    shuffled = randomness.permutation(key, len(lengths))
    largest_first = shuffled[np.argsort(-(lengths @ shares)[shuffled], kind="stable")]
    rows = np.empty(len(lengths), dtype=np.int64)
    blocks, opened = max(bound // BLOCK_ROWS, 1), 0
    for block in range(blocks):
        members = largest_first[block::blocks]
        needs = np.ascontiguousarray(lengths[members])
        best = compiled(_best_fit)(needs, capacities, shares, max_segments)
        if algorithm == "auto":
            best = _improve(best, needs, np.argsort(members), capacities, max_segments, key)
        rows[members] = best + opened
        opened += int(best.max()) + 1
    return rows


def _improve(
    best: Int64Array, needs: Int64Array, input_order: Int64Array, capacities: Int64Array, max_segments: int, key: int
) -> Int64Array:
    bound = rows_lower_bound(needs, capacities, max_segments)
    queue = randomness.permutation(key, len(needs))
    for reach in REACHES:
        if best.max() < bound:
            return best
        rows = compiled(_search_rows)(needs, capacities, max_segments, queue, reach, STEPS_PER_ROW)
        best = min(best, rows, key=np.max)
    rows = np.empty_like(best)
    rows[input_order] = first_fit(needs[input_order], capacities, max_segments=max_segments)
    return min(best, rows, key=np.max)


def _best_fit(needs: Int64Array, capacities: Int64Array, shares: Int64Array, max_segments: int) -> Int64Array:
    """Each example joins the row that has the least room over all fields, among those that can take it."""
    count, fields = needs.shape
    rows = np.empty(count, dtype=np.int64)
    rooms = np.empty((count, fields), dtype=np.int64)
    used = np.zeros(count, dtype=np.int64)
    segments = np.zeros(count, dtype=np.int64)
    opened = 0
    for example in range(count):
        best, most = opened, -1
        for row in range(opened):
            fits = segments[row] < max_segments
            for field in range(fields):
                fits &= rooms[row, field] >= needs[example, field]
            if fits and used[row] > most:
                best, most = row, used[row]
        for field in range(fields):
            rooms[best, field] = (rooms[best, field] if best < opened else capacities[field]) - needs[example, field]
            used[best] += needs[example, field] * shares[field]
        opened = max(opened, best + 1)
        segments[best] += 1
        rows[example] = best
    return rows


def _search_rows(
    needs: Int64Array, capacities: Int64Array, max_segments: int, queue: Int64Array, reach: int, steps: int
) -> Int64Array:
    """Each row takes the largest example left, and the best company that a short depth-first search finds for it.

    `needs` is largest first. The search draws from the shuffled `queue`, so what is left stays a fair mix, and
    gives up a depth after `reach` examples. A field, or the segment count, weighs by the rows it still needs.
    """
    count, fields = needs.shape
    # The queue as a doubly linked ring, in which `count` is both ends.
    after = np.empty(count + 1, dtype=np.int64)
    before = np.empty(count + 1, dtype=np.int64)
    previous = count
    for place in range(count + 1):
        example = queue[place] if place < count else count
        after[previous], before[example], previous = example, previous, example
    # The segment count is one more field, of which every example needs 1.
    sizes = np.ones((count, fields + 1), dtype=np.int64)
    limits = np.full(fields + 1, max_segments, dtype=np.int64)
    left = np.zeros(fields + 1, dtype=np.int64)
    left[fields] = count
    for field in range(fields):
        limits[field] = capacities[field]
        for example in range(count):
            sizes[example, field] = needs[example, field]
            left[field] += needs[example, field]

    rows = np.full(count, -1, dtype=np.int64)
    path, best, tries = np.empty(count, np.int64), np.empty(count, np.int64), np.zeros(count + 1, np.int64)
    room, weights = np.empty(fields + 1, np.int64), np.empty(fields + 1, np.int64)
    opened = 0
    for first in range(count):
        if rows[first] >= 0:
            continue
        tightest = 1
        for field in range(fields + 1):
            tightest = max(tightest, 1024 * left[field] // limits[field])
        for field in range(fields + 1):
            pressure = 1024 * (1024 * left[field] // limits[field]) // tightest
            weights[field] = pressure**4 // limits[field]
            room[field] = limits[field] - sizes[first, field]
        after[before[first]], before[after[first]] = after[first], before[first]

        path[0], best[0], tries[1] = first, first, 0
        depth, chosen, same, score, best_score, spent = 1, 1, 1, 0, 0, 0
        example = after[count]
        while True:
            if example != count and tries[depth] < reach:
                tries[depth] += 1
                spent += 1
                fits = True
                for field in range(fields + 1):
                    fits &= sizes[example, field] <= room[field]
                if fits:
                    for field in range(fields + 1):
                        room[field] -= sizes[example, field]
                        score += sizes[example, field] * weights[field]
                    path[depth] = example
                    depth += 1
                    tries[depth] = 0
                    if score >= best_score:
                        for place in range(same, depth):
                            best[place] = path[place]
                        best_score, chosen, same = score, depth, depth
            elif depth == 1 or spent > steps:
                break
            else:
                depth -= 1
                example, same = path[depth], min(same, depth)
                for field in range(fields + 1):
                    room[field] += sizes[example, field]
                    score -= sizes[example, field] * weights[field]
            example = after[example]

        for place in range(chosen):
            example = best[place]
            rows[example] = opened
            for field in range(fields + 1):
                left[field] -= sizes[example, field]
            if place:
                after[before[example]], before[after[example]] = after[example], before[example]
        opened += 1
    return rows
