"""The tokenize stage: records in, examples out."""

from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa

from raypack.config.columns import field_columns
from raypack.config.schema import FieldConfig
from raypack.core.chunk import LOSS_MASK, OTHERS, TOKENS_CUT, Examples, Records
from raypack.core.field import Field
from raypack.core.ragged import BoolArray, Int64Array, Ragged
from raypack.objectives.infill import Infill
from raypack.tokenize.chat.preference import note_missing_prompts
from raypack.tokenize.fields.classes import class_values
from raypack.tokenize.fields.encode import checked_texts, encode_texts, note_null_columns
from raypack.tokenize.fields.findings import Findings, Problems
from raypack.tokenize.fields.ids import encode_ids, given_tokens
from raypack.tokenize.fields.infill import infilled
from raypack.tokenize.fields.markers import add_markers
from raypack.tokenize.fields.pairs import encode_pairs
from raypack.tokenize.fields.per_token import aligned_values
from raypack.tokenize.fields.text import as_list
from raypack.tokenize.fields.usual_columns import note_unread_masks, unpack_examples
from raypack.tokenize.fields.values import note_number_formats, read_values, read_vectors
from raypack.tokenize.fields.words import aligned_tags, encode_words
from raypack.tokenize.resolve import Tokenizing
from raypack.tokenize.strings import strings
from raypack.tokenize.tokenizer import Tokenizer

# Among the columns of records that are tokenized already: the end of a loss mask's name, and where pieces start.
TRAINED, CUTS = ":trained", "raypack:cuts"
UNPACKED = "raypack:unpacked"  # a watched column, which shows that `seq_lengths` has divided the records already


def one_for_each_example(records: Records, tokenizing: Tokenizing) -> Records:
    """The records as `tokenize` takes them. One that gives several examples is there several times."""
    groups = tokenizing.reshaped_chats
    if _is_packed(records, tokenizing):
        name, findings = tokenizing.fields[0].name, tokenizing.new_findings()
        note_unread_masks(records, name, tokenizing.configs[name], tokenizing.usual_columns[name], findings)
        records = unpack_examples(records, name, tokenizing.configs, findings)
        return replace(records, watched=records.watched | {UNPACKED: [True] * len(records.ids)})
    if not groups or records.origin.tokenized or TOKENS_CUT + groups[0][0] in records.watched:
        return records
    from raypack.tokenize.chat.reshape import reshape_chats  # brings in Jinja

    return reshape_chats(records, tokenizing)


def _is_packed(records: Records, tokenizing: Tokenizing) -> bool:
    has_lengths = tokenizing.configs[tokenizing.fields[0].name].column_of("seq_lengths")
    return bool(has_lengths) and not records.origin.tokenized and UNPACKED not in records.watched


