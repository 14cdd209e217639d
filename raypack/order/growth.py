"""The endless order of a source that gains shards while a run goes on.

When it grows in the middle of a pass, the new units are spread evenly among those that the pass has left. Later passes
shuffle all units together. So no unit comes twice in a pass, and what came before stays as it was.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from raypack.core import randomness
from raypack.core.ragged import Int64Array
from raypack.order.epoch import counts_before, positions_of, sources_at
from raypack.order.shuffle import Shuffle


class Growth(NamedTuple):
    """A source's number of shards from one cursor on. A run's first entry has the cursor 0."""

    cursor: int
    shards: int
    ends_pass: bool = False  # if the cursor is between two passes, the new units end the first of them


class _Era(NamedTuple):
    """The order from one growth to the next."""

    start: int
    old: int  # units that its first pass had left
    new: Shuffle | None  # of the units that join them
    stop: int  # the cursor at which that pass ends
    next_pass: int
    whole: Shuffle

    def position(self, cursor: int) -> int:
        """The position in `whole` of a cursor from `stop` on."""
        return self.next_pass * self.whole.size + cursor - self.stop


class ShufflePart(NamedTuple):
    """Consecutive positions of a plain shuffle, and where their units stand among those that were asked for."""

    shuffle: Shuffle
    start: int
    stop: int
    places: Int64Array | None


class GrowingOrder:
    """A function from a source's cursor to its unit, for the whole run."""

    def __init__(self, shard_units: Int64Array, key: int | None, growths: Sequence[Growth]) -> None:
        self.growths = tuple(growths)
        self._starts = [growth.cursor for growth in growths]
        self._eras = [_Era(0, 0, None, 0, 0, Shuffle(shard_units, key, range(growths[0].shards)))]
        for before, (cursor, shards, ends_pass) in pairwise(growths):
            last, whole = self._eras[-1], Shuffle(shard_units, key, range(shards))
            passes, left = (
                (0, last.stop - cursor) if cursor < last.stop else divmod(last.stop - cursor, last.whole.size)
            )
            next_pass = last.next_pass - passes
            if not left and not ends_pass:
                self._eras.append(_Era(cursor, 0, None, cursor, next_pass, whole))
                continue
            new_key = None if key is None else randomness.key(key, "new", shards)
            new = Shuffle(shard_units, new_key, range(before.shards, shards))
            self._eras.append(_Era(cursor, left, new, cursor + left + new.size, next_pass, whole))
        self.window_shards = max(era.whole.window_shards for era in self._eras)

    def units(self, start: int, stop: int) -> tuple[Int64Array, Int64Array]:
        """The unit at each of these cursors, and the number of its pass.

        >>> order = GrowingOrder(np.array([4, 2]), None, [Growth(0, 1), Growth(2, 2)])
        >>> [numbers.tolist() for numbers in order.units(0, 8)]
        [[0, 1, 2, 4, 3, 5, 0, 1], [0, 0, 0, 0, 0, 0, 1, 1]]
        """
        units, passes = np.empty((2, stop - start), np.int64)
        for shuffle, first, last, places in self.parts(start, stop, with_places=True):
            units[places] = shuffle.units(first, last)
        for index, first, last in self._spans(start, stop):
            era = self._eras[index]
            later = np.maximum((np.arange(first, last) - era.stop) // era.whole.size, -1)
            passes[first - start : last - start] = era.next_pass + later
        return units, passes

    def parts(self, start: int, stop: int, with_places: bool = False) -> Iterator[ShufflePart]:
        for index, first, last in self._spans(start, stop):
            places = np.arange(first - start, last - start) if with_places else None
            while first < last:
                era = self._eras[index]
                if last > era.stop:
                    split = max(first, era.stop)
                    later = None if places is None else places[split - first :]
                    yield ShufflePart(era.whole, era.position(split), era.position(last), later)
                    places, last = None if places is None else places[: split - first], split
                if era.new is None or first == last:
                    break
                weights, span = (era.old, era.new.size), (first - era.start, last - era.start)
                (old_first, new_first), (old_last, new_last) = (counts_before(weights, edge) for edge in span)
                joining = None
                if places is not None:
                    is_new = sources_at(weights, *span) == 1
                    joining, places = places[is_new], places[~is_new]
                yield ShufflePart(era.new, new_first, new_last, joining)
                index, first, last = index - 1, era.start + old_first, era.start + old_last

    def cursors_of(self, units: Int64Array, stop: int) -> tuple[Int64Array, Int64Array]:
        """Every cursor below `stop` that gives one of the units, each with that unit's index."""
        found: list[tuple[Int64Array, Int64Array]] = []
        coming, owners = np.zeros((2, 0), np.int64)  # in the pass that the era before left unfinished
        for era, end in zip(self._eras, [*self._starts[1:], stop], strict=True):
            parts = []
            if era.new is not None:
                weights, joining = (era.old, era.new.size), np.flatnonzero(era.new.has(units))
                parts.append((era.start + positions_of(weights, 0, coming - era.start), owners))
                parts.append((era.start + positions_of(weights, 1, era.new.positions_of(units[joining], 0)), joining))
            known = np.flatnonzero(era.whole.has(units))
            for number, first in enumerate(range(era.stop, end, era.whole.size), era.next_pass):
                parts.append((first + era.whole.positions_of(units[known], number), known))
            cursors, indices = (np.concatenate([coming[:0], *(part[side] for part in parts)]) for side in (0, 1))
            found.append((cursors[cursors < min(end, stop)], indices[cursors < min(end, stop)]))
            coming, owners = cursors[cursors >= end], indices[cursors >= end]
        return np.concatenate([part[0] for part in found]), np.concatenate([part[1] for part in found])

    def _spans(self, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
        """Each era that has some of the cursors, with the first and the end of those."""
        while start < stop:
            index = bisect_right(self._starts, start) - 1
            end = min([stop, *self._starts[index + 1 : index + 2]])
            yield index, start, end
            start = end
