"""Tells from a sample's columns what kind of data it is, and chooses a job's fields."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from raypack.errors import ConfigError
from raypack.tokenize.chat.messages import BadChat, read_messages

TEXTS = ("text", "content", "body", "document", "code", "smiles", "sentence")
PROMPTS = ("prompt", "question", "instruction", "problem", "query", "input")
ANSWERS = ("completion", "answer", "response", "solution", "output")
# Columns that go with a chat or with ids, each with the field's key that reads it.
BESIDE_A_CHAT = {"system": "system", "system_prompt": "system", "tools": "tools", "history": "history"}
BESIDE_IDS = {name: name for name in ("labels", "loss_mask", "attention_mask")}
USUAL_NAMES = (*TEXTS, *PROMPTS, *ANSWERS, "messages", "chosen", "rejected", "input_ids")


class Choice(NamedTuple):
    """The fields of a job, and why they were chosen."""

    fields: dict[str, dict[str, Any]]
    reason: str
    defaults: dict[str, str] = {}  # noqa: RUF012 (it is never changed)


class Sample:
    """The first records of an input, by column."""

    def __init__(self, records: list[dict[str, Any]]) -> None:
        names = dict.fromkeys(name for record in records for name in record)
        self.values = {name: [own[name] for own in records if own.get(name) not in (None, "", [])] for name in names}

    def named(self, names: Iterable[str]) -> str | None:
        """The first of these that is a column with a value, in any case."""
        own = {name.strip().lower(): name for name, values in self.values.items() if values}
        return next((own[name] for name in names if name in own), None)

    def holding(self, test: Callable[[Any], bool]) -> list[str]:
        """The columns in which most values pass the test."""
        return [name for name, values in self.values.items() if 2 * sum(map(test, values)) > len(values)]

    def beside(self, keys: Mapping[str, str]) -> dict[str, str]:
        return {key: column for name, key in keys.items() if (column := self.named([name]))}

    def cannot_tell(self, problem: str) -> ConfigError:
        lines = [f"\n  {name!r}: {repr(values[0])[:60] if values else 'empty'}" for name, values in self.values.items()]
        return ConfigError(
            f"{problem} The columns, each with its first value, are:{''.join(lines[:40])}\nSay what to train on with "
            "--text COLUMN, --chat COLUMN, or --prompt COLUMN --answer COLUMN. For pairs, add --rejected COLUMN."
        )


def choose(sample: Sample, flags: Mapping[str, str], has_template: Callable[[], bool]) -> Choice:
    """`flags` are the columns that the user has named, and `has_template` asks whether the tokenizer can take chats."""
    if unknown := [name for name in flags.values() if name not in sample.values]:
        raise sample.cannot_tell(f"There is no column {unknown[0]!r}.")
    given = dict(flags) or _guessed(sample)
    if given.keys() == {"ids"}:
        field = {"kind": "tokens", "column": given["ids"]} | sample.beside(BESIDE_IDS)
        return Choice({"input_ids": field}, f"The column {given['ids']!r} holds token ids already.")
    if given.keys() == {"text"}:
        return Choice(
            {"text": {"column": given["text"]}}, f"The column {given['text']!r} is text. All of it is trained on."
        )
    if given.keys() == {"chat"}:
        field = {"kind": "chat", "column": given["chat"]} | sample.beside(BESIDE_A_CHAT)
        return Choice(
            {"messages": field}, f"The column {given['chat']!r} holds chats. The assistant's turns are trained on."
        )
    if "answer" in given and given.keys() - {"answer"} and given.keys() <= {"prompt", "answer", "rejected"}:
        return _answers(sample, given, guessed=not flags, as_chat=has_template())
    raise sample.cannot_tell("These flags do not go together.")


def _guessed(sample: Sample) -> dict[str, str]:
    chats, texts = sample.holding(_is_chat), sample.holding(_is_text)
    prompt, answer = sample.named(PROMPTS), sample.named(ANSWERS)
    if (chosen := sample.named(["chosen"])) and (rejected := sample.named(["rejected"])):
        return {"answer": chosen, "rejected": rejected} | ({"prompt": prompt} if prompt else {})
    if ids := sample.named(["input_ids"]):
        return {"ids": ids}
    if len(chats) == 1 and chats[0] not in (prompt, answer, sample.named(["history"])):
        return {"chat": chats[0]}
    if prompt and answer and {prompt, answer} <= {*chats, *sample.holding(lambda value: isinstance(value, str))}:
        return {"prompt": prompt, "answer": answer}
    if (text := sample.named(TEXTS)) in texts or (len(texts) == 1 and not answer):
        return {"text": text if text in texts else texts[0]}
    raise sample.cannot_tell("The columns do not tell what to train on.")


def _answers(sample: Sample, given: dict[str, str], guessed: bool, as_chat: bool) -> Choice:
    """A prompt with one answer, or with a chosen and a rejected one."""
    answers = (
        {"chosen": given["answer"], "rejected": given["rejected"]}
        if "rejected" in given
        else {"answer": given["answer"]}
    )
    chats, parts = sample.holding(_is_chat), [given["prompt"]] if "prompt" in given else []
    if guessed and parts and (context := sample.named(["input", "context"])) not in (None, *parts):
        parts.append(str(context))  # as in Alpaca
    # Whole texts with a common start have their own turn markers, so they are not put into a template.
    as_chat = bool(set(chats) & set(given.values())) or (as_chat and bool(parts))
    in_template = all(re.fullmatch(r"\w[\w .\-/]*", part) and part not in chats for part in parts)
    fields = {}
    for name, column in answers.items():
        prompt: Any = parts[0] if parts else {"common_with": next(own for own in answers.values() if own != column)}
        if parts and in_template and (len(parts) > 1 or not as_chat):
            prompt = {"template": "\n\n".join(f"{{{part}}}" for part in parts) + "\n" * (not as_chat)}
        chat = {"kind": "chat"} | sample.beside(BESIDE_A_CHAT) if as_chat else {}
        fields[name] = chat | {"column": column, "prompt": prompt}
    what = "are a preference pair" if len(answers) > 1 else "is the answer"
    prompt = " with ".join(map(repr, parts)) or "their common start"
    reason = f"{' and '.join(map(repr, answers.values()))} {what}. The prompt is {prompt}, and is not trained on."
    return Choice(fields, reason, dict.fromkeys(parts[1:] if in_template else (), ""))


def _is_chat(value: Any) -> bool:
    try:
        return bool(read_messages(value))
    except BadChat:
        return False


def _is_text(value: Any) -> bool:
    """A number in a CSV file is a string too."""
    return isinstance(value, str) and any(map(str.isalpha, value)) and not _is_chat(value)
