"""The steps of a training run, worked out from one of its states: the units of a step, and the steps of a unit."""

import math
from collections.abc import Iterator, Mapping
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from raypack.config import Mixture
from raypack.core.ragged import Int64Array
from raypack.core.wording import amount
from raypack.errors import DatasetError
from raypack.load.changes import Change, Course, PlannedEpoch
from raypack.load.exclusion import ExclusionLog
from raypack.load.feed import WRITTEN, Settings, position_of, require_same, restored, schedule_of
from raypack.load.lane_feed import LaneFeed
from raypack.load.mixture_feed import changes_in, order_of, saved_growths, units_at
from raypack.load.recipe import first_change
from raypack.load.sources import Sources, Written
from raypack.load.state import damaged, expanded_form
from raypack.order.steps import step_count, steps_given
from raypack.upgrade.states import is_in_lanes


class StepUnits(NamedTuple):
    """One step's units on all ranks. `sources` index those of `PastRun.sources`."""

    epoch: int
    step: int
    run_step: int
    sources: Int64Array
    units: Int64Array


class _EpochPart(NamedTuple):
    """The steps of one epoch that were taken under one change."""

    change: Change
    epoch: PlannedEpoch
    steps: range  # within the epoch


class PastRun:
    """A run over written data, up to a state and on from it."""

    def __init__(self, data: Written, state: Mapping[str, Any]) -> None:
        self._state = state = expanded_form(state)
        if state.get("source") != WRITTEN:
            raise DatasetError(
                "The state is over raw text, whose steps are not known ahead. Call raypack.locate on a batch."
            )
        self.sources = sources = Sources.without_transform(data)
        key = "batches_per_step" if sources.shape.bucketed else "global_batch_size"
        if key not in state:
            require_same(state, {"data": "this"})
        drop_last = state.get("drop_last", False)
        self._settings = Settings(schedule_of(key, state[key]), key, state["seed"], state["evaluate"], drop_last)
        self.epoch, self.step, self.exclusions = state["epoch"], state["step"], ExclusionLog(state.get("excluded"))
        self._lanes = LaneFeed(sources, self._settings) if is_in_lanes(state) and not sources.mixture else None
        try:
            self.run_step = restored(self._lanes, state).run_step if self._lanes else self._open_changes()
        except (KeyError, IndexError, TypeError) as error:
            raise damaged(error) from None

    def _open_changes(self) -> int:
        entries, given = self._state["cursor"].get("sources", {}), self.sources
        present = {source.identity for source in given.all}
        if present.isdisjoint(entries):
            require_same({}, {"data": "this"})
        self._changes = changes_in(self._state)
        if not self._changes[-1].sources[0].units:  # a state of an earlier release
            self._changes = [_with_sizes(self._changes[-1], given)]
        if gone := {key: entry for key, entry in entries.items() if key not in present and "path" in entry}:
            self.sources = _with_removed(given, gone)
        self._numbers = {source.identity: number for number, source in enumerate(self.sources.all)}
        self._orders = {
            source.identity: order_of(source, self._settings, saved_growths(name, source, entries[source.identity]))
            for name, source in self.sources.by_name.items()
            if source.identity in entries
        }
        return self._state["run_step"]

    @property
    def first_known_step(self) -> int:
        """The first step that can be listed.

        It is 0, unless an earlier release saved a state of this run after a change.
        """
        return 0 if self._lanes else self._changes[0].start.run_step

    @property
    def missing_sources(self) -> list[str]:
        """The names of the run's sources that could not be opened."""
        earlier = () if self._lanes else (source for change in self._changes for source in change.sources)
        return list(dict.fromkeys(source.name for source in earlier if source.identity not in self._orders))

    def _parts(self) -> Iterator[_EpochPart]:
        """Yields the parts of the run's epochs in order. There is no end, unless an epoch has no step."""
        ends = [*(later.start.run_step for later in self._changes[1:]), math.inf]
        for change, end in zip(self._changes, ends, strict=True):
            course = Course(change, self._settings.evaluate)
            for epoch in course.epochs():
                first, length = max(change.start.run_step - epoch.steps_before, 0), course.length(epoch)
                yield _EpochPart(change, epoch, range(first, int(min(length, end - epoch.steps_before))))
                if epoch.steps_before + length >= end or not length:
                    break
                if change.drop_last is None and epoch.steps[-1].full_steps < epoch.steps[-1].steps:
                    raise DatasetError(
                        "That step lies in a later epoch, and this state does not say whether the run has drop_last. "
                        "Give a state that was saved after the first epoch."
                    )

    def units_of(self, step: int, whole_run: bool) -> StepUnits:
        """`step` counts within the state's epoch, or through the whole run."""
        if self._lanes:
            return self._units_in_lanes(self._lanes, step, whole_run)
        run_step = step if whole_run else self.run_step - self.step + step
        if run_step < self.first_known_step and step >= 0:
            raise DatasetError(
                "An earlier release saved this run's state after it had changed its batch size or mixture, so only "
                f"the steps from {self.first_known_step:,} on are known. Give a state from before the change."
            )
        length = 0
        for change, epoch, steps in self._parts():
            length = steps.stop
            if step >= 0 and (within := run_step - epoch.steps_before) in steps:
                if lacking := [source.name for source in change.sources if source.identity not in self._orders]:
                    raise DatasetError(f"Step {run_step:,} had the source {lacking[0]}. Give a mixture that has it.")
                orders = [self._orders[source.identity] for source in change.sources]
                start, stop = position_of(epoch.steps, within), position_of(epoch.steps, within + 1)
                sources, units, _ = units_at(epoch.plan, orders, start, stop)
                numbers = np.array([self._numbers[source.identity] for source in change.sources])
                return StepUnits(epoch.number, within, run_step, numbers[sources], units)
            if (step < 0 or not whole_run) and epoch.number >= self.epoch and change is self._changes[-1]:
                break
        raise _no_step(step, self.epoch, length)

    def _units_in_lanes(self, feed: LaneFeed, step: int, whole_run: bool) -> StepUnits:
        steps = feed.steps(feed.start(0, None))
        length = steps_given(steps, self._settings.drop_last)
        epoch, within = divmod(step, max(length, 1)) if whole_run else (self.epoch, step)
        if not 0 <= within < step_count(steps):
            raise _no_step(step, epoch, step_count(steps))
        size = position_of(steps, within + 1) - position_of(steps, within)
        sources, units, _ = feed.units(feed.seek(feed.start(epoch, None), within), size)
        return StepUnits(epoch, within, epoch * length + within, sources, units)

    def steps_of(self, number: int, units: Int64Array) -> list[list[int]]:
        """Finds the steps so far that held each of a source's units."""
        found: list[list[int]] = [[] for _ in units]
        sightings = self._steps_in_lanes(self._lanes, units) if self._lanes else self._steps(number, units)
        for indices, steps in sightings:
            for index, step in zip(indices.tolist(), steps.tolist(), strict=True):
                if step < self.run_step:
                    found[index].append(step)
        return found

    def _steps(self, number: int, units: Int64Array) -> Iterator[tuple[Int64Array, Int64Array]]:
        identity = self.sources.all[number].identity
        if identity not in self._orders or self.run_step <= self.first_known_step:
            return
        cursors, owners = self._orders[identity].cursors_of(units, self._state["cursor"]["sources"][identity]["cursor"])
        for change, epoch, steps in self._parts():
            identities = [source.identity for source in change.sources]
            if identity in identities and steps:
                positions = epoch.plan.positions(identities.index(identity), cursors)
                start, stop = position_of(epoch.steps, steps.start), position_of(epoch.steps, steps.stop)
                for part in epoch.steps:
                    inside = (positions >= max(start, part.start)) & (positions < min(stop, part.stop))
                    yield owners[inside], epoch.steps_before + part.step + (positions[inside] - part.start) // part.size
            if epoch.steps_before + steps.stop >= self.run_step:
                return

    def _steps_in_lanes(self, feed: LaneFeed, units: Int64Array) -> Iterator[tuple[Int64Array, Int64Array]]:
        """Finds the units' steps under `lanes`. That order has no inverse, so each epoch's units are listed."""
        steps = feed.steps(feed.start(0, None))
        length = steps_given(steps, self._settings.drop_last)
        if not length:
            return
        for epoch in count():
            if epoch * length >= self.run_step:
                return
            within = np.argsort(feed.units(feed.start(epoch, None), steps[0].stop)[1])[units] // steps[0].size
            yield np.flatnonzero(within < length), epoch * length + within[within < length]


