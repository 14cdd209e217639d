"""Chooses a job's fields from the columns that the flags name, and says what becomes of every column."""

import re
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from raypack.core.columns import MASK_NAMES
from raypack.init.guess import ANSWERS, LABELS, PROMPTS, Flags, guessed, holds_classes
from raypack.init.sample import Sample, is_number

# Columns that go with a chat or with ids, each with the field's key that reads it.
BESIDE_A_CHAT = {"system": "system", "system_prompt": "system", "tools": "tools", "history": "history"}
BESIDE_IDS = {name: name for name in ("labels", "attention_mask", "seq_lengths")} | dict.fromkeys(
    MASK_NAMES, "loss_mask"
)
REFERENCE_ANSWERS = ("ground_truth", "reference", "target", "label", *ANSWERS)  # by which a sampled answer is scored
_USES_OF_KEYS = {"system": "the system message", "tools": "the tool definitions", "history": "the earlier turns"}
_USES_OF_KEYS |= {"attention_mask": "it marks the padding", "seq_lengths": "it divides a record into its examples"}

Fields = dict[str, dict[str, Any]]


class Choice(NamedTuple):
    """The fields of a job, and what each column that they read is used for."""

    fields: Fields
    uses: dict[str, str]
    task: Literal["language model", "encoder", "prompts"] = "language model"
    defaults: dict[str, str] = {}  # noqa: RUF012 (it is never changed)


def choose(sample: Sample, flags: Flags, has_template: Callable[[], bool]) -> Choice:
    """`flags` are the columns that the user has named, and `has_template` asks whether the tokenizer can take chats."""
    named = [name for value in flags.values() for name in ([value] if isinstance(value, str) else value)]
    if unknown := [name for name in named if name not in sample.values]:
        raise sample.question(f"There is no column {unknown[0]!r}.")
    given = flags if flags.keys() - {"labels"} else guessed(sample.without(named)) | flags
    choice = _for_sequences(
        sample, {key: value for key, value in given.items() if key != "labels"}, "labels" in given, has_template
    )
    for column in given.get("labels", ()):
        _add_value(choice, sample, column, "label" if len(given["labels"]) == 1 else column)
    if not flags:
        _ask_about_unread_columns(sample, choice)
    return choice


def column_lines(sample: Sample, choice: Choice) -> list[str]:
    """What each column is used for. An object none of whose keys is read gets one line."""
    opened = {name.partition(".")[0] for name in choice.uses}
    names = dict.fromkeys(
        name if name.partition(".")[0] in opened else name.partition(".")[0] for name in sample.values
    )
    return [f"  {name!r}: {choice.uses.get(name, 'not read')}." for name in names]


def _for_sequences(sample: Sample, given: Flags, has_labels: bool, has_template: Callable[[], bool]) -> Choice:
    keys = set(given)
    if keys == {"ids"}:
        beside, uses = _beside(sample, BESIDE_IDS, given)
        field = {"kind": "tokens", "column": given["ids"]} | beside
        return Choice({"input_ids": field}, {given["ids"]: "the token ids"} | uses)
    if keys == {"words", "tags"}:
        numbered = all(is_number(tag) for tags in sample.values[given["tags"]] for tag in tags)
        tags = {"kind": "words", "column": given["tags"], "role": "tags"} | ({} if numbered else {"classes": "auto"})
        uses = {given["words"]: "the words", given["tags"]: "each word's tag, which is predicted"}
        return Choice({"words": {"kind": "words", "column": given["words"]}, "tags": tags}, uses, "encoder")
    if keys == {"text", "pair"} or (keys == {"text"} and has_labels):
        field = {"column": given["text"], **({"pair": given["pair"]} if "pair" in given else {}), "role": "encoder"}
        uses = {
            given[key]: use
            for key, use in [("text", "the encoder's text"), ("pair", "its second text")]
            if key in given
        }
        return Choice({"text": field}, uses, "encoder")
    if keys == {"text"}:
        return Choice({"text": {"column": given["text"]}}, {given["text"]: "the text, all of which is trained on"})
    if keys == {"prompt"} or (keys == {"chat"} and sample.ends_with_questions(given["chat"])):
        return _prompts(sample, *given.values())
    if keys == {"chat"}:
        beside, uses = _beside(sample, BESIDE_A_CHAT, given)
        field = {"kind": "chat", "column": given["chat"]} | beside
        return Choice({"messages": field}, {given["chat"]: "the chats, whose assistant's turns are trained on"} | uses)
    if "answer" in keys and len(keys) > 1 and keys <= {"prompt", "answer", "rejected"}:
        return _answers(sample, given, as_chat=has_template())
    raise sample.question("These flags do not go together.")


def _beside(sample: Sample, keys: dict[str, str], given: Flags) -> tuple[dict[str, str], dict[str, str]]:
    """The field's keys that name further columns, and the use of each such column."""
    found = {
        key: column for name, key in keys.items() if (column := sample.named([name])) and column not in given.values()
    }
    return found, {column: _USES_OF_KEYS.get(key, "it marks the trained tokens") for key, column in found.items()}


