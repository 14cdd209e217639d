"""Reads each record's chat from the columns that its field names."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, repeat, takewhile
from typing import Any, TypeVar

from raypack.config.columns import USUAL_CHAT_COLUMNS
from raypack.config.schema import CommonStart, FieldConfig, PromptTemplate
from raypack.core.chunk import RecordColumn, Records, without_nulls
from raypack.tokenize.chat.messages import (
    HAD_OPAQUE,
    BadChat,
    Chat,
    Message,
    Warn,
    parse_json,
    read_arguments,
    read_history,
    read_messages,
    words_of,
)
from raypack.tokenize.chat.tools import definitions_in, read_tools, spells_tools
from raypack.tokenize.chat.unread import is_dialogue, unread_columns
from raypack.tokenize.fields.findings import Findings
from raypack.tokenize.fields.text import excerpt, fill

T = TypeVar("T")
ARROW_ROWS = 1024  # turned into Python objects at a time


def read_chats(
    records: Records, name: str, field: FieldConfig, findings: Findings, shortcut: Callable[[Any], T] | None = None
) -> Iterator[Chat | T | None]:
    """Gives None for a record that has no chat, or a bad one.

    A record that has nothing but its messages is offered to `shortcut` first, whose result is given unless it is None.
    """

    def values(column: str | None) -> Iterator[Any]:
        return _values(records.columns[column]) if column else repeat(None, len(records.ids))

    if isinstance(field.prompt, PromptTemplate):
        texts = fill(records, field.prompt.template, findings.problems)[0].to_pylist()
        prompts: Iterator[Any] = (text and [{"role": "user", "content": text}] for text in texts)
    else:
        prompts = values(field.prompt.common_with if isinstance(field.prompt, CommonStart) else field.prompt)
    beside = (_values(column) for column in columns_beside(records, field).values())
    columns = zip(prompts, values(field.column or name), *beside, values(field.template_args_column), strict=True)
    unread = unread_columns(records, name, field)
    for index, (asked, given, system, tools, history, arguments) in enumerate(columns):
        bare = asked is history is system is tools is arguments is None and index not in unread
        if shortcut and bare and not field.prompt and type(given) is list and (made := shortcut(given)):
            yield made
            continue
        warn = partial(findings.add, name, index)
        try:
            prompt, reply = _prompt_and_reply(field, asked, given, warn)
            if not reply or (field.prompt and not prompt):
                yield None
                continue
            chat = Chat(prompt, reply, None, {} if arguments is None else read_arguments(arguments))
            if not bare:
                chat = _with_columns(chat, name, field, system, tools, history)
            for column in unread.get(index, ()):
                if column.is_missing_from(chat):
                    warn(column.kind, column.message)
            yield _without_opaque(chat, warn)
        except (BadChat, RecursionError) as error:
            findings.problems.setdefault(index, f"field {name}: {error}")
            yield None


def columns_beside(records: Records, field: FieldConfig) -> dict[str, RecordColumn]:
    """The columns of a chat's system message, tools and history, by those keys of its field."""
    found, absent = records.watched | records.columns, [None] * len(records.ids)
    names = {key: getattr(field, key) for key in USUAL_CHAT_COLUMNS}
    return {key: found.get(key if name == "auto" else name, absent) for key, name in names.items()}


def usual_value(key: str, value: Any) -> Any:
    """What `auto` reads in the column of this name: None if the value is not what the name says."""
    if key == "tools":
        return definitions_in(value)
    try:
        return (read_history(value) if key == "history" else _read_system(value)) or None
    except BadChat:
        if key == "history" and is_dialogue(value):
            raise
        return None


def _with_columns(chat: Chat, name: str, field: FieldConfig, system: Any, tools: Any, history: Any) -> Chat:
    prompt, reply = chat.prompt, chat.reply
    try:
        if history and (turns := usual_value("history", history) if field.history == "auto" else read_history(history)):
            prompt, reply = with_history(prompt, reply, turns, asked_for=field.history != "auto")
    except BadChat as error:
        raise BadChat(f"{error}. To leave the column out, set fields.{name}.history: null") from None
    try:
        if words := usual_value("system", system) if field.system == "auto" else _read_system(system):
            prompt, reply = (with_system(prompt, words), reply) if prompt else ([], with_system(reply, words))
    except BadChat as error:
        raise BadChat(f"{error}. To leave the column out, set fields.{name}.system: null") from None
    tools = usual_value("tools", tools) if field.tools == "auto" else read_tools(tools)
    chat = chat._replace(prompt=prompt, reply=reply)
    return chat if field.tools == "auto" and spells_tools(chat, tools) else chat._replace(tools=tools)


def _without_opaque(chat: Chat, warn: Warn) -> Chat:
    """A turn that had nothing but encrypted reasoning goes too, since it would train the model to say nothing."""

    def cleared(messages: list[Message]) -> list[Message]:
        return [
            {key: value for key, value in message.items() if key != HAD_OPAQUE}
            for message in messages
            if HAD_OPAQUE not in message or words_of(message) or message.keys() & {"tool_calls", "reasoning_content"}
        ]

    if not any(HAD_OPAQUE in message for message in chat.prompt + chat.reply):
        return chat
    warn("encrypted_reasoning", "it has reasoning that its provider has encrypted, which is left out.")
    if not (reply := cleared(chat.reply)):
        raise BadChat("it has nothing but encrypted reasoning")
    return chat._replace(prompt=cleared(chat.prompt), reply=reply)


