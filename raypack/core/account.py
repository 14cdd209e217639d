"""The account: where every record and token went."""

from collections import Counter
from dataclasses import dataclass, field, fields
from typing import Any, Self

import numpy as np
import numpy.typing as npt

RECORD_KEYS = ("records_read", "records_repeated", "records_written", "records_held_out", "records_dropped")


def length_bins(lengths: npt.NDArray[np.int64]) -> Counter[str]:
    """Counts of lengths, by the lower edge of bins that are exact up to 16 and an eighth of an octave wide above.

    >>> dict(length_bins(np.array([3, 3, 17, 1100])))
    {'3': 2, '16': 1, '1024': 1}
    """
    shift = np.maximum(np.frexp(lengths)[1] - 4, 0)
    edges, counts = np.unique(lengths >> shift << shift, return_counts=True)
    return Counter(dict(zip(map(str, edges.tolist()), counts.tolist(), strict=True)))


@dataclass
class TokenCounts:
    """One sequence field's tokens, markers and repeats included."""

    tokens_in: int = 0
    tokens_written: int = 0
    tokens_truncated: int = 0
    tokens_dropped: int = 0
    tokens_held_out: int = 0
    tokens_trained: int = 0  # of those written
    tokens_unknown: int = 0  # of those that came in
    tokens_padding: int = 0  # cells that the rows leave empty at their full width
    lengths: Counter[str] = field(default_factory=Counter)  # of examples before any cut; see length_bins


@dataclass
class Counts:
    """One chunk's account, which each stage adds to, or the sum of many."""

    records_read: int = 0
    records_repeated: int = 0
    records_added: int = 0  # beyond the first, where a record gives several
    records_written: int = 0
    records_held_out: int = 0
    records_dropped: Counter[str] = field(default_factory=Counter)  # by reason
    records_split: int = 0  # of those written
    records_truncated: int = 0  # of those written
    warnings: Counter[str] = field(default_factory=Counter)  # records that were kept with a finding, by kind
    segments: int = 0
    rows: int = 0
    rows_lower_bound: int = 0  # no packing of this chunk's segments has fewer rows
    batches: int = 0
    fields: dict[str, TokenCounts] = field(default_factory=dict)

    def of(self, name: str) -> TokenCounts:
        return self.fields.setdefault(name, TokenCounts())

    def drop(self, reason: str, records: int) -> None:
        if records:
            self.records_dropped[reason] += int(records)

    def add(self, other: "Counts") -> None:
        _add(self, other)
        for name, tokens in other.fields.items():
            _add(self.of(name), tokens)

    def imbalances(self) -> list[str]:
        """The equations that do not hold, in words."""
        came = self.records_read + self.records_repeated + self.records_added
        went = self.records_written + self.records_held_out + sum(self.records_dropped.values())
        problems = [f"{came:,} records came in but {went:,} are accounted for"] if came != went else []
        for name, tokens in self.fields.items():
            went = tokens.tokens_written + tokens.tokens_truncated + tokens.tokens_dropped + tokens.tokens_held_out
            if tokens.tokens_in != went:
                problems.append(f"field {name}: {tokens.tokens_in:,} tokens came in but {went:,} are accounted for")
        return problems

    def to_json(self) -> dict[str, Any]:
        """The manifest's `counts`: the totals, and the same equations under `fields` for each field."""
        plain = {
            name: value for name, value in _plain(self).items() if value or name not in ("warnings", "records_added")
        }
        total = TokenCounts()
        for tokens in self.fields.values():
            _add(total, tokens)
        totals = {name: value for name, value in _plain(total).items() if name != "lengths"}
        shared = {name: plain[name] for name in (*RECORD_KEYS, "records_added", "rows") if name in plain}
        return plain | totals | {"fields": {name: shared | _plain(tokens) for name, tokens in self.fields.items()}}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        counts = _fill(cls(), data)
        counts.fields = {name: _fill(TokenCounts(), tokens) for name, tokens in data["fields"].items()}
        return counts


def _entries(counts: Counts | TokenCounts) -> list[tuple[str, Any]]:
    return [(entry.name, getattr(counts, entry.name)) for entry in fields(counts) if entry.name != "fields"]


def _add(total: Counts | TokenCounts, part: Counts | TokenCounts) -> None:
    for name, value in _entries(total):
        setattr(total, name, value + getattr(part, name))


def _plain(counts: Counts | TokenCounts) -> dict[str, Any]:
    # Sorted, so that the manifest does not depend on the order in which chunks finished.
    return {
        name: {key: int(value[key]) for key in sorted(value, key=lambda key: (len(key), key))}
        if isinstance(value, Counter)
        else int(value)
        for name, value in _entries(counts)
    }


def _fill(counts: Any, data: dict[str, Any]) -> Any:
    for name, value in _entries(counts):
        setattr(counts, name, type(value)(data.get(name, value)))
    return counts
