"""Reads each record's chat from the columns that its field names."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import repeat, takewhile
from typing import Any, TypeVar

from raypack.config.columns import CHAT_EXTRAS, usual_extras
from raypack.config.schema import CommonStart, FieldConfig, PromptTemplate
from raypack.core.chunk import RecordColumn, Records, without_nulls
from raypack.tokenize.chat.messages import (
    BadChat,
    Chat,
    Message,
    read_arguments,
    read_history,
    read_messages,
    read_tools,
    words_of,
)
from raypack.tokenize.chat.render import Warn
from raypack.tokenize.fields.findings import Findings
from raypack.tokenize.fields.text import excerpt, fill
from raypack.tokenize.fields.unread import unread_columns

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
    own = map(values, (field.column or name, field.history, field.system, field.tools, field.template_args_column))
    unread = unread_columns(records, usual_extras(name, field))
    for index, (asked, given, history, system, tools, arguments) in enumerate(zip(prompts, *own, strict=True)):
        bare = asked is history is system is tools is arguments is None and index not in unread
        if shortcut and bare and not field.prompt and type(given) is list and (made := shortcut(given)):
            yield made
            continue
        try:
            prompt, reply = _prompt_and_reply(field, asked, given, partial(findings.warn, name, index))
            if not reply or (field.prompt and not prompt):
                yield None
                continue
            if history:
                prompt, reply = with_history(prompt, reply, read_history(history))
            if system is not None:
                prompt, reply = (with_system(prompt, system), reply) if prompt else ([], with_system(reply, system))
            for column, words in unread.get(index, ()):
                if CHAT_EXTRAS.get(column) != "system" or (prompt + reply)[0]["role"] != "system":
                    findings.warn(name, index, f"unread_{column}", words)
            yield Chat(prompt, reply, read_tools(tools), {} if arguments is None else read_arguments(arguments))
        except (BadChat, RecursionError) as error:
            findings.problems.setdefault(index, f"field {name}: {error}")
            yield None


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


def common_start(own: list[Message], other: list[Message]) -> int:
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(own, other, strict=False)))


def with_history(
    prompt: list[Message], reply: list[Message], history: list[Message]
) -> tuple[list[Message], list[Message]]:
    """Earlier turns join the prompt, after any system message."""
    own = prompt or reply
    system = list(takewhile(lambda message: message["role"] in ("system", "developer"), own)) if history else []
    return [*system, *history, *prompt[len(system) :]], reply if prompt else reply[len(system) :]


def with_system(messages: list[Message], system: Any) -> list[Message]:
    if system is not None and not isinstance(system, str):
        raise BadChat(f"its system column is not text, but {excerpt(system)}")
    if not system or not system.strip():
        return messages
    if messages[0]["role"] not in ("system", "developer"):
        return [{"role": "system", "content": system}, *messages]
    if words_of(messages[0]).strip() != system.strip():
        raise BadChat("its system column and its first message are two system messages that differ")
    return messages


def _essence(message: Message) -> tuple[str, str, Any]:
    return message["role"], words_of(message).strip(), message.get("tool_calls")
