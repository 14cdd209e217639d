"""Checks that the rows of several datasets can share a batch."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from raypack.core.field import Field, Objective, Shape
from raypack.core.ragged import Ragged
from raypack.errors import DatasetError
from raypack.job.stored import tokenizers_of
from raypack.store.source import Source

log = logging.getLogger(__name__)

SAMPLED_ROWS = 256
# What must be equal for rows to share a batch, each with the key that sets it.
_SHAPE_KEYS = {"mode": "layout.mode", "bucketed": "bucket", "pad_to": "layout.pad_to", "pad_side": "layout.pad_side"}
_SHAPE_KEYS |= {
    "pad_multiple": "layout.pad_multiple",
    "values": "value fields",
    "classes": "classes",
    "dropout_unit": "transform.dropout_unit",
}
_FIELD_KEYS = {"prefix": "field names", "length": "layout.length", "role": "role", "shift": "transform.shift"}
_FIELD_KEYS |= {"dropout": "transform.dropout", "isolate": "transform.isolate"}
_FIELD_KEYS |= {"segment_multiple": "layout.segment_multiple"}


def common_shape(sources: Mapping[str, Source], shapes: Mapping[str, Shape]) -> Shape:
    """The first source's shape, with a loss mask if any has one. Refuses sources that differ in more, by name."""
    (first_name, first), *others = shapes.items()
    for name, shape in others:
        if difference := _shape_difference(first, shape) or _value_difference(sources[first_name], sources[name]):
            raise DatasetError(f"The sources {first_name} and {name} cannot be mixed: they differ in {difference}.")
    for number in range(len(first.fields)):
        _require_one_tokenizer(sources, number)

    def common(fields: Sequence[Field]) -> Field:
        special = {token for field in fields for token in (*field.special_ids, *field.start_marker, *field.end_marker)}
        masked, evaluated = any(field.masked for field in fields), any(field.evaluated for field in fields)
        return replace(fields[0], masked=masked, evaluated=evaluated, special_ids=tuple(sorted(special)))

    if not others:
        return first
    fields = tuple(map(common, zip(*(shape.fields for shape in shapes.values()), strict=True)))
    known = [shape.list_values for shape in shapes.values() if shape.list_values is not None]
    lists = tuple(sorted(set().union(*known))) if len(known) == len(shapes) else None
    return replace(first, fields=fields, list_values=lists)


def _shape_difference(one: Shape, other: Shape) -> str | None:
    pairs: list[tuple[str, Any, Any]] = [("their number of fields", len(one.fields), len(other.fields))]
    pairs += [(key, getattr(one, name), getattr(other, name)) for name, key in _SHAPE_KEYS.items()]
    if one.mode == "pack":
        pairs.append(("bucket.boundaries", one.bucket_widths, other.bucket_widths))
    for a, b in zip(one.fields, other.fields, strict=False):
        pairs += [(key, getattr(a, name), getattr(b, name)) for name, key in _FIELD_KEYS.items()]
        pairs.append(("transform.dropout_token", a.dropout and a.dropout_id, b.dropout and b.dropout_id))
        pairs.append(("bos", a.untrained_head(), b.untrained_head()))
        pairs += [("objective", _objective(a), _objective(b)), ("pair", a.pair, b.pair)]
        pairs.append(("per_token values", _per_token(a), _per_token(b)))
        if a.objective.drawn or a.pair:
            pairs.append(("bos and eos", (a.start_marker, a.end_marker), (b.start_marker, b.end_marker)))
        if a.objective.drawn:
            pairs.append(("their special tokens", a.special_ids, b.special_ids))
    key, first, second = next((pair for pair in pairs if pair[1] != pair[2]), (None, None, None))
    remedy = "Give the Loader a transform" if key and key.startswith("transform") else "Write one of them again"
    return key and f"{key} ({first} and {second}). {remedy} to make them the same"


def _per_token(field: Field) -> str:
    return (
        ", ".join(sorted(f"{per_token.name}: {per_token.size or 1} {per_token.dtype}" for per_token in field.per_token))
        or "none"
    )


def _objective(field: Field) -> Objective:
    """The part of a field's objective that still matters once the rows are made."""
    return Objective() if field.objective.rewrites_text else replace(field.objective, fixed_seed=None)


def _value_difference(one: Source, other: Source) -> str | None:
    for name in one.shape.values:
        if (first := one.schema.field(name).type) != (second := other.schema.field(name).type):
            return f"the type of field {name} ({first} and {second}). Write one of them again with its dtype"
    return None


def _require_one_tokenizer(sources: Mapping[str, Source], number: int) -> None:
    """Raises unless the sources share a field's tokenizer.

    Templates, markers and the pad token may differ, since they change no id's meaning.
    """
    keys = {name: source.shape.fields[number].tokenizer for name, source in sources.items()}
    known = {name: key for name, key in keys.items() if key}
    described = {name: sources[name].dataset.header["tokenizers"][key] for name, key in known.items()}
    size = max((entry["vocab_size"] for entry in described.values()), default=0)
    if size:
        for name in keys.keys() - known.keys():
            if (largest := _largest_id(sources[name], number)) >= size:
                raise DatasetError(
                    f"The source {name} has no tokenizer and holds the id {largest:,}, but the tokenizer of "
                    f"{next(iter(known))} has ids up to {size - 1:,}. Its ids are another tokenizer's, so leave it out."
                )
            log.info("The source %s has ids without a tokenizer, so nothing shows that they are the others'.", name)
    first = next(iter(known), "")
    for name, key in known.items():
        if described[name]["fingerprint"] != described[first]["fingerprint"] and not (
            tokenizers_of(sources[name].dataset)[key].gives_the_ids_of(
                tokenizers_of(sources[first].dataset)[known[first]]
            )
        ):
            raise DatasetError(
                f"The sources {first} and {name} cannot be mixed: they have other tokenizers "
                f"({described[first]['name']} and {described[name]['name']}). Write one of them again with the other's."
            )


def _largest_id(source: Source, number: int) -> int:
    """A field's largest token id, from the manifest. Where that does not state it, a sample of the rows is read."""
    field = source.shape.fields[number]
    if largest := source.dataset.header.get("largest_ids", {}).get(field.name):
        return largest
    return int(Ragged.from_arrow(source.sample(SAMPLED_ROWS)[field.column("input_ids")]).values.max(initial=0))
