"""Fields of `kind: chat`: each record is rendered, then the chats are tokenized in batches and masked."""

from collections.abc import Iterator
from functools import partial
from itertools import repeat
from typing import Any

import numpy as np
from jinja2 import TemplateSyntaxError

from raypack.config.columns import CHAT_EXTRAS
from raypack.config.schema import CommonStart, FieldConfig, PromptTemplate
from raypack.core.chunk import RecordColumn, Records, without_nulls
from raypack.core.ragged import Ragged
from raypack.errors import ConfigError
from raypack.tokenize.chat.messages import BadChat, Message, read_arguments, read_messages, read_tools
from raypack.tokenize.chat.prompts import common_start, with_system, without_repeats
from raypack.tokenize.chat.render import Rendered, Renderer, Warn
from raypack.tokenize.chat.sandbox import within_limits
from raypack.tokenize.engines.engine import ALIAS_STEM
from raypack.tokenize.fields.findings import Findings
from raypack.tokenize.fields.masks import trained_mask
from raypack.tokenize.fields.text import fill
from raypack.tokenize.strings import strings
from raypack.tokenize.tokenizer import SLICE_BYTES, Tokenizer

ARROW_ROWS = 1024  # turned into Python objects at a time
_renderers: dict[Any, Renderer] = {}


def _renderer(name: str, field: FieldConfig, tokenizer: Tokenizer) -> Renderer:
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
            _renderer(name, field, tokenizer).check(where)
    except TemplateSyntaxError as error:
        raise ConfigError(f"{where}.chat_template, line {error.lineno}: {error.message}") from None


def encode_chats(
    records: Records, name: str, field: FieldConfig, tokenizer: Tokenizer, findings: Findings
) -> tuple[Ragged, Ragged]:
    """Each record's ids and mask, which are empty where it has no chat or a bad one."""
    parts = [(Ragged.from_lists([]), Ragged.from_lists([], bool))]
    batch, size = [], 0
    with within_limits(name):
        for index, chat in enumerate(_render_all(records, name, field, _renderer(name, field, tokenizer), findings), 1):
            batch.append(chat)
            size += len(chat.text)
            if size >= SLICE_BYTES or index == len(records.ids):
                parts.append(_encode(batch, tokenizer))
                for number in _forged(batch, parts[-1][0], tokenizer):
                    reason = "it spells a special token that this tokenizer cannot write as ordinary tokens"
                    findings.problems.setdefault(index - len(batch) + number, f"field {name}: {reason}")
                batch, size = [], 0
    ids, mask = map(Ragged.concat, zip(*parts, strict=True))
    return ids, mask


def _render_all(
    records: Records, name: str, field: FieldConfig, renderer: Renderer, findings: Findings
) -> Iterator[Rendered]:
    def values(column: str | None) -> Iterator[Any]:
        return _values(records.columns[column]) if column else repeat(None, len(records.ids))

    if isinstance(field.prompt, PromptTemplate):
        texts = fill(records, field.prompt.template, findings.problems)[0].to_pylist()
        prompts: Iterator[Any] = (text and [{"role": "user", "content": text}] for text in texts)
    else:
        prompts = values(field.prompt.common_with if isinstance(field.prompt, CommonStart) else field.prompt)
    own = map(values, (field.column or name, field.system, field.tools, field.template_args_column))
    unread = _unread(records, field)
    for index, (asked, given, system, tools, arguments) in enumerate(zip(prompts, *own, strict=True)):
        warn = partial(findings.warn, name, index)
        try:
            prompt, reply = _prompt_and_reply(field, asked, given, warn)
            if not reply or (field.prompt and not prompt):
                yield Rendered()
                continue
            prompt, reply = (with_system(prompt, system), reply) if prompt else (prompt, with_system(reply, system))
            for column, key in unread.get(index, ()):
                if key != "system" or (prompt + reply)[0]["role"] != "system":
                    warn(
                        f"unread_{column}",
                        f"the column {column!r} is not read. To use it, set fields.{name}.{key}: {column}",
                    )
            yield renderer.render(prompt, reply, read_tools(tools), read_arguments(arguments), warn)
        except (BadChat, RecursionError) as error:
            findings.problems.setdefault(index, f"field {name}: {error}")
            yield Rendered()


