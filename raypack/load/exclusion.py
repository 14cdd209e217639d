"""`Loader(exclude=...)`: examples that become padding, while every other token stays in its step."""

import math
import os
from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from itertools import takewhile
from typing import Any

import numpy as np
import pyarrow as pa

from raypack.core.columns import columns_of
from raypack.core.field import Shape
from raypack.core.ragged import BoolArray, Int64Array, Ragged, as_arrow, list_array, offsets_of, stretches_of
from raypack.core.units import ROWS, TRAINED, groups_of, measure_units, take_rows, unit_offsets
from raypack.errors import ConfigError
from raypack.job.stored import read_inputs
from raypack.load.exclusion_file import ExcludedExample, read_exclusions
from raypack.load.state import packed, unpacked
from raypack.read.fan_out import record_ids
from raypack.read.limits import PLACE_BITS, PLACE_MASK
from raypack.store.examples import StoredExamples
from raypack.store.source import Source
from raypack.transform.columns import SOURCE_ID

REBUILT = "The dataset has been written again since. Make the list again with `raypack find`."
_NONE = np.zeros(0, np.int64)

Excluded = Mapping[str, Iterable[int]] | Iterable[int] | str | os.PathLike[str]
IdsByData = dict[str, Int64Array]  # sorted example ids, by their source's identity


class Exclusion:
    """One source's excluded ids, and what the units that hold them lose.

    A rank reads only its own rows, but must know the counts of the whole step. So the losses are worked out once, from
    the small columns of the shards that hold the ids.
    """

    def __init__(self, source: Source, ids: Int64Array) -> None:
        self._source, self._shape, self.ids = source, source.counted_as, ids
        self._units = [np.zeros(0, np.int64)]
        self._losses = [np.zeros((0, TRAINED + len(self._shape.fields)), np.int64)]
        self.shards = np.full(len(ids), -1)  # the one that holds each id, if any does
        last_ids = cache(self._read)
        # Ids rise from shard to shard, so a few ids need only a few shards. Where an earlier release gave new ids to
        # only some chunks of a map, it is their records' ids that rise.
        self._search(ids, lambda number: last_ids(number)[0])
        self._search(np.sort(record_ids(ids[self.shards < 0])), lambda number: last_ids(number)[1])
        order = np.argsort(units := np.concatenate(self._units))
        self.units, self.losses = units[order], np.concatenate(self._losses)[order]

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
            self.shards[np.searchsorted(self.ids, ids.values[gone])] = number
            after = without_segments(table, self._shape, gone)
            losses = measure_units(table, self._shape) - measure_units(after, self._shape)
            losses[:, ROWS] = Ragged(Ragged.from_arrow(after["example_ids"]).lengths == 0, edges).sums()
            touched = np.flatnonzero(losses.any(axis=1))
            self._units.append(first + touched)
            self._losses.append(losses[touched])
        return int(ids.values.max()), int(record_ids(ids.values).max())


class Exclusions:
    """All that a Loader excludes. `names` are the sources that users see: a mixture's, or one dataset's inputs."""

    def __init__(self, sources: list[Source], names: list[str], mixed: bool) -> None:
        self._sources, self._names, self._mixed = sources, names, mixed
        self._by_source: dict[int, Exclusion] = {}
        self._checked: dict[int, Exclusion] = {}  # the latest of each source, which `apply` need not work out again

    def checked(self, given: Excluded) -> IdsByData:
        """The ids that a user gave, and those of the copies that `repeat` made. It refuses any that is not there."""
        hashes: dict[tuple[str, int], str] = {}
        if isinstance(given, str | os.PathLike):
            hashes = {(self._name_of(entry), entry.example_id): entry.hash for entry in read_exclusions(given)}
            given = {name: [key[1] for key in hashes if key[0] == name] for name in {name for name, _ in hashes}}
        if not isinstance(given, Mapping) and len(self._sources) > 1:
            raise ConfigError(
                f"exclude: a mixture's sources share ids, so give them by source: {{{self._names[0]!r}: [17]}}."
            )
        lists = given if isinstance(given, Mapping) else {self._names[0]: given}
        if unknown := [name for name in lists if name not in self._names]:
            raise ConfigError(f"exclude: there is no source {unknown[0]!r}. The sources are {', '.join(self._names)}.")
        found: IdsByData = {}
        for name, listed in lists.items():
            if not len(ids := _as_ids(listed)):
                continue
            number = self._names.index(name) if self._mixed else 0
            source = self._sources[number]
            exclusion = self._checked[number] = Exclusion(source, _with_copies(source, ids))
            shards = exclusion.shards[np.searchsorted(exclusion.ids, ids)]
            if len(missing := ids[shards < 0]):
                remedy = REBUILT if hashes else "Take ids from a batch's example_ids, or from `raypack find`."
                raise ConfigError(f"exclude: the source {name} has no example with the id {missing[0]}. {remedy}")
            others = ids[source.inputs_of(source.unit_offsets[shards]) != self._names.index(name)]
            if len(others) and isinstance(given, Mapping) and not self._mixed:
                raise ConfigError(f"exclude: the example {others[0]} is from another source than {name}.")
            if hashes:
                for shard, places in groups_of(shards):
                    _require_content(source, shard, {key: hashes[name, key] for key in ids[places].tolist()}, name)
            found[source.identity] = np.union1d(found.get(source.identity, ids), exclusion.ids)
        return found

    def _name_of(self, entry: ExcludedExample) -> str:
        """A list also serves where its data has another name, as in a mixture."""
        for name, source in zip(self._names, self._sources, strict=False):
            if source.identity == entry.data and (self._mixed or len(self._names) == 1):
                return name
        return entry.source

    def apply(self, ids: IdsByData) -> None:
        """Excludes exactly these examples from now on."""
        wanted = {number: ids.get(source.identity, _NONE) for number, source in enumerate(self._sources)}
        for number, listed in wanted.items():
            if len(listed) and not (number in self._checked and np.array_equal(self._checked[number].ids, listed)):
                self._checked[number] = Exclusion(self._sources[number], listed)
        self._by_source = {number: self._checked[number] for number, listed in wanted.items() if len(listed)}

    def __bool__(self) -> bool:
        return bool(self._by_source)

    def losses(self, sources: Int64Array, units: Int64Array, measures: int) -> Int64Array:
        """`[units, measures]`: what each unit loses. Its rows are those that are left empty."""
        losses = np.zeros((len(units), measures), np.int64)
        for source, places in groups_of(sources):
            if excluded := self._by_source.get(source):
                places = places[is_among(units[places], excluded.units)]
                losses[places] = excluded.losses[np.searchsorted(excluded.units, units[places])]
        return losses

    def applied(self, table: pa.Table, shape: Shape) -> tuple[pa.Table, BoolArray]:
        """The rows that still have a segment, without the excluded ones; and which rows those are."""
        ids = Ragged.from_arrow(table["example_ids"])
        sources = table[SOURCE_ID].to_numpy().repeat(ids.lengths) * self._mixed
        gone = np.zeros(len(ids.values), bool)
        for source, excluded in self._by_source.items():
            gone |= (sources == source) & is_among(ids.values, excluded.ids)
        kept = Ragged(~gone, ids.offsets).sums() > 0
        if gone.any():
            table = without_segments(table, shape, gone)
        return table if kept.all() else take_rows(table, np.flatnonzero(kept)), kept


