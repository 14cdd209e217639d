"""`raypack.Rows`: written data as a map-style dataset, for trainers that draw rows themselves."""

import copy
import logging
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, Self

import numpy as np
import pyarrow as pa
import torch

from raypack.core.ragged import Int64Array, Ragged, offsets_of
from raypack.core.units import ROWS, take_rows
from raypack.core.wording import amount
from raypack.errors import ConfigError
from raypack.integrations.call_stack import calling_trainer
from raypack.integrations.transformers.collate import Collation, Row
from raypack.integrations.transformers.trainer_link import TrainerLink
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


class Rows(PreparedForTrl, torch.utils.data.Dataset[Row]):
    """A map-style dataset over a written dataset or a mixture. Batch its rows with `raypack.collate`.

    Under Trainer, `raypack.TrainerCallback` gives it the model and the epoch. Elsewhere give `model`, and call
    `set_epoch` for fresh noise. `order="input"` puts padded rows in the order of their records. The other arguments
    are the Loader's.
    """

    def __init__(
        self,
        source: Written,
        *,
        model: Any = None,
        seed: int | None = None,
        evaluate: bool = False,
        transform: Mapping[str, Any] | None = None,
        order: Literal["stored", "input"] = "stored",
    ) -> None:
        if order not in ("stored", "input"):
            raise ConfigError(f'order must be "stored" or "input"; got {order!r}.')
        with in_job_directory():
            self._sources = sources = Sources(source, checked_overrides(transform), evaluate)
        sources.require_shards()
        self._shape, self._seed = sources.shape, sources.seed if seed is None else int(seed)
        self._feed = MixtureFeed(sources, Settings(Schedule((0,), (1,)), "rows", self._seed, evaluate))
        self._plans: dict[int, tuple[Int64Array, ...]] = {}
        # The batches of buckets differ in size, so another epoch of a mixture would have another len().
        self._moves_on = sources.mixture is not None and not self._shape.bucketed
        self._link = TrainerLink(self._shape, order == "input", rows_change=self._moves_on and not evaluate)
        self._chosen = self._input_order(evaluate) if order == "input" else None  # each index's place in the epoch
        if model is not None:
            self._link.check_model(model)
        if sources.mixture and sources.mixture.stages and not evaluate:
            log.warning("A mixture's stages hold only if its rows are drawn in order. A shuffle blends them.")

    @property
    def classes(self) -> dict[str, list[str]]:
        """For each field with `classes`, the names that its ids index."""
        return {name: list(names) for name, names in self._shape.classes}

    def set_epoch(self, epoch: int) -> None:
        """Draws new dropout and masks. A mixture's sources go on from where the epoch before left them."""
        self._link.set_epoch(epoch)

    def select(self, indices: Iterable[int]) -> Self:
        """Gives new Rows with those rows, in that order. They start with this one's model and epoch."""
        wanted = indices.tolist() if hasattr(indices, "tolist") else list(indices)
        if any(isinstance(index, bool) or not hasattr(index, "__index__") for index in wanted):
            raise ConfigError("select takes the rows' numbers, as in rows.select(range(100)), and not a mask.")
        if self._link.rows_change:
            log.warning(
                "A mixture gives other rows at the same indices in each epoch, so select holds nothing out. For a "
                "validation set, write the datasets with output.validation."
            )
        selected = copy.copy(self)
        selected._chosen, selected._link = self._places(wanted), self._link.copy()
        return selected

    def __len__(self) -> int:
        if trainer := calling_trainer():  # its sampler asks at the start of every epoch
            self._link.follow(trainer)
        return self._size()

    def __repr__(self) -> str:
        return f"<raypack.Rows over {', '.join(self._sources.names)}: {self._size():,} {self._shape.describe()}>"

    def __iter__(self) -> Iterator[Row]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: int) -> Row:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Row]:
        link, epoch = self._link, self._link.epoch
        *plan, offsets = self._plan(epoch)
        wanted = self._places(indices)
        positions = np.searchsorted(offsets, wanted, side="right") - 1
        table, sizes = self._read(*(column[positions] for column in plan))
        table = take_rows(table, offsets_of(sizes)[:-1] + wanted - offsets[positions])
        collation = Collation(self._shape, link.warnings, self._seed, epoch, link.forms)
        return [Row(table.slice(number, 1), collation) for number in range(len(table))]

    def _size(self) -> int:
        return int(self._plan(self._link.epoch)[-1][-1]) if self._chosen is None else len(self._chosen)

    def _places(self, indices: Sequence[int]) -> Int64Array:
        """Where those indices lie among all the epoch's rows."""
        size, wanted = self._size(), np.array([operator.index(index) for index in indices], np.int64)
        if len(outside := wanted[(wanted < -size) | (wanted >= size)]):
            raise IndexError(f"There is no row {outside[0]:,} among {amount(size, 'row')}.")
        return wanted % max(size, 1) if self._chosen is None else self._chosen[wanted]

    def _read(self, sources: Int64Array, units: Int64Array, passes: Int64Array) -> tuple[pa.Table, Int64Array]:
        """The units' rows, and how many each has."""
        measures = self._sources.measure(sources, units, [])
        table, measures = self._sources.deal(Dealing(), len(units), sources, units, passes, measures)
        return table, measures[:, ROWS]

    def _plan(self, epoch: int) -> tuple[Int64Array, ...]:
        """For each position of an epoch: its source, unit and pass; and the offsets of their rows."""
        epoch = epoch if self._moves_on else 0
        if epoch not in self._plans:
            cursor = self._feed.start(epoch, None)
            count = self._feed.steps(cursor)[-1].stop
            if self._sources.mixture:
                sources, units, passes = self._feed.units(cursor, count)
            else:
                sources, units, passes = np.zeros(count, np.int64), np.arange(count), np.zeros(count, np.int64)
            sizes = self._sources.measure(sources, units, [])[:, ROWS] if self._shape.bucketed else np.ones(count, int)
            self._plans = {epoch: (sources, units, passes, offsets_of(sizes))}
        return self._plans[epoch]

    def _input_order(self, evaluate: bool) -> Int64Array:
        """The rows' places, sorted by source, record, example id and piece. It reads all rows once."""
        if self._shape.mode == "pack":
            raise ConfigError(
                'order="input" needs one example in each row, and these are packed. Write the dataset with '
                "layout.mode: pad."
            )
        if self._sources.mixture and not evaluate:
            raise ConfigError('order="input" needs evaluate=True for a mixture, which then gives each row once.')
        counts = self._sources.counts
        changed = {
            "dropped": sum(counts.records_dropped.values()),
            "held out": counts.records_held_out,
            "split": counts.records_split,
            "repeated": counts.records_repeated,
        }
        if words := [f"{number:,} {name}" for name, number in changed.items() if number]:
            log.warning(
                "The rows are in input order, but not one for each record (%s). To find a row's record, give its "
                "example_ids to raypack.locate.",
                ", ".join(words),
            )
        *plan, _ = self._plan(0)
        keys, pieces = [], self._shape.fields[0].column("example_offsets")
        for start in range(0, len(plan[0]), SORTED_AT_ONCE):
            sources, units, passes = (column[start : start + SORTED_AT_ONCE] for column in plan)
            table, sizes = self._read(sources, units, passes)
            ids = Ragged.from_arrow(table["example_ids"]).values
            offsets = Ragged.from_arrow(table[pieces]).values if pieces in table.column_names else np.zeros_like(ids)
            keys.append(np.stack([offsets, ids, record_ids(ids), sources.repeat(sizes)]))
        return np.lexsort(np.concatenate(keys, axis=1))
