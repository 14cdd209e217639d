"""`raypack.Rows`: written data as a map-style dataset, for trainers that draw rows themselves."""

import copy
import logging
import operator
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
import pyarrow as pa
import torch

from raypack.core.ragged import Int64Array, Ragged, offsets_of
from raypack.core.units import ROWS, take_rows
from raypack.core.wording import amount
from raypack.errors import ConfigError
from raypack.integrations.transformers.collate import NO_EPOCH, Collation, Row
from raypack.integrations.transformers.model_inputs import NotGiven
from raypack.integrations.transformers.trainer_link import SPLIT_MIXTURE, TrainerLink
from raypack.integrations.trl import PreparedForTrl
from raypack.load.feed import Settings
from raypack.load.mixture_feed import MixtureFeed
from raypack.load.overrides import checked_overrides
from raypack.load.ranks import in_job_directory
from raypack.load.sources import Sources, Written
from raypack.order.dealing import Dealing
from raypack.order.steps import Schedule
from raypack.read.fan_out import record_ids

log = logging.getLogger(__name__)

SORTED_AT_ONCE = 1024  # units whose example ids are read together
# Samplers that keep the order go back only to fill up an epoch's last batch, or to begin again. A shuffle does so at
# every second row.
MOST_STEPS_BACK = 2


