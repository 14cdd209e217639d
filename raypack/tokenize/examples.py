"""The tokenize stage: records in, examples out."""

import numpy as np

from raypack.core.chunk import Examples, Records
from raypack.core.field import Field
from raypack.core.ragged import BoolArray, Int64Array, Ragged, offsets_of
from raypack.tokenize.fields.encode import encode_texts
from raypack.tokenize.fields.findings import Findings, Problems
from raypack.tokenize.fields.ids import encode_ids
from raypack.tokenize.fields.markers import add_markers
from raypack.tokenize.fields.values import read_values, warn_of_separators
from raypack.tokenize.resolve import Tokenizing

TRAINED = ":trained"  # ends the name of a loss mask among the columns of records that are tokenized already


def tokenize(records: Records, tokenizing: Tokenizing) -> Examples:
    """Counts the tokens that it makes, the unknown ones, and the records that it drops (`empty`, `bad_record`)."""
    origin = records.origin
    findings = Findings(quiet=tokenizing.quiet)
    problems = findings.problems
    tokens, trained = {}, {}
    for field in tokenizing.fields:
        tokens[field.name], mask = _encode_field(records, field, tokenizing, findings)
        if mask is not None:
            trained[field.name] = mask
    values = {}
    for name, kind in tokenizing.value_types.items():
        config = tokenizing.configs[name]
        values[name] = read_values(
            records.columns[name if origin.tokenized else config.column or name],
            name,
            kind,
            config.dtype == "auto",
            problems,
        )
        if origin.semicolons and config.dtype == "auto":
            warn_of_separators(records.columns[config.column or name], name, findings)
    keep = np.logical_and.reduce([ids.lengths > 0 for ids in tokens.values()])
    _check_tags(tokenizing.fields, tokens, keep, problems)
    keep[list(problems)] = False
    unknown = {
        field.name: _unknown(tokens[field.name], field, tokenizing, keep, findings) for field in tokenizing.fields
    }
    findings.report(records)
    kept = np.flatnonzero(keep)
    origin.drop("empty", np.setdiff1d(records.ids[~keep], records.ids[list(problems)]))
    if len(kept) < len(keep):
        tokens = {name: _select(ids, kept) for name, ids in tokens.items()}
        trained = {name: _select(mask, kept) for name, mask in trained.items()}
        values = {name: column.take(kept) for name, column in values.items()}
    for field in tokenizing.fields:
        origin.counts.of(field.name).tokens_in += len(tokens[field.name].values)
        origin.counts.of(field.name).tokens_unknown += int(unknown[field.name][kept].sum())
    return Examples(origin, records.ids[kept], tokens, trained, values)


def _encode_field(
    records: Records, field: Field, tokenizing: Tokenizing, findings: Findings
) -> tuple[Ragged, Ragged | None]:
    """A sequence for every record, which is empty where the record gives none."""
    config = tokenizing.configs[field.name]
    if records.origin.tokenized:
        mask = records.columns.get(f"{field.name}{TRAINED}")
        ids = Ragged.from_arrow(records.columns[field.name])
        return ids, None if mask is None else Ragged(Ragged.from_arrow(mask).values != 0, ids.offsets)
    if field.tokenizer is None or field.kind == "tokens":
        return encode_ids(records, field, config, findings)
    tokenizer = tokenizing.tokenizers[field.tokenizer]
    if field.kind == "text":
        return encode_texts(records, field, config, tokenizer, findings)
    from raypack.tokenize.chat.encode import encode_chats  # brings in Jinja

    ids, mask = encode_chats(records, field.name, config, tokenizer, findings)
    return add_markers(ids, mask if field.masked else None, field.start_marker, field.end_marker)


def _unknown(ids: Ragged, field: Field, tokenizing: Tokenizing, keep: BoolArray, findings: Findings) -> Int64Array:
    """Each record's unknown tokens. Warns if they are most of the chunk's."""
    unknown_id = tokenizing.tokenizers[field.tokenizer].unknown_id if field.tokenizer else None
    if unknown_id is None or field.kind == "tokens":
        return np.zeros(len(ids), np.int64)
    markers = field.start_marker + field.language_marker + field.end_marker
    unknown = (Ragged(ids.values == unknown_id, ids.offsets).sums() - markers.count(unknown_id)) * keep
    ordinary = (ids.lengths - len(markers)) * keep
    for index in np.flatnonzero(2 * unknown > ordinary).tolist() if 2 * unknown.sum() > ordinary.sum() else ():
        words = (
            "most of its tokens are unknown. Check that the tokenizer, or the vocabulary and its split, suit the text."
        )
        findings.warn(field.name, index, "unknown_tokens", words)
    return unknown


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