def tokenize(records: Records, tokenizing: Tokenizing) -> Examples:
    """Counts the tokens that it makes, the unknown ones, and the records that it drops (`empty`, `bad_record`)."""
    records, origin = one_for_each_example(records, tokenizing), records.origin
    findings = tokenizing.new_findings()
    problems, examples = findings.problems, Examples(origin, records.ids, {})
    word_sizes = None
    if not origin.tokenized:
        note_missing_prompts(records, tokenizing.configs, findings)
    for field in sorted(tokenizing.fields, key=lambda field: (field.kind, field.role) == ("words", "tags")):
        config = tokenizing.configs[field.name]
        if origin.tokenized:
            _add_stored(examples, records, field)
        elif (field.kind, field.role) == ("words", "tags"):
            assert word_sizes is not None
            column, classes = records.columns[config.column or field.name], tokenizing.classes.get(field.name)
            examples.tokens[field.name] = aligned_tags(column, field, word_sizes, classes, findings)
        else:
            sizes = _add_guarded(examples, records, field, tokenizing, findings)
            word_sizes = word_sizes if sizes is None else sizes
        if not field.objective.rewrites_text:
            note_objective_tokens(examples.tokens[field.name], field, findings)
        if field.kind in ("text", "chat") and not origin.tokenized:
            note_null_columns(records, field.name, config, findings)
        if field.kind == "tokens" and OTHERS in records.watched and UNPACKED not in records.watched:
            note_unread_masks(records, field.name, config, tokenizing.usual_columns[field.name], findings)
        if (cut := records.watched.get(TOKENS_CUT + field.name)) is not None:
            examples.values[TOKENS_CUT + field.name] = pa.array(cut, pa.int64())
        for per_token in field.per_token:
            column = records.columns[
                per_token.name if origin.tokenized else tokenizing.configs[per_token.name].column or per_token.name
            ]
            given = given_tokens(records, field, config) if field.kind == "tokens" and not origin.tokenized else None
            examples.per_token[field.name, per_token.name] = aligned_values(
                column, per_token, field, examples, given, problems
            )
    for name, kind in tokenizing.value_types.items():
        config = tokenizing.configs[name]
        if origin.semicolons and not (config.classes or config.dtype == "string" or origin.tokenized):
            for column_name in config.columns or [config.column or name]:
                note_number_formats(records.columns[column_name], name, findings)
        if config.columns and not origin.tokenized:
            examples.values[name] = read_vectors(
                [records.columns[column] for column in config.columns], name, kind, problems
            )
            continue
        column = records.columns[name if origin.tokenized else config.column or name]
        if config.classes and not origin.tokenized:
            examples.values[name] = class_values(column, name, tokenizing.classes[name], kind, problems)
            continue
        examples.values[name] = read_values(column, name, kind, config.dtype == "auto", problems)
    tokens = examples.tokens
    keep = np.logical_and.reduce([ids.lengths > 0 for ids in tokens.values()])
    _check_tags(tokenizing.fields, tokens, keep, problems)
    keep[list(problems)] = False
    unknown = {
        field.name: count_unknown(tokens[field.name], field, tokenizing, keep, findings) for field in tokenizing.fields
    }
    if not origin.tokenized:
        for field in tokenizing.fields:
            note_trained_unknowns(records, examples, field, tokenizing, unknown[field.name], findings)
    findings.report(records)
    kept = np.flatnonzero(keep)
    origin.drop("empty", np.setdiff1d(records.ids[~keep], records.ids[list(problems)]))
    if len(kept) < len(keep):
        examples = examples.take(kept)
    for field in tokenizing.fields:
        origin.counts.of(field.name).tokens_in += len(examples.tokens[field.name].values)
        origin.counts.of(field.name).tokens_unknown += int(unknown[field.name][kept].sum())
    return examples


def _add_stored(examples: Examples, records: Records, field: Field) -> None:
    columns = records.columns
    ids = examples.tokens[field.name] = Ragged.from_arrow(columns[field.name])
    if (mask := columns.get(field.name + TRAINED)) is not None:
        examples.per_token[field.name, LOSS_MASK] = Ragged(Ragged.from_arrow(mask).values != 0, ids.offsets)
    if field.pair:
        examples.values[field.column("pair_offsets")] = columns[field.column("pair_offsets")]
    if CUTS in columns:
        examples.cuts = Ragged.from_arrow(columns[CUTS])


def _add_guarded(
    examples: Examples, records: Records, field: Field, tokenizing: Tokenizing, findings: Findings
) -> Ragged | None:
    """Calls `_add_encoded` with a guard: if a fast engine differs from the reference on a sample, the reference does
    the whole chunk.
    """
    add = partial(_add_encoded, examples, records, field, tokenizing.configs[field.name], findings)
    tokenizer, mismatches = tokenizing.tokenizers.get(field.tokenizer or ""), list[str]()
    word_sizes = add(tokenizer and tokenizer.watched(mismatches))
    if tokenizer and mismatches:
        fast, word_sizes = examples.tokens[field.name], add(tokenizer.on_reference())
        words = (
            "the fast engine and `tokenizers` give other ids for a sequence of characters in it, and other chunks may "
            "hold that outside their samples. Set tokenizer.engine: tokenizers."
        )
        for index in range(len(fast)):
            if not np.array_equal(fast[index], examples.tokens[field.name][index]):
                findings.add(field.name, index, "engine_differs", words)
    return word_sizes


