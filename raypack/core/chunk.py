"""What a chunk holds between stages: records, then examples, then rows."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, repeat
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa

from raypack.core.account import Counts
from raypack.core.findings import LOSSES
from raypack.core.ragged import Int64Array, Ragged
from raypack.errors import FindingError, on_one_line

DROPS_SHOWN = 3
LOSS_MASK = "raypack:loss_mask"  # true for the tokens that are trained on
TOKENS_CUT = "raypack:tokens_cut:"  # before a field's name: how many tokens each example lost before it was tokenized

# How a reader hands over a column:
#   text      a large_string array, null where the record has no value
#   any       an Arrow array from typed files, else a list of the values as parsed (strings, from CSV and lines)
#   optional  like any, but a column that is absent is all None and no error
#   tested    like optional, but a file must have it in some record; `input.where` reads it
#   record    the whole record as a dict, whatever the name
#   watched   like optional, but into `Records.watched`: no row, checksum or choice depends on it
#   usual     like watched, but rows may depend on it, so it is in the checksum of a chunk that has it
Wanted = dict[str, Literal["text", "any", "optional", "tested", "record", "watched", "usual"]]
OTHERS = "raypack:others"  # a watched column: a dict of each record's columns that the job does not read, or None
RecordColumn: TypeAlias = pa.Array | list[Any]


def without_nulls(value: Any) -> Any:
    """Arrow gives every struct in a column the same keys, with null for those that a record did not have."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


class Place(NamedTuple):
    """The location of a record, in words that a user can follow."""

    file: str  # without credentials
    place: str  # such as "line 12" or "row 3"

    def __str__(self) -> str:
        return on_one_line(f"{self.file}, {self.place}")


class BadRecord(NamedTuple):
    """A record that was skipped, with its location and the reason."""

    file: str
    place: str
    reason: str

    def __str__(self) -> str:
        return on_one_line(f"{self.file}, {self.place}: {self.reason}")


class Notice(NamedTuple):
    """A chunk's first record with a kind of finding. Its place is looked up later: that can mean counting lines."""

    example_id: int
    message: str


def finding_line(kind: str, place: Place, message: str, records: int) -> str:
    more = f" and {records - 1:,} more" if records > 1 else ""
    return f"{'Kept' if kind in LOSSES else 'Note'} ({kind}): {place}{more}: {message}"


def finding_lines(manifest: Mapping[str, Any]) -> list[str]:
    return [
        finding_line(kind, Place(first["file"], first["place"]), first["message"], manifest["counts"]["warnings"][kind])
        for kind, first in manifest.get("warnings", {}).items()
    ]


Key = tuple[int, int]  # names a chunk: its work item, and its number within that


@dataclass(frozen=True)
class ChunkSet:
    """Some of a work item's chunks: those listed, and all from `start` on. An archive's number is not known ahead."""

    listed: frozenset[int] = frozenset()
    start: int | None = 0

    def __contains__(self, number: int) -> bool:
        return number in self.listed or (self.start is not None and number >= self.start)

    def __bool__(self) -> bool:
        return bool(self.listed) or self.start is not None

    def __or__(self, other: "ChunkSet") -> "ChunkSet":
        starts = [start for start in (self.start, other.start) if start is not None]
        return ChunkSet(self.listed | other.listed, min(starts, default=None))


