"""The text that a column or a template gives."""

import json
import re
from collections.abc import Callable
from os.path import commonprefix
from typing import Any

import numpy as np
import pyarrow as pa

from raypack.config.columns import parse_template
from raypack.config.schema import CommonStart, FieldConfig
from raypack.core.chunk import RecordColumn, Records
from raypack.core.ragged import BoolArray, Ragged, offsets_of
from raypack.tokenize.engines.vocabulary import SMILES
from raypack.tokenize.fields.findings import Problems
from raypack.tokenize.strings import bytes_of, strings, strings_of

_ONE_ATOM = re.compile(SMILES)


def field_text(
    records: Records,
    name: str,
    field: FieldConfig,
    problems: Problems,
    smiles: bool = False,
    literal: Callable[[str], str] = str,
) -> tuple[pa.Array, Any]:
    """A text field's whole text, "" where there is none, and how many bytes of each are its prompt (or None).

    `literal` rewrites the job's own part of a template.
    """
    if field.template is None:
        text, missing = _column_text(records, field.column or name, problems)
        text = _molecules(text) if smiles else text
        missing = missing | (bytes_of(text).lengths == 0)
    else:
        text, missing = fill(records, field.template, problems, literal)
        bare = "".join(map(literal, parse_template(field.template)[0]))
        missing = missing | (bytes_of(text).lengths == len(bare.encode()))
    if field.prompt is None:
        return _join([text], missing), None
    if isinstance(field.prompt, CommonStart):
        other, no_other = _column_text(records, field.prompt.common_with, problems)
        starts = map(common_start, text.to_pylist(), other.to_pylist())
        shared = np.fromiter((len(start.encode()) for start in starts), np.int64, len(text))
        missing = missing | no_other | (shared == bytes_of(text).lengths)
        return _join([text], missing), np.where(missing, 0, shared)
    if isinstance(field.prompt, str):
        prompt, no_prompt = _column_text(records, field.prompt, problems)
    else:
        prompt, no_prompt = fill(records, field.prompt.template, problems, literal)
    missing = missing | no_prompt
    return _join([prompt, text], missing), np.where(missing, 0, bytes_of(prompt).lengths)


def fill(
    records: Records, template: str, problems: Problems, literal: Callable[[str], str] = str
) -> tuple[pa.Array, BoolArray]:
    """The template for each record, and where one of its columns is null."""
    literals, columns = parse_template(template)
    repeated = [pa.repeat(strings([literal(part)])[0], len(records.ids)) for part in literals]
    parts, missing = repeated[:1], np.zeros(len(records.ids), dtype=bool)
    for column, after in zip(columns, repeated[1:], strict=True):
        text, null = _column_text(records, column, problems)
        parts += [text, after]
        missing |= null
    return _join(parts, missing), missing


def common_start(one: str, other: str) -> str:
    """What two texts share, up to its last whole word, so that both answers start at the same token.

    >>> common_start("Q: it is red", "Q: it is rare"), common_start("Q: it is", "Q: it is not")
    ('Q: it is', 'Q: it is')
    """
    shared = commonprefix([one, other])  # noqa: RUF071 - these are no paths
    if any(text[len(shared) :][:1].isalnum() for text in (one, other)):
        shared = re.sub(r"(?<!\w)[^\W\u0e00-\U0010ffff]+\Z", "", shared)  # later scripts may put no space between words
    return shared.rstrip(" ")


def _molecules(texts: pa.Array) -> pa.Array:
    """A SMILES ends at white space, before its name. One that is spaced out token by token is left whole."""
    if not (bytes_of(texts).values <= 32).any():
        return texts
    words = [(text, text.split() or [""]) for text in texts.to_pylist()]
    return strings(
        [
            text if text_words[2:] and all(map(_ONE_ATOM.fullmatch, text_words)) else text_words[0]
            for text, text_words in words
        ]
    )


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


def as_list(column: RecordColumn) -> list[Any]:
    return column if isinstance(column, list) else column.to_pylist()


def excerpt(value: Any) -> str:
    """The start of a value, fit for a message."""
    text = repr(value[:60] if isinstance(value, str | list) else value)
    return text if len(text) <= 50 else text[:47] + "..."
