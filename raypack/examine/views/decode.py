"""A row as text: its segments, and within each the passages of trained and untrained tokens."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import compress, groupby, pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from raypack.core.field import IGNORE, Field, Shape
from raypack.core.ragged import BoolArray, Int64Array, offsets_of
from raypack.tokenize import Tokenizer
from raypack.tokenize.engines.engine import any_of

CONTEXT_TOKENS = 4

Decode = Callable[[list[int]], str]


class Passage(NamedTuple):
    """A stretch of decoded text that is all trained on, or all not."""

    text: str
    tokens: int
    trained: bool
    shown: str  # the text, in which what only spells a special token differs from that token


class Segment(NamedTuple):
    """One segment of a row, decoded."""

    example_id: int
    offset: int
    passages: dict[str, list[Passage]]  # by field
    texts: dict[str, str]
    values: dict[str, Any]


def segments(row: pa.Table, shape: Shape, tokenizers: Mapping[str, Tokenizer], seed: int = 0) -> list[Segment]:
    """Decodes the segments of one compact row. An objective is shown in the first epoch's draw."""
    (cells,), classes = row.to_pylist(), dict(shape.classes)
    drawn = {field: _drawn(row, shape, field, seed) for field in shape.fields if field.objective.drawn}
    result = []
    for number, example_id in enumerate(cells["example_ids"]):
        offsets = cells.get(shape.fields[0].column("example_offsets"))
        offset = offsets[number] if offsets else 0
        passages, texts = {}, {}
        for field in shape.fields:
            span = slice(*offsets_of(cells[field.column("seq_lengths")])[number : number + 2])
            ids, tokenizer = cells[field.column("input_ids")][span], tokenizers.get(field.tokenizer or "")
            if tokenizer and (field.role == "tags" or not all(0 <= id_ < tokenizer.vocab_size for id_ in ids)):
                tokenizer = None
            decode = tokenizer.decode if tokenizer else partial(_spelled, names=classes.get(field.name))
            texts[field.name] = decode(ids)
            if field in drawn:
                passages[field.name] = _predicted(
                    ids, drawn[field][span], decode, len(shape.sequences) > len(shape.fields)
                )
                continue
            trained = (
                np.array(cells[field.column("labels")][span] if field.masked else ids) != IGNORE
            ) & field.labelled
            trained[: field.untrained_head(offset) * (field.isolate or not number)] = False
            shown = _shown(texts[field.name], ids, tokenizer) if tokenizer else list(texts[field.name])
            passages[field.name] = _passages(ids, trained, decode, shown)
        values = {name: cells[name][number] if shape.mode == "pack" else cells[name] for name in shape.values}
        values |= {name: _class_names(classes[name], values[name]) for name in values.keys() & classes.keys()}
        result.append(Segment(example_id, offset, passages, texts, values))
    return result


def _drawn(row: pa.Table, shape: Shape, field: Field, seed: int) -> Int64Array:
    from raypack.transform.tensors import Transform  # brings in torch

    return Transform(shape, seed).drawn(row, field)


def _spelled(ids: list[int], names: Sequence[str] | None) -> str:
    return " ".join(map(str, ids) if names is None else ("_" if id_ == IGNORE else names[id_] for id_ in ids))


def _passages(ids: list[int], trained: BoolArray, decode: Decode, shown: list[str]) -> list[Passage]:
    # A passage decoded alone would lose the space before it, so each is cut from the whole text.
    edges = [0, *(np.flatnonzero(np.diff(trained)) + 1).tolist(), len(ids)]
    text, cuts = decode(ids), [len(decode(ids[:edge])) for edge in edges]
    return [
        Passage(text[begin:end], stop - start, bool(trained[start]), "".join(shown[begin:end]))
        for (start, stop), (begin, end) in zip(pairwise(edges), pairwise(cuts), strict=True)
        if stop > start
    ]


def _predicted(ids: list[int], fed: Int64Array, decode: Decode, spans: bool) -> list[Passage]:
    """What is predicted is shown after what the input has in its place: token by token, or in whole `spans`."""
    changes = (np.diff(fed) != 0) | ((fed[1:] != IGNORE) & (not spans))
    passages = []
    for start, stop in pairwise([0, *(np.flatnonzero(changes) + 1).tolist(), len(ids)]):
        context = max(start - CONTEXT_TOKENS, 0)
        text, trained = decode(ids[context:stop])[len(decode(ids[context:start])) :], bool(fed[start] != IGNORE)
        shown = f"{decode([int(fed[start])]).strip()} → {text.removeprefix(' ')}" if trained else text
        passages += [Passage(" ", 0, False, " ")] if trained and text.startswith(" ") else []
        passages.append(Passage(text, stop - start, trained, shown))
    return passages


def _shown(text: str, ids: list[int], tokenizer: Tokenizer) -> list[str]:
    """Each character, with a dot inside both ends of what only spells a special token."""
    spelling, special = any_of(tokenizer.special_tokens), set(tokenizer.special_tokens.values())
    runs = groupby(ids, special.__contains__)
    real = [is_token for is_token, run in runs for _ in spelling.findall(tokenizer.decode(list(run)))]
    shown = list(text)
    for match, is_token in zip(spelling.finditer(text), real, strict=False):
        if not is_token:
            for place in {match.start(), max(match.end() - 2, match.start())}:
                shown[place] += "·"
    return shown


def _class_names(names: Sequence[str], value: int | list[float]) -> str | list[str]:
    """The name of a class id, or the names that a vector of zeros and ones marks."""
    return list(compress(names, value)) if isinstance(value, list) else names[value]
