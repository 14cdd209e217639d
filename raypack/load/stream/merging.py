"""Merges the raw stream's windows into one order of rows, for one rank."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import ray
import xxhash

from raypack.core import randomness
from raypack.core.field import Shape
from raypack.core.ragged import Int64Array, offsets_of, positions
from raypack.core.units import COST, ROWS, TRAINED, groups_of, in_order
from raypack.errors import DatasetError
from raypack.load.stream.coordinator import ChunkRef, Request, Window, share, small_task
from raypack.order.dealing import Dealing
from raypack.order.interleaving import ChunkPosition, unit_times
from raypack.transform.columns import SOURCE_ID
from raypack.upgrade.states import earlier_input_check

# What is known of a unit that is waiting to be dealt. `used` counts its window's units up to and including it.
_WAITING = np.dtype([("time", "f8"), *((name, "i8") for name in ("strand", "window", "used", "chunk", "unit"))])


class StrandCursor(NamedTuple):
    """A position in one strand: a window, and how many of its units are used."""

    mark: ChunkPosition  # of a window
    used: int = 0
    # Hashes of that window's counts and of its input. Another release of the solver could break ties another way.
    rows_check: int | None = None
    input_check: int | None = None


class _OpenWindow(NamedTuple):
    """A window that still has units to deal."""

    cursor: StrandCursor
    after: ChunkPosition
    chunks: list[ChunkRef]
    size: int


class DealtSteps(NamedTuple):
    """The result of dealing some steps of the raw stream."""

    table: pa.Table  # this rank's rows
    measures: Int64Array  # of all units, in the order dealt
    sources: Int64Array  # likewise
    strands: list[tuple[StrandCursor, ...]]  # after each step
    progress: list[float]  # likewise


class Merger:
    """Merges windows into one order of units, and deals them out."""

    def __init__(self, shape: Shape, names: list[str], strands: Sequence[StrandCursor]) -> None:
        self._shape, self._names = shape, names
        self._strands = list(strands)  # after the last unit dealt
        self._windows: dict[int, _OpenWindow] = {}
        self._count = 0
        self._waiting = np.zeros(0, _WAITING)
        self.ready = 0  # units before which no later window can put any

    def add(self, window: Window, shuffle: tuple[int, int] | None, request: Request) -> None:
        """`shuffle` is the seed and the epoch."""
        self._strands = self._strands or [StrandCursor(ChunkPosition())] * len(window.after)
        if window.chunks:
            start = request.marks[window.strand] if request.marks else ChunkPosition()
            # A run that does not interleave has no number of a strand in its key.
            key = shuffle and randomness.key("window", *shuffle, *start[:2], *[window.strand] * request.interleave)
            waiting = np.concatenate([self._waiting, self._units(window, start, key)])
            self._waiting = waiting[np.lexsort((waiting["strand"], waiting["time"]))]
        self.ready = int(np.searchsorted(self._waiting["time"], window.horizon))

    def _units(self, window: Window, start: ChunkPosition, key: int | None) -> np.ndarray:
        measures = np.concatenate([chunk.measures for chunk in window.chunks])
        rows_check = xxhash.xxh32_intdigest(np.c_[measures[:, ROWS], measures[:, TRAINED:]].astype("<i8").tobytes())
        checksums = [chunk.input_checksum for chunk in window.chunks]
        input_check = xxhash.xxh32_intdigest("".join(checksums).encode())
        saved = self._strands[window.strand]
        used = saved.used if saved.mark == start else 0
        if used and (
            saved.rows_check not in (None, rows_check)
            or saved.input_check not in (None, input_check, earlier_input_check(checksums))
        ):
            raise DatasetError(
                "Cannot resume: the input, or its map, now gives other rows than when the state was saved."
            )
        cursor, count = StrandCursor(start, 0, rows_check, input_check), len(measures)
        self._windows[self._count] = _OpenWindow(cursor, window.after[window.strand], window.chunks, count)

        sizes = [len(chunk.measures) for chunk in window.chunks]
        order = np.arange(count) if key is None else randomness.permutation(key, count)
        units = np.zeros(count, _WAITING)
        units["time"], units["used"] = unit_times(*window.times, count), np.arange(1, count + 1)
        units["strand"], units["window"] = window.strand, self._count
        units["chunk"], units["unit"] = np.arange(len(sizes)).repeat(sizes)[order], positions(sizes)[order]
        self._count += 1
        return units[used:]

    def deal(self, count: int, slots: int, dealing: Dealing) -> DealtSteps:
        """The next so many units, as steps."""
        units, self._waiting, self.ready = self._waiting[:count], self._waiting[count:], self.ready - count
        chunks = [chunk for window in self._windows.values() for chunk in window.chunks]
        firsts = offsets_of([len(window.chunks) for window in self._windows.values()])
        chunk_of = firsts[np.searchsorted(list(self._windows), units["window"])] + units["chunk"]
        measures = np.empty((count, TRAINED + len(self._shape.fields)), np.int64)
        for number, places in groups_of(chunk_of):
            measures[places] = chunks[number].measures[units["unit"][places]]
        sources = np.array([self._names.index(chunk.source) for chunk in chunks])[chunk_of]

        order = dealing.order(slots, measures[:, COST])
        rank_units = order[dealing.owns(slots, count)]
        groups = groups_of(chunk_of[rank_units]) or [(int(chunk_of[0]), rank_units)]
        task = share.options(**small_task())
        # Rows are picked out where each chunk lies, one chunk at a time: tasks that reserve no CPU would each start
        # a process.
        parts = [
            ray.get(task.remote(chunks[number].block, self._shape, units["unit"][rank_units[at]]))
            for number, at in groups
        ]
        table = in_order(parts, [places for _, places in groups], measures[rank_units, ROWS])
        table = table.append_column(SOURCE_ID, pa.array(sources[rank_units].repeat(measures[rank_units, ROWS])))

        steps = [units[start : start + slots] for start in range(0, count, slots)]
        strands, progress = [self._advance(step) for step in steps], [float(step["time"][-1]) for step in steps]
        open_windows = set(np.unique(self._waiting["window"]).tolist())
        self._windows = {number: window for number, window in self._windows.items() if number in open_windows}
        return DealtSteps(table, measures[order], sources[order], strands, progress)

    def _advance(self, step: np.ndarray) -> tuple[StrandCursor, ...]:
        for _, strand, number, used, *_ in {unit[1]: unit for unit in step.tolist()}.values():
            window = self._windows[number]
            self._strands[strand] = (
                StrandCursor(window.after) if used == window.size else window.cursor._replace(used=used)
            )
        return tuple(self._strands)
