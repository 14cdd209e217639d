"""Checks the tensors of one row, from a batch or from a dataset of `form: tensors`."""

from dataclasses import replace

from tests.random_jobs.reference.fields import IGNORE, sequence_fields
from tests.random_jobs.reference.objectives import span_lengths, undo_spans
from tests.random_jobs.reference.tensors import boundaries, tensors, trained_tokens
from tests.random_jobs.vocabulary import IDS, MASK, SPECIAL, UNKNOWN


def same(what, actual, expected):
    assert actual == expected, f"{what}:\n  raypack   {actual}\n  reference {expected}"


def check_row(settings, row, segments, *, shift, evaluate=False):
    """Gives what was drawn for each segment by dropout or the objective, for the caller to compare between runs."""
    draws = [[] for _ in segments]
    for field in sequence_fields(settings):
        if field.objective == "spans":
            drawn = _check_spans(field, row, segments)
        else:
            drawn = _check_field(field, row, segments, shift, evaluate)
        for draw, part in zip(draws, drawn, strict=True):
            draw.append(part)
    for name in segments[0].values if segments else ():
        actual = [row[name]] if settings["layout"]["mode"] == "pad" else row[name][: len(segments)]
        same(f"the values of {name}", actual, [segment.values[name] for segment in segments])
    return draws


def _check_field(field, row, segments, shift, evaluate):
    expected = tensors(field, segments, len(row[field.column("input_ids")]), shift)
    ids, lengths = expected["input_ids"], [len(segment.tokens[field.name]) for segment in segments]
    fed = row[field.column("input_ids")]
    if field.objective == "masked":
        expected["original_ids"] = expected.pop("input_ids")
        chosen = [label != IGNORE for label in row["labels"]]
        expected["labels"] = [token if hidden else IGNORE for token, hidden in zip(ids, chosen, strict=True)]
        counts = [sum(part) for part in _by_segment(chosen, expected["segment_ids"], lengths)]
        same("the number of masked tokens", counts, trained_tokens(field, segments))
        for token, given, hidden in zip(ids, fed, chosen, strict=True):
            assert (
                (token >= len(SPECIAL) and given in (MASK, *range(MASK + 1, len(IDS)))) if hidden else given == token
            ), f"masking turned {ids} into {fed}"
    usual = field.job["transform"].get("dropout", 0) if field.role in ("causal", "decoder") else 0
    if rate := field.keys.get("dropout", usual):
        fed = row[field.column("noised_input_ids")]
        for token, given, segment in zip(ids, fed, expected["segment_ids"], strict=True):
            # Whether the tokens after <unk> count as special depends on the kind of tokenizer.
            spared, hit = evaluate or token <= UNKNOWN or not segment, rate == 1 and token >= len(SPECIAL)
            allowed = [token] if spared else [UNKNOWN] if hit else [token, UNKNOWN]
            assert given in allowed, f"dropout turned {ids} into {fed}"
    for name, values in expected.items():
        same(field.column(name), row[field.column(name)], values)
    return _by_segment(fed, expected["segment_ids"], lengths)


def _check_spans(field, row, segments):
    lengths = [span_lengths(field, len(segment.tokens[field.name])) for segment in segments]
    sides = []
    for side, (name, prefix, empty) in enumerate([("input_ids", "", field.pad), ("labels", "decoder_", IGNORE)]):
        sizes = [pair[side] for pair in lengths]
        placed = replace(field, keys=field.keys | {"pad_side": "right"}) if side else field
        expected = boundaries(placed, sizes, len(row[name]))
        for column, values in expected.items():
            same(prefix + column, row[prefix + column], values)
        assert all(segment or token == empty for token, segment in zip(row[name], expected["segment_ids"], strict=True))
        sides.append(_by_segment(row[name], expected["segment_ids"], sizes))
    for inputs, target, segment in zip(*sides, segments, strict=True):
        same(
            "the text under spans",
            undo_spans(field, inputs, target),
            [token.id for token in segment.tokens[field.name]],
        )
    return sides[0]


def _by_segment(column, segment_ids, lengths):
    real = iter([value for value, segment in zip(column, segment_ids, strict=True) if segment])
    return [[next(real) for _ in range(length)] for length in lengths]