def _prompts(sample: Sample, column: str) -> Choice:
    beside, uses = _beside(sample, BESIDE_A_CHAT, {"prompt": column}) if column in sample.chats else ({}, {})
    field = {"kind": "chat", "generation_prompt": True, **beside} if column in sample.chats else {"eos": False}
    uses = {column: "the prompts, from which a model will sample"} | uses
    choice = Choice({"prompt": {"column": column} | field}, uses, "prompts")
    for reference in filter(None, (sample.named([name]) for name in REFERENCE_ANSWERS)):
        choice.fields[re.sub(r"\W+", "_", reference)] = {"kind": "value", "column": reference}
        choice.uses[reference] = "it is carried along with each prompt"
    return choice


def _answers(sample: Sample, given: Flags, as_chat: bool) -> Choice:
    """A prompt with one answer, or with a chosen and a rejected one."""
    answers = (
        {"chosen": given["answer"], "rejected": given["rejected"]}
        if "rejected" in given
        else {"answer": given["answer"]}
    )
    questions = [name for name in sample.chats if name not in answers.values() and sample.ends_with_questions(name)]
    parts = [prompt] if (prompt := given.get("prompt") or next(iter(questions), None) or sample.named(PROMPTS)) else []
    context = sample.named(["input", "context"]) or "input"  # it may be empty in all of the sample
    has_context = context in sample.values and all(isinstance(value, str) for value in sample.values[context])
    if parts and parts[0] not in sample.chats and has_context and context not in (*parts, *answers.values()):
        parts.append(context)  # as in Alpaca
    # Whole texts with a common start have their own turn markers, so they are not put into a template.
    as_chat = not set(sample.chats).isdisjoint([*parts, *answers.values()]) or (as_chat and bool(parts))
    in_template = all(re.fullmatch(r"\w[\w .\-/]*", part) and part not in sample.chats for part in parts)
    parts = parts if in_template else parts[:1]
    beside, uses = _beside(sample, BESIDE_A_CHAT, given | {"prompt": prompt}) if as_chat else ({}, {})
    fields = {}
    for name, column in answers.items():
        prompt = parts[0] if parts else {"common_with": next(other for other in answers.values() if other != column)}
        if parts and in_template and (len(parts) > 1 or not as_chat):
            prompt = {"template": "\n\n".join(f"{{{part}}}" for part in parts) + ("\n" if not as_chat else "")}
        fields[name] = ({"kind": "chat"} if as_chat else {}) | beside | {"column": column, "prompt": prompt}
        shared = "" if parts else " after the start that both have in common"
        uses[column] = f"the {'' if name == 'answer' else f'{name} '}answer, which is trained on{shared}"
    uses |= dict.fromkeys(parts, "the prompt, which is not trained on")
    return Choice(fields, uses, defaults=dict.fromkeys(parts[1:], ""))


def _add_value(choice: Choice, sample: Sample, column: str, name: str) -> None:
    values = sample.values[column]
    is_numeric = all(is_number(value) and not isinstance(value, bool) for value in values)
    is_rating = re.search(r"score|rating|similarity", column.lower()) and column != sample.named(LABELS)
    if is_numeric and (is_rating or not holds_classes(sample, column)):
        keys, use = {"dtype": "float32"}, "a number to predict"
    elif is_numeric and {"0", "-1"} <= set(map(str, values)):
        keys, use = {}, "the number of the class to predict, or -1 for a record that has none"
    elif is_numeric and name != "label":  # it is one of several, as in a table of assays
        keys, use = {"dtype": "float32"}, "a number to predict, which is NaN where it is missing"
    elif all(isinstance(value, list) and all(map(is_number, value)) for value in values):
        keys, use = {}, "a list of numbers to predict"
    else:
        keys, use = {"classes": "auto"}, "the class to predict"
    choice.fields[re.sub(r"\W+", "_", name)] = {"kind": "value", "column": column} | keys
    choice.uses[column] = use


def _ask_about_unread_columns(sample: Sample, choice: Choice) -> None:
    """A column of messages, or a likely target, is left out only if it repeats another or if the user says so."""
    targets = (sample.named([name]) for name in ("label", "labels", *ANSWERS, "reasoning", "summary"))
    for column in dict.fromkeys([*sample.chats, *filter(None, targets)]):
        if column in choice.uses:
            continue
        if not (same := [used for used in choice.uses if sample.values[used] == sample.values[column]]):
            what = "holds messages" if column in sample.chats else "may be a target"
            raise sample.question(
                f"The column {column!r} {what}, and the job would leave it out. "
                f"It would read {', '.join(map(repr, choice.uses))}."
            )
        choice.uses[column] = f"not read, since it repeats {same[0]!r}"
