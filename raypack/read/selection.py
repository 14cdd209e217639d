"""What a source's settings make of the records that a format gives: renaming, defaults, `where` and `map`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from raypack.config.schema import Condition
from raypack.core.chunk import Column, Origin, Place, Records, Wanted, without_nulls
from raypack.core.ragged import BoolArray, Int64Array
from raypack.read.formats.columns import Parsed, their_name
from raypack.read.formats.json_records import ABSENT, columns_of, pick
from raypack.select.conditions import failing
from raypack.select.mapping import Mapper

RECORD = "raypack:record"
_STRICTNESS = ["optional", "tested", "any", "text", "record"]


@dataclass
class Candidates:
    """A chunk's records as a format gave them, with columns by the source's names."""

    origin: Origin
    ids: Int64Array
    parsed: Parsed
    sampled: BoolArray
    untyped: BoolArray  # where every value is text


@dataclass(frozen=True)
class Selection:
    wanted: Wanted
    rename: dict[str, str] = field(default_factory=dict)
    defaults: dict[str, Any] = field(default_factory=dict)
    where: tuple[Condition, ...] = ()
    mapper: Mapper | None = None

    @property
    def asked(self) -> Wanted:
        """What a format is to read, by the source's names."""
        ours: list[tuple[str, Any]] = [
            (name, "optional" if name in self.defaults else "tested") for name, *_ in self.where
        ]
        ours += [(RECORD, "record")] if self.mapper else self._lenient.items()
        return {
            their_name(name, self.rename): how for name, how in sorted(ours, key=lambda own: _STRICTNESS.index(own[1]))
        }

    @property
    def hashed(self) -> list[str]:
        """Of those, the ones that can shape a row."""
        ours = [name for name, how in self.wanted.items() if how != "watched"] + [name for name, *_ in self.where]
        return sorted({their_name(name, self.rename) for name in ours} & self.asked.keys())

    @property
    def _lenient(self) -> Wanted:
        return {
            name: "optional" if how == "watched" or name in self.defaults else how for name, how in self.wanted.items()
        }

    def records(self, found: Candidates) -> Records:
        """Those that go on. The others are counted."""
        origin, faults, chosen = found.origin, found.parsed.faults, found.sampled.copy()
        if origin.repeat:
            origin.counts.records_repeated += int(chosen.sum())
        else:
            origin.counts.records_read += len(chosen)
            origin.counts.drop("sampled_out", len(chosen) - int(chosen.sum()))

        def drop(reason: str, hints: Mapping[int, str]) -> None:
            indices = [index for index in sorted(hints) if chosen[index]]
            origin.drop(reason, found.ids[indices], map(hints.__getitem__, indices))
            chosen[indices] = False

        def column(name: str) -> Column:
            return self._filled(name, found.parsed.columns[their_name(name, self.rename)])

        drop("where", failing(self.where, {name: column(name) for name, *_ in self.where}, found.untyped, faults))
        if self.mapper:
            given = found.parsed.columns[RECORD]
            live = [
                self._renamed(record) if chosen[index] and index not in faults else None
                for index, record in enumerate(given)
            ]
            results = self.mapper.apply(live, faults)
            drop(
                "map",
                {
                    index: f"{given[index]!r:.80}"
                    for index, result in enumerate(results)
                    if result is None and index not in faults
                },
            )
            columns = self._columns_of(results, faults)
        else:
            columns = {name: column(name) for name in self.wanted}
        bad = [index for index in sorted(faults) if chosen[index]][: None if origin.skip_bad else 1]
        places = zip(bad, origin.locate(found.ids[bad].tolist()), strict=True)
        named = [Place(found.parsed.culprits.get(index, place.file), place.place) for index, place in places]
        origin.reject(named, [faults[index] for index in bad])
        chosen[bad] = False
        watched = {name: columns.pop(name) for name, how in self.wanted.items() if how == "watched"}
        records = Records(origin, found.ids, columns, watched)
        return records if chosen.all() else records.take(np.flatnonzero(chosen))

    def _filled(self, name: str, column: Column) -> Column:
        if name not in self.defaults:
            return column
        values = column if isinstance(column, list) else column.to_pylist()
        return [self.defaults[name] if value is None else value for value in values]

    def _renamed(self, record: dict[str, Any]) -> dict[str, Any]:
        moved = {ours: value for theirs, ours in self.rename.items() if (value := pick(record, theirs)) is not ABSENT}
        record = {key: value for key, value in record.items() if key not in self.rename} | moved
        return record | {name: value for name, value in self.defaults.items() if pick(record, name) in (None, ABSENT)}

    def _columns_of(self, results: list[dict[str, Any] | None], faults: dict[int, str]) -> dict[str, Column]:
        assert self.mapper
        parsed = columns_of([result or {} for result in results], self._lenient, Parsed())
        for index, fault in parsed.faults.items():
            if results[index] is not None:
                faults[index] = f"after {self.mapper.key}, {fault}"
        return {
            name: self._filled(name, column if how == "text" else [_as_parsed(value) for value in column])
            for (name, column), how in zip(parsed.columns.items(), self._lenient.values(), strict=True)
        }


def _as_parsed(value: Any) -> Any:
    """Tuples as lists, and messages without the null keys that Parquet gives them."""
    value = list(value) if isinstance(value, tuple) else value
    return without_nulls(value) if isinstance(value, list) and value and isinstance(value[0], dict) else value
