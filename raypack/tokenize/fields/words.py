"""Fields of `kind: words`: text that comes in words, and a tag for each word."""

import ast
import json
import re
import warnings
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np

from raypack.core.chunk import RecordColumn
from raypack.core.field import IGNORE, Field
from raypack.core.ragged import Ragged, offsets_of
from raypack.tokenize.fields.classes import class_name, unknown_class
from raypack.tokenize.fields.findings import Findings, Problems
from raypack.tokenize.fields.markers import surround
from raypack.tokenize.fields.text import as_list, excerpt, is_unicode
from raypack.tokenize.strings import strings
from raypack.tokenize.tokenizer import Tokenizer

_QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|-?[0-9]+""")
_PRINTED_LIST = re.compile(rf"\[(?:(?:{_QUOTED.pattern})(?:,?\s+|,|(?=\])))*\]")


def read_lists(column: RecordColumn, name: str, problems: Problems) -> list[list[Any]]:
    """Empty for a null or a bad record."""
    lists = []
    for index, value in enumerate(as_list(column)):
        items = _from_cell(value) if isinstance(value, str) else [] if value is None else value
        if not isinstance(items, list) or not all(
            is_unicode(item) if isinstance(item, str) else isinstance(item, int | float) for item in items
        ):
            problems.setdefault(
                index, f"field {name} needs a list with an entry for each word, but got {excerpt(value)}"
            )
            items = []
        lists.append(items)
    return lists


def _from_cell(cell: str) -> Any:
    """A list as JSON, Python or NumPy prints it, or else what white space separates.

    >>> _from_cell("['EU' 'rejects']"), _from_cell("[3, 0]"), _from_cell("[ sic ]")
    (['EU', 'rejects'], [3, 0], ['[', 'sic', ']'])
    """
    listed = re.sub(r"^\[\s+(?=[-0-9])", "[", cell.strip())
    if listed.startswith("["):
        with suppress(ValueError, RecursionError):
            return json.loads(listed)
        with suppress(ValueError, SyntaxError), warnings.catch_warnings(action="ignore"):
            if _PRINTED_LIST.fullmatch(listed):
                return list(map(ast.literal_eval, _QUOTED.findall(listed)))
    return cell.split()


def encode_words(column: RecordColumn, field: Field, tokenizer: Tokenizer, problems: Problems) -> tuple[Ragged, Ragged]:
    """The ids, and each word's number of tokens. Words are tokenized apart, as under `is_split_into_words`."""
    lists = read_lists(column, field.name, problems)
    words = list(map(str, chain.from_iterable(lists)))
    if tokenizer.byte_level:  # its words start with their space
        words = [word if word[:1] in ("", " ") else f" {word}" for word in words]
    ids, edges = tokenizer.encode(strings(words)), offsets_of(list(map(len, lists)))
    return _marked(Ragged(ids.values, ids.offsets[edges]), field), Ragged(ids.lengths, edges)


def aligned_tags(
    column: RecordColumn, field: Field, sizes: Ragged, classes: Sequence[str] | None, findings: Findings
) -> Ragged:
    """A word's tag at its first token, and -100 at its others. `sizes` has each word's number of tokens."""
    name, problems = field.name, findings.problems
    numbers: dict[str | None, int] = {class_name: number for number, class_name in enumerate(classes or ())}
    numbers[str(IGNORE)] = IGNORE
    tags = np.full(len(sizes.values), IGNORE, np.int32)
    for index, entries in enumerate(read_lists(column, name, problems)):
        if len(entries) != len(sizes[index]):
            problems.setdefault(index, f"field {name} has {len(entries)} tags for {len(sizes[index])} words")
            continue
        for place, tag in enumerate(entries, sizes.offsets[index]):
            spelled = class_name(tag)
            if spelled in numbers:
                tags[place] = numbers[spelled]
            elif classes:
                problems.setdefault(index, unknown_class(name, tag, classes))
            elif spelled and spelled.isdecimal() and len(spelled) < 10:
                tags[place] = int(spelled)
            else:
                problems.setdefault(
                    index, f"field {name} holds {excerpt(tag)}. For names, set fields.{name}.classes: auto"
                )
    offsets, spoken = offsets_of(sizes.values), sizes.values > 0
    for index in np.flatnonzero(Ragged(~spoken, sizes.offsets).sums()).tolist():
        findings.add(name, index, "lost_tag", "one of its words gives no token, so that word's tag is left out.")
    labels = np.full(offsets[-1], IGNORE, np.int32)
    labels[offsets[:-1][spoken]] = tags[spoken]
    return _marked(Ragged(labels, offsets[sizes.offsets]), field)


def _marked(ids: Ragged, field: Field) -> Ragged:
    return surround(ids, np.array(field.start_marker), np.array(field.end_marker), ids.lengths > 0, ids.lengths > 0)
