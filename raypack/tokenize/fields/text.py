"""The text that a column or a template gives."""

import json
from typing import Any

import numpy as np
import pyarrow as pa

from raypack.config.columns import parse_template
from raypack.config.schema import FieldConfig
from raypack.core.chunk import Column, Records
from raypack.core.ragged import BoolArray, Ragged, offsets_of
from raypack.tokenize.strings import bytes_of, strings, strings_of

Problems = dict[int, str]  # the first thing wrong with each bad record, by its index


def field_text(records: Records, name: str, field: FieldConfig, problems: Problems) -> tuple[pa.Array, Any]:
    """A text field's whole text, "" where there is none, and how many bytes of each are its prompt (or None)."""
    if field.template is None:
        text, missing = _column_text(records, field.column or name, problems)
        missing = missing | (bytes_of(text).lengths == 0)
    else:
        text, missing = fill(records, field.template, problems)
        missing = missing | (bytes_of(text).lengths == len("".join(parse_template(field.template)[0]).encode()))
    if field.prompt is None:
        return _join([text], missing), None
    if isinstance(field.prompt, str):
        prompt, no_prompt = _column_text(records, field.prompt, problems)
    else:
        prompt, no_prompt = fill(records, field.prompt.template, problems)
    missing = missing | no_prompt
    return _join([prompt, text], missing), np.where(missing, 0, bytes_of(prompt).lengths)


def fill(records: Records, template: str, problems: Problems) -> tuple[pa.Array, BoolArray]:
    """The template for each record, and where one of its columns is null."""
    literals, columns = parse_template(template)
    repeated = [pa.repeat(strings([literal])[0], len(records.ids)) for literal in literals]
    parts, missing = repeated[:1], np.zeros(len(records.ids), dtype=bool)
    for column, literal in zip(columns, repeated[1:], strict=True):
        text, null = _column_text(records, column, problems)
        parts += [text, literal]
        missing |= null
    return _join(parts, missing), missing


def _join(parts: list[pa.Array], missing: BoolArray) -> pa.Array:
    if len(parts) > 1:
        import pyarrow.compute as pc

        parts = [pc.binary_join_element_wise(*parts, strings([""])[0])]
    data = bytes_of(parts[0])
    if not data.lengths[missing].any():
        return parts[0]
    kept = data.take(np.flatnonzero(~missing))
    return strings_of(Ragged(kept.values, offsets_of(np.where(missing, 0, data.lengths))))


def _column_text(records: Records, name: str, problems: Problems) -> tuple[pa.Array, BoolArray]:
    """A column as strings without nulls, and where it was null."""
    column = records.columns[name]
    if isinstance(column, pa.ChunkedArray):
        column = column.combine_chunks()
    if isinstance(column, list) or column.type not in (pa.string(), pa.large_string()):
        # Another field wants this column's own values, so the reader did not make it text.
        values = as_list(column)
        texts = [_as_text(value) for value in values]
        for index in (index for index, text in enumerate(texts) if text is None):
            problems.setdefault(index, f"column {name} holds {excerpt(values[index])}, which is not text")
        return strings([text or "" for text in texts]), np.array([value is None for value in values], dtype=bool)
    if column.type != pa.large_string():
        column = column.cast(pa.large_string())
    if column.null_count == 0:
        return column, np.zeros(len(column), dtype=bool)
    valid = np.unpackbits(np.frombuffer(column.buffers()[0], np.uint8), bitorder="little")
    null = valid[column.offset : column.offset + len(column)] == 0
    return _join([strings_of(bytes_of(column))], null), null


def _as_text(value: Any) -> str | None:
    if isinstance(value, str):
        return value if is_unicode(value) else None
    if isinstance(value, list | dict | bytes):
        return None
    return "" if value is None else json.dumps(value) if isinstance(value, bool) else str(value)


def is_unicode(text: str) -> bool:
    """False for a string with a lone surrogate, which JSON can spell but UTF-8 cannot."""
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False


def as_list(column: Column) -> list[Any]:
    return column if isinstance(column, list) else column.to_pylist()


def excerpt(value: Any) -> str:
    """The start of a value, fit for a message."""
    text = repr(value[:60] if isinstance(value, str | list) else value)
    return text if len(text) <= 50 else text[:47] + "..."
