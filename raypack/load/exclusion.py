"""`Loader(exclude=...)`: examples that become padding, while every other token stays in its step."""

import logging
from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa

from raypack.core.columns import columns_of
from raypack.core.field import Shape
from raypack.core.ragged import BoolArray, Int64Array, Ragged, as_arrow, list_array, offsets_of, stretches_of
from raypack.core.units import ROWS, TRAINED, groups_of, measure_units, take_rows, unit_offsets
from raypack.errors import ConfigError
from raypack.read.fan_out import record_ids
from raypack.store.source import Source
from raypack.transform.columns import SOURCE_ID

log = logging.getLogger(__name__)

Excluded = Mapping[str, Iterable[int]] | Iterable[int]


class Exclusion:
    """One source's excluded ids, and what the units that hold them lose.

    A rank reads only its own rows, but must know the counts of the whole step. So the losses are worked out once, from
    the small columns of the shards that hold the ids.
    """

    def __init__(self, source: Source, shape: Shape, ids: Int64Array, name: str) -> None:
        self._source, self._shape, self.ids = source, shape, ids
        self._units, self._losses = [np.zeros(0, np.int64)], [np.zeros((0, TRAINED + len(shape.fields)), np.int64)]
        self.inputs = np.full(len(ids), -1)  # each id's input source
        last_ids = cache(self._read)
        # Ids rise from shard to shard, so a few ids need only a few shards. Where an earlier release gave new ids to
        # only some chunks of a map, it is their records' ids that rise.
        self._search(ids, lambda number: last_ids(number)[0])
        self._search(np.sort(record_ids(ids[self.inputs < 0])), lambda number: last_ids(number)[1])
        if len(missing := ids[self.inputs < 0]):
            raise ConfigError(
                f"exclude: the source {name} has no example with the id {missing[0]}. Take ids from a batch's "
                "example_ids, or from `raypack inspect --state`."
            )
        order = np.argsort(units := np.concatenate(self._units))
        self.units, self.losses = units[order], np.concatenate(self._losses)[order]
        if any(counts.records_repeated for counts in source.accounts.values()):
            log.warning(
                "exclude: the source %s was written with input.repeat, whose copies have ids of their own.", name
            )

    def _search(self, rising: Int64Array, last_of: Callable[[int], int]) -> None:
        """Calls `last_of`, which gives a shard's largest id, on at least the shards that hold these ids."""
        shards, done = range(len(self._source.shards)), 0
        while done < len(rising) and (number := bisect_left(shards, rising[done], key=last_of)) < len(shards):
            done = int(np.searchsorted(rising, last_of(number), side="right"))

    def _read(self, number: int) -> tuple[int, int]:
        """Notes what one shard loses, and gives its largest example id and its last record's id."""
        source = self._source
        with source.dataset.reading():
            table = source.dataset.countable_rows(source.shards[number])
        ids = Ragged.from_arrow(table["example_ids"])
        gone = is_among(ids.values, self.ids)
        if gone.any():
            first, edges = source.unit_offsets[number], unit_offsets(table)
            self.inputs[np.searchsorted(self.ids, ids.values[gone])] = source.inputs_of(first)
            after = without_segments(table, self._shape, gone)
            losses = measure_units(table, self._shape) - measure_units(after, self._shape)
            losses[:, ROWS] = Ragged(Ragged.from_arrow(after["example_ids"]).lengths == 0, edges).sums()
            touched = np.flatnonzero(losses.any(axis=1))
            self._units.append(first + touched)
            self._losses.append(losses[touched])
        return int(ids.values.max()), int(record_ids(ids.values).max())


