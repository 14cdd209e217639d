"""Where each message's words lie in a rendered chat.

The chat is rendered again with marks around the words. If that gives the same text but for the marks, they show the
places, however the template trims, escapes or moves the messages. No search for words can find another's instead.
"""

import re
from typing import Any, NamedTuple

from raypack.tokenize.chat.messages import BadChat, Message
from raypack.tokenize.chat.template import ChatTemplate

MARK = re.compile(r"5f1c9be7m(\d+)([az])")
_INNER_WORDS = re.compile(r"(?<=\S)\s.*\s(?=\S)|(?<=\S)\s(?=\S)", re.S)


class Anchors(NamedTuple):
    """The places in a rendered chat where each message's words begin and end."""

    messages: list[Message]  # with the marks
    marks: list[tuple[int, int, bool]]  # in the text's order: the place, the message, and whether its words end there


def find_anchors(template: ChatTemplate, text: str, messages: list[Message], tools: Any, prompting: bool) -> Anchors:
    """A template may test whether words are empty, or how they start or end, so there are three ways to mark them."""
    for empty, inward in ((True, False), (False, False), (False, True)):
        marked = [_marked_message(message, index, empty, inward) for index, message in enumerate(messages)]
        try:
            parts = MARK.split(template.render(marked, tools, prompting))
        except BadChat:
            continue
        if "".join(parts[::3]) == text:
            marks, place = [], 0
            for before, index, side in zip(parts[::3], parts[1::3], parts[2::3], strict=False):
                marks.append((place := place + len(before), int(index), side == "z"))
            return Anchors(marked, marks)
    raise BadChat(
        "cannot tell where the chat template puts the messages. "
        "Put {% generation %} tags around the assistant's turns in the template, or set train_on: all"
    )


def _marked_message(message: Message, index: int, empty: bool, inward: bool) -> Message:
    """The assistant's words get only an end mark: templates cut reasoning from their start."""
    answer = message["role"] == "assistant"
    start, end = "" if answer else f"5f1c9be7m{index}a", f"5f1c9be7m{index}z"

    def marked(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(marked, value))
        if isinstance(value, dict):
            if value.get("type") == "text":
                return value | {"text": marked(value.get("text"))}
            return {marked(key): marked(item) for key, item in value.items()}
        if not isinstance(value, str) or not (value.strip() or (empty and not answer)) or (answer and inward):
            return value
        first = len(value) - len(value.lstrip())
        stop = max(len(value.rstrip()), first)
        if inward:
            first, stop = match.span() if (match := _INNER_WORDS.search(value)) else (first, first)
        return f"{value[:first]}{start}{value[first:stop]}{end}{value[stop:]}"

    return message | {"content": marked(message["content"])} if "content" in message else message