class ExclusionLog:
    """A run's exclusions: at each step at which they changed, the ids that were added and those that were lifted."""

    def __init__(self, saved: str | None = None) -> None:
        self._entries: list[tuple[int, dict[str, list[int]], dict[str, list[int]]]] = unpacked(saved) if saved else []
        self.saved = saved

    def at(self, run_step: float = math.inf) -> IdsByData:
        ids: IdsByData = {}
        for _, added, lifted in takewhile(lambda entry: entry[0] <= run_step, self._entries):
            for identity in {*added, *lifted}:
                kept = np.union1d(ids.get(identity, _NONE), np.array(added.get(identity, ()), np.int64))
                ids[identity] = np.setdiff1d(kept, np.array(lifted.get(identity, ()), np.int64))
        return ids

    @property
    def steps(self) -> list[int]:
        return [step for step, *_ in self._entries]

    def change(self, run_step: int, add: IdsByData | None = None, lift: IdsByData | None = None) -> None:
        now = self.at()
        added = {key: np.setdiff1d(ids, now.get(key, _NONE)).tolist() for key, ids in sorted((add or {}).items())}
        lifted = {key: np.intersect1d(ids, now.get(key, _NONE)).tolist() for key, ids in sorted((lift or {}).items())}
        if any(added.values()) or any(lifted.values()):
            self._entries.append((max([run_step, *self.steps[-1:]]), added, lifted))
            self.saved = packed(self._entries)


def _with_copies(source: Source, ids: Int64Array) -> Int64Array:
    """A pass that is a sample may lack a copy, so not all of these ids exist."""
    if not (inputs := read_inputs(source.dataset)):
        return ids
    slots, owners = np.unique(ids >> PLACE_BITS, return_inverse=True)
    copies = [
        ids[places] & PLACE_MASK | copy << PLACE_BITS
        for owner, places in groups_of(owners)
        for copy in inputs.slots_of_copies(int(slots[owner]))
    ]
    return np.unique(np.concatenate(copies))


def _require_content(source: Source, shard: int, hashes: dict[int, str], name: str) -> None:
    examples = StoredExamples(source.dataset.compact_rows(source.shards[shard]), source.shape)
    found = examples.hashes(np.searchsorted(examples.ids, list(hashes)))
    for (example_id, expected), actual in zip(hashes.items(), found, strict=True):
        if actual != expected:
            raise ConfigError(f"exclude: the example {example_id} of {name} has other content than listed. {REBUILT}")


def is_among(values: Int64Array, rising: Int64Array) -> BoolArray:
    """Tests membership as `np.isin` does, without sorting both arrays for every block."""
    return rising.take(np.searchsorted(rising, values), mode="clip") == values


def without_segments(table: pa.Table, shape: Shape, gone: BoolArray) -> pa.Table:
    """Compact rows without those of their segments. A row may be left empty."""
    rows = Ragged.from_arrow(table["example_ids"]).offsets
    columns = dict(zip(table.column_names, table.columns, strict=True))
    declared = {column.name: column for form in ("tensors", "compact") for column in columns_of(shape, form, columns)}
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