def _unread(records: Records, field: FieldConfig) -> dict[int, list[tuple[str, str]]]:
    """By record: the columns that have a value and that usually belong to a chat, with the key that would read each."""
    unread: dict[int, list[tuple[str, str]]] = {}
    for column, key in CHAT_EXTRAS.items():
        for index, value in enumerate(_values(records.watched.get(column, [])) if not getattr(field, key) else ()):
            if value and not (isinstance(value, str) and value.strip() in ("", "[]", "{}", "null")):
                unread.setdefault(index, []).append((column, key))
    return unread


def _prompt_and_reply(field: FieldConfig, asked: Any, given: Any, warn: Warn) -> tuple[list[Message], list[Message]]:
    if field.prompt is None:
        return [], read_messages(given, "user" if field.generation_prompt else None)
    if isinstance(field.prompt, CommonStart):
        messages = read_messages(given)
        count = common_start(messages, read_messages(asked))
        if messages and asked and not count:
            raise BadChat(f"it and the column {field.prompt.common_with!r} have no first message in common")
        return messages[:count], messages[count:]
    prompt, reply = read_messages(asked, "user"), read_messages(given, "assistant")
    if prompt and reply:
        prompt, reply = without_repeats(prompt, reply)
    if prompt and reply and prompt[-1]["role"] == "user" and reply[0]["role"] in ("system", "user"):
        warn(
            "prompt_differs",
            "the answer starts with a prompt of its own, which differs from the prompt column, so the chat has both. "
            "If the answers are whole chats, use prompt: {common_with: OTHER_COLUMN}.",
        )
    return prompt, reply


def _values(column: RecordColumn) -> Iterator[Any]:
    if isinstance(column, list):
        yield from column
    else:
        for start in range(0, len(column), ARROW_ROWS):
            yield from without_nulls(column.slice(start, ARROW_ROWS).to_pylist(maps_as_pydicts="lossy"))


def _encode(chats: list[Rendered], tokenizer: Tokenizer) -> tuple[Ragged, Ragged]:
    order, ids, masks = [], [], []
    for specials in sorted({chat.specials for chat in chats}):
        chosen = [index for index, chat in enumerate(chats) if chat.specials == specials]
        texts = strings([chats[index].text for index in chosen])
        spans = [(row, *span) for row, index in enumerate(chosen) for span in _byte_spans(chats[index])]
        ids.append(tokenizer.encode(texts, specials))
        masks.append(trained_mask(tokenizer, specials, texts, ids[-1], np.array(spans, np.int64).reshape(-1, 3)))
        order += chosen
    if len(ids) == 1:
        return ids[0], masks[0]
    return Ragged.concat(ids).take(np.argsort(order)), Ragged.concat(masks).take(np.argsort(order))


def _byte_spans(chat: Rendered) -> Iterator[tuple[int, int]]:
    character = byte = 0
    for start, stop in chat.spans:
        first = byte + len(chat.text[character:start].encode())
        character, byte = stop, first + len(chat.text[start:stop].encode())
        yield first, byte


def _forged(chats: list[Rendered], ids: Ragged, tokenizer: Tokenizer) -> Iterator[int]:
    """Chats with more special tokens than the template wrote. Unigram models, as T5's, find them in plain text."""
    special = [token_id for token_id in tokenizer.special_tokens.values() if token_id != tokenizer.unknown_id]
    for index, chat in enumerate(chats):
        if chat.specials == "alias" and np.isin(ids[index], special).sum() > chat.text.count(ALIAS_STEM):
            yield index
