"""An epoch of a mixture as phases of constant weights: a pure function from a position to a source and its cursor."""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from math import gcd, lcm
from typing import NamedTuple

import numpy as np

from raypack.core.ragged import Int64Array

RESOLUTION = 2**40  # the weights' sum stays near this, so that products with a block's positions fit 64 bits


class Recipe(NamedTuple):
    """A mixture in numbers. Each tuple has an entry for each source."""

    sizes: tuple[int, ...]  # in units
    tokens: tuple[int, ...]
    stages: tuple[tuple[float, tuple[Fraction, ...]], ...]  # from so many tokens on, these shares of units
    budget: float | None  # tokens in an epoch; without it, an epoch ends before any source's second pass
    priority: tuple[int, ...]  # the order in which the mixing rule takes the sources
    in_turn: bool = False  # for evaluation: each source once, one after another


class Anchor(NamedTuple):
    """The point in an epoch from which a recipe holds: its start, or a resume with another recipe."""

    position: int
    tokens: float
    cursors: tuple[int, ...]  # the units that each source has given in the whole run
    epoch_cursors: tuple[int, ...]  # the same at the epoch's start
    offset: int = 0  # the place in the mixing rule's cycle from which the sources take turns

    @classmethod
    def at_start(cls, cursors: Sequence[int]) -> "Anchor":
        return cls(0, 0.0, tuple(cursors), tuple(cursors))


@dataclass(frozen=True)
class Phase:
    """A stretch of an epoch in which the weights stay the same."""

    stage: int
    start: int
    stop: int
    weights: tuple[int, ...]  # in the order of priority
    cursors: tuple[int, ...]  # at its start
    offset: int  # the place in the mixing rule's cycle at its start


class EpochPlan:
    """The plan of one epoch of a mixture.

    Tokens are counted at each source's mean for a unit, so that no position depends on the units that it takes.
    """

    def __init__(self, recipe: Recipe, anchor: Anchor) -> None:
        self.recipe, self.anchor = recipe, anchor
        self.phases: list[Phase] = []
        self.stop = anchor.position
        self._means = [Fraction(tokens, size) for tokens, size in zip(recipe.tokens, recipe.sizes, strict=True)]
        if recipe.in_turn:
            for source in range(len(recipe.sizes)):
                self._add(0, [Fraction(other == source) for other in range(len(recipe.sizes))], None)
            return
        ends = [*(start for start, _ in recipe.stages[1:]), recipe.budget]
        for stage, ((_, shares), end) in enumerate(zip(recipe.stages, ends, strict=True)):
            if not self._add(stage, shares, end):
                break

    def _add(self, stage: int, shares: Sequence[Fraction], end: float | None) -> bool:
        """Appends a phase that lasts until `end` tokens, and says whether it gets there."""
        recipe, cursors = self.recipe, self.cursors_at(self.stop)
        weights = integer_weights([shares[source] for source in recipe.priority])
        count, offset = None, 0 if self.phases else self.anchor.offset
        if end is not None:
            mean = sum(share * tokens for share, tokens in zip(shares, self._means, strict=True)) / sum(shares)
            count = max(round(Fraction(end - self.tokens_at(self.stop)) / mean), int(not self.stop))
        reaches = True
        if recipe.budget is None or count is None:
            room = [max(0, self.anchor.epoch_cursors[s] + recipe.sizes[s] - cursors[s]) for s in recipe.priority]
            most = most_positions(weights, room, offset)
            count, reaches = (most, False) if count is None or most < count else (count, True)
        if count:
            self.phases.append(Phase(stage, self.stop, self.stop + count, weights, cursors, offset))
            self.stop += count
        return reaches

    def cursors_at(self, position: int) -> tuple[int, ...]:
        phase = next((phase for phase in reversed(self.phases) if phase.start <= position), None)
        if phase is None:
            return self.anchor.cursors
        counts = counts_from(phase.weights, phase.offset, position - phase.start)
        taken = dict(zip(self.recipe.priority, counts, strict=True))
        return tuple(cursor + taken[source] for source, cursor in enumerate(phase.cursors))

    def tokens_at(self, position: int) -> float:
        moved = zip(self.cursors_at(position), self.anchor.cursors, self._means, strict=True)
        return self.anchor.tokens + float(sum((now - before) * mean for now, before, mean in moved))

    def passes_at(self, position: int) -> list[float]:
        """Over each source, since the epoch's start."""
        moved = zip(self.cursors_at(position), self.anchor.epoch_cursors, self.recipe.sizes, strict=True)
        return [(now - before) / size for now, before, size in moved]

    def positions(self, source: int, cursors: Int64Array) -> Int64Array:
        """The position at which a source is at each of these cursors, or -1 if that is not in the plan."""
        positions, rank = np.full(len(cursors), -1), self.recipe.priority.index(source)
        for phase in self.phases:
            taken = cursors - phase.cursors[source]
            inside = (taken >= 0) & (taken < counts_from(phase.weights, phase.offset, phase.stop - phase.start)[rank])
            if inside.any():
                in_cycle = taken[inside] + counts_before(phase.weights, phase.offset)[rank]
                positions[inside] = phase.start - phase.offset + positions_of(phase.weights, rank, in_cycle)
        return positions

    def stage_at(self, position: int) -> int:
        """The stage in force at a position. At the epoch's end, it is the last that was reached."""
        phases = [phase for phase in self.phases if phase.start <= position]
        return phases[-1].stage if phases else len(self.recipe.stages) - 1

    def sources(self, start: int, stop: int) -> Int64Array:
        """The source of each position. Each source's cursor counts on from `cursors_at(start)`."""
        parts = []
        for phase in self.phases:
            if phase.start < stop and start < phase.stop:
                shift = phase.offset - phase.start
                parts.append(sources_at(phase.weights, max(start, phase.start) + shift, min(stop, phase.stop) + shift))
        return np.array(self.recipe.priority)[np.concatenate(parts)]


