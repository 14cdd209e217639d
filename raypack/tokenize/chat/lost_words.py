"""Finds words of a trained turn that its example lacks, whichever key of the message holds them."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from raypack.tokenize.chat.messages import Message, parse_json, words_of

# All that these keys hold is the model's. Under any other key, only prose is: not a tag, an id or a timestamp.
_REASONING_KEYS = {"reasoning_content", "reasoning", "thinking", "thought", "thoughts", "think", "cot", "scratchpad"}
_METADATA_KEYS = {"role", "name", "metadata", "meta", "annotations", "citations", "usage", "logprobs"}
_TAG_OR_WORD = re.compile(r"</?[^<>\s]+>|\[/?[A-Z_]+\]|(\w+)")
_TIME = re.compile(r"\d:\d\d|\b(19|20)\d\d\b")
_WITHOUT_SPACES = re.compile(r"[\u0e00-\u0e7f\u3040-\u30ff\u4e00-\u9fff]{8}|\w[。！？]")
_LONGEST_TIMESTAMP = 48


class LostWord(NamedTuple):
    """The first word that is missing from one of a message's values."""

    message: int
    key: str
    word: str


def first_lost(text: str, messages: Sequence[Message], turns: Mapping[int, str]) -> LostWord | None:
    """`text` is an example of the messages, and `turns` has the trained text of each turn that it trains on.

    Each value uses up the text that shows it, so no other can pass for it.

    >>> chat = [{"role": "user", "content": "Is it 18?"}, {"role": "assistant", "content": "Yes", "thought": "18"}]
    >>> first_lost("user: Is it 18? assistant: Yes", chat, {1: "Yes"})
    LostWord(message=1, key='thought', word='18')
    """
    values = {index: _values(messages[index]) for index in turns}
    doubtful = {index for index in turns if _first_missing(turns[index], {index: values[index]}, {index})}
    if not doubtful:
        return None
    # A template may show words outside their turn, or show once the reasoning that several turns share.
    seen: set[str] = set()
    for index, found in values.items():
        values[index] = {
            words: key for words, key in found.items() if key in ("content", "tool_calls") or words not in seen
        }
        seen.update(found)
    for index, message in enumerate(messages):
        values.setdefault(index, {words_of(message).strip(): "content"})
    return _first_missing(text, values, doubtful)


def _first_missing(text: str, values: Mapping[int, dict[str, str]], checked: set[int]) -> LostWord | None:
    entries = [(words, index, key) for index, found in values.items() for words, key in found.items() if words]
    changed = []
    for words, index, key in sorted(entries, key=lambda entry: (-len(entry[0]), entry[1] in checked)):
        for spelling in _spellings(words):
            if (place := text.find(spelling)) >= 0:
                text = f"{text[:place]}\0{text[place + len(spelling) :]}"
                break
        else:
            changed.append((index, key, words))
    # A template may cut a value apart, as with reasoning in its tags, or change its case.
    text = text.casefold() if changed else ""
    for index, key, words in sorted(changed):
        if index in checked:
            for match in _TAG_OR_WORD.finditer(words):
                if match[1] and match[1].casefold() not in text:
                    return LostWord(index, key, match[1])
    return None


def _spellings(words: str) -> Iterator[str]:
    yield words
    yield json.dumps(words, ensure_ascii=False)[1:-1]
    yield json.dumps(words)[1:-1]


def _values(message: Message) -> dict[str, str]:
    """Each distinct text that the model wrote in a message, with the message's key that holds it."""
    found: dict[str, str] = {}
    for key, value in message.items():
        for words in _written(key, value):
            if words := words.strip():
                found[words] = key if found.get(words) in (None, "thinking") else found[words]
    return found


def _written(key: str, value: Any) -> Iterator[str]:
    if key == "content" and isinstance(value, list):
        yield from (part["text"] for part in value if isinstance(part, dict) and "text" in part)
    elif key in ("tool_calls", "function_call"):
        calls = value if isinstance(value, list) else [value]
        for call in calls:
            function = call.get("function", call) if isinstance(call, dict) else call
            arguments = function.get("arguments") if isinstance(function, dict) else function
            # A template may write the arguments in its own way.
            parsed = parse_json(arguments) if isinstance(arguments, str) else None
            yield from _texts(parsed if isinstance(parsed, dict) else arguments, numbers=True)
    elif isinstance(value, str) and (key == "content" or key in _REASONING_KEYS):
        yield value
    elif key not in _METADATA_KEYS:
        yield from filter(_is_prose, _texts(value, numbers=False))


def _is_prose(text: str) -> bool:
    """Whether a text reads as a sentence, or a part of one.

    >>> [_is_prose(text) for text in ("It is full.", "add nine and nine", "needs review", "Mon, 5 Jan 2026 10:00")]
    [True, True, False, False]
    """
    words = text.split()
    if len(words) > 1 and words[-1].endswith(("!", "?", ".")) and not words[-1].endswith(".m."):
        return True
    is_timestamp = len(text) <= _LONGEST_TIMESTAMP and _TIME.search(text)
    is_name = 2 * sum(word[0].islower() for word in words) < len(words) and words[0][0].isupper()
    return bool(len(words) > 3 and not is_name and not is_timestamp) or bool(_WITHOUT_SPACES.search(text))


def _texts(value: Any, numbers: bool) -> Iterator[str]:
    if isinstance(value, str) or (numbers and type(value) in (int, float)):
        yield str(value)
    elif isinstance(value, list | dict):
        children = value.values() if isinstance(value, dict) else value
        for item in children:
            yield from _texts(item, numbers)
