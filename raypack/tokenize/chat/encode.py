"""Fields of `kind: chat`: each record is rendered, then the chats are tokenized in batches and masked."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any, cast

import numpy as np
from jinja2 import TemplateSyntaxError

from raypack.config.schema import FieldConfig
from raypack.core.chunk import Records
from raypack.core.ragged import Int64Array, Ragged
from raypack.errors import ConfigError
from raypack.tokenize.chat.columns import read_chats
from raypack.tokenize.chat.frames import Frame
from raypack.tokenize.chat.messages import BadChat, Chat
from raypack.tokenize.chat.render import Rendered, Renderer
from raypack.tokenize.chat.sandbox import one_chat, within_limits
from raypack.tokenize.chat.turns import Span
from raypack.tokenize.fields.findings import Findings
from raypack.tokenize.fields.masks import trained_mask
from raypack.tokenize.strings import strings
from raypack.tokenize.tokenizer import SLICE_BYTES, Tokenizer

RENDERED = "raypack:rendered:"  # before a field's name: a watched column with chats that are rendered already

_renderers: dict[Any, Renderer] = {}


def renderer_of(name: str, field: FieldConfig, tokenizer: Tokenizer) -> Renderer:
    key = name, field.model_dump_json(), tokenizer.fingerprint, tokenizer.stop_tokens
    if key not in _renderers:
        _renderers[key] = Renderer(name, field, tokenizer)
    return _renderers[key]


def check_chat_field(name: str, field: FieldConfig, tokenizer: Tokenizer, where: str) -> None:
    if "default" not in tokenizer.chat_templates:
        raise ConfigError(
            f"fields.{name}: {tokenizer.name} has no chat template. Give a file in {where}.chat_template."
        )
    if unknown := [
        token
        for token in field.stop_tokens
        if token not in tokenizer.special_tokens and tokenizer.token_id(token) is None
    ]:
        raise ConfigError(f"fields.{name}.stop_tokens: {unknown[0]!r} is not one token of {tokenizer.name}.")
    try:
        with within_limits(name):
            renderer_of(name, field, tokenizer).check(where)
    except TemplateSyntaxError as error:
        raise ConfigError(f"{where}.chat_template, line {error.lineno}: {error.message}") from None


def rewrites_turns(name: str, field: FieldConfig, tokenizer: Tokenizer) -> bool:
    with within_limits(name):
        return renderer_of(name, field, tokenizer).rewrites_turns()


def encode_chats(
    records: Records, name: str, field: FieldConfig, tokenizer: Tokenizer, findings: Findings
) -> tuple[Ragged, Ragged]:
    """Each record's ids and mask, which are empty where it has no chat or a bad one."""
    parts = [(Ragged.from_lists([]), Ragged.from_lists([], bool))]
    batch, size = [], 0
    chats: Any = records.watched.get(RENDERED + name)
    with within_limits(name, records):
        if chats is None:
            renderer = renderer_of(name, field, tokenizer)
            chats = (
                chat if type(chat) is Rendered else rendered(renderer, name, findings, index, chat)[0]  # type: ignore[arg-type]
                for index, chat in enumerate(read_chats(records, name, field, findings, renderer.plain_renderer()))
            )
        for index, chat in enumerate(chats, 1):
            batch.append(chat)
            size += len(chat.text)
            if size >= SLICE_BYTES or index == len(records.ids):
                parts.append(_encode(batch, tokenizer))
                batch, size = [], 0
    ids, mask = map(Ragged.concat, zip(*parts, strict=True))
    return ids, mask


def rendered(renderer: Renderer, name: str, findings: Findings, index: int, chat: Chat | None) -> list[Rendered]:
    """A record's examples. One without a chat, or with a bad one, gives a single empty text."""
    try:
        with one_chat(index):
            return renderer.render(chat, partial(findings.add, name, index)) if chat else [Rendered()]
    except (BadChat, RecursionError) as error:
        findings.problems.setdefault(index, f"field {name}: {error}")
        return [Rendered()]


def _encode(chats: list[Rendered], tokenizer: Tokenizer) -> tuple[Ragged, Ragged]:
    order, ids, masks = [], [], []
    for specials in sorted({chat.specials for chat in chats}):
        chosen = [index for index, chat in enumerate(chats) if chat.specials == specials]
        texts = strings([chats[index].text for index in chosen])
        ids.append(tokenizer.encode(texts, specials))
        masks.append(trained_mask(tokenizer, specials, texts, ids[-1], _spans([chats[index] for index in chosen])))
        order += chosen
    if len(ids) == 1:
        return ids[0], masks[0]
    return Ragged.concat(ids).take(np.argsort(order)), Ragged.concat(masks).take(np.argsort(order))


def _spans(chats: list[Rendered]) -> Int64Array:
    """A row for each span to train on: its chat's index, its first byte and the byte after its last."""
    rows_by_frame, single = defaultdict(list), []
    for row, chat in enumerate(chats):
        if chat.frame is None:
            single += [(row, *span) for span in _byte_spans(chat)]
        else:
            rows_by_frame[id(chat.frame)].append(row)
    parts = [np.array(single, np.int64).reshape(-1, 3)]
    for rows in rows_by_frame.values():
        sizes = [len(words) if words.isascii() else len(words.encode()) for row in rows for words in chats[row].words]
        spans = cast(Frame, chats[rows[0]].frame).byte_spans(np.array(sizes).reshape(len(rows), -1))
        parts.append(np.c_[np.repeat(rows, spans.shape[1]), spans.reshape(-1, 2)])
    return np.concatenate(parts)


def _byte_spans(chat: Rendered) -> Sequence[Span]:
    if chat.text.isascii():
        return chat.spans
    spans, character, byte = [], 0, 0
    for start, stop in chat.spans:
        first = byte + len(chat.text[character:start].encode())
        character, byte = stop, first + len(chat.text[start:stop].encode())
        spans.append((first, byte))
    return spans
