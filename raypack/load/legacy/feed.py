"""Reads a format 1 dataset alone, in that format's own order and with its own states."""

from collections.abc import Generator, Iterator, Mapping
from itertools import islice, pairwise
from typing import Any, cast

import numpy as np

from raypack.core import randomness
from raypack.core.account import Counts
from raypack.core.ragged import Int64Array
from raypack.core.units import COST, EXAMPLES
from raypack.errors import ConfigError
from raypack.load.blocks import MEASURED_AT_ONCE, block_steps, tally_units
from raypack.load.feed import WRITTEN, Block, Cursor, Settings, position_of, require_same, seen_entries
from raypack.load.legacy.lanes import LaneOrder, lane_starts
from raypack.load.prefetch import prefetched
from raypack.load.sources import Sources
from raypack.order.steps import EqualSteps
from raypack.store.legacy.format_1 import Format1Shards

GROUP_BYTES = 2**22  # to keep for each of a rank's lanes: a decoded row group, with room for value fields


class Format1Feed:
    """The feed of a format 1 dataset that is read alone."""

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
        reader = cast(Format1Shards, self._source.formats[1])
        reader.fetches_lengths = settings.dealing.balance
        reader.row_groups.cache.budget += GROUP_BYTES * -(-self._slots // settings.dealing.ranks)

    @property
    def counts(self) -> Counts:
        return self._sources.counts

    def start(self, epoch: int, cursor: Cursor | None, finished: bool = False) -> Cursor:
        return Cursor(epoch, 0, 0, None)

    def seek(self, cursor: Cursor, step: int) -> Cursor:
        position_of(self._steps, step)
        return Cursor(cursor.epoch, step, step, None)

    def steps(self, cursor: Cursor) -> list[EqualSteps]:
        return self._steps

    def _lanes(self, cursor: Cursor) -> list[Iterator[int]]:
        """Each lane's units from the cursor on. Without shuffling, one lane reads the rows in order."""
        evaluate, slots = self._settings.evaluate, self._slots
        key = None if evaluate else randomness.key("order", self._settings.seed, cursor.epoch)
        order, skipped = LaneOrder(self._source.shards, key, slots), cursor.step * (slots if evaluate else 1)
        edges = lane_starts(len(self._source), 1 if evaluate else slots).tolist()
        return [
            islice(order.units_from(start + skipped), max(0, stop - start - skipped)) for start, stop in pairwise(edges)
        ]

    @staticmethod
    def _next_units(lanes: list[Iterator[int]], count: int) -> Int64Array:
        """The lanes take turns."""
        units = np.empty(count, np.int64)
        for number, lane in enumerate(lanes):
            own = units[number :: len(lanes)]
            own[:] = np.fromiter(lane, np.int64, len(own))
        return units

    def units(self, cursor: Cursor, count: int) -> tuple[Int64Array, Int64Array, Int64Array]:
        """As `MixtureFeed.units`."""
        return np.zeros(count, np.int64), self._next_units(self._lanes(cursor), count), np.full(count, cursor.epoch)

    def blocks(self, cursor: Cursor) -> Iterator[Block]:
        return prefetched(self._blocks(cursor), 1)  # reading takes as long as making tensors

    def _blocks(self, cursor: Cursor) -> Generator[Block]:
        lanes, dealing, step = self._lanes(cursor), self._settings.dealing, cursor.step
        for slots, count in block_steps(self._steps, step, dealing, self._sources):
            units, zeros = self._next_units(lanes, count), np.zeros(count, np.int64)
            measures = self._sources.measure(zeros, units, [EXAMPLES] + [COST] * dealing.balance)
            cursors = [Cursor(cursor.epoch, at, at, None) for at in range(step + 1, step + 1 - (-count // slots))]
            yield self._sources.block(dealing, slots, (zeros, units, zeros), measures, cursors)
            step += len(cursors)

    def seen(self, cursor: Cursor) -> dict[str, dict[str, Any]]:
        """Worked out when asked, since the format's footers have no counts of tokens."""
        totals = self._source.input_totals()
        seen, lanes = cursor.epoch * totals, self._lanes(cursor._replace(step=0))
        position, at_once = position_of(self._steps, cursor.step), -(-MEASURED_AT_ONCE // self._slots) * self._slots
        for start in range(0, position, at_once):
            seen += tally_units(self._source, self._next_units(lanes, min(at_once, position - start)))
        return seen_entries(self.names, seen, (seen[:, 0] / np.maximum(totals[:, 0], 1)).tolist())

    def _fixed(self) -> dict[str, Any]:
        return {"source": WRITTEN, "plan_version": None, "data": self._source.identity, **self._settings.to_json()}

    def state(self, cursor: Cursor) -> dict[str, Any]:
        place = {"epoch": cursor.epoch, "step": cursor.step, "cursor": {"step": cursor.step}}
        return {"format_version": 1, **self._fixed(), **place}

    def restore(self, state: Mapping[str, Any]) -> Cursor:
        require_same(state, self._fixed())
        if state["format_version"] != 1:  # a partial load of a distributed checkpoint leaves this Loader's own `data`
            require_same({}, {"data": self._source.identity})
        return Cursor(state["epoch"], state["step"], state["step"], None)
