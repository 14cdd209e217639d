"""Deals a step's rows or batches out to the ranks."""

import heapq
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from raypack.core.ragged import BoolArray, Int64Array


@dataclass(frozen=True)
class Dealing:
    """The rule for dealing a step out. A step has slots that each hold a unit, and a rank owns a run of them."""

    rank: int = 0
    ranks: int = 1
    micro_batch: int | None = None  # the most units in one batch
    balance: bool = False
    same_shape: bool = False  # a step's last batch is filled up to the size of the others

    def own_slots(self, slots: int) -> tuple[int, int]:
        return self.rank * slots // self.ranks, (self.rank + 1) * slots // self.ranks

    def owns(self, slots: int, units: int) -> BoolArray:
        """Marks this rank's units among those of consecutive steps, in the order dealt."""
        first, stop = self.own_slots(slots)
        slot = np.arange(units) % slots
        return (slot >= first) & (slot < stop)

    def micro_edges(self, slots: int) -> list[int]:
        """The edges at which a rank's units are cut into batches.

        Every rank gets as many batches as the fullest, with filler.
        """
        most = -(-slots // self.ranks)
        size = self.micro_batch or most
        return [*range(0, most, size), -(-most // size) * size if self.same_shape else most]

    def micro_batches(self, slots: int) -> int:
        return len(self.micro_edges(slots)) - 1

    def order(self, slots: int, costs: Int64Array) -> Int64Array:
        """The unit that goes into each slot of consecutive steps.

        To balance, a step's costliest unit that is left goes to the least loaded rank that has a free slot.

        >>> Dealing(ranks=2, balance=True).order(4, np.array([9, 8, 1, 2])).tolist()
        [0, 2, 1, 3]
        """
        order = np.arange(len(costs))
        if not self.balance or self.ranks == 1:
            return order
        for start in range(0, len(costs), slots):
            step = costs[start : start + slots]
            edges = np.minimum(np.arange(self.ranks + 1) * slots // self.ranks, len(step)).tolist()
            loads = [(0, slot, stop) for slot, stop in pairwise(edges) if slot < stop]
            costliest = np.argsort(-step, kind="stable")
            for unit, cost in zip(costliest.tolist(), step[costliest].tolist(), strict=True):
                load, slot, stop = heapq.heappop(loads)
                order[start + slot] = start + unit
                if slot + 1 < stop:
                    heapq.heappush(loads, (load + cost, slot + 1, stop))
        return order
