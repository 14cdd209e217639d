"""Applies a source's renaming, defaults, `where` and `map` to parsed records."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from raypack.config.schema import Condition
from raypack.core.chunk import OTHERS, Origin, Place, RecordColumn, Records, Wanted, without_nulls
from raypack.core.ragged import BoolArray, Int64Array
from raypack.read.fan_out import fan_out, shared_out_ids
from raypack.read.formats.columns import Parsed, their_name
from raypack.read.formats.json_records import ABSENT, columns_of, pick
from raypack.read.limits import PLACE_MASK
from raypack.select.checksums import with_results
from raypack.select.conditions import failing, spelled, tested_values
from raypack.select.mapping import Mapper, Result

RECORD = "raypack:record"
# By the decimal mark: a whole part that may be in groups of three digits, and a fraction.
_NUMBERS = {
    mark: re.compile(rf"(-?[1-9]\d{{0,2}}(?:[{grouping}'\s]\d{{3}})+|-?\d+)(?:[{mark}](\d+(?:[eE][-+]?\d+)?))?")
    for mark, grouping in (".,", ",.")
}
_STRICTNESS = ["optional", "tested", "any", "text", "record"]


@dataclass
class Candidates:
    """A chunk's parsed records, before a source's settings select among them."""

    origin: Origin
    ids: Int64Array
    parsed: Parsed
    chosen: BoolArray  # at first by sampling; then those that nothing has dropped
    untyped: BoolArray  # where every value is text
    unjoined: dict[str, list[RecordColumn]] = field(
        default_factory=dict
    )  # tested columns, each part in its file's own type

    def drop(self, reason: str, indices: Iterable[int], hint: Callable[[int], str]) -> None:
        dropped = [index for index in sorted(indices) if self.chosen[index]]
        self.origin.drop(reason, self.ids[dropped], map(hint, dropped))
        self.chosen[dropped] = False


@dataclass(frozen=True)
class Selection:
    """A source's way from parsed records to the columns that the job reads."""

    wanted: Wanted
    rename: dict[str, str] = field(default_factory=dict)
    defaults: dict[str, Any] = field(default_factory=dict)
    where: tuple[Condition, ...] = ()
    mapper: Mapper | None = None
    date_format: str | None = None
    carried: tuple[str, ...] = ()  # wanted columns that no field reads, so that a map need not pass them on
    checksum_only: bool = False  # it gives no record and calls no map
    is_provisional: bool = False  # it serves to find further columns to read, so its checksums are not the job's
    decimal_mark: str | None = None
    numbers: frozenset[str] = frozenset()  # the columns to which that applies

    @property
    def asked(self) -> Wanted:
        """What a format is to read, by the source's names."""
        needs: list[tuple[str, Any]] = [
            (name, "optional" if name in self.defaults else "tested") for name, *_ in self.where
        ]
        needs += [(RECORD, "record")] if self.mapper else self._lenient.items()
        return {
            their_name(name, self.rename): how
            for name, how in sorted(needs, key=lambda need: _STRICTNESS.index(need[1]))
        }

    @property
    def tested(self) -> list[str]:
        """The columns that `where` reads, by their names in the file."""
        return [their_name(name, self.rename) for name, *_ in self.where]

    @property
    def hashed(self) -> list[str]:
        """The ones that can shape a row."""
        read_names = [their_name(name, self.rename) for name, how in self.wanted.items() if how != "watched"]
        return sorted({*read_names, *self.tested} & self.asked.keys())

    @property
    def _lenient(self) -> Wanted:
        return {
            name: "optional" if how in ("watched", "usual") or name in self.defaults else how
            for name, how in self.wanted.items()
        }

    def records(self, found: Candidates) -> Records:
        """Returns the records that go on, and counts the others."""
        origin = found.origin
        if self.checksum_only:
            return Records(origin, found.ids[:0], {})
        origin.semicolons &= self.decimal_mark is None
        sampled = int(found.chosen.sum())
        if origin.repeat:
            origin.counts.records_repeated += sampled
        else:
            origin.counts.records_read += len(found.ids)
            origin.counts.drop("sampled_out", len(found.ids) - sampled)

        self._test(found)
        if self.mapper:
            found, columns = self._mapped(found, self.mapper)
        else:
            columns = {
                name: self._filled(name, found.parsed.columns[their_name(name, self.rename)]) for name in self.wanted
            }
        faults, chosen = found.parsed.faults, found.chosen
        bad = [index for index in sorted(faults) if chosen[index]][: None if origin.skip_bad else 1]
        places = zip(bad, origin.locate(found.ids[bad].tolist()), strict=True)
        named = [Place(found.parsed.culprits.get(index, place.file), place.place) for index, place in places]
        origin.reject(named, [faults[index] for index in bad])
        chosen[bad] = False
        watched = {name: columns.pop(name) for name, how in self.wanted.items() if how in ("watched", "usual")}
        if OTHERS in watched:
            read = self.wanted.keys() if self.mapper else self.asked.keys()
            watched[OTHERS] = _without_columns(watched[OTHERS], set(read))
        records = Records(origin, found.ids, columns, watched)
        records = records if chosen.all() else records.take(np.flatnonzero(chosen))
        if self.mapper and origin.checksum:
            usual = {name: records.watched[name] for name, how in self.wanted.items() if how == "usual"}
            present = {name: column for name, column in usual.items() if any(column)}
            origin.checksum = with_results(origin.checksum, records.ids & PLACE_MASK, records.columns | present)
        if self.mapper and origin.can_fan_out:  # after the checksum, which stored datasets have from the ids before
            records.ids = shared_out_ids(records.ids)
        return records

    def _test(self, found: Candidates) -> None:
        values = {}
        for (name, *_), column in zip(self.where, self.tested, strict=True):
            parts = found.unjoined.get(column, [found.parsed.columns[column]])
            values[name] = self._filled(name, [value for part in parts for value in tested_values(part)])
        failed = failing(self.where, values, found.untyped, found.parsed.faults, self.date_format)
        found.drop("where", failed, lambda index: f"{failed[index]} is {spelled(values[failed[index]][index])}")

    def _mapped(self, found: Candidates, mapper: Mapper) -> tuple[Candidates, dict[str, RecordColumn]]:
        """A candidate for each of the map's results, and their columns."""
        origin, given, faults, ids = found.origin, found.parsed.columns[RECORD], found.parsed.faults, found.ids
        live = [
            self._renamed(record) if chosen and index not in faults else None
            for index, (record, chosen) in enumerate(zip(given, found.chosen.tolist(), strict=True))
        ]
        # Before the map, which may change its record.
        carried = {name: [pick(record or {}, name) for record in live] for name in self.carried}
        outcomes = mapper.apply(live, faults, lambda index: origin.locate([int(ids[index])])[0])
        found, parents, results = _fanned_out(found, outcomes)
        faults = found.parsed.faults
        dropped = (index for index, result in enumerate(results) if result is None and index not in faults)
        found.drop("map", dropped, lambda index: f"{given[parents[index]]!r:.80}")
        for name, before in carried.items():
            for result, parent in zip(results, parents, strict=True):
                if result is not None and pick(result, name) is ABSENT:
                    result[name] = before[parent]
        return found, self._columns_of(results, faults, mapper.key)

    def _filled(self, name: str, column: RecordColumn) -> RecordColumn:
        if self.decimal_mark and name in self.numbers and isinstance(column, list):
            column = [_with_decimal_point(value, self.decimal_mark) for value in column]
        if name not in self.defaults:
            return column
        values = column if isinstance(column, list) else column.to_pylist()
        return [self.defaults[name] if value is None else value for value in values]

    def _renamed(self, record: dict[str, Any]) -> dict[str, Any]:
        if not self.rename and not self.defaults:
            return record.copy()
        moved = {
            new_name: value
            for old_name, new_name in self.rename.items()
            if (value := pick(record, old_name)) is not ABSENT
        }
        record = {key: value for key, value in record.items() if key not in self.rename} | moved
        return record | {name: value for name, value in self.defaults.items() if pick(record, name) in (None, ABSENT)}

    def _columns_of(
        self, results: list[dict[str, Any] | None], faults: dict[int, str], key: str
    ) -> dict[str, RecordColumn]:
        parsed = columns_of([result or {} for result in results], self._lenient, Parsed())
        for index, fault in parsed.faults.items():
            if results[index] is not None:
                faults[index] = f"after {key}, {fault}"
        return {
            name: self._filled(
                name, column if how == "text" or name == OTHERS else [_as_parsed(value) for value in column]
            )
            for (name, column), how in zip(parsed.columns.items(), self._lenient.values(), strict=True)
        }