def _no_step(step: int, epoch: int, length: int) -> DatasetError:
    return DatasetError(f"There is no step {step:,}: epoch {epoch} has {amount(length, 'step')}, numbered from 0.")


def _with_sizes(change: Change, sources: Sources) -> Change:
    """Fills in the sizes of a change's sources, which older states name but do not measure."""
    now = {source.identity: source for source in first_change(sources).sources}
    if lacking := [source.name for source in change.sources if source.identity not in now]:
        raise DatasetError(f"The state's run has the source {lacking[0]}. Give the mixture that it was saved with.")
    sizes = ("units", "tokens", "weighed")
    return change._replace(
        sources=tuple(
            source._replace(**{key: getattr(now[source.identity], key) for key in sizes}) for source in change.sources
        )
    )


def _with_removed(given: Sources, gone: Mapping[str, Mapping[str, Any]]) -> Sources:
    """The sources, and those of the run's others that still lie where they did."""
    first = given.all[0].folder.location
    entries: dict[str, Any] = dict(given.mixture.sources) if given.mixture else {given.names[0]: first}
    sources = given
    for identity, entry in gone.items():
        name = entry["name"] if entry["name"] not in entries else f"{entry['name']} ({identity[:6]})"
        tried = entries | {name: {"path": entry["path"], "source": entry["source"]}}
        try:
            opened = Sources.without_transform(Mixture(sources=tried))
        except DatasetError:
            continue
        if opened.by_name[name].identity == identity:
            sources, entries = opened, tried
    return sources
