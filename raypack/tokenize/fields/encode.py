"""Fields of `kind: text`. A special token in the job's own template is that token; one in a record is text."""

import re
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from itertools import groupby
from operator import itemgetter
from typing import Any

import numpy as np
import pyarrow as pa

from raypack.config.columns import parse_template, templates_of, unfilled
from raypack.config.schema import FieldConfig, PromptTemplate
from raypack.core.chunk import Records
from raypack.core.field import Field
from raypack.core.ragged import Ragged
from raypack.tokenize.chat.unread import unread_columns
from raypack.tokenize.engines.engine import ALIAS_STEM, Specials, alias, any_of
from raypack.tokenize.fields.findings import Findings
from raypack.tokenize.fields.markers import add_markers, collect_marked
from raypack.tokenize.fields.masks import trained_mask
from raypack.tokenize.fields.text import as_list, field_text
from raypack.tokenize.strings import bytes_of, strings
from raypack.tokenize.tokenizer import Tokenizer

SEARCHED_BYTES = 1 << 19  # at a time, so that the flags for them stay in the CPU's cache


def own_specials(config: FieldConfig, tokenizer: Tokenizer) -> Counter[str]:
    """The special tokens that the field's templates spell."""
    literals = [literal for template in templates_of(config) for literal in parse_template(template)[0]]
    return Counter(token for literal in literals for token in any_of(tokenizer.special_tokens).findall(literal))


def checked_texts(
    records: Records, field: Field, config: FieldConfig, tokenizer: Tokenizer, findings: Findings
) -> tuple[pa.Array, Any, Specials]:
    """Returns `field_text`, and how the tokenizer is to read special tokens in those texts."""
    _note_unfilled(records, field.name, config, findings)
    for index, unread in unread_columns(records, field.name, config).items():
        for column in unread:
            findings.add(field.name, index, column.kind, column.message)
    smiles, specials = tokenizer.split == "smiles", tokenizer.special_text
    texts, prompt_bytes = field_text(records, field.name, config, findings.problems, smiles)
    mode: Specials = specials
    if specials == "text":
        template_specials = own_specials(config, tokenizer)
        typed = _typed(texts, tuple(tokenizer.special_tokens), template_specials)
        spelled_out = {token for token in set(typed.values()) if not _is_itself(tokenizer, token)}
        for index, token in typed.items():
            if token in spelled_out:
                findings.add(field.name, index, "special_text", token)
        mode = "text" if not template_specials else "alias" if typed else "token"
    if mode == "alias":
        for index in _typed(texts, (ALIAS_STEM,), Counter()):
            findings.problems.setdefault(index, f"field {field.name}: it holds {ALIAS_STEM!r}, which raypack reserves")
        pattern = any_of(tokenizer.special_tokens)
        texts, prompt_bytes = field_text(
            records, field.name, config, {}, smiles, lambda part: pattern.sub(lambda match: alias(match[0]), part)
        )
    return texts, prompt_bytes, mode


def encode_texts(
    records: Records, field: Field, config: FieldConfig, tokenizer: Tokenizer, findings: Findings
) -> tuple[Ragged, Ragged | None]:
    texts, prompt_bytes, mode = checked_texts(records, field, config, tokenizer, findings)
    markers = field.start_marker + field.language_marker, field.end_marker
    if prompt_bytes is None:
        room = len(bytes_of(texts).values) + len(texts) * len(markers[0] + markers[1])
        return collect_marked(tokenizer.encode_slices(texts, mode), *markers, room), None
    parts: list[tuple[Ragged, Ragged | None]] = [(Ragged.from_lists([]), Ragged.from_lists([], bool))]
    done = 0
    for ids in tokenizer.encode_slices(texts, mode):
        part = texts.slice(done, len(ids))
        spans = np.column_stack([np.arange(len(ids)), prompt_bytes[done : done + len(ids)], bytes_of(part).lengths])
        parts.append(add_markers(ids, trained_mask(tokenizer, mode, part, ids, spans), *markers))
        done += len(ids)
    ids, mask = map(Ragged.concat, zip(*parts, strict=True))
    return ids, mask


