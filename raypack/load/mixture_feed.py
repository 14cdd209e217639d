"""The Loader's feed for written data: a mixture, or one dataset as a mixture of one."""

import logging
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from raypack.config import Mixture
from raypack.core import randomness
from raypack.core.account import Counts
from raypack.core.ragged import Int64Array
from raypack.core.units import COST, EXAMPLES, TOKENS, groups_of
from raypack.errors import ConfigError, DatasetError
from raypack.load.blocks import block_steps, counted, tally
from raypack.load.changes import Change, Course, PlannedEpoch, RunPosition, SourceAtChange, anchor_at, with_change
from raypack.load.feed import WRITTEN, Block, Cursor, Settings, position_of, require_same, seen_entries
from raypack.load.prefetch import prefetched
from raypack.load.recipe import check_passes, first_change, whole_epoch
from raypack.load.sources import Sources
from raypack.load.state import STATE_VERSION, packed, saved_form, unpacked
from raypack.order.epoch import EpochPlan
from raypack.order.growth import GrowingOrder, Growth
from raypack.order.steps import EqualSteps
from raypack.store.source import Source
from raypack.upgrade.states import is_in_lanes, last_change

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunHistory:
    """What a run has been through."""

    changes: tuple[Change, ...]
    course: Course  # of the last change
    orders: list[GrowingOrder]  # of each source
    removed: dict[str, Any] = field(default_factory=dict)  # the state's entries of sources that may come back

    @cached_property
    def packed_changes(self) -> str:
        return packed(self.changes)


class MixturePlace(NamedTuple):
    """A cursor's `place`."""

    history: RunHistory
    epoch: PlannedEpoch
    position: int


