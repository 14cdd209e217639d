"""Finds words of a chat that its rendered text lacks, whichever key of a message holds them."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from raypack.tokenize.chat.messages import WEIGHT_KEYS, Message, parse_json

# These say how to read a message, and are none of its words. Every other key counts.
_STRUCTURE = {"role", "type", "id", "index", "call_id", "tool_call_id", "tool_use_id", *WEIGHT_KEYS}
_TAG_OR_WORD = re.compile(r"</?[^<>\s]+>|\[/?[A-Z_]+\]|(\w+)")


class LostWord(NamedTuple):
    """The first word that is missing from one of a message's values."""

    message: int
    key: str
    word: str


def first_lost(text: str, messages: Sequence[Message], first: int = 0) -> LostWord | None:
    """Among the messages from `first` on. Each value uses up the text that shows it, so no other can pass for it.

    >>> chat = [{"role": "user", "content": "Is it 18?"}, {"role": "assistant", "content": "Yes", "why": "18"}]
    >>> first_lost("user: Is it 18? assistant: Yes", chat)
    LostWord(message=1, key='why', word='18')
    """
    values = [(words, index, key) for index, own in enumerate(messages) for words, key in _values(own).items()]
    changed = []
    for words, index, key in sorted(values, key=lambda value: -len(value[0])):
        for spelling in _spellings(words):
            if (place := text.find(spelling)) >= 0:
                text = f"{text[:place]}\0{text[place + len(spelling) :]}"
                break
        else:
            changed.append((index, key, words))
    # A template may cut a value apart, as with reasoning in its tags, or change its case.
    text = text.casefold() if changed else ""
    for index, key, words in sorted(changed):
        for match in _TAG_OR_WORD.finditer(words) if index >= first else ():
            if match[1] and match[1].casefold() not in text:
                return LostWord(index, key, match[1])
    return None


def _spellings(words: str) -> Iterator[str]:
    yield words
    yield json.dumps(words, ensure_ascii=False)[1:-1]
    yield json.dumps(words)[1:-1]


def _values(message: Message) -> dict[str, str]:
    """Each distinct text in a message, with the message's key that holds it."""
    found: dict[str, str] = {}
    for key, value in message.items():
        if key in _STRUCTURE or (key == "name" and message["role"] not in ("user", "assistant", "system")):
            continue  # a tool result's name repeats its call's
        for words in [value] if type(value) is str else _texts(value, numbers=key == "tool_calls"):
            if words := words.strip():
                found[words] = key if found.get(words) in (None, "thinking") else found[words]
    return found


def _texts(value: Any, numbers: bool) -> Iterator[str]:
    if numbers and isinstance(value, str) and isinstance(parsed := parse_json(value), dict):
        yield from _texts(parsed, numbers)  # a call's arguments, which a template may write in its own way
    elif isinstance(value, str) or (numbers and type(value) in (int, float)):
        yield str(value)
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item, numbers)
    elif isinstance(value, dict):
        for key, item in value.items():
            if key not in _STRUCTURE:
                yield from _texts(item, numbers)