def _add_encoded(
    examples: Examples,
    records: Records,
    field: Field,
    config: FieldConfig,
    findings: Findings,
    tokenizer: Tokenizer | None,
) -> Ragged | None:
    """A sequence for every record, which is empty where the record gives none. Of words, returns each one's size."""
    mask = word_sizes = None
    if tokenizer is None or field.kind == "tokens":
        ids, mask = encode_ids(records, field, config, tokenizer, findings.problems)
    elif field.kind == "words":
        column = records.columns[config.column or field.name]
        ids, word_sizes = encode_words(column, field, tokenizer, findings.problems)
    elif isinstance(field.objective, Infill):
        texts, _, mode = checked_texts(records, field, config, tokenizer, findings)
        plain = tokenizer.encode(texts, mode)
        note_objective_tokens(plain, field, findings)
        ids, examples.cuts = infilled(texts, plain, records.ids, field, field.objective, tokenizer, mode)
    elif field.pair:
        ids, seconds = encode_pairs(records, field, config, tokenizer, findings)
        examples.values[field.column("pair_offsets")] = pa.array(seconds, pa.int32())
    elif field.kind == "text":
        ids, mask = encode_texts(records, field, config, tokenizer, findings)
    else:
        from raypack.tokenize.chat.encode import encode_chats  # brings in Jinja

        ids, turns = encode_chats(records, field.name, config, tokenizer, findings)
        ids, mask = add_markers(ids, turns if field.masked else None, field.start_marker, field.end_marker)
    examples.tokens[field.name] = ids
    if mask is not None:
        examples.per_token[field.name, LOSS_MASK] = mask
    return word_sizes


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


def note_objective_tokens(ids: Ragged, field: Field, findings: Findings) -> None:
    if not (markers := field.objective.reserved_ids):
        return
    words = "its text gives one of the objective's own tokens, and a model cannot tell the two apart."
    for index in np.flatnonzero(Ragged(np.isin(ids.values, markers), ids.offsets).sums()).tolist():
        findings.add(field.name, index, "objective_token", words)


def count_unknown(ids: Ragged, field: Field, tokenizing: Tokenizing, keep: BoolArray, findings: Findings) -> Int64Array:
    """Each record's unknown tokens. Notes those in which they are the majority."""
    unknown_id = tokenizing.tokenizers[field.tokenizer].unknown_id if field.tokenizer else None
    if unknown_id is None or field.kind == "tokens":
        return np.zeros(len(ids), np.int64)
    markers = field.start_marker + field.language_marker + field.end_marker
    unknown = (Ragged(ids.values == unknown_id, ids.offsets).sums() - markers.count(unknown_id)) * keep
    ordinary = (ids.lengths - len(markers)) * keep
    for index in np.flatnonzero(2 * unknown > ordinary).tolist():
        words = (
            "most of its tokens are unknown. Check that the tokenizer, or the vocabulary and its split, suit the text."
        )
        findings.add(field.name, index, "unknown_tokens", words)
    return unknown


def note_trained_unknowns(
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
        lacking = [
            character for character, its_ids in zip(characters, alone, strict=True) if tokenizer.unknown_id in its_ids
        ]
        words = (
            f"the model is trained to write the unknown token in place of {' '.join(map(repr, lacking[:20])) or 'text'}"
            f", which {tokenizer.name} lacks. Add what it lacks with tokenizer.add_tokens."
        )
        kind = "unknown_in_target" if field.role == "decoder" or field.masked else "unknown_in_text"
        for index in indices:
            findings.add(field.name, index, kind, words)


def _strings_in(value: object) -> list[str]:
    if isinstance(value, dict | list):
        return [text for item in (value.values() if isinstance(value, dict) else value) for text in _strings_in(item)]
    return [value] if isinstance(value, str) else []