def integer_weights(weights: Sequence[Fraction]) -> tuple[int, ...]:
    """Turns weights into integers in the same ratios: exactly where small integers allow, and never rounded to 0.

    >>> integer_weights([Fraction(1, 2), Fraction(0), Fraction(3, 4)])
    (2, 0, 3)
    """
    denominator = lcm(*(weight.denominator for weight in weights))
    whole = [int(weight * denominator) for weight in weights]
    divisor = gcd(*whole)
    whole = [weight // divisor for weight in whole]
    total = sum(whole)
    return tuple(whole if total <= RESOLUTION else (-(-weight * RESOLUTION // total) for weight in whole))


def counts_before(weights: Sequence[int], position: int) -> list[int]:
    """How many of the positions before this one each source takes.

    >>> counts_before([2, 1, 1], 7)
    [4, 2, 1]
    """
    counts, rest = [], sum(weights)
    for weight in weights:
        passed_on = position * (rest - weight) // max(rest, 1)
        counts.append(position - passed_on)
        position, rest = passed_on, rest - weight
    return counts


def counts_from(weights: Sequence[int], start: int, count: int) -> list[int]:
    """How many of `count` positions from `start` on each source takes."""
    before, after = counts_before(weights, start), counts_before(weights, start + count)
    return [last - first for first, last in zip(before, after, strict=True)]


def sources_at(weights: Sequence[int], start: int, stop: int) -> Int64Array:
    """The source of each position in a mixture, from integer weights alone.

    Of the first `n` positions that reach a source, `floor(n * later / (own + later))` pass on to the later sources,
    where `own` is its weight and `later` the sum of theirs. So every source is within a few units of its share at any
    position, however small its weight.

    >>> sources_at([2, 1, 1], 0, 8).tolist()
    [0, 1, 0, 2, 0, 1, 0, 2]
    """
    sources, places, rest = np.empty(stop - start, np.int64), np.arange(stop - start), sum(weights)
    for source, weight in enumerate(weights):
        if not len(places):
            break
        start, remainder = divmod(start * (rest - weight), rest)
        passes_on = np.diff((remainder + np.arange(len(places) + 1) * (rest - weight)) // rest) > 0
        sources[places[~passes_on]] = source
        places, rest = places[passes_on], rest - weight
    return sources


def positions_of(weights: Sequence[int], source: int, counts: Int64Array) -> Int64Array:
    """The reverse of `sources_at`: the position at which a source takes its unit of each number.

    >>> positions_of([2, 1, 1], 2, np.array([0, 1])).tolist()
    [3, 7]
    """
    positions = counts.astype(object) * sum(weights[source:]) // max(weights[source], 1)  # it may pass 64 bits
    for earlier in reversed(range(source)):
        positions = -(-(positions + 1) * sum(weights[earlier:]) // sum(weights[earlier + 1 :])) - 1
    return positions.astype(np.int64)


def most_positions(weights: Sequence[int], room: Sequence[int], start: int = 0) -> int:
    """How far the mix can go before any source takes more than its room.

    >>> most_positions([2, 1, 1], [100, 2, 100])
    9
    """
    low, high = 0, sum(room) + 1
    while high - low > 1:
        middle = (low + high) // 2
        fits = all(count <= most for count, most in zip(counts_from(weights, start, middle), room, strict=True))
        low, high = (middle, high) if fits else (low, middle)
    return low