class MixtureFeed:
    """The feed of written datasets."""

    def __init__(self, sources: Sources, settings: Settings) -> None:
        self._sources, self._settings = sources, settings
        self.shape, self.names, self.vocab_size = sources.shape, sources.names, sources.vocab_size
        self.tokenizers = sources.tokenizers
        self._first = first_change(sources, settings.schedule.to_json(), bool(settings.drop_last))
        course = Course(self._first, settings.evaluate)
        whole_epoch(course.recipe, sources)
        orders = [order_of(source, settings, [Growth(0, len(source.shards))]) for source in sources.all]
        self._new_run = RunHistory((self._first,), course, orders)
        for source, order in zip(sources.all, orders, strict=True):
            appended = min(len(source.shards) - source.first_shards, order.window_shards)
            source.indexes.budget, source.keeps_cost = order.window_shards + appended + 64, settings.dealing.balance

    @property
    def counts(self) -> Counts:
        return self._sources.counts

    def start(self, epoch: int, cursor: Cursor | None, finished: bool = False) -> Cursor:
        inputs = sum(len(source.accounts) for source in self._sources.all)
        if cursor is None or epoch <= cursor.epoch:  # from the run's start, as these settings would have had it
            history = replace(self._new_run, removed=cursor.place.history.removed if cursor else {})
            place = MixturePlace(history, history.course.epoch(0, 0), 0)
            cursor = Cursor(0, 0, 0, place, np.zeros((inputs, 2), np.int64))
            if not epoch:
                return cursor
        history, before, _ = cursor.place
        course = history.course
        run_step = cursor.run_step if finished else before.steps_before + course.length(before)
        for number in range(cursor.epoch + 1, epoch):
            steps = course.length(course.epoch(number, run_step))
            if course.schedule.steps_until_change(run_step) is None:
                run_step += (epoch - number) * steps
                break
            run_step += steps
        planned = course.epoch(epoch, run_step)
        seen = cursor.seen if finished else self._seen_at(cursor, planned.plan.anchor.cursors)
        return Cursor(epoch, 0, run_step, MixturePlace(history, planned, 0), seen)

    def steps(self, cursor: Cursor) -> list[EqualSteps]:
        return cursor.place.epoch.steps

    def seek(self, cursor: Cursor, step: int) -> Cursor:
        epoch = cursor.place.epoch
        position = position_of(epoch.steps, step)
        if step < epoch.first_step:
            raise DatasetError(
                f"Cannot seek to step {step:,}: this run had another batch size or mixture, or less data, before step "
                f"{epoch.first_step:,}. Load a state from before the change."
            )
        seen = self._seen_at(cursor, epoch.plan.cursors_at(position))
        return Cursor(cursor.epoch, step, epoch.steps_before + step, cursor.place._replace(position=position), seen)

    def with_weights(self, cursor: Cursor, weights: Mapping[str, float]) -> Cursor:
        """Returns a cursor at the same place, from which on the mixture has these weights until its next stage."""
        if (mixture := self._sources.mixture) is None or self._settings.evaluate:
            raise ConfigError("set_weights needs a Loader that trains on a Mixture.")
        given = {name: float(weight) if hasattr(weight, "__float__") else weight for name, weight in weights.items()}
        checked = Mixture(sources=mixture.sources, weights=given).weights or {}
        history, epoch, position = cursor.place
        plan = epoch.plan
        in_force = history.changes[-1].weights_in_force(cursor.epoch, plan.stage_at(position))
        if in_force and _normalized(in_force) == _normalized(checked):
            return cursor
        stands = zip(self._first.sources, plan.cursors_at(position), plan.anchor.epoch_cursors, strict=True)
        change = self._first._replace(
            start=RunPosition(cursor.run_step, cursor.epoch, cursor.step, position),
            sources=tuple(
                source._replace(cursor=at, epoch_cursor=first, weight=checked[source.name])
                for source, at, first in stands
            ),
            anchor=anchor_at(cursor.epoch, position, plan.tokens_at(position)),
            stage=plan.stage_at(position),
        )
        return self._under(cursor, replace(history, changes=with_change(history.changes, change)), position)

    def _under(self, cursor: Cursor, history: RunHistory, position: int) -> Cursor:
        """The cursor under the history's last change."""
        course = Course(history.changes[-1], self._settings.evaluate)
        epoch = course.epoch(cursor.epoch, cursor.run_step - cursor.step)
        check_passes(epoch.plan, self._sources)
        return cursor._replace(place=MixturePlace(replace(history, course=course), epoch, position))

    def units(self, cursor: Cursor, count: int) -> tuple[Int64Array, Int64Array, Int64Array]:
        """The source, the unit and the pass for so many positions from the cursor on."""
        history, epoch, position = cursor.place
        return units_at(epoch.plan, history.orders, position, position + count)

    def blocks(self, cursor: Cursor) -> Iterator[Block]:
        return prefetched(self._blocks(cursor), 1)  # reading takes as long as making tensors

    def _blocks(self, cursor: Cursor) -> Generator[Block]:
        (history, epoch, _), dealing = cursor.place, self._settings.dealing
        self._mention_passes(cursor)
        first_draw = self.is_first_draw(cursor)
        for slots, count in block_steps(epoch.steps, cursor.step, dealing, self._sources):
            sources, units, passes = self.units(cursor, count)
            measures = self._sources.measure(sources, units, [TOKENS, EXAMPLES] + [COST] * dealing.balance)
            position = cursor.place.position
            places = [
                MixturePlace(history, epoch, position + min(stop, count)) for stop in range(slots, count + slots, slots)
            ]
            cursors = counted(cursor, places, slots, self._sources.inputs_of(sources, units), measures)
            yield self._sources.block(dealing, slots, (sources, units, passes), measures, cursors, first_draw)
            cursor = cursors[-1]

    def is_first_draw(self, cursor: Cursor) -> bool:
        """Whether this is the first epoch, and no row comes twice in it."""
        plan = cursor.place.epoch.plan
        return not cursor.epoch and max(plan.passes_at(plan.stop)) <= 1

    def _mention_passes(self, cursor: Cursor) -> None:
        plan, mixture = cursor.place.epoch.plan, self._sources.mixture
        if mixture and mixture.max_passes and not plan.recipe.in_turn and not cursor.step:
            for name, end, size in zip(self.names, plan.cursors_at(plan.stop), plan.recipe.sizes, strict=True):
                if end / size > mixture.max_passes:
                    log.info("max_passes holds for one epoch: by this one's end, %s has %.3g passes.", name, end / size)

    def seen(self, cursor: Cursor) -> dict[str, dict[str, Any]]:
        assert cursor.seen is not None
        if self._sources.mixture is None:
            rows = [max(counts.rows, 1) for counts in self._sources.all[0].accounts.values()]
            return seen_entries(self.names, cursor.seen, (cursor.seen[:, 0] / rows).tolist())
        seen = np.array([count.sum(axis=0) for count in self._sources.by_source(cursor.seen)])
        return seen_entries(
            self.names, seen, (seen[:, 0] / [source.total("rows") for source in self._sources.all]).tolist()
        )

    def _seen_at(self, cursor: Cursor, cursors: tuple[int, ...]) -> Int64Array:
        """What a run at `cursor` will have seen, or had, with its sources at these cursors."""
        history, epoch, position = cursor.place
        moves = zip(self._sources.all, history.orders, epoch.plan.cursors_at(position), cursors, strict=True)
        between = [np.sign(new - old) * tally(source, order, *sorted((old, new))) for source, order, old, new in moves]
        return cursor.seen + np.concatenate(between)

    def state(self, cursor: Cursor, of_loader: Mapping[str, Any]) -> dict[str, Any]:
        assert cursor.seen is not None
        (history, epoch, position), sources = cursor.place, self._sources
        cursors, seen, entries = epoch.plan.cursors_at(position), sources.by_source(cursor.seen), {}
        for number, source in enumerate(self._first.sources):
            entries[source.identity] = {
                "name": source.name,
                "cursor": cursors[number],
                "epoch_cursor": epoch.plan.anchor.epoch_cursors[number],
                "seen": seen[number].tolist(),
                "growths": history.orders[number].growths,
                "version": source.version,
            } | sources.location_of(source.name)
        state = {
            "format_version": STATE_VERSION,
            "source": WRITTEN,
            **self._settings.to_json(),
            "epoch": cursor.epoch,
            "step": cursor.step,
            "run_step": cursor.run_step,
            "seen": self.seen(cursor),
            "mixture": self._first.mixture,
            "cursor": {
                "position": position,
                "tokens": epoch.plan.tokens_at(position),
                "recipe": history.course.digest,
                "changes": history.packed_changes,
                "sources": entries | history.removed,
            },
        }
        return saved_form({**state, **of_loader})

    def restore(self, state: Mapping[str, Any]) -> Cursor:
        require_same(state, {"source": WRITTEN})
        if is_in_lanes(state):
            raise DatasetError(
                "Cannot resume: the state is over a format 1 dataset read alone, which has an order of its own. "
                "This loader reads other data, or a mixture."
            )
        saved, entries = state["cursor"], self._matched(state)
        require_same(state, {"seed": self._settings.seed, "evaluate": self._settings.evaluate})
        orders = [
            order_of(source, self._settings, _growths(name, source, entry))
            for (name, source), entry in zip(self._sources.by_name.items(), entries, strict=True)
        ]
        present = {source.identity for source in self._sources.all}
        removed = {
            identity: {key: value for key, value in entry.items() if key != "epoch_cursor"}
            for identity, entry in saved["sources"].items()
            if identity not in present
        }
        if words := self._differences(state):
            where = f"{state['step']:,}", state["epoch"]
            log.warning("Resuming at step %s of epoch %s with changes: %s.", *where, "; ".join(words))
        history = RunHistory(self._changes_from(state, entries), self._new_run.course, orders, removed)
        seen = np.concatenate([np.array(entry["seen"], np.int64) for entry in entries])
        cursor = Cursor(state["epoch"], state["step"], state["run_step"], None, seen)
        return self._under(cursor, history, saved["position"])

    def _changes_from(self, state: Mapping[str, Any], entries: list[dict[str, Any]]) -> tuple[Change, ...]:
        """The state's changes, and one more if this Loader has other settings or data."""
        saved, now = state["cursor"], self._first
        *earlier, last = changes_in(state)
        here = RunPosition(state["run_step"], state["epoch"], state["step"], saved["position"])
        before = {source.identity: source for source in last.sources}
        keeps_weights = last.has_set_weights and last.written_weights() == now.written_weights()
        if saved["recipe"] == self._new_run.course.digest and keeps_weights == last.has_set_weights:
            # Only the names and the order of the sources may differ.
            sources = tuple(source._replace(**_standing(before[source.identity])) for source in now.sources)
            last = last._replace(mixture=now.mixture, sources=sources)
            last = last._replace(drop_last=now.drop_last) if last.drop_last is None else last
            if (last.batch_size, last.drop_last) == (now.batch_size, now.drop_last):
                return *earlier, last
            change = last._replace(start=here, batch_size=now.batch_size, drop_last=now.drop_last)
            return with_change([*earlier, last], change)
        has_stages = bool(now.mixture and now.mixture["stages"])
        keeps_weights &= not has_stages or bool(last.anchor and last.anchor[0] == here.epoch)
        sources = tuple(
            source._replace(
                cursor=entry["cursor"],
                epoch_cursor=entry["epoch_cursor"],
                weight=before[source.identity].weight if keeps_weights else None,
            )
            for source, entry in zip(now.sources, entries, strict=True)
        )
        anchor = anchor_at(here.epoch, here.position, saved["tokens"])
        change = now._replace(start=here, sources=sources, anchor=anchor, stage=last.stage if keeps_weights else 0)
        return with_change([*earlier, last] if last.sources[0].units else [], change)

    def _matched(self, state: Mapping[str, Any]) -> list[dict[str, Any]]:
        """The state's entry for each source. Sources are known by their data, so a new name changes nothing."""
        saved, sources = state["cursor"]["sources"], self._sources
        if not any(source.identity in saved for source in sources.all):
            require_same(state, {"data": "any of this loader's"})
        present = {source.identity for source in sources.all}
        gone = {
            entry["name"] for identity, entry in saved.items() if identity not in present and "epoch_cursor" in entry
        }
        entries = []
        for name, source in sources.by_name.items():
            if source.identity not in saved and name in gone:
                raise DatasetError(
                    f"Cannot resume: the source {name} is other data than in the state. To start it afresh, rename it."
                )
            entry = saved.get(source.identity, {"cursor": 0, "seen": [[0, 0]] * len(source.accounts)})
            entries.append({"epoch_cursor": entry["cursor"]} | entry)
        return entries

    def _differences(self, state: Mapping[str, Any]) -> list[str]:
        key, size = self._settings.size_key, self._settings.schedule.to_json()
        changes = [f"{key} from {state.get(key)} to {size}"] if state.get(key) != size else []
        if state["cursor"]["recipe"] == self._new_run.course.digest:
            return changes
        used = {
            identity: entry["name"] for identity, entry in state["cursor"]["sources"].items() if "epoch_cursor" in entry
        }
        now = {source.identity: name for name, source in self._sources.by_name.items()}
        changes += [f"the source {name} added" for identity, name in now.items() if identity not in used]
        changes += [f"the source {name} removed" for identity, name in used.items() if identity not in now]
        versions = {identity: entry.get("version") for identity, entry in state["cursor"]["sources"].items()}
        grown = [
            source for source in self._first.sources if versions.get(source.identity, source.version) != source.version
        ]
        changes += [f"new rows in {source.name}" for source in grown]
        before, after = state.get("mixture") or {}, self._first.mixture or {}
        keys = [key for key in after if before and before.get(key) != after[key]]
        changes += [f"{key} from {_shown(before.get(key))} to {_shown(after[key])}" for key in keys]
        return changes or ["the mixture's shares"]


