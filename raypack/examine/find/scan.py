"""The stage that searches one shard. A worker holds one shard at a time."""

import dataclasses
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from ahocorasick_rs import BytesAhoCorasick, Implementation

from raypack.core.columns import StoredForm
from raypack.core.field import Field, Shape
from raypack.core.ragged import Ragged
from raypack.core.units import unit_offsets
from raypack.examine.find.folding import FoldedTokens, fold, joined_bytes
from raypack.shards.folder import Folder
from raypack.shards.shard import Shard
from raypack.store.examples import StoredExamples
from raypack.store.source import read_compact
from raypack.tokenize import Tokenizer
from raypack.tokenize.strings import strings

CONTEXT_TOKENS = 12
MOST_EXCERPT_CHARACTERS = 400
# An automaton of thousands of texts waits for memory at every byte. So a long text is sought by every fourth byte of
# the data, against each of the four ways in which those can fall on it. A match is then compared in full.
STRIDE, LONG_TEXT_BYTES, MOST_ANCHOR_BYTES = 4, 32, 16


@dataclass
class Hit:
    """An example that holds one of the texts."""

    source: int  # its index among those that are searched
    example_id: int
    text: int  # its index among the texts
    field: str
    excerpt: str
    hash: str  # of the example's content
    units: list[int]  # the rows, or bucketed batches, that hold its pieces, numbered through the source
    steps: list[int] = dataclasses.field(default_factory=list)


class ShardToScan(NamedTuple):
    """The input of the stage."""

    source: int
    shard: Shard
    first_unit: int


class Scanned(NamedTuple):
    """What the stage gives for one shard."""

    hits: list[Hit]
    examples: int
    tokens: int
    stored_bytes: int


class _Candidate(NamedTuple):
    """A text that may lie where an anchor was found."""

    text: int
    pattern: bytes
    before: int  # its bytes before the anchor's first


class Patterns:
    """Folded texts that are all sought in one pass. Several may stand for the same text of the user's."""

    def __init__(self, patterns: Sequence[tuple[int, bytes]]) -> None:
        self._anchors: dict[int, dict[bytes, list[_Candidate]]] = {}  # by stride
        for text, pattern in dict.fromkeys(patterns):
            stride = STRIDE if len(pattern) >= LONG_TEXT_BYTES else 1
            middle = max(len(pattern) - stride * MOST_ANCHOR_BYTES, 0) // 2  # many texts begin or end alike
            for start in range(middle, middle + stride):
                anchor = pattern[start::stride][:MOST_ANCHOR_BYTES]
                self._anchors.setdefault(stride, {}).setdefault(anchor, []).append(_Candidate(text, pattern, start))

    def __getstate__(self) -> dict[str, object]:
        return {"_anchors": self._anchors}

    @cached_property
    def _automata(self) -> list[tuple[int, BytesAhoCorasick, list[list[_Candidate]]]]:
        return [
            (stride, BytesAhoCorasick(list(anchors), implementation=Implementation.ContiguousNFA), [*anchors.values()])
            for stride, anchors in self._anchors.items()
        ]

    def first_matches(self, texts: Ragged) -> dict[tuple[int, int], tuple[int, int]]:
        """The start and stop of a match, by the index of the sequence and the index of the text."""
        data, edges = texts.values.data, texts.offsets.tolist()
        found: dict[tuple[int, int], tuple[int, int]] = {}
        for stride, automaton, candidates in self._automata:
            sampled = np.ascontiguousarray(texts.values[::stride]).data
            for anchor, place, _ in automaton.find_matches_as_indexes(sampled, overlapping=True):
                owner = bisect_right(edges, place * stride) - 1
                for text, pattern, before in candidates[anchor]:
                    start = place * stride - before
                    stop = min(start + len(pattern), edges[owner + 1])
                    if (owner, text) not in found and start >= edges[owner] and data[start:stop] == pattern:
                        found[owner, text] = start - edges[owner], stop - edges[owner]
        return found


