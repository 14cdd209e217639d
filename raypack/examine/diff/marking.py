"""Marks the tokens, or the trained spans, in which two versions of a record differ."""

import re
from collections.abc import Hashable, Sequence
from difflib import SequenceMatcher
from itertools import groupby, takewhile
from typing import NamedTuple

from raypack.examine.diff.content import Example, Side

MOST_ALIGNED = 3000  # units between the first difference and the last; aligning more would take long
MOST_SPANS = 40
SAME_CHARACTERS, DIFFERENT_CHARACTERS = 160, 400


class Span(NamedTuple):
    """A stretch of a field's text."""

    text: str
    trained: bool
    differs: bool


class _Unit(NamedTuple):
    """What is compared as one: a token or, under different tokenizers, a word."""

    key: Hashable
    text: bytes
    trained: bool


Marked = dict[str, list[Span]]  # by field


def marked(sides: Sequence[Side], records: Sequence[list[Example]]) -> list[Marked]:
    """Gives both versions of a record, or the only one, with nothing marked."""
    units = [_units_of(side, examples) for side, examples in zip(sides, records, strict=True)]
    if len(units) == 1:
        return [{name: _spans(field, [False] * len(field)) for name, field in units[0].items()}]
    old, new = units
    results: list[Marked] = [{}, {}]
    for name, other in _partners(list(old), list(new)):
        flags = _differing([unit.key for unit in old.get(name, [])], [unit.key for unit in new.get(other, [])])
        for result, fields, key, differs in zip(results, units, (name, other), flags, strict=True):
            result |= {key: _spans(fields[key], differs)} if key in fields else {}
    return results


def _partners(old: list[str], new: list[str]) -> list[tuple[str, str]]:
    """Fields go by their names, but the first may have been renamed."""
    renamed = [(old[0], new[0])] if old[0] not in new and new[0] not in old else []
    return renamed + [(name, name) for name in dict.fromkeys(old + new) if name not in (renamed[0] if renamed else ())]


def _units_of(side: Side, examples: list[Example]) -> dict[str, list[_Unit]]:
    fields: dict[str, list[_Unit]] = {}
    for number, example in enumerate(examples, 1):
        heading = [_Unit(number, b" (example %d) " % number, False)] if len(examples) > 1 else []
        for field, stored in example.tokens.items():
            ids, trained = side.comparable(field, stored)
            tokens = zip(ids.tolist(), side.spelled(field, ids), trained.tolist(), strict=True)
            units = [_Unit((token, is_trained), text, is_trained) for token, text, is_trained in tokens]
            fields.setdefault(field.name, []).extend(heading + (_words(units) if side.by_text else units))
        for name, value in example.values.items():
            fields.setdefault(name, []).extend([*heading, _Unit(repr(value), repr(value).encode(), False)])
    return fields


def _words(tokens: list[_Unit]) -> list[_Unit]:
    return [
        _Unit((word, trained), word, trained)
        for trained, run in groupby(tokens, lambda unit: unit.trained)
        for word in re.findall(rb"\s+|\S+", b"".join(unit.text for unit in run))
    ]


def _differing(old: list[Hashable], new: list[Hashable]) -> tuple[list[bool], list[bool]]:
    """Marks the items of each list that the other list lacks at that place.

    >>> _differing(list("abcd"), list("axcde"))
    ([False, True, False, False], [False, True, False, False, True])
    """
    head = _common_start(old, new)
    tail = _common_start(old[head:][::-1], new[head:][::-1])
    middles = old[head : len(old) - tail], new[head : len(new) - tail]
    flags = [True] * len(middles[0]), [True] * len(middles[1])
    if max(map(len, middles)) <= MOST_ALIGNED:
        for before, now, size in SequenceMatcher(None, *middles, autojunk=False).get_matching_blocks():
            flags[0][before : before + size] = flags[1][now : now + size] = [False] * size
    return [False] * head + flags[0] + [False] * tail, [False] * head + flags[1] + [False] * tail


def _common_start(old: list[Hashable], new: list[Hashable]) -> int:
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(old, new, strict=False)))


def _spans(units: list[_Unit], differs: list[bool]) -> list[Span]:
    spans = []
    for (trained, is_different), run in groupby(
        zip(units, differs, strict=True), lambda pair: (pair[0].trained, pair[1])
    ):
        text = b"".join(unit.text for unit, _ in run).decode(errors="replace")
        most = DIFFERENT_CHARACTERS if is_different else SAME_CHARACTERS
        spans.append(
            Span(text if len(text) <= most else f"{text[: most // 2]} … {text[-most // 2 :]}", trained, is_different)
        )
    start = max(next((index for index, span in enumerate(spans) if span.differs), 0) - 3, 0)
    cut = Span(" … ", False, False)
    return (
        ([cut] if start else [])
        + spans[start : start + MOST_SPANS]
        + ([cut] if len(spans) > start + MOST_SPANS else [])
    )
