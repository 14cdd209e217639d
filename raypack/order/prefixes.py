"""Divides one step's examples into micro-batches in which those that begin alike share their first tokens.

Sorting the examples lists their prefix tree depth first. Each then adds only the tokens that follow what it has in
common with the one before it, so the cost of any set of them follows from those common lengths.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from raypack.core.ragged import Int64Array, offsets_of
from raypack.order.micro_batches import Bins, packed_bins

# Neighbours stay together if they share this much of the smaller one. Less is not worth the coarser packing.
LEAST_SHARE = 0.05


class PrefixTree(NamedTuple):
    """The distinct prefixes of some examples, in depth-first order. Each node is one token."""

    nodes: Int64Array  # for each token of each example, in turn
    ends: Int64Array  # for each node: the first node after its subtree


def prefix_tree(examples: Sequence[np.ndarray]) -> PrefixTree:
    """The tree of examples that are in sorted order.

    >>> [part.tolist() for part in prefix_tree([np.array([5, 6, 7]), np.array([5, 6, 8]), np.array([9])])]
    [[0, 1, 2, 0, 1, 3, 4], [4, 4, 3, 4, 5]]
    """
    paths, ends, size = [np.zeros(0, np.int64)], np.zeros(sum(map(len, examples)), np.int64), 0
    for ids, common in zip(examples, _common_lengths(examples).tolist(), strict=True):
        paths.append(np.concatenate([paths[-1][:common], np.arange(size, size + len(ids) - common)]))
        size += len(ids) - common
        ends[paths[-1]] = size
    return PrefixTree(np.concatenate(paths), ends[:size])


def _common_lengths(examples: Sequence[np.ndarray]) -> Int64Array:
    """How many first tokens each example has in common with the one before it."""
    lengths = np.zeros(len(examples), np.int64)
    for index, (before, ids) in enumerate(pairwise(examples), 1):
        size = min(len(before), len(ids))
        first = (differs := before[:size] != ids[:size]).argmax()
        lengths[index] = first if differs[first] else size
    return lengths


def plan_shared_micro_batches(examples: Sequence[np.ndarray], max_tokens: int, ranks: int) -> list[Bins]:
    """Gives each rank equally many micro-batches, whose trees have at most `max_tokens` nodes.

    Each rank takes a stretch of the sorted examples, so that all compute about as many tokens, and at most one group
    is split between two ranks. A micro-batch's examples are in sorted order.
    """
    keys = [ids.astype(np.uint32).tobytes() for ids in examples]
    order = np.array(sorted(range(len(keys)), key=keys.__getitem__), np.int64)
    in_order = [examples[index] for index in order.tolist()]
    costs = _Costs(np.array(list(map(len, in_order)), np.int64), _common_lengths(in_order))
    stretches = _halved_into(ranks, [np.arange(*edges) for edges in pairwise(costs.even_edges(ranks))])
    plan = [costs.bins(stretch, max_tokens) for stretch in stretches]
    count = max(map(len, plan))
    return [[order[places] for places in _halved_into(count, bins)] for bins in plan]


class _Costs:
    """The nodes that stretches of the sorted examples need."""

    def __init__(self, lengths: Int64Array, common: Int64Array) -> None:
        self._lengths, self._common, self._totals = lengths, common, offsets_of(lengths - common)

    def even_edges(self, parts: int) -> list[int]:
        """The edges of at most so many stretches, of which the costliest is as cheap as it can be."""
        low, high = int(self._lengths.max()), int(self._totals[-1])
        while low < high:
            middle = (low + high) // 2
            low, high = (low, middle) if self._edges(middle, parts)[-1] == len(self._lengths) else (middle + 1, high)
        return self._edges(low, parts)

    def _edges(self, limit: int, parts: int) -> list[int]:
        edges = [0]
        while len(edges) <= parts and (start := edges[-1]) < len(self._lengths):
            edges.append(int(self._totals.searchsorted(self._totals[start] + limit - self._common[start], "right")) - 1)
        return edges

    def bins(self, stretch: Int64Array, max_tokens: int) -> Bins:
        """Joins neighbours into groups, first those that share the most, and then packs the groups."""
        if not len(stretch):
            return [stretch]
        sizes, common = self._lengths[stretch].tolist(), self._common[stretch].tolist()
        other_end, starts_a_group = list(range(len(stretch))), np.ones(len(stretch), bool)
        for edge in sorted(range(1, len(stretch)), key=lambda edge: -common[edge]):
            first, last = other_end[edge - 1], other_end[edge]  # a group's size is kept at its first example
            joined = sizes[first] + sizes[edge] - common[edge]
            if joined <= max_tokens and common[edge] >= LEAST_SHARE * min(sizes[first], sizes[edge]):
                sizes[first], other_end[first], other_end[last], starts_a_group[edge] = joined, last, first, False
        starts = np.flatnonzero(starts_a_group)
        groups = np.split(stretch, starts[1:])
        packed, _ = packed_bins(np.arange(len(groups)), np.array(sizes)[starts], max_tokens, "best_fit")
        return [np.concatenate([groups[number] for number in np.sort(numbers)]) for numbers in packed]


def _halved_into(count: int, bins: Bins) -> Bins:
    """So many bins, by halving those with the most examples. Neighbours stay together."""
    while len(bins) < count:
        fullest = max(range(len(bins)), key=lambda number: len(bins[number]))
        bins = [*bins[:fullest], *np.array_split(bins[fullest], 2), *bins[fullest + 1 :]]
    return bins
