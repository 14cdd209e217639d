"""A training run as a list of changes. Its order is a pure function of that list and a position.

Each change holds all that decides the order from its step on: the batch size, the mixture, the size of each source, and
where each source stood. So any earlier step can be worked out from a state alone.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from itertools import count
from typing import Any, NamedTuple

from raypack.core import randomness
from raypack.core.checksums import digest
from raypack.errors import ConfigError
from raypack.load.feed import position_of, schedule_of
from raypack.order.epoch import RESOLUTION, Anchor, EpochPlan, Recipe
from raypack.order.steps import EqualSteps, cut_steps, step_count, steps_given


class SourceAtChange(NamedTuple):
    """One source, as it was at a change."""

    identity: str
    name: str
    units: int = 0  # this and the next two are 0 where a state of an earlier release does not tell
    tokens: int = 0
    weighed: int = 0  # the tokens that the mixture's `weigh` counts
    version: str | None = None  # of what has been appended
    cursor: int = 0  # this and the next are as in Anchor
    epoch_cursor: int = 0
    weight: float | None = None  # from `set_weights`


class RunPosition(NamedTuple):
    """The place in a run at which a step starts."""

    run_step: int = 0
    epoch: int = 0
    step: int = 0
    position: int = 0


class Change(NamedTuple):
    """The settings of a run from one step on."""

    start: RunPosition
    batch_size: int | dict[str, int]
    drop_last: bool | None  # None where a state of an earlier release does not tell
    mixture: dict[str, Any] | None  # its weights, weigh, tokens and stages
    sources: tuple[SourceAtChange, ...]
    anchor: tuple[int, int, float, int] | None = None  # where the mix last changed; see `anchor_at`
    stage: int = 0  # the one whose weights `set_weights` has replaced

    @classmethod
    def from_json(cls, data: Sequence[Any]) -> "Change":
        start, batch_size, drop_last, mixture, sources, anchor, stage = data
        sources = tuple(SourceAtChange(*source) for source in sources)
        return cls(RunPosition(*start), batch_size, drop_last, mixture, sources, anchor and tuple(anchor), stage)

    @property
    def has_set_weights(self) -> bool:
        return self.sources[0].weight is not None

    def weights_in_force(self, epoch: int, stage: int) -> Mapping[str, float] | None:
        """The mixture's weights in a stage of an epoch, or None where its sources count by their sizes."""
        assert self.mixture
        stages = [self.mixture, *self.mixture["stages"]]
        is_same_stage = self.anchor and (self.anchor[0], self.stage) == (epoch, stage)
        if self.has_set_weights and (is_same_stage or len(stages) == 1):  # set weights hold until the next stage
            return {source.name: source.weight or 0 for source in self.sources}
        return stages[stage]["weights"]

    def written_weights(self) -> Any:
        """What `set_weights` overrides, in a form that a source's new name does not change."""
        mixture, identities = self.mixture or {}, {source.name: source.identity for source in self.sources}
        stages = [{"weights": mixture.get("weights")}, *mixture.get("stages", ())]
        by_data = [{identities[name]: weight for name, weight in (stage["weights"] or {}).items()} for stage in stages]
        return set(identities.values()), by_data, [stage.get("from_tokens") for stage in stages], mixture.get("weigh")


@dataclass(frozen=True)
class PlannedEpoch:
    """One epoch's plan and steps under one change."""

    number: int
    steps_before: int  # in the whole run
    plan: EpochPlan
    steps: list[EqualSteps]
    first_step: int = 0  # the steps before it belong to an earlier change, and are only counted here