class Rows(PreparedForTrl, torch.utils.data.Dataset[Row]):
    """A map-style dataset over a written dataset or a mixture. Batch its rows with `raypack.collate`.

    Under Trainer, `raypack.TrainerCallback` gives it the model and the epoch. Elsewhere packed rows need `model`, and
    dropout, masks and mixtures need `set_epoch`. `order="input"` puts padded rows in the order of their records, which
    is the default with `evaluate`. The other arguments are the Loader's.
    """

    def __init__(
        self,
        source: Written,
        *,
        model: Any = NotGiven.MODEL,
        seed: int | None = None,
        evaluate: bool = False,
        transform: Mapping[str, Any] | None = None,
        order: Literal["stored", "input"] | None = None,
        commit: int | None = None,
    ) -> None:
        if order not in ("stored", "input", None):
            raise ConfigError(f'order must be "stored" or "input"; got {order!r}.')
        with in_job_directory():
            self._sources = sources = Sources(source, checked_overrides(transform), evaluate, commit)
        sources.require_shards()
        self._shape, self._seed = sources.shape, sources.seed if seed is None else int(seed)
        self._feed = MixtureFeed(sources, Settings(Schedule((0,), (1,)), "rows", self._seed, evaluate))
        self._is_one_pass = self._feed.is_first_draw(self._feed.start(0, None))
        self._plans: dict[int, tuple[Int64Array, ...]] = {}
        self._epoch_ends = [0]  # in rows, of a bucketed mixture's own epochs
        mixed = sources.mixture is not None and not evaluate
        staged = bool(mixed and sources.mixture and sources.mixture.stages)
        noised = any(field.dropout or field.objective.drawn for field in self._shape.fields)
        self._draws = mixed or (noised and not evaluate)
        self._drawn = _DrawnOrder()
        self._link = TrainerLink(self._shape, sources.tokenizers, mixed, staged)
        self._chosen: Int64Array | None = None  # each index's place in the epoch
        if order == "input" or (order is None and evaluate and self._shape.mode == "pad"):
            self._chosen, self._link.order_warning = self._input_order(), self._unmatched_records()
            if order == "input" and self._link.order_warning:
                log.warning("%s", self._link.order_warning)
        else:
            self._link.order_warning = (
                "The predictions are in the rows' stored order, which is not that of the input. To line them up with "
                "its records, use raypack.Rows(path, evaluate=True) on padded rows."
            )
        if model is not NotGiven.MODEL:
            self._link.check_model(model)

    @property
    def classes(self) -> dict[str, list[str]]:
        """The names that the ids index, for each field with `classes`."""
        return {name: list(names) for name, names in self._shape.classes}

    def set_epoch(self, epoch: int) -> None:
        """Draws new dropout and masks. A mixture's sources go on from where the epoch before left them."""
        self._link.set_epoch(epoch)

    def select(self, indices: Iterable[int]) -> Self:
        """Gives new Rows with those rows, in that order. They start with this one's model and epoch."""
        wanted = indices.tolist() if hasattr(indices, "tolist") else list(indices)
        if any(isinstance(index, bool) or not hasattr(index, "__index__") for index in wanted):
            raise ConfigError("select takes the rows' numbers, as in rows.select(range(100)), and not a mask.")
        if self._link.mixed:
            raise ConfigError(SPLIT_MIXTURE)
        selected = copy.copy(self)
        selected._chosen, selected._link = self._places(wanted), self._link.copy()
        return selected

    def __len__(self) -> int:
        return self._size()

    def __repr__(self) -> str:
        return f"<raypack.Rows over {', '.join(self._sources.names)}: {self._size():,} {self._shape.describe()}>"

    def __iter__(self) -> Iterator[Row]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: int) -> Row:
        return self._rows([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Row]:
        """A DataLoader's batch. Single rows can be looked at in any order, and with no epoch."""
        if self._link.mixed and self._link.epoch is None:  # collate would say so too, but another collator would not
            raise ConfigError(NO_EPOCH)
        if self._link.staged:
            self._drawn.check(self._link.epoch, indices)
        return self._rows(indices)

    def _rows(self, indices: Sequence[int]) -> list[Row]:
        link, epoch = self._link, self._link.epoch
        *plan, offsets = self._plan(epoch or 0)
        wanted = self._places(indices)
        positions = np.searchsorted(offsets, wanted, side="right") - 1
        sources, units, passes = (column[positions] for column in plan)
        table, sizes = self._read(sources, units, passes, first_draw=not epoch and self._is_one_pass)
        table = take_rows(table, offsets_of(sizes)[:-1] + wanted - offsets[positions])
        collation = Collation(self._shape, link.warnings, self._seed, epoch if self._draws else epoch or 0, link.forms)
        return [Row(table.slice(number, 1), collation) for number in range(len(table))]

    def _size(self) -> int:
        """The number of rows, which is the same in every epoch."""
        return self._rows_in_epoch if self._chosen is None else len(self._chosen)

    @cached_property
    def _rows_in_epoch(self) -> int:
        return int(self._units(0)[-1].sum())

    def _places(self, indices: Sequence[int]) -> Int64Array:
        """The places of these indices among all the epoch's rows."""
        size, wanted = self._size(), np.array([operator.index(index) for index in indices], np.int64)
        if len(outside := wanted[(wanted < -size) | (wanted >= size)]):
            raise IndexError(f"There is no row {outside[0]:,} among {amount(size, 'row')}.")
        return wanted % max(size, 1) if self._chosen is None else self._chosen[wanted]

    def _read(
        self, sources: Int64Array, units: Int64Array, passes: Int64Array, first_draw: bool = True
    ) -> tuple[pa.Table, Int64Array]:
        """The units' rows, and how many each has."""
        measures = self._sources.measure(sources, units, [])
        table, measures = self._sources.deal(Dealing(), len(units), sources, units, passes, measures, first_draw)
        return table, measures[:, ROWS]

    def _plan(self, epoch: int) -> tuple[Int64Array, ...]:
        """The source, unit and pass at each position of an epoch, and the offsets of their rows."""
        epoch = epoch if self._link.mixed else 0
        if epoch in self._plans:
            return self._plans[epoch]
        if epoch and self._shape.bucketed:
            # Batches differ in size, so the mixture's epochs differ in rows, and a trainer needs one len(). So the
            # mixture's epochs are joined, and each epoch here takes the next len() rows.
            start, ends = epoch * self._rows_in_epoch, self._epoch_ends
            while ends[-1] < start + self._rows_in_epoch:
                ends.append(ends[-1] + int(self._units(len(ends) - 1)[-1].sum()))
            first, stop = bisect_right(ends, start) - 1, bisect_left(ends, start + self._rows_in_epoch)
            *plan, sizes = map(np.concatenate, zip(*map(self._units, range(first, stop)), strict=True))
            offsets = offsets_of(sizes) - (start - ends[first])
        else:
            *plan, sizes = self._units(epoch)
            offsets = offsets_of(sizes)
        self._plans = {epoch: (*plan, offsets)}
        return self._plans[epoch]

    def _units(self, epoch: int) -> tuple[Int64Array, ...]:
        """The source, unit, pass and number of rows at each position of the Loader's epoch."""
        cursor = self._feed.start(epoch, None)
        count = self._feed.steps(cursor)[-1].stop
        if self._sources.mixture:
            sources, units, passes = self._feed.units(cursor, count)
        else:
            sources, units, passes = np.zeros(count, np.int64), np.arange(count), np.zeros(count, np.int64)
        sizes = self._sources.measure(sources, units, [])[:, ROWS] if self._shape.bucketed else np.ones(count, int)
        return sources, units, passes, sizes

    def _input_order(self) -> Int64Array:
        """The rows' places, sorted by source, record, example id and piece. It reads all rows once."""
        if self._shape.mode == "pack":
            raise ConfigError(
                'order="input" needs one example in each row, and these are packed. Write the dataset with '
                "layout.mode: pad."
            )
        if self._link.mixed:
            raise ConfigError('order="input" needs evaluate=True for a mixture, which then gives each row once.')
        *plan, _ = self._plan(0)
        keys, pieces = [], self._shape.fields[0].column("example_offsets")
        for start in range(0, len(plan[0]), SORTED_AT_ONCE):
            sources, units, passes = (column[start : start + SORTED_AT_ONCE] for column in plan)
            table, sizes = self._read(sources, units, passes)
            ids = Ragged.from_arrow(table["example_ids"]).values
            offsets = Ragged.from_arrow(table[pieces]).values if pieces in table.column_names else np.zeros_like(ids)
            keys.append(np.stack([offsets, ids, record_ids(ids), sources.repeat(sizes)]))
        return np.lexsort(np.concatenate(keys, axis=1))

    def _unmatched_records(self) -> str | None:
        counts = self._sources.counts
        changed = {
            "dropped": sum(counts.records_dropped.values()),
            "held out": counts.records_held_out,
            "split": counts.records_split,
            "repeated": counts.records_repeated,
        }
        if not (words := [f"{number:,} {name}" for name, number in changed.items() if number]):
            return None
        return (
            f"The rows are in input order, but not one for each record ({', '.join(words)}). To find a row's record, "
            "give its example_ids to raypack.locate."
        )


class _DrawnOrder:
    """Follows the indices that a DataLoader draws from a mixture with stages, and raises if they are shuffled."""

    def __init__(self) -> None:
        self._epoch: int | None = None
        self._last = self._steps_back = 0

    def check(self, epoch: int | None, indices: Sequence[int]) -> None:
        if epoch != self._epoch:
            self._epoch, self._last, self._steps_back = epoch, 0, 0
        for index in indices:
            self._steps_back += 0 < index < self._last
            self._last = index
        if self._steps_back > MOST_STEPS_BACK:
            raise ConfigError(
                "A shuffle would blend the mixture's stages. Its rows are already shuffled within each stage, so give "
                'the DataLoader or its sampler shuffle=False, or a Trainer train_sampling_strategy="sequential".'
            )
