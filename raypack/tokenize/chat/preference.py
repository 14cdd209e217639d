"""Finds the preference pairs that have no prompt at all, whether they are chats or texts."""

from collections.abc import Mapping
from typing import Any

from raypack.config.schema import CommonStart, FieldConfig
from raypack.core.chunk import Records
from raypack.tokenize.chat.columns import columns_beside
from raypack.tokenize.chat.messages import BadChat, read_messages
from raypack.tokenize.fields.findings import Findings
from raypack.tokenize.fields.text import as_list


def note_missing_prompts(records: Records, fields: Mapping[str, FieldConfig], findings: Findings) -> None:
    """A pair is two answers of one kind: chats, texts with the same prompt, or texts called chosen and rejected."""
    answers = {
        name: field for name, field in fields.items() if field.kind in ("text", "chat") and field.role == "causal"
    }
    if len(answers) != 2 or any(field.template or field.generation_prompt for field in answers.values()):
        return
    (name, field), (_, other) = answers.items()
    columns = [field.column or name for name, field in answers.items()]
    if field.kind != other.kind or type(field.prompt) is not type(other.prompt):
        return
    if field.kind == "chat" and field.prompt is None:
        given = map(as_list, columns_beside(records, field).values())
        missing = [
            _starts_with_answer(one) and _starts_with_answer(two) and not any(rest)
            for one, two, *rest in zip(*(as_list(records.columns[column]) for column in columns), *given, strict=True)
        ]
    elif field.kind == "chat":
        return  # reading its prompt tells whether there is one
    elif isinstance(field.prompt, str) and field.prompt == other.prompt:
        missing = [isinstance(prompt, str) and not prompt.strip() for prompt in as_list(records.columns[field.prompt])]
    elif isinstance(field.prompt, CommonStart) or (field.prompt is None and _named_as_a_pair([*answers, *columns])):
        pairs = zip(*(as_list(records.columns[column]) for column in columns), strict=True)
        missing = [bool(one and two) and not _share_a_word(str(one), str(two)) for one, two in pairs]
    else:
        return
    message = (
        f"it and the other answer of its pair follow no prompt. Name the prompt's column in both fields, with "
        f"fields.{name}.prompt: COLUMN."
    )
    for index in (index for index, is_missing in enumerate(missing) if is_missing):
        findings.add(name, index, "no_prompt", message)


def _named_as_a_pair(names: list[str]) -> bool:
    return all(any(word in name for name in names) for word in ("chosen", "rejected"))


def _starts_with_answer(value: Any) -> bool:
    try:
        messages = read_messages(value[:1] if isinstance(value, list) else value)
    except (BadChat, RecursionError):
        return False
    return bool(messages) and messages[0]["role"] in ("assistant", "model")


def _share_a_word(one: str, two: str) -> bool:
    """Whether both start with the same word. In a script without spaces, a character is one.

    >>> _share_a_word("Q: Hi. Red", "Q: Hi. Blue"), _share_a_word("Red", "Rare")
    (True, False)
    """
    first, second = ("".join(text.split(maxsplit=1)[:1]) for text in (one, two))
    return first == second or (first[:1] == second[:1] and not first[:1].isascii())
