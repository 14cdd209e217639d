"""Warnings about tokens that are probably not what was meant: unknown ones, and an objective's own."""

import numpy as np

from raypack.config.columns import field_columns
from raypack.core.chunk import Examples, Records
from raypack.core.field import Field
from raypack.core.ragged import BoolArray, Int64Array, Ragged
from raypack.tokenize.fields.findings import Findings
from raypack.tokenize.fields.text import as_list
from raypack.tokenize.resolve import Tokenizing
from raypack.tokenize.strings import strings


def warn_of_markers(ids: Ragged, field: Field, findings: Findings) -> None:
    if not (markers := field.objective.reserved_ids):
        return
    words = "its text gives one of the objective's own tokens, and a model cannot tell the two apart."
    for index in np.flatnonzero(Ragged(np.isin(ids.values, markers), ids.offsets).sums()).tolist():
        findings.warn(field.name, index, "objective_token", words)


def count_unknown(ids: Ragged, field: Field, tokenizing: Tokenizing, keep: BoolArray, findings: Findings) -> Int64Array:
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


def warn_of_trained_unknowns(
    records: Records, examples: Examples, field: Field, tokenizing: Tokenizing, unknown: Int64Array, findings: Findings
) -> None:
    """A model that learns to write the unknown token cannot write what it stood for. A vocabulary's is by design."""
    tokenizer, ids = tokenizing.tokenizers.get(field.tokenizer or ""), examples.tokens[field.name]
    if (
        not tokenizer
        or tokenizer.engine == "vocabulary"
        or field.role not in ("causal", "decoder")
        or not unknown.any()
    ):
        return
    trained = (ids.values == tokenizer.unknown_id) & (examples.trained[field.name].values if field.masked else True)
    if indices := np.flatnonzero(Ragged(trained, ids.offsets).sums() * unknown).tolist():
        columns = field_columns({field.name: tokenizing.configs[field.name]})
        first = records.take(np.array(indices[:1]))
        characters = sorted(
            set("".join(text for name in columns for text in _strings_in(as_list(first.columns[name]))))
        )
        alone = tokenizer.encode(strings(characters)).tolist()
        lacking = [own for own, its_ids in zip(characters, alone, strict=True) if tokenizer.unknown_id in its_ids]
        words = (
            f"the model is trained to write the unknown token in place of {' '.join(map(repr, lacking[:20])) or 'text'}"
            f", which {tokenizer.name} lacks. Add what it lacks with tokenizer.add_tokens."
        )
        for index in indices:
            findings.warn(field.name, index, "unknown_in_target", words)


def _strings_in(value: object) -> list[str]:
    if isinstance(value, dict | list):
        return [text for item in (value.values() if isinstance(value, dict) else value) for text in _strings_in(item)]
    return [value] if isinstance(value, str) else []
