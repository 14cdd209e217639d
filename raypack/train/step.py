"""A step is a fixed number of slots, each holding a unit: a row or, when bucketed, a batch."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from raypack.ragged import BoolArray, Int64Array, offsets_of


@dataclass(frozen=True)
class Dealing:
    """How steps are made, and which of their slots are this rank's."""

    slots: int
    first: int
    stop: int
    seed: int
    shuffle: bool

    def owns(self, slots: Int64Array) -> BoolArray:
        return (slots >= self.first) & (slots < self.stop)


class Step(NamedTuple):
    table: pa.Table  # this rank's compact rows
    units: int  # on all ranks; fewer than the slots only in an epoch's last step
    counts: Int64Array  # on all ranks: rows, then trained tokens in each field
    cursor: dict[str, int]  # where the next step starts


def cut_steps(own: pa.Table, counts: Int64Array, dealing: Dealing) -> Iterator[tuple[pa.Table, int, Int64Array]]:
    """Steps from the counts of all units and the rows of this rank's, both in the order dealt."""
    starts = np.arange(0, len(counts), dealing.slots)
    if not len(starts):
        return
    own_rows = np.where(dealing.owns(np.arange(len(counts)) % dealing.slots), counts[:, 0], 0)
    edges = offsets_of(np.add.reduceat(own_rows, starts)).tolist()
    totals = np.add.reduceat(counts, starts, dtype=np.int64)
    for step, start in enumerate(starts.tolist()):
        rows = own.slice(edges[step], edges[step + 1] - edges[step])
        yield rows, min(dealing.slots, len(counts) - start), totals[step]
