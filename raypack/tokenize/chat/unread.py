"""Finds the columns that belong to a chat or a prompt, and that the job does not read.

Tool definitions and media are known by their shape, under any name. A system message is only text, so it goes by name.
"""

import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from raypack.config.columns import field_columns
from raypack.config.schema import FieldConfig
from raypack.core.chunk import OTHERS, Records, without_nulls
from raypack.tokenize.chat.messages import BadChat, Chat, parse_json, read_history, words_of
from raypack.tokenize.chat.tools import definitions_in, names_of, spells_tools

_SUFFIXES = {
    "images": (".png", ".jpg", ".jpeg", ".gif", ".webp", ".bmp", ".tif", ".tiff", ".heic", ".avif"),
    "audio": (".wav", ".mp3", ".flac", ".ogg", ".opus", ".m4a", ".aac"),
    "videos": (".mp4", ".mov", ".avi", ".mkv", ".webm"),
}
_ANY_SUFFIX = sum(_SUFFIXES.values(), ())
_SUFFIX_ENDS = {case(suffix[-3:]) for suffix in _ANY_SUFFIX for case in (str.lower, str.upper)}
# How media start: as bytes, in base64, and in a data URI.
_STARTS = {
    "images": (b"\x89PNG", b"\xff\xd8\xff", b"GIF8", "iVBORw0KGgo", "/9j/4", "R0lGOD", "data:image/"),
    "audio": (b"RIFF", b"fLaC", b"OggS", b"ID3", "UklGR", "data:audio/"),
    "videos": (b"\x1aE\xdf\xa3", "data:video/"),
}
_TEXT_STARTS = ("[", "{", *(start for starts in _STARTS.values() for start in starts if isinstance(start, str)))
_MEDIA_COLUMNS = ("image", "images", "audio", "audios", "video", "videos")
_MEDIA_WORD = re.compile(r"image|img|audio|video")
_PLACEHOLDER = re.compile(r"<\|?(image|img|audio|video)[\w ]{0,12}\|?>")
_MEDIA_OF_WORD = {"image": "images", "img": "images", "audio": "audio", "video": "videos"}
_SYSTEM_NAMES = ("system_prompt", "system_message", "system_instruction", "systemInstruction", "instructions")
_NAMES = {*_SYSTEM_NAMES, "system", "history", "chat_template_kwargs"}
_SPEAKER = re.compile(r"""(?i)(^|\\n|\n|['"])(assistant|bot|gpt|ai|answer|response|role|from)['"]?\s*:""")
_LONGEST_PATH = 1024
_DEEPEST = 4  # levels of a nested column that are searched


class Unread(NamedTuple):
    """A record's value that the model should perhaps see."""

    kind: str  # of finding
    message: str
    is_missing_from: Callable[[Chat], bool] = lambda chat: True  # false where the chat repeats it


def unread_columns(records: Records, name: str, field: FieldConfig) -> dict[int, list[Unread]]:
    """The unread columns of each record that has any, by the record's index."""
    found: dict[int, list[Unread]] = {}
    if field.kind != "chat" and field.prompt is None:
        return found
    others = records.watched.get(OTHERS, ())
    keys = set[str]().union(*filter(None, others))
    named = {key for key in keys if key in _NAMES or _MEDIA_WORD.search(str(key).lower())}
    if keys:
        for index, record in enumerate(others):
            if record:
                for column, value in record.items():
                    # Most values are ids, URLs, dates and numbers, so those are passed in as few steps as can be.
                    if type(value) is str and column not in named:
                        if value[-3:] not in _SUFFIX_ENDS and not value.startswith(_TEXT_STARTS):
                            continue
                    elif not value or type(value) in (int, float, bool):
                        continue
                    if unread := _by_name(column, value, name, field) or _by_shape(column, value, name, field, 0):
                        found.setdefault(index, []).append(unread)
                    elif (media := _suggested_media(column, value)) and (
                        _is_listed_media(column, value) or _has_placeholder(records, index, name, field)
                    ):
                        found.setdefault(index, []).append(_unread_media(column, media))
    return found


def is_dialogue(value: Any) -> bool:
    """Whether a value looks like earlier turns in any spelling, and not like a list of edits or dates."""
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return any(" " in item and item.endswith((".", "?", "!")) for item in value)
    try:
        return bool(read_history(value))
    except BadChat:
        return bool(_SPEAKER.search(str(value)))


