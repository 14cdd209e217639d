"""Format 1's order. It is frozen: stored states depend on it.

Shards are shuffled, then the row groups within each window of shards, then the units within each row group. That one
sequence is cut into as many *lanes* as a step has slots, and a step takes the next unit from every lane. So a rank,
which owns whole lanes, decodes only their row groups, and any position is found without reading what precedes it.
"""

from collections.abc import Iterator, Sequence
from itertools import islice, pairwise

import numpy as np

from raypack.core import randomness
from raypack.core.ragged import Int64Array, offsets_of, positions
from raypack.shards.shard import Shard

WINDOW_SHARDS = 64
# Every rank reads a shard's footer when any lane enters it. With more lanes, each stays in a shard for longer.
LANES_PER_STAY = 64


def lane_starts(units: int, lanes: int) -> Int64Array:
    """The position at which each lane starts, and the end of the last. The first lanes hold the last step's units.

    >>> lane_starts(7, 3).tolist()
    [0, 3, 5, 7]
    """
    return offsets_of(units // lanes + (np.arange(lanes) < units % lanes))


def next_units(lanes: list[Iterator[int]], count: int) -> Int64Array:
    """The lanes take turns."""
    units = np.empty(count, np.int64)
    for number, lane in enumerate(lanes):
        turns = units[number :: len(lanes)]
        turns[:] = np.fromiter(lane, np.int64, len(turns))
    return units


class LaneOrder:
    """One epoch's order of a format 1 dataset."""

    def __init__(self, shards: Sequence[Shard], key: int | None, lanes: int) -> None:
        """Orders the units in lanes. Without a key, the order is the stored one."""
        self.key, self._lanes, self._stay = key, lanes, -(-lanes // LANES_PER_STAY)
        self._units = np.array([shard.units for shard in shards], dtype=np.int64)
        self._per_group = np.array([shard.units_per_group for shard in shards], dtype=np.int64)
        self._unit_starts = offsets_of(self._units)
        self._shards = self._permutation(len(shards), "shards")
        self._window_starts = offsets_of(self._units[self._shards])[:-1:WINDOW_SHARDS]
        self._latest: tuple[int, tuple[Int64Array, Int64Array, Int64Array]] | None = None

    def from_step(self, step: int) -> list[Iterator[int]]:
        """Each lane's units from a step on. In the stored order, one lane reads all the rows."""
        lanes, skipped = (1, step * self._lanes) if self.key is None else (self._lanes, step)
        edges = pairwise(lane_starts(int(self._unit_starts[-1]), lanes).tolist())
        return [islice(self.units_from(start + skipped), max(0, stop - start - skipped)) for start, stop in edges]

    def units_from(self, position: int) -> Iterator[int]:
        """The units' numbers in the dataset, in order from a position on."""
        for shard, group, skip in self.groups_from(position):
            first = group * int(self._per_group[shard])
            order = self.within(shard, group, min(int(self._per_group[shard]), int(self._units[shard]) - first))
            yield from (order[skip:] + self._unit_starts[shard] + first).tolist()

    def within(self, shard: int, group: int, units: int) -> Int64Array:
        """The order of a row group's units."""
        return self._permutation(units, "units", shard, group)

    def groups_from(self, position: int) -> Iterator[tuple[int, int, int]]:
        """Shard and row group in order from a position on, each with how many of its units precede that position."""
        window = int(np.searchsorted(self._window_starts, position, side="right")) - 1
        starts = self._window(window)[2]
        index = int(np.searchsorted(starts, position, side="right")) - 1
        skip = position - int(starts[index])
        while window < len(self._window_starts):
            # A short copy, so that a thousand lanes do not each hold a whole window.
            ahead = np.stack([part[index : index + 64] for part in self._window(window)[:2]], axis=1)
            for shard, group in ahead.tolist():
                yield shard, group, skip
                skip = 0
            window, index = (window, index + len(ahead)) if len(ahead) else (window + 1, 0)

    def _window(self, window: int) -> tuple[Int64Array, Int64Array, Int64Array]:
        if self._latest is None or self._latest[0] != window:
            members = self._shards[window * WINDOW_SHARDS : (window + 1) * WINDOW_SHARDS]
            group_counts = -(-self._units[members] // self._per_group[members])
            shards, groups = np.repeat(members, group_counts), positions(group_counts)
            if self.key is not None:
                order = np.argsort(randomness.hashed(self.key, shards << 32 | groups // self._stay), kind="stable")
                shards, groups = shards[order], groups[order]
            sizes = np.minimum(self._per_group[shards], self._units[shards] - groups * self._per_group[shards])
            self._latest = window, (shards, groups, self._window_starts[window] + offsets_of(sizes))
        return self._latest[1]

    def _permutation(self, count: int, *purpose: int | str) -> Int64Array:
        if self.key is None:
            return np.arange(count)
        return randomness.permutation(randomness.key(self.key, *purpose), count)