class Exclusions:
    """All that a Loader excludes. `names` are the sources that users see: a mixture's, or one dataset's inputs."""

    def __init__(self, given: Excluded, sources: list[Source], names: list[str], mixed: bool) -> None:
        if not isinstance(given, Mapping) and len(sources) > 1:
            raise ConfigError(
                f"exclude: a mixture's sources share ids, so give them by source: {{{names[0]!r}: [17]}}."
            )
        lists = given if isinstance(given, Mapping) else {names[0]: given}
        if unknown := [name for name in lists if name not in names]:
            raise ConfigError(f"exclude: there is no source {unknown[0]!r}. The sources are {', '.join(names)}.")
        by_name = {name: ids for name, listed in lists.items() if len(ids := _as_ids(listed))}
        self._mixed, self._by_source = mixed, {}
        if mixed:
            for name, ids in by_name.items():
                source = sources[names.index(name)]
                self._by_source[names.index(name)] = Exclusion(source, source.counted_as, ids, name)
        elif by_name:
            every = np.unique(np.concatenate(list(by_name.values())))
            own = self._by_source[0] = Exclusion(sources[0], sources[0].counted_as, every, " or ".join(by_name))
            for name, ids in by_name.items() if isinstance(given, Mapping) else ():
                if len(others := ids[own.inputs[np.searchsorted(every, ids)] != names.index(name)]):
                    raise ConfigError(f"exclude: the example {others[0]} is from another source than {name}.")

    def __bool__(self) -> bool:
        return bool(self._by_source)

    def losses(self, sources: Int64Array, units: Int64Array, measures: int) -> Int64Array:
        """`[units, measures]`: what each unit loses. Its rows are those that are left empty."""
        losses = np.zeros((len(units), measures), np.int64)
        for source, places in groups_of(sources):
            if own := self._by_source.get(source):
                places = places[is_among(units[places], own.units)]
                losses[places] = own.losses[np.searchsorted(own.units, units[places])]
        return losses

    def applied(self, table: pa.Table, shape: Shape) -> tuple[pa.Table, BoolArray]:
        """The rows that still have a segment, without the excluded ones; and which rows those are."""
        ids = Ragged.from_arrow(table["example_ids"])
        sources = table[SOURCE_ID].to_numpy().repeat(ids.lengths) * self._mixed
        gone = np.zeros(len(ids.values), bool)
        for source, own in self._by_source.items():
            gone |= (sources == source) & is_among(ids.values, own.ids)
        kept = Ragged(~gone, ids.offsets).sums() > 0
        if gone.any():
            table = without_segments(table, shape, gone)
        return table if kept.all() else take_rows(table, np.flatnonzero(kept)), kept


def is_among(values: Int64Array, rising: Int64Array) -> BoolArray:
    """As `np.isin`, which would sort both for every block."""
    return rising.take(np.searchsorted(rising, values), mode="clip") == values


def without_segments(table: pa.Table, shape: Shape, gone: BoolArray) -> pa.Table:
    """Compact rows without those of their segments. A row may be left empty."""
    rows = Ragged.from_arrow(table["example_ids"]).offsets
    columns = dict(zip(table.column_names, table.columns, strict=True))
    declared = {own.name: own for form in ("tensors", "compact") for own in columns_of(shape, form, columns)}
    for field in shape.fields:  # stored tensors keep their dropout, even where the shape no longer has any
        if (noised := field.column("noised_input_ids")) in columns:
            declared[noised] = declared[field.column("input_ids")]
    for name, column in declared.items():
        if column.per == "segment":
            entries = table[name].combine_chunks().flatten().filter(as_arrow(~gone))
            columns[name] = list_array(entries, offsets_of(~gone)[rows])
        elif column.per == "token" and column.field:
            sizes = Ragged.from_arrow(table[column.field.column("seq_lengths")]).values.astype(np.int64) * (
                column.size or 1
            )
            edges = offsets_of(sizes)
            values = stretches_of(Ragged.from_arrow(table[name]).values, edges[:-1][~gone], edges[1:][~gone])
            columns[name] = Ragged(values, offsets_of(sizes * ~gone)[rows]).to_arrow()
    return pa.table(columns)


def _as_ids(listed: Any) -> Int64Array:
    ids = listed.tolist() if hasattr(listed, "tolist") else listed
    array = np.array(list(ids)) if isinstance(ids, Iterable) and not isinstance(ids, str) else np.array(None)
    if array.ndim != 1 or (len(array) and array.dtype.kind != "i"):
        raise ConfigError(f"exclude takes lists of example ids, which are integers; got {repr(listed)[:60]}.")
    return np.unique(array).astype(np.int64)