def _prompt_and_reply(field: FieldConfig, asked: Any, given: Any, warn: Warn) -> tuple[list[Message], list[Message]]:
    if field.prompt is None:
        return [], read_messages(given, "user" if field.generation_prompt else None)
    if isinstance(field.prompt, CommonStart):
        messages = read_messages(given)
        count = common_start(messages, read_messages(asked))
        if messages and asked and not count:
            raise BadChat(
                f"it and the column {field.prompt.common_with!r} have no first message in common, so the pair has no "
                "prompt. Name its column in both fields, with prompt: COLUMN"
            )
        return messages[:count], messages[count:]
    prompt, reply = read_messages(asked, "user"), read_messages(given, "assistant")
    if prompt and reply:
        prompt, reply = without_repeats(prompt, reply)
    if prompt and reply and prompt[-1]["role"] == "user" and reply[0]["role"] in ("system", "user"):
        warn(
            "prompt_differs",
            "the answer starts with a prompt of its own, which differs from the prompt column, so the chat would "
            "have both. If the answers are whole chats, remove the field's prompt or, for a preference pair, set "
            "prompt: {common_with: OTHER_COLUMN}.",
        )
    return prompt, reply


def _values(column: RecordColumn) -> Iterator[Any]:
    if isinstance(column, list):
        return iter(column)
    slices = (column.slice(start, ARROW_ROWS) for start in range(0, len(column), ARROW_ROWS))
    return chain.from_iterable(without_nulls(part.to_pylist(maps_as_pydicts="lossy")) for part in slices)


def without_repeats(prompt: list[Message], reply: list[Message]) -> tuple[list[Message], list[Message]]:
    """Many preference sets repeat the prompt in each answer, with more before it or less.

    >>> system, user, answer = ({"role": role, "content": "a"} for role in ("system", "user", "assistant"))
    >>> without_repeats([user | {"content": "a "}], [system, user, answer]) == ([system, user], [answer])
    True
    """
    if reply[: len(prompt)] == prompt:
        return prompt, reply[len(prompt) :]
    asked, given = list(map(_essence, prompt)), list(map(_essence, reply))
    for stop in [len(asked), *range(len(given) - 1, len(asked), -1)]:
        if given[stop - len(asked) : stop] == asked:
            return reply[:stop], reply[stop:]
    for count in range(len(asked) - 1, 0, -1):
        if asked[-count:] == given[:count] and given[0][0] != "assistant":
            return prompt, reply[count:]
    return prompt, reply


def common_start(one: list[Message], other: list[Message]) -> int:
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False)))


def with_history(
    prompt: list[Message], reply: list[Message], history: list[Message], asked_for: bool
) -> tuple[list[Message], list[Message]]:
    """Earlier turns join the prompt, after any system message. Those that the chat starts with already count once.

    Unless the column was `asked_for`, it must not go in front of other earlier turns.
    """
    system, earlier = _split_system(history)
    chat_system, turns = _split_system(prompt + reply)
    if system and chat_system and list(map(_essence, system)) != list(map(_essence, chat_system)):
        raise BadChat("its history and its chat start with system messages that differ")
    before, after = list(map(_essence, earlier)), list(map(_essence, turns))
    repeated = next((count for count in range(len(before), 0, -1) if before[-count:] == after[:count]), 0)
    roles = [role for role, *_ in after]
    if not asked_for and not repeated and "assistant" in roles and "user" in roles[roles.index("assistant") :]:
        raise BadChat("it has earlier turns both in its chat and in its history column, and they differ")
    front = [*(chat_system or system), *earlier[: len(earlier) - repeated]]
    if repeated == len(earlier) and not prompt:
        return [], front + turns
    in_prompt = max(len(prompt) - len(chat_system), 0)
    return front + turns[:in_prompt], turns[in_prompt:]


def _split_system(messages: list[Message]) -> tuple[list[Message], list[Message]]:
    system = list(takewhile(lambda message: message["role"] in ("system", "developer"), messages))
    return system, messages[len(system) :]


def _read_system(value: Any) -> str:
    """Text, or text in parts as Anthropic's and Gemini's requests have it."""
    if isinstance(value, str) and not value.startswith(("[", "{")):
        return value if value.strip() else ""
    given = parse_json(value) if isinstance(value, str) else value
    parts = given.get("parts") or given.get("content") if isinstance(given, dict) else given
    if isinstance(parts, list) and all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts):
        return "".join(part["text"] for part in parts)
    if isinstance(given, dict) and isinstance(parts, str) and given.get("role") in ("system", "developer"):
        return parts
    if value is None or isinstance(value, str):
        return value or ""
    raise BadChat(f"its system column is not text, but {excerpt(value)}")


def with_system(messages: list[Message], system: str) -> list[Message]:
    if messages[0]["role"] not in ("system", "developer"):
        return [{"role": "system", "content": system}, *messages]
    if not words_of(messages[0]).strip():
        return [messages[0] | {"content": system}, *messages[1:]]
    if words_of(messages[0]).strip() != system.strip():
        raise BadChat("its system column and its first message are two system messages that differ")
    return messages


def _essence(message: Message) -> tuple[str, str, Any]:
    return message["role"], words_of(message).strip(), message.get("tool_calls")
