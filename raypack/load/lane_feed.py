"""The Loader's feed for a dataset that brings its own order in lanes, as those of format 1 do when read alone."""

from collections.abc import Generator, Iterator, Mapping
from typing import Any

import numpy as np

from raypack.core import randomness
from raypack.core.account import Counts
from raypack.core.ragged import Int64Array
from raypack.core.units import COST, EXAMPLES
from raypack.errors import ConfigError
from raypack.load.blocks import MEASURED_AT_ONCE, block_steps, tally_units
from raypack.load.feed import WRITTEN, Block, Cursor, Settings, position_of, require_same, seen_entries
from raypack.load.prefetch import prefetched
from raypack.load.sources import Sources
from raypack.order.steps import EqualSteps, steps_given
from raypack.upgrade.lanes import LaneOrder, next_units
from raypack.upgrade.states import is_in_lanes, saved_in_lanes


class LaneFeed:
    """Each slot of a step reads on in its own stretch of the dataset."""

    def __init__(self, sources: Sources, settings: Settings) -> None:
        if len(settings.schedule.sizes) > 1:
            raise ConfigError(
                f"{settings.size_key}: the order of a format 1 dataset depends on the batch size, so that cannot "
                'change. Read it as raypack.Mixture(sources={"data": path}), or write it again.'
            )
        self._sources, self._settings, (self._source,) = sources, settings, sources.all
        self.shape, self.names, self.vocab_size = sources.shape, sources.names, sources.vocab_size
        self.tokenizers = sources.tokenizers
        (self._slots,) = settings.schedule.sizes
        self._steps = [EqualSteps(0, 0, len(self._source), self._slots)]
        self._source.indexes.budget += 2 * self._slots
        self._source.older.prepare_lanes(-(-self._slots // settings.dealing.ranks), settings.dealing.balance)

    @property
    def counts(self) -> Counts:
        return self._sources.counts

    def start(self, epoch: int, cursor: Cursor | None, finished: bool = False) -> Cursor:
        return self._at(epoch, 0)

    def seek(self, cursor: Cursor, step: int) -> Cursor:
        position_of(self._steps, step)
        return self._at(cursor.epoch, step)

    def _at(self, epoch: int, step: int) -> Cursor:
        return Cursor(epoch, step, epoch * steps_given(self._steps, self._settings.drop_last) + step, None)

    def steps(self, cursor: Cursor) -> list[EqualSteps]:
        return self._steps

    def _lanes(self, cursor: Cursor) -> list[Iterator[int]]:
        key = None if self._settings.evaluate else randomness.key("order", self._settings.seed, cursor.epoch)
        return LaneOrder(self._source.shards, key, self._slots).from_step(cursor.step)

    def units(self, cursor: Cursor, count: int) -> tuple[Int64Array, Int64Array, Int64Array]:
        """The source, the unit and the pass for so many positions from the cursor on."""
        return np.zeros(count, np.int64), next_units(self._lanes(cursor), count), np.full(count, cursor.epoch)

    def blocks(self, cursor: Cursor) -> Iterator[Block]:
        return prefetched(self._blocks(cursor), 1)  # reading takes as long as making tensors

    def _blocks(self, cursor: Cursor) -> Generator[Block]:
        lanes, dealing, step = self._lanes(cursor), self._settings.dealing, cursor.step
        for slots, count in block_steps(self._steps, step, dealing, self._sources):
            units, zeros = next_units(lanes, count), np.zeros(count, np.int64)
            measures = self._sources.measure(zeros, units, [EXAMPLES] + [COST] * dealing.balance)
            cursors = [self._at(cursor.epoch, at) for at in range(step + 1, step + 1 - (-count // slots))]
            yield self._sources.block(dealing, slots, (zeros, units, zeros), measures, cursors, not cursor.epoch)
            step += len(cursors)

    def seen(self, cursor: Cursor) -> dict[str, dict[str, Any]]:
        """Worked out when asked, since the format's footers have no counts of tokens."""
        totals = self._source.input_totals()
        seen, lanes = cursor.epoch * totals, self._lanes(cursor._replace(step=0))
        position, at_once = position_of(self._steps, cursor.step), -(-MEASURED_AT_ONCE // self._slots) * self._slots
        for start in range(0, position, at_once):
            seen += tally_units(self._source, next_units(lanes, min(at_once, position - start)))
        return seen_entries(self.names, seen, (seen[:, 0] / np.maximum(totals[:, 0], 1)).tolist())

    def _fixed(self) -> dict[str, Any]:
        return {"source": WRITTEN, "data": self._source.identity, **self._settings.to_json()}

    def state(self, cursor: Cursor, of_loader: Mapping[str, Any]) -> dict[str, Any]:
        return saved_in_lanes({**self._fixed(), "epoch": cursor.epoch, "step": cursor.step, **of_loader})

    def restore(self, state: Mapping[str, Any]) -> Cursor:
        require_same(state, self._fixed())
        if not is_in_lanes(state):  # a partial load of a distributed checkpoint leaves this Loader's own `data`
            require_same({}, {"data": self._source.identity})
        return self._at(state["epoch"], state["step"])