@dataclass
class Origin:
    """A chunk's identity and its account so far. Every stage passes it on."""

    key: Key = (0, 0)
    source: str = "input"
    repeat: int = 0  # which pass over the source; 0 is the first
    skip_bad: bool = False
    counts: Counts = field(default_factory=Counts)
    bad: list[BadRecord] = field(default_factory=list)  # skipped records, listed in the first pass only
    notices: dict[str, Notice] = field(default_factory=dict)  # by kind
    dropped: dict[str, list[tuple[int, str]]] = field(default_factory=dict)  # by reason: a few ids, each with a hint
    seconds: dict[str, float] = field(default_factory=dict)  # by stage
    label: str = ""  # the chunk's files, in words
    last: bool = True  # of its work item
    stored_bytes: int = 0  # its share of the input, for the progress bar
    checksum: str | None = None  # of the input that it was read from, and of what a map made of that
    file_checksums: dict[int, int] = field(default_factory=dict)  # by a file's number: a sum over its fragments here
    duplicates_checksum: str | None = None  # of the records that dedup dropped
    can_fan_out: bool = True  # false in a file so large that no ids are left for a record's further examples
    untyped: bool = False  # its first record is from a format that writes every value as text, as CSV does
    tokenized: bool = False  # its records are a written dataset's examples
    semicolons: bool = False  # it is from a CSV of the kind that has decimal commas
    note: Any = None  # from whoever cut the chunk to whoever takes its rows
    held_out: bool = False  # the part of the chunk that goes to the validation dataset

    def locate(self, example_ids: Sequence[int]) -> list[Place]:
        """Finds where records of this chunk came from. Chunks of files override this."""
        return [Place("the dataset", f"example {example_id}") for example_id in example_ids]

    def log_findings(self, said: set[str]) -> None:
        """Logs the skipped records and the kinds of finding that are not yet in `said`, for jobs that write no
        manifest.
        """
        log = logging.getLogger("raypack")
        for record in self.bad:
            log.warning("Skipped %s", record)
        for kind in sorted(self.notices.keys() - said):
            example_id, message = self.notices[kind]
            log.info("%s", finding_line(kind, self.locate([example_id])[0], message, self.counts.warnings[kind]))
            said.add(kind)

    def first_findings(self) -> dict[str, str]:
        """The place and the message of the first record with each kind of finding."""
        places = self.locate([notice.example_id for notice in self.notices.values()]) if self.notices else []
        return {
            kind: f"{place}: {self.notices[kind].message}" for kind, place in zip(self.notices, places, strict=True)
        }

    def drop(self, reason: str, example_ids: Int64Array, hints: Iterable[str] = ()) -> None:
        self.counts.drop(reason, len(example_ids))
        if len(example_ids):
            self.dropped[reason] = list(zip(example_ids[:DROPS_SHOWN].tolist(), chain(hints, repeat("")), strict=False))

    def warn(self, kind: str, records: int, example_id: int, message: str) -> None:
        """Counts a finding in records that are kept."""
        if self.repeat == 0:
            self.counts.warnings[kind] += records
            self.notices.setdefault(kind, Notice(example_id, message))

    def reject(self, places: Sequence[Place], reasons: Sequence[str]) -> None:
        """Stop at the first bad record or, under `on_bad_record: skip`, count and list each."""
        if places and not self.skip_bad:
            first = BadRecord(*places[0], reasons[0])
            raise FindingError(f"{first}\nMend the record, or set input.on_bad_record: skip.")
        self.counts.drop("bad_record", len(places))
        if self.repeat == 0:
            self.bad += [BadRecord(*place, reason) for place, reason in zip(places, reasons, strict=True)]


@dataclass
class Records:
    """A chunk's records as columns, before they are tokenized."""

    origin: Origin
    ids: Int64Array
    columns: dict[str, RecordColumn]
    watched: dict[str, RecordColumn] = field(default_factory=dict)

    def take(self, indices: Int64Array) -> "Records":
        def taken(columns: dict[str, RecordColumn]) -> dict[str, RecordColumn]:
            return {
                name: [column[index] for index in indices.tolist()]
                if isinstance(column, list)
                else column.take(indices)
                for name, column in columns.items()
            }

        return Records(self.origin, self.ids[indices], taken(self.columns), taken(self.watched))

    def excerpt(self, index: int) -> str:
        """The start of a record's first column."""
        value = next(iter(self.columns.values()))[index]
        return repr(value.as_py() if isinstance(value, pa.Scalar) else value)[:80]


@dataclass
class Examples:
    """A chunk's tokenized records."""

    origin: Origin
    ids: Int64Array
    tokens: dict[str, Ragged]  # int32, markers included, for every sequence field
    # What has an entry for each token, such as a LOSS_MASK, by its field and its name. It is cut as the tokens are.
    per_token: dict[tuple[str, str], Ragged] = field(default_factory=dict)
    values: dict[str, pa.Array] = field(default_factory=dict)  # the value fields, and each pair's offsets
    cuts: Ragged | None = None  # where the pieces of the only field start, for the examples that come in pieces

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def trained(self) -> Mapping[str, Ragged]:
        """The loss mask of each field that has one."""
        return {owner: mask for (owner, name), mask in self.per_token.items() if name == LOSS_MASK}

    def recut(self, cut: Callable[[Ragged], Ragged], only: str | None = None) -> "Examples":
        """Applies one change to the tokens of every field, or of one field, and to the masks and values beside them."""
        tokens = {name: cut(ids) if only in (None, name) else ids for name, ids in self.tokens.items()}
        beside = {key: cut(entries) if only in (None, key[0]) else entries for key, entries in self.per_token.items()}
        return replace(self, tokens=tokens, per_token=beside)

    def take(self, indices: Int64Array) -> "Examples":
        return replace(
            self.recut(lambda sequences: sequences.take(indices)),
            ids=self.ids[indices],
            values={name: values.take(np.asarray(indices)) for name, values in self.values.items()},
            cuts=None if self.cuts is None else self.cuts.take(indices),
        )


@dataclass
class RowTable:
    """A chunk's finished rows."""

    origin: Origin
    table: pa.Table  # the stored columns, compact or tensors