def _with_decimal_point(value: Any, mark: str) -> Any:
    """A number's text as Python reads it. Any other value is left as it is.

    >>> [_with_decimal_point(text, ",") for text in ("1.200", "-3,5", "1 200,50", "v1.2")]
    ['1200', '-3.5', '1200.50', 'v1.2']
    """
    match = _NUMBERS[mark].fullmatch(value.strip()) if isinstance(value, str) else None
    return value if match is None else re.sub(r"[^-0-9]", "", match[1]) + (f".{match[2]}" if match[2] else "")


def _without_columns(records: Iterable[Any], names: set[str]) -> list[dict[str, Any] | None]:
    """Each record without those columns, or None if it has no other.

    >>> _without_columns([{"a": 1}, {"a": 1, "b": {"c": 2, "d": 3}}], {"a", "b.c"})
    [None, {'b': {'d': 3}}]
    """
    rest = [
        {key: record[key] for key in record if key not in names}
        if isinstance(record, dict) and not names.issuperset(record)
        else None
        for record in records
    ]
    for outer in {name.partition(".")[0] for name in names if "." in name}:
        inner = {name.partition(".")[2] for name in names if name.startswith(f"{outer}.")}
        for record in rest:
            if record and isinstance(record.get(outer), dict):
                record[outer] = _without_columns([record[outer]], inner)[0]
    return rest


def _fanned_out(found: Candidates, outcomes: list[Result]) -> tuple[Candidates, list[int], list[Any]]:
    """A candidate for each item of a map's lists, the index of the record that each is from, and the items."""
    several = np.array([isinstance(outcome, list) for outcome in outcomes], bool)
    if not several.any():
        return found, list(range(len(outcomes))), outcomes
    lists = [outcome or [None] if isinstance(outcome, list) else [outcome] for outcome in outcomes]
    faults = found.parsed.faults
    parents, ids = fan_out(found.origin, found.ids, np.array(list(map(len, lists))), several, faults)
    results = [result for index, items in enumerate(lists) for result in ([None] if index in faults else items)]

    def moved(by_record: dict[int, str]) -> dict[int, str]:
        return dict(zip(np.searchsorted(parents, list(by_record)).tolist(), by_record.values(), strict=True))

    parsed = Parsed(faults=moved(faults), culprits=moved(found.parsed.culprits))
    return (
        Candidates(found.origin, ids, parsed, found.chosen[parents], found.untyped[parents]),
        parents.tolist(),
        results,
    )


def _as_parsed(value: Any) -> Any:
    """Tuples as lists, and messages without the null keys that Parquet gives them."""
    value = list(value) if isinstance(value, tuple) else value
    return without_nulls(value) if isinstance(value, list) and value and isinstance(value[0], dict) else value
