"""Divides one step's examples into micro-batches for each rank, from their lengths alone."""

import heapq

import numpy as np

from raypack.core.ragged import Int64Array
from raypack.core.units import groups_of
from raypack.order.dealing import Dealing
from raypack.packing.plan import pack

EVEN_ENOUGH = 1.02  # the busiest rank's attention cost over the mean, below which no other plan is tried

Bins = list[Int64Array]  # each micro-batch's examples


def plan_micro_batches(lengths: Int64Array, max_tokens: int, ranks: int) -> list[Bins]:
    """Gives each rank equally many micro-batches. One is empty only where the examples are too few to fill them all.

    Packing all examples and then dealing the bins gives the fewest micro-batches. Where each rank has only a few,
    those cannot be dealt evenly, so the examples are dealt first, if that takes at most one micro-batch more.

    >>> [[own.tolist() for own in rank] for rank in plan_micro_batches(np.array([6, 5, 4, 5]), 10, 2)]
    [[[0, 2]], [[1, 3]]]
    """
    costs = lengths**2
    bins, bound = packed_bins(np.arange(len(lengths)), lengths, max_tokens, "best_fit")
    allowed = -(-bound // ranks) + 1
    if len(bins) > allowed * ranks:
        bins, _ = packed_bins(np.arange(len(lengths)), lengths, max_tokens, "auto")
    count = -(-len(bins) // ranks)
    bins = _split_into(count * ranks, bins, lengths)
    order = Dealing(ranks=ranks, balance=True).order(
        len(bins), np.array([costs[micro_batch].sum() for micro_batch in bins])
    )
    plans = [[[bins[number] for number in indices] for indices in order.reshape(ranks, count).tolist()]]

    def busiest(plan: list[Bins]) -> int:
        return max(int(costs[np.concatenate(rank_batches)].sum()) for rank_batches in plan)

    if busiest(plans[0]) > EVEN_ENOUGH * costs.sum() / ranks:
        apart = [
            packed_bins(rank_examples, lengths, max_tokens, "best_fit")[0] for rank_examples in _dealt(costs, ranks)
        ]
        if (most := max(map(len, apart))) <= max(allowed, count):
            plans.append([_split_into(most, examples, lengths) for examples in apart])
    return min(plans, key=busiest)


def packed_bins(examples: Int64Array, lengths: Int64Array, max_tokens: int, algorithm: str) -> tuple[Bins, int]:
    """The bins, and a lower bound on their number."""
    rows, bound = pack(lengths[examples, None], np.array([max_tokens]), algorithm, None, key=0)
    return [examples[places] for _, places in groups_of(rows)], bound


def _dealt(costs: Int64Array, ranks: int) -> Bins:
    """Each rank's examples. The costliest that is left goes to the least loaded rank."""
    loads, owners = [(0, rank) for rank in range(ranks)], np.empty(len(costs), np.int64)
    for example in np.argsort(-costs, kind="stable").tolist():
        load, owners[example] = loads[0]
        heapq.heapreplace(loads, (load + int(costs[example]), loads[0][1]))
    return [np.flatnonzero(owners == rank) for rank in range(ranks)]


def _split_into(count: int, bins: Bins, lengths: Int64Array) -> Bins:
    """So many bins, by halving those with the most examples."""
    bins = list(bins) or [np.zeros(0, np.int64)]
    while len(bins) < count:
        fullest = bins.pop(max(range(len(bins)), key=lambda number: len(bins[number])))
        by_length = fullest[np.argsort(lengths[fullest], kind="stable")]
        bins += [np.sort(by_length[::2]), np.sort(by_length[1::2])]
    return bins