def _by_name(column: str, value: Any, name: str, field: FieldConfig) -> Unread | None:
    if column not in _NAMES or (isinstance(value, str) and value.strip() in ("", "[]", "{}", "null")):
        return None
    if field.kind != "chat":
        remedy = f"Put it into the prompt's template, or set fields.{name}.kind: chat."
        is_history = column == "history" and is_dialogue(value)
        return Unread("unread_history", f"the column 'history' is not read. {remedy}") if is_history else None

    def lacks_system(chat: Chat) -> bool:
        messages = chat.prompt + chat.reply
        repeated = any(str(value).strip() in words_of(message) for message in messages)
        return messages[0]["role"] not in ("system", "developer") and not repeated

    if column in _SYSTEM_NAMES and field.system:
        message = f"the column {column!r} is not read. If it is the system message, set fields.{name}.system: {column}"
        return Unread("unread_system", f"{message}, and otherwise fields.{name}.system: null.", lacks_system)
    if column == "chat_template_kwargs" and without_nulls(value):
        message = f"the column {column!r} is not read. To use it, set fields.{name}.template_args_column: {column}."
        return Unread("unread_template_argument", message)
    return None


def _by_shape(column: str, value: Any, name: str, field: FieldConfig, depth: int) -> Unread | None:
    if isinstance(value, str) and value.startswith(("[", "{")):
        value = parse_json(value)
    if media := _media(value):
        return _unread_media(column, media)
    first = value[0] if isinstance(value, list) and value else value
    if not isinstance(first, str | bytes | list | dict) or depth == _DEEPEST or not isinstance(value, list | dict):
        return None
    if isinstance(first, dict) and (first.get("role") or (first.get("from") and "value" in first)):
        return None  # another chat, such as the rejected one
    if field.tools and (tools := _may_be_tool(first) and definitions_in(without_nulls(value), strict=True)):
        use = f"fields.{name}.tools: {column}, or to leave them out, fields.{name}.tools: null"
        return Unread(
            "unread_tools",
            f"the column {column!r} holds tool definitions, and is not read. To use them, set "
            f"{use if field.kind == 'chat' else f'fields.{name}.kind: chat'}.",
            lambda chat: not (names_of(tools) <= names_of(chat.tools) or spells_tools(chat, tools)),
        )
    inner = (_by_shape(path, item, name, field, depth + 1) for path, item in _inner(column, value))
    return next(filter(None, inner), None)


def _may_be_tool(value: Any) -> bool:
    if isinstance(value, dict):
        return not value.keys().isdisjoint(
            ("name", "function", "type", "functionDeclarations", "function_declarations")
        )
    return isinstance(value, str) and value.startswith("{")


def _inner(column: str, value: list[Any] | dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """The values within a list or a dict that may be media or tools, each with the name that would read it."""
    entries = value.items() if isinstance(value, dict) else ((None, item) for item in value)
    for key, item in entries:
        if type(item) is str and item[-3:] not in _SUFFIX_ENDS and not item.startswith(_TEXT_STARTS):
            continue
        if item and type(item) not in (int, float, bool):
            yield column if key is None else f"{column}.{key}", item


def _media(value: Any) -> str | None:
    """The kind of media that a value holds, or whose file it names.

    >>> [_media(value) for value in ("cat.PNG", "https://example.com/cat.png", {"array": [0.1], "sampling_rate": 8})]
    ['images', None, 'audio']
    """
    if isinstance(value, dict):
        return "audio" if value.get("array") and value.get("sampling_rate") else None
    if not isinstance(value, str | bytes):
        return None
    if isinstance(value, bytes) and (value[8:12] == b"WEBP" or value[4:8] == b"ftyp"):
        return "images" if value[8:12] == b"WEBP" else "videos"
    is_path = isinstance(value, str) and len(value) < _LONGEST_PATH and not re.search(r"^(https?:)?//|^www\.|\n", value)
    for media, starts in _STARTS.items():
        has_start = any(type(start) is type(value) and value[: len(start)] == start for start in starts)
        if (has_start and len(value) > 32) or (is_path and str(value).lower().endswith(_SUFFIXES[media])):
            return media
    return None


def _suggested_media(column: str, value: Any) -> str | None:
    """The kind of media that a column's name or a URL's end suggests. That alone is not enough."""
    if word := _MEDIA_WORD.search(str(column).lower()):
        return _MEDIA_OF_WORD[word[0]]
    first = value[0] if isinstance(value, list) else value
    path = first.partition("?")[0].lower() if isinstance(first, str) else ""
    return next((media for media, suffixes in _SUFFIXES.items() if path.endswith(suffixes)), None)


def _is_listed_media(column: str, value: Any) -> bool:
    """A column such as `images` holds media in any encoding, unless it has a link or one name, as of a container."""
    return column in _MEDIA_COLUMNS and isinstance(value, list | dict | bytes) and "://" not in str(value)[:200]


def _has_placeholder(records: Records, index: int, name: str, field: FieldConfig) -> bool:
    """Whether the record's text has a mark such as `<image>`."""
    values = (records.columns[column][index] for column in field_columns({name: field}))
    return any(_PLACEHOLDER.search(str(value.as_py() if hasattr(value, "as_py") else value)) for value in values)


def _unread_media(column: str, media: str) -> Unread:
    return Unread(
        f"unread_{media}",
        f"the column {column!r} holds {media}. raypack is for text only, so the answer would be trained on without it.",
    )