class TokenSearch:
    """The search in fields that have one tokenizer."""

    def __init__(self, tokenizer: Tokenizer, texts: Sequence[str]) -> None:
        self.tokenizer, self.tokens = tokenizer, FoldedTokens(tokenizer)
        patterns = list(enumerate(map(fold, texts)))
        if not tokenizer.byte_level:  # it may strip accents, or have no token for a character
            ids = tokenizer.on_reference().encode(strings(list(texts)))
            known = Ragged(ids.values != tokenizer.unknown_id, ids.offsets).sums()
            seen = self.tokens.text_of(ids)
            patterns += [(text, seen[text].tobytes()) for text in np.flatnonzero(2 * known > ids.lengths).tolist()]
        self.patterns = Patterns([(text, pattern) for text, pattern in patterns if pattern])

    def excerpt(self, ids: np.ndarray, start: int, stop: int) -> str:
        """The text around a match, which is given by its place in the folded text."""
        ends = self.tokens.text_of(Ragged(ids, np.arange(len(ids) + 1))).offsets[1:]
        first, last = np.searchsorted(ends, [start + 1, stop]).tolist()
        return self.tokenizer.decode(ids[max(first - CONTEXT_TOKENS, 0) : last + 1 + CONTEXT_TOKENS])


@dataclass(frozen=True)
class SourceSearch:
    """What is sought in one source."""

    folder: Folder
    shape: Shape
    form: StoredForm
    fields: dict[Field, TokenSearch]
    values: dict[str, Patterns]

    def __call__(self, task: ShardToScan) -> Scanned:
        table = read_compact(self.folder, self.shape, self.form, task.shard)
        examples = StoredExamples(table, self.shape)
        found: dict[tuple[int, int], tuple[str, str]] = {}
        for name, matches, excerpt in self._matches(examples):
            for (index, text), (start, stop) in matches.items():
                found.setdefault((index, text), (name, excerpt(index, start, stop)[:MOST_EXCERPT_CHARACTERS]))
        indices = np.array(sorted({index for index, _ in found}), np.int64)
        hashes = dict(zip(indices.tolist(), examples.hashes(indices), strict=True)) if found else {}
        units = _units_of(table, examples.ids[indices], task.first_unit)
        hits = [
            Hit(task.source, key := int(examples.ids[index]), text, name, excerpt, hashes[index], units[key])
            for (index, text), (name, excerpt) in found.items()
        ]
        tokens = sum(len(Ragged.from_arrow(table[field.column("input_ids")]).values) for field in self.fields)
        return Scanned(hits, len(examples.ids), tokens, task.shard.bytes)

    def _matches(
        self, examples: StoredExamples
    ) -> Iterator[tuple[str, dict[tuple[int, int], tuple[int, int]], Callable[[int, int, int], str]]]:
        """Yields each field's name, its matches, and a function that gives a match's excerpt."""
        for sequence, search in self.fields.items():
            ids = examples.cells(sequence)
            matches = search.patterns.first_matches(search.tokens.text_of(ids))
            yield sequence.name, matches, partial(_token_excerpt, search, ids)
        for name, patterns in self.values.items():
            classes, values = dict(self.shape.classes).get(name), examples.values(name).to_pylist()
            texts = [classes[value] if classes and isinstance(value, int) else _as_text(value) for value in values]
            yield name, patterns.first_matches(joined_bytes(list(map(fold, texts)))), partial(_value_excerpt, texts)


def _token_excerpt(search: TokenSearch, ids: Ragged, index: int, start: int, stop: int) -> str:
    return search.excerpt(ids[index], start, stop)


def _value_excerpt(texts: list[str], index: int, start: int, stop: int) -> str:
    return texts[index][max(start - MOST_EXCERPT_CHARACTERS // 2, 0) :]


def _as_text(value: object) -> str:
    return "" if value is None else str(value)


def _units_of(table: pa.Table, example_ids: np.ndarray, first_unit: int) -> dict[int, list[int]]:
    ids = Ragged.from_arrow(table["example_ids"])
    segments = np.flatnonzero(np.isin(ids.values, example_ids))
    rows = np.searchsorted(ids.offsets, segments, side="right") - 1
    units = first_unit + np.searchsorted(unit_offsets(table), rows, side="right") - 1
    found: dict[int, list[int]] = {}
    for example_id, unit in zip(ids.values[segments].tolist(), units.tolist(), strict=True):
        found.setdefault(example_id, []).append(unit)
    return found


def scan_shard(task: ShardToScan, searches: Sequence[SourceSearch]) -> list[Scanned]:
    return [searches[task.source](task)]
