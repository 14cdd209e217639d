"""Cuts the examples of a job's only sequence field into pieces that fit a row."""

from dataclasses import replace

import numpy as np

from raypack.core.chunk import Examples
from raypack.core.field import Field
from raypack.core.ragged import Ragged, offsets_of, positions
from raypack.errors import InputError
from raypack.layout.segments import Segments
from raypack.tokenize.fields.markers import surround


def split(examples: Examples, field: Field, limit: int) -> Segments:
    if field.objective.drawn:
        examples = _with_inner_markers(examples, field, limit)
    lengths, cuts = examples.tokens[field.name].lengths, examples.cuts
    pieces = np.maximum(-(-lengths // limit), 1)
    given = np.zeros(len(lengths), bool) if cuts is None else cuts.lengths > 0
    if cuts is not None:
        pieces[given] = cuts.lengths[given]
    parents, starts = np.arange(len(pieces)).repeat(pieces), positions(pieces) * limit
    if cuts is not None:
        starts[given[parents]] = cuts.values
    segments = Segments(examples, np.zeros(len(examples), np.int64)).cut(parents, starts)
    sizes = segments.pieces.tokens[field.name].lengths
    if sizes.max(initial=0) > limit:
        (place,) = examples.origin.locate([int(segments.pieces.ids[sizes.argmax()])])
        raise InputError(
            f"{place}: a piece that infill made has {sizes.max():,} tokens, and cannot be cut to fit a row of "
            f"{limit:,}. Raise layout.length."
        )
    return segments


def _with_inner_markers(examples: Examples, field: Field, limit: int) -> Examples:
    """An end and a start marker wherever an example will be cut. The account has them among the tokens in."""
    tokens, room, start = examples.tokens[field.name], limit - field.markers, len(field.start_marker)
    pieces = np.maximum(-(-(tokens.lengths - field.markers) // room), 1)
    numbers = positions(pieces)
    edges = tokens.offsets[:-1].repeat(pieces) + np.where(numbers > 0, start + numbers * room, 0)
    marked = surround(
        Ragged(tokens.values, np.append(edges, len(tokens.values))),
        np.array(field.start_marker),
        np.array(field.end_marker),
        numbers > 0,
        numbers < pieces.repeat(pieces) - 1,
    )
    examples.origin.counts.of(field.name).tokens_in += len(marked.values) - len(tokens.values)
    return replace(examples, tokens={field.name: Ragged(marked.values, marked.offsets[offsets_of(pieces)])})
