"""The Loader's feed for written data: a mixture, or one dataset as a mixture of one."""

import logging
from collections.abc import Generator, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from raypack.core import randomness
from raypack.core.account import Counts
from raypack.core.checksums import digest
from raypack.core.ragged import Int64Array
from raypack.core.units import COST, EXAMPLES, TOKENS, groups_of
from raypack.errors import DatasetError
from raypack.load.blocks import block_steps, counted, tally
from raypack.load.feed import WRITTEN, Block, Cursor, Settings, position_of, require_same, seen_entries
from raypack.load.prefetch import prefetched
from raypack.load.recipe import check_passes, recipe_of, whole_epoch
from raypack.load.sources import Sources
from raypack.load.state import STATE_VERSION, saved_form
from raypack.order.epoch import Anchor, EpochPlan
from raypack.order.shuffle import Shuffle
from raypack.order.steps import EqualSteps, cut_steps, step_count, steps_given
from raypack.upgrade.states import is_in_lanes

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Epoch:
    """One epoch's plan and steps.

    What all the cursors of an epoch share. A cursor's `place` is this and a position.
    """

    plan: EpochPlan
    steps: list[EqualSteps]
    first_step: int = 0  # the steps before it had another size or recipe, so their positions are not known
    change: tuple[int, Anchor] | None = None  # the epoch and the point of the last resume with another recipe
    removed: dict[str, Any] = field(default_factory=dict)  # the state's entries of sources that may come back