def _typed(texts: pa.Array, tokens: tuple[str, ...], allowed: Counter[str]) -> dict[int, str]:
    """Finds the texts that spell a token more often than the templates do, and gives that token for each."""
    data = bytes_of(texts)
    matches = [match for spelling in _spellings(tokens) for match in spelling.matches(data.values)]
    owners = np.searchsorted(data.offsets, [match.start() for match in matches], side="right") - 1
    found = Counter(
        (owner, match[0])
        for owner, match in zip(owners.tolist(), matches, strict=True)
        if match.end() <= data.offsets[owner + 1]
    )
    return {
        owner: token.decode() for (owner, token), count in reversed(found.items()) if count > allowed[token.decode()]
    }


class _Spelling:
    """Finds some tokens that start with the same byte. NumPy narrows the places down faster than `re` passes them."""

    def __init__(self, tokens: list[bytes]) -> None:
        self._first = tokens[0][0]
        self._pattern = re.compile(b"|".join(map(re.escape, sorted(tokens, key=len, reverse=True))))
        self._allowed = [np.isin(np.arange(256), column) for column in zip(*tokens, strict=False)]  # at each place

    def matches(self, data: np.ndarray) -> Iterator[re.Match[bytes]]:
        end = 0
        for start in range(0, len(data), SEARCHED_BYTES):
            places = start + np.flatnonzero(data[start : start + SEARCHED_BYTES] == self._first)
            for offset, allowed in enumerate(self._allowed[1:4], 1):
                places = places[allowed[data.take(places + offset, mode="clip")]]
            for place in places.tolist():
                if place >= end and (match := self._pattern.match(data.data, place)):
                    end = match.end()
                    yield match


@lru_cache(maxsize=16)
def _spellings(tokens: tuple[str, ...]) -> list[_Spelling]:
    encoded = sorted(token.encode() for token in tokens)
    return [_Spelling(list(same)) for _, same in groupby(encoded, itemgetter(0))]


def _is_itself(tokenizer: Tokenizer, token: str) -> bool:
    """A vocabulary's `<unk>` is unknown anyway."""
    return tokenizer.special_tokens[token] in tokenizer.encode(strings([token]), "text").values


def note_null_columns(records: Records, name: str, config: FieldConfig, findings: Findings) -> None:
    """Finds the records whose text would be lost because one column of their prompt or template is null."""
    columns = parse_template(config.template)[1] if config.template else [config.column or name]
    prompt = parse_template(config.prompt.template)[1] if isinstance(config.prompt, PromptTemplate) else []
    prompt += [config.prompt] if isinstance(config.prompt, str) else []
    if not (prompt or config.template):
        return
    for column in prompt + columns:
        values = records.columns[column]
        if not (None in values if isinstance(values, list) else values.null_count):
            continue
        words = f'the column {column!r} is null. To read that as no text, set input.defaults: {{{column}: ""}}.'
        texts = zip(as_list(values), *(as_list(records.columns[other]) for other in columns), strict=True)
        for index, (value, *parts) in enumerate(texts):
            if value is None and any(parts):
                findings.add(name, index, "null_column", words)


def _note_unfilled(records: Records, name: str, config: FieldConfig, findings: Findings) -> None:
    for column, spelling in unfilled(config).items():
        values = as_list(records.watched.get(column, records.columns.get(column, [])))
        words = (
            f"{spelling} in its template is kept as text, though {column!r} is a column. A placeholder is a column's "
            f"name in single braces, as in {{{column}}}, and takes no index or format."
        )
        for index in (index for index, value in enumerate(values) if value is not None):
            findings.add(name, index, "unfilled_placeholder", words)