class Course:
    """The epochs that follow from one change."""

    def __init__(self, change: Change, evaluate: bool) -> None:
        self.change, self._evaluate = change, evaluate
        self.schedule = schedule_of("the batch size", change.batch_size)
        self._written_recipe = self._recipe(None)
        self._changed_recipe = self._recipe(change.stage) if change.has_set_weights else self._written_recipe
        # Weights that were set hold until the next stage, which a later epoch would begin with.
        self.recipe = self._changed_recipe if len(self._written_recipe.stages) == 1 else self._written_recipe

    def _recipe(self, replaced_stage: int | None) -> Recipe:
        """A single dataset is a mixture of one."""
        mixture, sources = self.change.mixture, self.change.sources
        sizes, tokens = tuple(source.units for source in sources), tuple(source.tokens for source in sources)
        # By their data, so that neither their names nor their order in the file decide which row comes when.
        priority = tuple(sorted(range(len(sources)), key=lambda number: sources[number].identity))
        if mixture is None or self._evaluate:
            return Recipe(sizes, tokens, (), None, priority, in_turn=True)
        stages = [(0.0, mixture["weights"]), *((stage["from_tokens"], stage["weights"]) for stage in mixture["stages"])]
        if replaced_stage is not None:
            stages[replaced_stage] = stages[replaced_stage][0], {source.name: source.weight for source in sources}
        shares = tuple((start, self._shares_of_units(weights)) for start, weights in stages)
        return Recipe(sizes, tokens, shares, mixture["tokens"], priority)

    def _shares_of_units(self, weights: Mapping[str, float] | None) -> tuple[Fraction, ...]:
        sources = self.change.sources
        if weights is None:
            return tuple(Fraction(source.units) for source in sources)
        if empty := [source.name for source in sources if weights[source.name] and not source.weighed]:
            raise ConfigError(f"weigh: the source {empty[0]} has no trained tokens. Weigh tokens, or give it 0.")
        return tuple(Fraction(str(weights[source.name])) * source.units / max(source.weighed, 1) for source in sources)

    @cached_property
    def digest(self) -> str:
        """Equal for any two mixtures that give the same rows."""
        recipe = self._written_recipe
        data = [source.identity + (source.version or "") for source in self.change.sources]
        order = range(len(data)) if recipe.in_turn else recipe.priority
        if len(data) == 1 and recipe.budget is None:
            return digest(data)
        stages = [[start, [str(shares[number] / sum(shares)) for number in order]] for start, shares in recipe.stages]
        return digest([[data[number] for number in order], stages, recipe.budget])

    @cached_property
    def _changed_plan(self) -> EpochPlan:
        """The plan of the epoch in which the mixture last changed."""
        assert self.change.anchor
        _, position, tokens, offset = self.change.anchor
        cursors, firsts = zip(*((source.cursor, source.epoch_cursor) for source in self.change.sources), strict=True)
        return EpochPlan(self._changed_recipe, Anchor(position, tokens, cursors, firsts, offset))

    @cached_property
    def _per_epoch(self) -> tuple[int, ...]:
        whole = EpochPlan(self.recipe, Anchor.at_start([0] * len(self.change.sources)))
        return whole.cursors_at(whole.stop)

    def plan(self, epoch: int) -> EpochPlan:
        """Each source goes on where the epoch before left it."""
        known, cursors = 0, (0,) * len(self.change.sources)
        if anchor := self.change.anchor:
            if epoch == anchor[0]:
                return self._changed_plan
            known, cursors = anchor[0] + 1, self._changed_plan.cursors_at(self._changed_plan.stop)
        moved = [at + (epoch - known) * units for at, units in zip(cursors, self._per_epoch, strict=True)]
        return EpochPlan(self.recipe, Anchor.at_start(moved))

    def epoch(self, number: int, steps_before: int) -> PlannedEpoch:
        plan, start = self.plan(number), self.change.start
        step, position = (start.step, start.position) if number == start.epoch else (0, 0)
        # An evaluation's steps hold one source each, unless only full ones count.
        apart = self.recipe.in_turn and not self.change.drop_last
        ends = [phase.stop for phase in plan.phases] if apart else [plan.stop]
        steps = cut_steps(self.schedule, steps_before, 0, 0, ends)
        as_scheduled = steps and step <= step_count(steps) and position_of(steps, step) == position
        if as_scheduled and not plan.anchor.position:
            return PlannedEpoch(number, steps_before, plan, steps)
        size = self.schedule.size_at(steps_before + step)
        earlier = EqualSteps(0, position - step * size, position, size)
        steps = [earlier, *cut_steps(self.schedule, steps_before, step, position, ends)]
        return PlannedEpoch(number, steps_before, plan, steps, step)

    def length(self, epoch: PlannedEpoch) -> int:
        return steps_given(epoch.steps, bool(self.change.drop_last))

    def epochs(self) -> Iterator[PlannedEpoch]:
        """Yields the epochs from the one in which the change began, without end."""
        steps_before = self.change.start.run_step - self.change.start.step
        for number in count(self.change.start.epoch):
            yield (epoch := self.epoch(number, steps_before))
            steps_before += self.length(epoch)


def anchor_at(epoch: int, position: int, tokens: float) -> tuple[int, int, float, int]:
    """The anchor of a change of the mix: its epoch, position and tokens, and a place in the mixing rule's cycle.

    The place is drawn. If each change began the cycle anew, weights that change at every step would never reach the
    turn of a rare source.
    """
    return epoch, position, tokens, randomness.key("mix", epoch, position) % RESOLUTION if position else 0


def with_change(changes: Sequence[Change], change: Change) -> tuple[Change, ...]:
    """A change under which no step was taken is left out."""
    return (*(earlier for earlier in changes if earlier.start.run_step < change.start.run_step), change)
