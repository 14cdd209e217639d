"""The tokenize stage: records in, examples out."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from raypack.core.chunk import Examples, Records
from raypack.core.field import Field
from raypack.core.ragged import Int64Array, Ragged, offsets_of
from raypack.tokenize.chat.render import encode_chats
from raypack.tokenize.fields.ids import read_ids
from raypack.tokenize.fields.markers import add_markers, collect
from raypack.tokenize.fields.masks import trained_mask
from raypack.tokenize.fields.text import Problems, field_text
from raypack.tokenize.fields.values import read_values
from raypack.tokenize.resolve import Tokenizing
from raypack.tokenize.strings import bytes_of
from raypack.tokenize.tokenizer import Tokenizer


def tokenize(records: Records, tokenizing: Tokenizing) -> Examples:
    """Counts the tokens that it makes, the unknown ones, and the records that it drops (`empty`, `bad_record`)."""
    origin = records.origin
    problems: Problems = {}
    tokens, trained = {}, {}
    for field in tokenizing.fields:
        tokens[field.name], mask = _encode_field(records, field, tokenizing, problems)
        if mask is not None:
            trained[field.name] = mask
    values = {}
    for name, kind in tokenizing.value_types.items():
        config = tokenizing.configs[name]
        values[name] = read_values(records.columns[config.column or name], name, kind, config.dtype == "auto", problems)
    keep = np.logical_and.reduce([ids.lengths > 0 for ids in tokens.values()])
    _check_tags(tokenizing.fields, tokens, keep, problems)
    if bad := sorted(problems):
        origin.reject(origin.locate(records.ids[bad].tolist()), [problems[index] for index in bad])
        keep[bad] = False
    kept = np.flatnonzero(keep)
    origin.counts.drop("empty", len(keep) - len(kept) - len(bad))
    if len(kept) < len(keep):
        tokens = {name: _select(ids, kept) for name, ids in tokens.items()}
        trained = {name: _select(mask, kept) for name, mask in trained.items()}
        values = {name: column.take(kept) for name, column in values.items()}
    for field in tokenizing.fields:
        origin.counts.of(field.name).tokens_in += len(tokens[field.name].values)
        unknown_id = tokenizing.tokenizers[field.tokenizer].unknown_id if field.tokenizer else None
        if unknown_id is not None and field.kind != "tokens":
            markers = (field.start_marker + field.end_marker).count(unknown_id) * len(kept)
            unknown = int(np.count_nonzero(tokens[field.name].values == unknown_id))
            origin.counts.of(field.name).tokens_unknown += unknown - markers
    return Examples(origin, records.ids[kept], tokens, trained, values)


def _encode_field(
    records: Records, field: Field, tokenizing: Tokenizing, problems: Problems
) -> tuple[Ragged, Ragged | None]:
    """A sequence for every record, which is empty where the record gives none."""
    config = tokenizing.configs[field.name]
    markers = (field.start_marker, field.end_marker)
    if field.tokenizer is None or field.kind == "tokens":
        ids = read_ids(records.columns[config.column or field.name], field.name, field.role == "tags", problems)
        return add_markers(ids, None, *markers, may_have_them=True)
    tokenizer = tokenizing.tokenizers[field.tokenizer]
    if field.kind == "chat":
        return add_markers(*encode_chats(records, field.name, config, tokenizer, problems), *markers, True)
    texts, prompt_bytes = field_text(records, field.name, config, problems)
    spelled = tokenizer.special_text == "token"
    if prompt_bytes is None:
        room = len(bytes_of(texts).values) + len(texts) * len(markers[0] + markers[1])
        return collect(
            (add_markers(ids, None, *markers, spelled)[0] for ids in tokenizer.encode_slices(texts)), room
        ), None
    parts = [(Ragged.from_lists([]), Ragged.from_lists([], bool)), *_completions(tokenizer, texts, prompt_bytes)]
    ids, mask = map(Ragged.concat, zip(*parts, strict=True))
    return add_markers(ids, mask, *markers, spelled)


def _completions(tokenizer: Tokenizer, texts: pa.Array, prompt_bytes: Int64Array) -> Iterator[tuple[Ragged, Ragged]]:
    done = 0
    for ids in tokenizer.encode_slices(texts):
        part = texts.slice(done, len(ids))
        spans = np.column_stack([np.arange(len(ids)), prompt_bytes[done : done + len(ids)], bytes_of(part).lengths])
        yield ids, trained_mask(tokenizer, tokenizer.special_text, part, ids, spans)
        done += len(ids)


def _check_tags(fields: tuple[Field, ...], tokens: dict[str, Ragged], filled: np.ndarray, problems: Problems) -> None:
    encoders = [field.name for field in fields if field.role == "encoder"]
    if len(encoders) != 1:
        return  # nothing says which field is tagged
    expected = tokens[encoders[0]].lengths
    for name in (field.name for field in fields if field.role == "tags"):
        lengths = tokens[name].lengths
        for index in np.flatnonzero(filled & (lengths != expected)).tolist():
            problems.setdefault(
                index,
                f"field {name} has {lengths[index]} tags for the {expected[index]} tokens of field {encoders[0]}, "
                "start and end markers included",
            )


def _select(sequences: Ragged, indices: Int64Array) -> Ragged:
    offsets = offsets_of(sequences.lengths[indices])
    only_empty_ones_go = offsets[-1] == len(sequences.values)
    return Ragged(sequences.values, offsets) if only_empty_ones_go else sequences.take(indices)