def _normalized(weights: Mapping[str, float]) -> dict[str, Fraction]:
    """Scales the weights to a sum of 1, as exact fractions."""
    exact = {name: Fraction(str(weight)) for name, weight in weights.items()}
    total = sum(exact.values())
    return {name: weight / total for name, weight in exact.items()}


def order_of(source: Source, settings: Settings, growths: Sequence[Growth]) -> GrowingOrder:
    key = None if settings.evaluate else randomness.key("shuffle", settings.seed, source.identity)
    return GrowingOrder(source.shard_units, key, growths)


def units_at(
    plan: EpochPlan, orders: Sequence[GrowingOrder], start: int, stop: int
) -> tuple[Int64Array, Int64Array, Int64Array]:
    """The source, the unit and the pass at each of these positions of an epoch."""
    sources, cursors = plan.sources(start, stop), plan.cursors_at(start)
    units, passes = np.empty((2, len(sources)), np.int64)
    for source, places in groups_of(sources):
        units[places], passes[places] = orders[source].units(cursors[source], cursors[source] + len(places))
    return sources, units, passes


def changes_in(state: Mapping[str, Any]) -> list[Change]:
    saved = state["cursor"]
    return list(map(Change.from_json, unpacked(saved["changes"]) if "changes" in saved else [last_change(state)]))


