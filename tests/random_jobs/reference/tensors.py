"""A row's tensors as lists, by docs/transform.md."""

from dataclasses import dataclass
from math import lcm

from tests.random_jobs.reference.fields import IGNORE
from tests.random_jobs.reference.objectives import hidden_tokens, span_lengths


@dataclass
class Segment:
    """An example, or a piece of one, in a row."""

    id: int
    offset: int
    tokens: dict  # by field
    values: dict


def round_up(number, multiple):
    return -(-number // multiple) * multiple


def cells(field, segment):
    """The cells that a segment takes, with its own padding. Under `spans` there is a second number, for the target."""
    length = len(segment.tokens[field.name])
    lengths = span_lengths(field, length) if field.objective == "spans" else [length]
    return [round_up(length, field.setting("segment_multiple", 1)) for length in lengths]


def width_multiple(field):
    return lcm(field.setting("pad_multiple", 1), field.setting("segment_multiple", 1))


def lay_out(field, parts, width, padding):
    """Puts a list for each segment into one row. `padding(n)` gives the values for a stretch of n empty cells."""
    row = []
    for part in parts:
        row += [*part, *padding(round_up(len(part), field.setting("segment_multiple", 1)) - len(part))]
    assert len(row) <= width, "the row's segments do not fit its width"
    rest = list(padding(width - len(row)))
    return rest + row if field.setting("pad_side") == "left" else row + rest


def sequences(field, segments):
    """The token lists that the model sees apart."""
    parts = [segment.tokens[field.name] for segment in segments]
    if parts and not field.job["transform"].get("isolate", True):
        return [[token for part in parts for token in part]]
    return parts


def labels(field, tokens):
    return [
        token.id if token.trained and (at > 0 or field.role != "causal") else IGNORE for at, token in enumerate(tokens)
    ]


def trained_tokens(field, segments):
    """The number of labels in each segment of a row."""
    lengths = [len(segment.tokens[field.name]) for segment in segments]
    if field.objective == "spans":
        return [span_lengths(field, length)[1] for length in lengths]
    if field.objective == "masked":
        return [hidden_tokens(field, length - len(field.start + field.end)) for length in lengths]
    marks = iter([label != IGNORE for part in sequences(field, segments) for label in labels(field, part)])
    return [sum(next(marks) for _ in range(length)) * (field.role != "encoder") for length in lengths]


def boundaries(field, lengths, width):
    """The columns that say where each sequence lies."""
    columns = {
        "segment_ids": lay_out(field, [[at + 1] * size for at, size in enumerate(lengths)], width, lambda n: [0] * n),
        "position_ids": lay_out(field, [range(size) for size in lengths], width, range),
    }
    if field.setting("mode") == "pad" or not field.job["transform"].get("isolate", True):
        columns["attention_mask"] = [min(number, 1) for number in columns["segment_ids"]]
    return columns


def tensors(field, segments, width, shift):
    """The columns of one field, before any dropout or objective, and without the field's prefix."""
    parts = sequences(field, segments)

    def column(values, empty):
        return lay_out(field, [values(part) for part in parts], width, lambda n: [empty] * n)

    columns = boundaries(field, [len(part) for part in parts], width)
    columns["input_ids"] = column(lambda part: [token.id for token in part], field.pad)
    if field.role != "encoder":
        columns["labels"] = column(lambda part: labels(field, part), IGNORE)
    if shift and field.role in ("causal", "decoder"):
        columns["shift_labels"] = column(lambda part: [*labels(field, part)[1:], IGNORE], IGNORE)
    if "pair" in field.keys:
        columns["token_type_ids"] = column(lambda part: [token.type for token in part], 0)
    for name, keys in field.job["fields"].items():
        if "per_token" in keys:
            columns[name] = column(lambda part: [token.value for token in part], 0)
    return columns