class MixtureFeed:
    """The feed of written datasets."""

    def __init__(self, sources: Sources, settings: Settings) -> None:
        self._sources, self._settings = sources, settings
        self.shape, self.names, self.vocab_size = sources.shape, sources.names, sources.vocab_size
        self.tokenizers = sources.tokenizers
        self._recipe = recipe_of(sources, settings.evaluate)
        whole = whole_epoch(self._recipe, sources)
        self._per_epoch = whole.cursors_at(whole.stop)
        self._shuffles = [
            Shuffle(
                source.shard_units,
                None if settings.evaluate else randomness.key("shuffle", settings.seed, source.identity),
            )
            for source in sources.all
        ]
        for source, shuffle in zip(sources.all, self._shuffles, strict=True):
            source.indexes.budget, source.keeps_cost = shuffle.window_shards + 64, settings.dealing.balance

    @property
    def counts(self) -> Counts:
        return self._sources.counts

    def start(self, epoch: int, cursor: Cursor | None, finished: bool = False) -> Cursor:
        inputs = sum(len(source.accounts) for source in self._sources.all)
        if cursor is None or epoch <= cursor.epoch:  # from the run's start, as these settings would have had it
            removed = cursor.place[0].removed if cursor else {}
            first = self._epoch(EpochPlan(self._recipe, self._anchor(0, None)), 0, removed=removed)
            cursor = Cursor(0, 0, 0, (first, 0), np.zeros((inputs, 2), np.int64))
            if not epoch:
                return cursor
        before, drop_last = cursor.place[0], self._settings.drop_last
        run_step = cursor.run_step if finished else cursor.run_step - cursor.step + steps_given(before.steps, drop_last)
        plan = EpochPlan(self._recipe, self._anchor(epoch, before.change))
        for skipped in range(epoch - cursor.epoch - 1, 0, -1):
            steps = steps_given(self._epoch(plan, run_step).steps, drop_last)
            if self._settings.schedule.steps_until_change(run_step) is None:
                run_step += skipped * steps
                break
            run_step += steps
        place = self._epoch(plan, run_step, before.change, before.removed), 0
        return Cursor(
            epoch, 0, run_step, place, cursor.seen if finished else self._seen_at(cursor, plan.anchor.cursors)
        )

    def _anchor(self, epoch: int, change: tuple[int, Anchor] | None) -> Anchor:
        """At an epoch's start. Each source goes on where the epoch before left it."""
        known, cursors = 0, (0,) * len(self._per_epoch)
        if change:
            changed = EpochPlan(self._recipe, change[1])
            known, cursors = change[0] + 1, changed.cursors_at(changed.stop)
        return Anchor.at_start(
            [at + (epoch - known) * units for at, units in zip(cursors, self._per_epoch, strict=True)]
        )

    def _epoch(
        self,
        plan: EpochPlan,
        steps_before: int,
        change: tuple[int, Anchor] | None = None,
        removed: dict[str, Any] | None = None,
        at: tuple[int, int] = (0, 0),
    ) -> Epoch:
        """`at` is a step and its position, which the schedule need not have led to."""
        settings, (step, position) = self._settings, at
        # An evaluation's steps hold one source each, unless only full ones count.
        ends = [phase.stop for phase in plan.phases] if self._recipe.in_turn and not settings.drop_last else [plan.stop]
        steps = cut_steps(settings.schedule, steps_before, 0, 0, ends)
        as_scheduled = steps and step <= step_count(steps) and position_of(steps, step) == position
        if as_scheduled and not plan.anchor.position:
            return Epoch(plan, steps, 0, change, removed or {})
        size = settings.schedule.size_at(steps_before + step)
        earlier = EqualSteps(0, position - step * size, position, size)  # only to be counted
        steps = [earlier, *cut_steps(settings.schedule, steps_before, step, position, ends)]
        return Epoch(plan, steps, step, change, removed or {})

    def steps(self, cursor: Cursor) -> list[EqualSteps]:
        return cursor.place[0].steps

    def has_changed(self, cursor: Cursor) -> bool:
        """Whether the run has had another mixture."""
        return cursor.place[0].change is not None

    def seek(self, cursor: Cursor, step: int) -> Cursor:
        epoch, _ = cursor.place
        position = position_of(epoch.steps, step)
        if step < epoch.first_step:
            raise DatasetError(
                f"Cannot seek to step {step:,}: this run was resumed at step {epoch.first_step:,}, and had another "
                "batch size or mixture before. Load a state from before the change."
            )
        seen = self._seen_at(cursor, epoch.plan.cursors_at(position))
        return Cursor(cursor.epoch, step, cursor.run_step - cursor.step + step, (epoch, position), seen)

    def units(self, cursor: Cursor, count: int) -> tuple[Int64Array, Int64Array, Int64Array]:
        """For so many positions from the cursor on: the source, its unit and its pass."""
        epoch, position = cursor.place
        sources, cursors = epoch.plan.sources(position, position + count), epoch.plan.cursors_at(position)
        units, passes = np.empty((2, len(sources)), np.int64)
        for source, places in groups_of(sources):
            shuffle, first = self._shuffles[source], cursors[source]
            units[places] = shuffle.units(first, first + len(places))
            passes[places] = np.arange(first, first + len(places)) // shuffle.size
        return sources, units, passes

    def blocks(self, cursor: Cursor) -> Iterator[Block]:
        return prefetched(self._blocks(cursor), 1)  # reading takes as long as making tensors

    def _blocks(self, cursor: Cursor) -> Generator[Block]:
        epoch, dealing = cursor.place[0], self._settings.dealing
        self._warn_of_passes(cursor)
        for slots, count in block_steps(epoch.steps, cursor.step, dealing, self._sources):
            sources, units, passes = self.units(cursor, count)
            measures = self._sources.measure(sources, units, [TOKENS, EXAMPLES] + [COST] * dealing.balance)
            position = cursor.place[1]
            places = [(epoch, position + min(stop, count)) for stop in range(slots, count + slots, slots)]
            cursors = counted(cursor, places, slots, self._sources.inputs_of(sources, units), measures)
            yield self._sources.block(dealing, slots, (sources, units, passes), measures, cursors)
            cursor = cursors[-1]

    def _warn_of_passes(self, cursor: Cursor) -> None:
        plan, mixture = cursor.place[0].plan, self._sources.mixture
        if mixture and mixture.max_passes and not self._recipe.in_turn and not cursor.step:
            for name, end, size in zip(self.names, plan.cursors_at(plan.stop), self._recipe.sizes, strict=True):
                if end / size > mixture.max_passes:
                    log.warning(
                        "max_passes holds for one epoch: by this one's end, %s has %.3g passes.", name, end / size
                    )

    def seen(self, cursor: Cursor) -> dict[str, dict[str, Any]]:
        assert cursor.seen is not None
        if self._sources.mixture is None:
            rows = [max(counts.rows, 1) for counts in self._sources.all[0].accounts.values()]
            return seen_entries(self.names, cursor.seen, (cursor.seen[:, 0] / rows).tolist())
        seen = np.array([own.sum(axis=0) for own in self._sources.by_source(cursor.seen)])
        return seen_entries(
            self.names, seen, (seen[:, 0] / [source.total("rows") for source in self._sources.all]).tolist()
        )

    def _seen_at(self, cursor: Cursor, cursors: tuple[int, ...]) -> Int64Array:
        """What a run at `cursor` will have seen, or had, with its sources at these cursors."""
        epoch, position = cursor.place
        moves = zip(self._sources.all, self._shuffles, epoch.plan.cursors_at(position), cursors, strict=True)
        between = [
            np.sign(new - old) * tally(source, shuffle, *sorted((old, new))) for source, shuffle, old, new in moves
        ]
        return cursor.seen + np.concatenate(between)

    def state(self, cursor: Cursor, of_loader: Mapping[str, Any]) -> dict[str, Any]:
        assert cursor.seen is not None
        (epoch, position), sources = cursor.place, self._sources
        plan, change = epoch.plan, epoch.change
        entries = {
            source.identity: {"name": name, "cursor": at, "epoch_cursor": first, "seen": seen.tolist()}
            for (name, source), at, first, seen in zip(
                sources.by_name.items(),
                plan.cursors_at(position),
                plan.anchor.epoch_cursors,
                sources.by_source(cursor.seen),
                strict=True,
            )
        }
        if change:
            for entry, *at_change in zip(entries.values(), change[1].cursors, change[1].epoch_cursors, strict=True):
                entry["at_change"] = at_change
        state = {
            "format_version": STATE_VERSION,
            "source": WRITTEN,
            **self._settings.to_json(),
            "epoch": cursor.epoch,
            "step": cursor.step,
            "run_step": cursor.run_step,
            "seen": self.seen(cursor),
            "mixture": self._described(),
            "cursor": {
                "position": position,
                "sized_from": [epoch.first_step, position_of(epoch.steps, epoch.first_step)],
                "tokens": plan.tokens_at(position),
                "recipe": self._recipe_digest,
                "change": change and {"epoch": change[0], "position": change[1].position, "tokens": change[1].tokens},
                "sources": entries | epoch.removed,
            },
        }
        return saved_form({**state, **of_loader})

    def _described(self) -> dict[str, Any] | None:
        if (mixture := self._sources.mixture) is None:
            return None
        return mixture.model_dump(include={"weights", "weigh", "tokens", "stages"})

    @cached_property
    def _recipe_digest(self) -> str:
        """Equal for any two mixtures that give the same rows."""
        recipe, sources = self._recipe, self._sources.all
        order = range(len(sources)) if recipe.in_turn else recipe.priority
        if len(sources) == 1 and recipe.budget is None:
            return digest([sources[0].identity])
        stages = [[start, [str(shares[number] / sum(shares)) for number in order]] for start, shares in recipe.stages]
        return digest([[sources[number].identity for number in order], stages, recipe.budget])

    def restore(self, state: Mapping[str, Any]) -> Cursor:
        require_same(state, {"source": WRITTEN})
        if is_in_lanes(state):
            raise DatasetError(
                "Cannot resume: the state is over a format 1 dataset read alone, which has an order of its own. "
                "This loader reads other data, or a mixture."
            )
        saved = state["cursor"]
        entries = self._matched(state)
        require_same(state, {"seed": self._settings.seed, "evaluate": self._settings.evaluate})
        number, step, position = state["epoch"], state["step"], saved["position"]
        change = None
        if saved["recipe"] != self._recipe_digest:
            cursors, firsts = (tuple(entry[key] for entry in entries) for key in ("cursor", "epoch_cursor"))
            change = number, Anchor(position, saved["tokens"], cursors, firsts)
        elif saved["change"]:
            cursors, firsts = zip(*(entry["at_change"] for entry in entries), strict=True)
            change = (
                saved["change"]["epoch"],
                Anchor(saved["change"]["position"], saved["change"]["tokens"], cursors, firsts),
            )
        plan = EpochPlan(self._recipe, change[1] if change and change[0] == number else self._anchor(number, change))
        check_passes(plan, self._sources)
        present = {source.identity for source in self._sources.all}
        removed = {
            identity: {key: entry[key] for key in ("name", "cursor", "seen")}
            for identity, entry in saved["sources"].items()
            if identity not in present
        }
        changes = self._changes(state)
        epoch = self._epoch(
            plan, state["run_step"] - step, change, removed, (step, position) if changes else saved["sized_from"]
        )
        if changes:
            log.warning("Resuming at step %s of epoch %s with changes: %s.", f"{step:,}", number, "; ".join(changes))
        seen = np.concatenate([np.array(entry["seen"], np.int64) for entry in entries])
        return Cursor(number, step, state["run_step"], (epoch, position), seen)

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

    def _changes(self, state: Mapping[str, Any]) -> list[str]:
        key, size = self._settings.size_key, self._settings.schedule.to_json()
        changes = [f"{key} from {state.get(key)} to {size}"] if state.get(key) != size else []
        if state["cursor"]["recipe"] == self._recipe_digest:
            return changes
        used = {
            identity: entry["name"] for identity, entry in state["cursor"]["sources"].items() if "epoch_cursor" in entry
        }
        now = {source.identity: name for name, source in self._sources.by_name.items()}
        changes += [f"the source {name} added" for identity, name in now.items() if identity not in used]
        changes += [f"the source {name} removed" for identity, name in used.items() if identity not in now]
        before, after = state.get("mixture") or {}, self._described() or {}
        keys = [key for key in after if before and before.get(key) != after[key]]
        changes += [f"{key} from {_shown(before.get(key))} to {_shown(after[key])}" for key in keys]
        return changes or ["the mixture's shares"]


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