def saved_growths(name: str, source: Source, entry: Mapping[str, Any]) -> list[Growth]:
    """Reads a source's growths from its entry in a state.

    It refuses a dataset that has changed since by more than appends.
    """
    growths = [Growth(*growth) for growth in entry.get("growths", [(0, source.first_shards)])]
    if (shards := growths[-1].shards) > len(source.shards) or source.version(shards) != entry.get("version"):
        raise DatasetError(
            f"Cannot resume: the state has trained on commits of {name} that {source.folder} lacks, at its commit "
            f"{source.dataset.commit}. Name no earlier commit than the state's."
        )
    return growths


def _growths(name: str, source: Source, entry: Mapping[str, Any]) -> list[Growth]:
    """The growths in a source's entry, and one more if the source has grown since."""
    growths, cursor = saved_growths(name, source, entry), entry["cursor"]
    if growths[-1].shards == len(source.shards):
        return growths
    earlier = [growth for growth in growths if growth.cursor < cursor]
    return [*earlier, Growth(cursor, len(source.shards), ends_pass=cursor > entry["epoch_cursor"])]


def _standing(source: SourceAtChange) -> dict[str, Any]:
    return {"cursor": source.cursor, "epoch_cursor": source.epoch_cursor, "weight": source.weight}


def _shown(value: Any) -> str:
    """
    >>> _shown([{"from_tokens": 9e9, "weights": {"web": 0.5}}]), _shown(None)
    ('[{from_tokens: 9000000000, weights: {web: 0.5}}]', 'the default')
    """
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_shown(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_shown, value)) + "]"
    return "the default" if value is None else f"{value:.12g}" if isinstance(value, float) else str(value)
