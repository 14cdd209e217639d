"""A row as text: its segments, and within each the passages of trained and untrained tokens."""

from collections.abc import Mapping
from itertools import groupby, pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from raypack.core.field import IGNORE, Field, Shape
from raypack.core.ragged import offsets_of
from raypack.tokenize import Tokenizer
from raypack.tokenize.engines.engine import any_of


class Passage(NamedTuple):
    text: str
    tokens: int
    trained: bool
    shown: str  # the text, in which what only spells a special token differs from that token


class Segment(NamedTuple):
    example_id: int
    offset: int
    passages: dict[str, list[Passage]]  # by field
    values: dict[str, Any]

    @property
    def texts(self) -> dict[str, str]:
        return {name: "".join(passage.text for passage in passages) for name, passages in self.passages.items()}


def segments(row: pa.Table, shape: Shape, tokenizers: Mapping[str, Tokenizer]) -> list[Segment]:
    """Of one compact row."""
    (cells,) = row.to_pylist()
    result = []
    for number, example_id in enumerate(cells["example_ids"]):
        offsets = cells.get(shape.fields[0].column("example_offsets"))
        offset = offsets[number] if offsets else 0
        passages = {field.name: _passages(cells, field, number, offset, tokenizers) for field in shape.fields}
        values = {name: cells[name][number] if shape.mode == "pack" else cells[name] for name in shape.values}
        result.append(Segment(example_id, offset, passages, values))
    return result


def _passages(
    cells: dict[str, Any], field: Field, number: int, offset: int, tokenizers: Mapping[str, Tokenizer]
) -> list[Passage]:
    start, stop = offsets_of(cells[field.column("seq_lengths")])[number : number + 2]
    ids = cells[field.column("input_ids")][start:stop]
    labels = cells[field.column("labels")][start:stop] if field.masked else ids
    trained = (np.array(labels) != IGNORE) & (field.role != "encoder")
    trained[: field.untrained_head(offset)] = False
    tokenizer = tokenizers.get(field.tokenizer or "")
    readable = tokenizer is not None and field.role != "tags" and all(0 <= id_ < tokenizer.vocab_size for id_ in ids)

    def decode(stop: int) -> str:
        return tokenizer.decode(ids[:stop]) if tokenizer and readable else " ".join(map(str, ids[:stop]))

    # A passage decoded alone would lose the space before it, so each is cut from the whole text.
    edges = [0, *(np.flatnonzero(np.diff(trained)) + 1).tolist(), len(ids)]
    text, cuts = decode(len(ids)), [len(decode(edge)) for edge in edges]
    shown = _shown(text, ids, tokenizer) if tokenizer and readable else list(text)
    return [
        Passage(text[begin:end], stop - start, bool(trained[start]), "".join(shown[begin:end]))
        for (start, stop), (begin, end) in zip(pairwise(edges), pairwise(cuts), strict=True)
        if stop > start
    ]


def _shown(text: str, ids: list[int], tokenizer: Tokenizer) -> list[str]:
    """Each character, with a dot inside both ends of what only spells a special token."""
    spelling, special = any_of(tokenizer.special_tokens), set(tokenizer.special_tokens.values())
    runs = groupby(ids, special.__contains__)
    real = [is_token for is_token, run in runs for _ in spelling.findall(tokenizer.decode(list(run)))]
    shown = list(text)
    for match, is_token in zip(spelling.finditer(text), real, strict=False):
        for place in () if is_token else {match.start(), max(match.end() - 2, match.start())}:
            shown[place] += "·"
    return shown
