"""Joins a record's columns into one chat, and finds how many of its messages are the prompt."""

from itertools import takewhile
from typing import Any

from raypack.tokenize.chat.messages import BadChat, Message, words_of
from raypack.tokenize.fields.text import excerpt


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
