"""An epoch of a mixture as phases of constant weights: a pure function from a position to a source and its cursor."""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from raypack.core.ragged import Int64Array
from raypack.order.mixing import counts_before, integer_weights, most_positions, sources_at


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
        count = None
        if end is not None:
            mean = sum(share * tokens for share, tokens in zip(shares, self._means, strict=True)) / sum(shares)
            count = max(round(Fraction(end - self.tokens_at(self.stop)) / mean), int(not self.stop))
        reaches = True
        if recipe.budget is None or count is None:
            room = [max(0, self.anchor.epoch_cursors[s] + recipe.sizes[s] - cursors[s]) for s in recipe.priority]
            most = most_positions(weights, room)
            count, reaches = (most, False) if count is None or most < count else (count, True)
        if count:
            self.phases.append(Phase(stage, self.stop, self.stop + count, weights, cursors))
            self.stop += count
        return reaches

    def cursors_at(self, position: int) -> tuple[int, ...]:
        phase = next((phase for phase in reversed(self.phases) if phase.start <= position), None)
        if phase is None:
            return self.anchor.cursors
        taken = dict(zip(self.recipe.priority, counts_before(phase.weights, position - phase.start), strict=True))
        return tuple(cursor + taken[source] for source, cursor in enumerate(phase.cursors))

    def tokens_at(self, position: int) -> float:
        moved = zip(self.cursors_at(position), self.anchor.cursors, self._means, strict=True)
        return self.anchor.tokens + float(sum((now - then) * mean for now, then, mean in moved))

    def passes_at(self, position: int) -> list[float]:
        """Over each source, since the epoch's start."""
        moved = zip(self.cursors_at(position), self.anchor.epoch_cursors, self.recipe.sizes, strict=True)
        return [(now - then) / size for now, then, size in moved]

    def sources(self, start: int, stop: int) -> Int64Array:
        """The source of each position. Each source's cursor counts on from `cursors_at(start)`."""
        parts = [
            sources_at(phase.weights, max(start, phase.start) - phase.start, min(stop, phase.stop) - phase.start)
            for phase in self.phases
            if phase.start < stop and start < phase.stop
        ]
        return np.array(self.recipe.priority)[np.concatenate(parts)]
