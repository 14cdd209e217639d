"""Normalizes a chat's spelling, so that copies of it compare equal."""

from collections.abc import Callable
from functools import partial
from typing import Any

from raypack.config.schema import CommonStart, FieldConfig
from raypack.core.chunk import Records, without_nulls
from raypack.core.findings import LOSSES
from raypack.tokenize.chat.columns import columns_beside, read_chats, usual_value
from raypack.tokenize.chat.messages import (
    BadChat,
    Message,
    as_calls,
    in_calls_order,
    parse_json,
    read_arguments,
    read_history,
    read_messages,
    weight_of,
    words_of,
)
from raypack.tokenize.chat.tools import read_tools
from raypack.tokenize.fields.findings import Findings
from raypack.tokenize.fields.text import as_list

Reader = Callable[[Any], Any]

_OWN_KEYS = {
    "role",
    "content",
    "thinking",
    "reasoning",
    "tool_calls",
    "function_call",
    "weight",
}  # put in one form here
_MODELS_ROLES = ("assistant", "model", "tool_call")
_TEXT_KEYS = {"name", "reasoning_content"}


def chat_readers(name: str, field: FieldConfig, named: frozenset[str]) -> dict[str, Reader]:
    """What puts each column of a chat field in one spelling. `named` are the further keys of a message that count."""

    def chat(bare_role: str | None) -> Reader:
        return partial(_chat, bare_role=bare_role, kept=(named | _TEXT_KEYS) - _OWN_KEYS)

    readers: dict[str | None, Reader] = {field.tools: read_tools}
    readers[field.history] = lambda value: chat(None)(read_history(value)) or None
    readers[field.template_args_column] = lambda value: read_arguments(value) or None
    if isinstance(field.prompt, CommonStart):
        readers |= dict.fromkeys([field.prompt.common_with, field.column or name], chat(None))
    elif field.prompt:
        readers[field.prompt if isinstance(field.prompt, str) else None] = chat("user")
        readers[field.column or name] = chat("assistant")
    else:
        readers[field.column or name] = chat("user" if field.generation_prompt else None)
    return {str(column): reader for column, reader in readers.items() if column not in (None, "auto")}


def with_usual_columns(chats: list[Any], records: Records, field: FieldConfig) -> list[Any]:
    """Each chat with what `auto` reads beside it. One that has none of that stays as it is, and so does its hash."""
    for key, column in columns_beside(records, field).items():
        if getattr(field, key) == "auto" and any(values := as_list(column)):
            read = [value and comparable(partial(usual_value, key), value) for value in values]
            chats = [{"chat": chat, key: value} if value else chat for chat, value in zip(chats, read, strict=True)]
    return chats


def messages_before_training(records: Records, name: str, field: FieldConfig) -> list[list[Message] | None]:
    """Each record's chat up to the first trained turn, in one spelling."""
    starts: list[list[Message] | None] = []
    for chat in read_chats(records, name, field, Findings(LOSSES)):
        try:
            messages = [_message(message, frozenset()) for message in (chat.prompt + chat.reply if chat else [])]
        except (BadChat, RecursionError):
            messages = []
        trained = [
            index
            for index, message in enumerate(messages)
            if chat and index >= len(chat.prompt) and message["role"] in _MODELS_ROLES and message.get("weight", 1)
        ]
        starts.append(messages[: trained[-1 if field.train_on == "last" else 0]] if trained else None)
    return starts


def comparable(read: Reader, value: Any) -> Any:
    """A bad chat stays as it is written. Tokenizing says what is wrong with it."""
    try:
        return read(without_nulls(value))
    except (BadChat, RecursionError):
        return value


def _chat(value: Any, bare_role: str | None, kept: frozenset[str]) -> Any:
    """Plain messages come back as they are, and so does a string that stands for one."""
    messages = [_message(message, kept) for message in in_calls_order(read_messages(value, bare_role))]
    is_bare = len(messages) == 1 and messages[0].keys() == {"role", "content"} and messages[0]["role"] == bare_role
    return messages[0]["content"] if is_bare else messages


def _message(message: Message, kept: frozenset[str]) -> Message:
    content, weight = message.get("content") or "", weight_of(message)
    if isinstance(content, list) and message["role"] != "tool_call":
        weighted = [[weight_of(part), part["text"]] for part in content]
        content = words_of(message) if len({message for message, _ in weighted}) < 2 else weighted
    same = {"role": message["role"], "content": content} | {key: message[key] for key in kept & message.keys()}
    if weight != 1:
        same["weight"] = weight
    if calls := message.get("tool_calls") or message.get("function_call"):
        same["tool_calls"] = [_call(call, kept) for call in as_calls(calls, 0)]
    return same


def _call(call: dict[str, Any], kept: frozenset[str]) -> Any:
    if not isinstance(call["function"], dict):
        return call
    spelled = {key: value for key, value in (call | call["function"]).items() if key not in ("type", "function")}
    if isinstance(arguments := spelled.get("arguments"), str):
        spelled["arguments"] = parse_json(arguments) if parse_json(arguments) is not None else arguments
    return {key: value for key, value in spelled.items() if key != "id" or key in kept}
