"""The columns by which `dedup` and the validation split tell one record from another."""

import re
from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from raypack.config.columns import field_columns, grouping_columns
from raypack.config.schema import TOKEN_KEYS
from raypack.core.chunk import RecordColumn, Records
from raypack.core.ragged import BoolArray
from raypack.job.chat_identity import chat_readers, comparable, with_usual_columns
from raypack.job.prepare import Job
from raypack.select.duplicates import Hashes, content_hashes
from raypack.tokenize.examples import TRAINED
from raypack.tokenize.fields.findings import Findings
from raypack.tokenize.fields.ids import read_numbers
from raypack.tokenize.fields.text import as_list
from raypack.tokenize.fields.words import read_lists


class ComparedColumns(NamedTuple):
    """A chunk's columns in the form in which they are compared, by name and in the order of their names."""

    columns: dict[str, RecordColumn]
    values: frozenset[str] = frozenset()  # those that only value fields read, where no `by` says that they count

    def hashes(self) -> Hashes:
        """Records that differ only in value fields share the first half of their hash."""
        sequences = [column for name, column in self.columns.items() if name not in self.values]
        return content_hashes(sequences, [self.columns[name] for name in sorted(self.values)])


def compared(records: Records, job: Job, by: Sequence[str] | None, as_rendered: bool) -> ComparedColumns:
    """The columns of the fields or columns in `by`, or of all fields.

    With `as_rendered`, chats also differ by any key of a message that their template names.
    """
    config = job.config
    others = set(config.grouped_by) - set(config.fields) if records.origin.tokenized else set(grouping_columns(config))
    unshared = set(records.columns) - others
    sequences = _columns_of(records, job, [field.name for field in job.shape.fields])
    columns = {name: records.columns[name] for name in sorted(_columns_of(records, job, by) if by else unshared)}
    if not records.origin.tokenized:
        for field in job.shape.fields:
            if field.kind == "chat":
                templates = (
                    job.tokenizing.tokenizers[str(field.tokenizer)].chat_templates.values() if as_rendered else ()
                )
                named = frozenset(re.findall(r"\w+", " ".join(templates)))
                for name, read in chat_readers(field.name, config.fields[field.name], named).items():
                    if name in columns:
                        columns[name] = list(map(partial(comparable, read), as_list(records.columns[name])))
                resolved = job.tokenizing.configs[field.name]
                if (name := resolved.column or field.name) in columns:
                    columns[name] = with_usual_columns(as_list(columns[name]), records, resolved)
            if field.kind in ("words", "tokens"):
                for name in field_columns({field.name: config.fields[field.name]}).keys() & columns.keys():
                    columns[name] = _as_lists(columns[name], field.kind)
            # The masks that `auto` found are watched columns, since a record may lack them.
            found = {config.fields[field.name].column_of(key) for key in TOKEN_KEYS} & records.watched.keys()
            if not by or field.name in by:
                columns |= {name: records.watched[name] for name in sorted(filter(None, found))}
                sequences |= set(filter(None, found))
    if not by:
        values = frozenset(_columns_of(records, job, job.shape.values) - sequences)
        return ComparedColumns(columns | {name: list(map(_as_key, as_list(columns[name]))) for name in values}, values)
    for name in columns.keys() - sequences:
        columns[name] = list(map(_as_key, as_list(columns[name])))
    if columns.keys().isdisjoint(sequences):
        _fill_missing_keys(columns, [records.columns[name] for name in sorted(unshared)])
    return ComparedColumns(columns)


def note_near_copies(records: Records, job: Job, found: BoolArray, findings: Findings) -> None:
    """`found` marks the records that differ from an earlier one in value fields alone."""
    fields = [field.name for field in job.shape.fields]
    columns = [as_list(records.columns[name]) for name in _columns_of(records, job, fields)] if found.any() else []
    words = (
        f"it differs from another record only in {' or '.join(job.shape.values)}, so dedup would keep both. To treat "
        f"them as copies, set dedup.by: [{', '.join(fields)}]. If they are not, list every field in by."
    )
    for index in np.flatnonzero(found).tolist():
        if any(column[index] for column in columns):  # records without text are dropped anyway
            findings.add(fields[0], index, "copies_differ", words)


def _columns_of(records: Records, job: Job, names: Iterable[str]) -> set[str]:
    """Each name is a field's, or else a column's."""
    if records.origin.tokenized:
        offsets = {field.column("pair_offsets") for field in job.shape.fields if field.name in names}
        return {*names, *offsets, *(name + TRAINED for name in names)} & records.columns.keys()
    fields = job.config.fields
    return {column for name in names for column in (field_columns({name: fields[name]}) if name in fields else [name])}


def _as_lists(column: RecordColumn, kind: str) -> RecordColumn:
    """Words or ids as JSON gives them, also where a cell spells them as text."""
    if kind == "words":
        return [list(map(str, words)) for words in read_lists(column, "", {})]
    has_text = any(isinstance(value, str) for value in column) if isinstance(column, list) else False
    return read_numbers(column, "", {}).tolist() if has_text else column


def _as_key(value: object) -> object:
    """A number, a boolean or a date as a CSV file would have it, so that a group is the same in any format.

    >>> [_as_key(value) for value in (12, 12.0, "12", True, "", float("nan"))]
    ['12', '12', '12', 'true', None, None]
    """
    if value in (None, "") or value != value:
        return None
    if isinstance(value, bool) or value in ("True", "False", "TRUE", "FALSE"):
        return str(value).lower()
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return value if isinstance(value, list | dict) else str(value)


def _fill_missing_keys(keys: dict[str, RecordColumn], content: list[RecordColumn]) -> None:
    """Records that have no key are not one group for that, so each gets the hash of its content as its key."""
    missing = [
        index
        for index, record_keys in enumerate(zip(*keys.values(), strict=True))
        if all(key is None for key in record_keys)
    ]
    if missing:
        first, hashes = next(iter(keys.values())), content_hashes(content)
        for index in missing:
            first[index] = {"content": hashes[index].tolist()}
