"""A step is a fixed number of slots, each holding a unit: a row or, when bucketed, a batch."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from raypack.core.ragged import BoolArray, Int64Array


@dataclass(frozen=True)
class Dealing:
    """How steps are made, and which of their slots are this rank's."""

    slots: int
    first: int
    stop: int
    seed: int
    shuffle: bool

    def owns(self, places: Int64Array) -> BoolArray:
        """Places count units in the order dealt, from the start of a step."""
        slots = places % self.slots
        return (slots >= self.first) & (slots < self.stop)

    def own_rows(self, counts: Int64Array) -> Int64Array:
        """How many rows each of this rank's units has, from the counts of all units in the order dealt."""
        return counts[self.owns(np.arange(len(counts))), 0]


class Block(NamedTuple):
    """Some steps in a row. Only an epoch's last step may have fewer units than slots."""

    table: pa.Table  # this rank's compact rows, in the order dealt
    # For each unit on all ranks, in the order dealt: its rows, then its trained tokens in each field.
    counts: Int64Array
    cursors: list[dict[str, int]]  # for each step, where the next starts
